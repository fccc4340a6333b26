//! Linux's client against our NFS server and against knfsd, over RDMA in one guest; then, outside
//! it, the daemon's memory after a million files.
//!
//! `BENCH_PARTS` picks among `data`, `names` and `memory`; `BENCH_NFS` lists the versions;
//! `BENCH_FS=xfs` puts both exports on XFS over a RAM disk instead of tmpfs; and `BENCH_UID` works on
//! names as that user instead of root.

use std::path::Path;
use std::time::Instant;
use std::{env, fs, thread};

use millrace_lab::bench::{Comparison, fio_iops, seconds, wanted};
use millrace_lab::nfs::v3::{NFS, place};
use millrace_lab::nfs::{Knfsd, Mount, RpcClient};
use millrace_lab::{Daemon, Fio, Lab, sh, write};
use rustix::thread::{Uid, set_thread_uid};

const TRANSFERS: [(&str, &str); 6] = [
    ("4 KiB read, depth 1", "rw=randread bs=4k iodepth=1"),
    ("4 KiB write, depth 1", "rw=randwrite bs=4k iodepth=1"),
    ("4 KiB read, depth 32", "rw=randread bs=4k iodepth=32"),
    ("4 KiB write, depth 32", "rw=randwrite bs=4k iodepth=32"),
    ("256 KiB read, depth 8", "rw=randread bs=256k iodepth=8"),
    ("256 KiB write, depth 8", "rw=randwrite bs=256k iodepth=8"),
];
const NAME_ROWS: [&str; 4] = ["create", "stat", "unlink", "list, entries"];
const FILES_PER_SECOND_OF_RUN: usize = 600;
const LISTED_FILES: usize = 20_000;

fn main() {
    if wanted("data") || wanted("names") {
        Lab::new().timeout_s(1800).benchmark("nfs", beside_knfsd);
    }
    if wanted("memory") && env::var_os("LAB_GUEST").is_none() {
        after_a_million_files("with root's rights", Daemon::start);
        after_a_million_files("without privileges", |config| {
            let mut daemon = Daemon::launch_unprivileged(config);
            daemon.wait_until_ready();
            daemon
        });
    }
}

fn beside_knfsd() {
    let medium = env::var("BENCH_FS").unwrap_or("tmpfs".into());
    for (index, path) in ["/run/theirs", "/run/ours"].into_iter().enumerate() {
        sh(match &*medium {
            "tmpfs" => format!("mkdir {path}; mount -t tmpfs tmpfs {path}"),
            _ => format!(
                "modprobe brd rd_nr=2 rd_size=524288; mkfs.{medium} -q /dev/ram{index}
                 mkdir {path}; mount /dev/ram{index} {path}"
            ),
        });
        sh(format!(
            "chmod 1777 {path}; fallocate -l 64m {path}/data; dd if=/dev/zero of={path}/data bs=1M count=64 conv=notrunc"
        ));
        if wanted("names") {
            create_files(&Path::new(path).join("listed"), LISTED_FILES);
        }
    }
    Mount::start_helpers();
    Knfsd::start(&["/run/theirs"]);
    let _daemon = Daemon::start(
        "[nfs]
        listen = ['rdma://192.0.2.1', 'tcp://192.0.2.1']
        rpcbind = false
        [[nfs.export]]
        path = '/run/ours'
        allow = ['192.0.2.1']
        root_squash = false",
    );
    for version in env::var("BENCH_NFS").unwrap_or("3,4.1,4.2".into()).split(',') {
        compare_version(version, &medium);
    }
}

fn compare_version(version: &str, medium: &str) {
    let (their_path, mount_port) =
        if version == "3" { ("/run/theirs", ",mountport=2049") } else { ("/", "") };
    let theirs = Mount::new(their_path, &format!("vers={version},{}", Knfsd::OPTIONS));
    let ours =
        Mount::new("/run/ours", &format!("vers={version},proto=rdma,port=20049{mount_port}"));
    let compare = |rows: &[&str], measure: fn(&Mount) -> Vec<f64>| {
        Comparison::new(&format!("Per second, NFS {version} on {medium}"), rows)
            .contender("knfsd", || measure(&theirs))
            .contender("Millrace", || measure(&ours))
            .run();
    };
    if wanted("data") {
        compare(&TRANSFERS.map(|(name, _)| name), transfers);
    }
    if wanted("names") {
        compare(&NAME_ROWS, names);
    }
}

fn transfers(mount: &Mount) -> Vec<f64> {
    fio_iops(Fio::new(mount.join("data").display()), TRANSFERS.map(|(_, job)| job))
}

fn create_files(folder: &Path, count: usize) {
    fs::create_dir(folder).unwrap();
    for number in 0..count {
        fs::File::create(folder.join(number.to_string())).unwrap();
    }
}

/// One process, one call after another. The client's caches are dropped before each row.
fn names(mount: &Mount) -> Vec<f64> {
    let (folder, count) = (mount.join("names"), FILES_PER_SECOND_OF_RUN * seconds());
    let uid = env::var("BENCH_UID").map_or(0, |uid| uid.parse().expect("a user ID"));
    let files = || (0..count).map(|number| folder.join(number.to_string()));
    let rate = |count: usize, work: &(dyn Fn() + Sync)| {
        write("/proc/sys/vm/drop_caches", "3");
        let timed = || {
            set_thread_uid(Uid::from_raw(uid)).expect("become the user");
            let start = Instant::now();
            work();
            count as f64 / start.elapsed().as_secs_f64()
        };
        thread::scope(|scope| scope.spawn(timed).join().expect("the work"))
    };
    let list = || assert_eq!(fs::read_dir(mount.join("listed")).unwrap().count(), LISTED_FILES);
    let rates = vec![
        rate(count, &|| create_files(&folder, count)),
        rate(count, &|| files().for_each(|file| assert!(file.is_file()))),
        rate(count, &|| files().for_each(|file| fs::remove_file(file).unwrap())),
        rate(LISTED_FILES, &list),
    ];
    fs::remove_dir(&folder).unwrap();
    rates
}

fn after_a_million_files(how: &str, start: impl FnOnce(String) -> Daemon) {
    const BATCH: usize = 100;
    let folder = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let daemon = start(format!(
        "[nfs]
        listen = ['tcp://127.0.0.1:{port}']
        rpcbind = false
        [[nfs.export]]
        path = {:?}
        allow = ['127.0.0.1']
        reserved_port = false
        single_user = true",
        folder.path()
    ));
    let mut client = RpcClient::connect(1, port);
    let (root, mut most_kib) = (client.mount(folder.path()).unwrap(), 0);
    for first in (0..1_000_000).step_by(BATCH) {
        for number in first..first + BATCH {
            let create = place(&root, &format!("file-number-{number}")).words(&[0; 7]);
            client.send(&client.message([NFS, 3, 8], &create));
        }
        (0..BATCH).for_each(|_| drop(client.results().unwrap().status().unwrap()));
        most_kib = most_kib.max(daemon.resident_kib());
    }
    println!("\nCreating a million files {how}: at most {} MiB resident.", most_kib / 1024);
}
