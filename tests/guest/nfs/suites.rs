//! Workloads that every version must pass.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

use millrace_lab::nfs::{Mount, tool};
use millrace_lab::{Daemon, Fio, Process, sh, try_sh, wait_until};

use super::DATA;

const O_DIRECT: i32 = 0o40000;

/// Says how long a step took, when it ends.
pub struct Step(&'static str, std::time::Instant);

pub fn step(name: &'static str) -> Step {
    Step(name, std::time::Instant::now())
}

impl Drop for Step {
    fn drop(&mut self) {
        println!("{}: {:.1?}", self.0, self.1.elapsed());
    }
}

/// Fails unless exactly `expected` fail and at least `passes` pass.
pub fn pjdfstest(mount: &Mount, expected: &[&str], passes: usize) {
    let _step = step("pjdfstest");
    let settings = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest/nfs/pjdfstest.toml");
    let folder = sh(format!("mktemp -d -p {mount}"));
    let command = format!(
        "chmod 755 {folder}; cd {folder}; {} -c {settings} -s /run -p .",
        tool("pjdfstest")
    );
    let report = try_sh(command).stdout;
    let ending = |word| report.lines().filter(move |line| line.trim_end().ends_with(word));
    let failed = ending("FAILED").filter_map(|line| line.split_whitespace().next());
    let unexpected: Vec<_> = failed.filter(|name| !expected.contains(name)).collect();
    println!("pjdfstest: {}", report.lines().last().unwrap_or_default());
    assert!(unexpected.is_empty(), "{unexpected:?} failed:\n{report}");
    assert!(ending(" ok").count() >= passes);
}

/// `settings` are fsx's, in TOML.
pub fn fsx(mount: &Mount, operations: u32, settings: &str) -> Process {
    let file = sh(format!("mktemp -p {mount}"));
    let config = sh("mktemp -p /run");
    fs::write(&config, settings).unwrap();
    Process::spawn(format!("{} -f {config} -N {operations} -S 1 -P /run {file}", tool("fsx")))
}

/// Each size is written and read back, directly and through the page cache.
pub fn verified_io(mount: &Mount, sizes: impl IntoIterator<Item = usize>) {
    let _step = step("verified_io");
    let mut fio = Fio::verified(mount.join("fio").display()).options("iodepth=8 fallocate=none");
    for size in sizes {
        let blocks = if size > 100_000 { 3 } else { 8 };
        for mode in ["direct=1", "direct=0 fsync_on_close=1"] {
            fio = fio.job(format!("bs={size} size={} {mode}", size * blocks));
        }
    }
    fio.run();
}

/// One direct WRITE and one direct READ of each length, checked against the server's own file.
pub fn every_length(mount: &Mount, lengths: impl IntoIterator<Item = usize>) {
    let _step = step("every_length");
    let mut options = fs::File::options();
    options.read(true).write(true).create(true).custom_flags(O_DIRECT);
    let remote = options.open(mount.join("lengths")).unwrap();
    let local = fs::File::open(format!("{DATA}/lengths")).unwrap();
    for len in lengths {
        let data: Vec<u8> = (0..251).cycle().skip(len % 251).take(len).collect();
        remote.write_all_at(&data, 3).unwrap();
        for file in [&local, &remote] {
            let mut back = vec![0; len];
            file.read_exact_at(&mut back, 3).unwrap();
            assert!(back == data, "{len} bytes");
        }
    }
}

/// So many at once that replies queue up in the fabric while their buffers are used again.
pub fn crowded_reads(mount: &Mount) {
    const LEN: usize = 32 << 10;
    let _step = step("crowded_reads");
    let data: Vec<u8> = (0..=u8::MAX).flat_map(|piece| [piece; LEN]).collect();
    fs::write(format!("{DATA}/crowded"), &data).unwrap();
    let mut options = fs::File::options();
    let file = options.read(true).write(true).custom_flags(O_DIRECT).open(mount.join("crowded"));
    let file = file.unwrap();
    let work = |is_writer: bool| {
        let mut back = vec![0; LEN];
        for at in (0..1000).map(|_| fastrand::usize(..256) * LEN) {
            if is_writer {
                file.write_all_at(&data[at..][..LEN], at as u64).unwrap();
            } else {
                file.read_exact_at(&mut back, at as u64).unwrap();
                assert!(back == data[at..][..LEN], "wrong data at byte {at}");
            }
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|n| drop(scope.spawn(move || work(n % 4 == 0)))));
}

pub fn source_tree(mount: &Mount) {
    let _step = step("source_tree");
    let project = env!("CARGO_MANIFEST_DIR");
    sh(format!(
        "mkdir -p /run/tree {mount}/tree; cp -r {project}/{{nfs-rdma,docs}} /run/tree; cd /run/tree
         ln -sf $(printf 'long/%.0s' {{1..800}}) symlink; ln -f docs/testing.md hardlink
         tar cf /run/tree.tar *; tar xf /run/tree.tar -C {mount}/tree
         echo 3 >/proc/sys/vm/drop_caches; tar df /run/tree.tar -C {mount}/tree
         diff -r --no-dereference /run/tree {DATA}/tree; rm -r {mount}/tree"
    ));
}

/// Every file is listed once while the client deletes behind itself and the server ahead of it.
pub fn listing_while_deleting(mount: &Mount, count: usize) {
    let _step = step("listing_while_deleting");
    let (local, remote) = (std::path::Path::new(DATA).join("many"), mount.join("many"));
    fs::create_dir(&local).unwrap();
    for number in 0..count {
        fs::File::create(local.join(number.to_string())).unwrap();
    }
    let (mut seen, mut deleted) = (HashSet::new(), Vec::new());
    for entry in fs::read_dir(&remote).unwrap() {
        let entry = entry.unwrap();
        let number: usize = entry.file_name().to_str().unwrap().parse().unwrap();
        assert!(seen.insert(number), "{number} is listed twice");
        if seen.len() % 1000 == 0 {
            fs::remove_file(entry.path()).unwrap();
        }
        if seen.len() % 100 == 1 {
            let victim = seen.len() * 7919 % count;
            let _may_be_gone = fs::remove_file(local.join(victim.to_string()));
            deleted.push(victim);
        }
    }
    seen.extend(deleted);
    assert_eq!(seen.len(), count);
}

/// Kills the daemon in the middle of verified writes, some committed and some not.
pub fn crash_during_writes(mount: &Mount, daemon: &mut Daemon) {
    let _step = step("crash_during_writes");
    let written = || fs::metadata(format!("{DATA}/crash")).map_or(0, |it| it.blocks() * 512);
    let job = "rw=write bs=64k size=16m direct=0 fsync=8 rate=,4m fallocate=none ioengine=psync";
    let fio = Fio::verified(mount.join("crash").display()).job(job).spawn();
    wait_until("writes to flow", || written() > 0);
    daemon.kill();
    assert!(written() < 16 << 20, "the writes were over too soon");
    daemon.restart();
    fio.finish();
}
