//! Versions 4.1 and 4.2.

use std::thread;
use std::time::Instant;

use millrace_lab::nfs::Mount;
use millrace_lab::{Daemon, FIRST_ADDRESS, Process, SECOND_ADDRESS, in_guest, in_two_guests};
use millrace_lab::{sh, sh_fails, wait_until};

use super::{DATA, TRUSTED, config, mount_tmpfs, suites};

const VERSIONS: [&str; 2] = ["4.1", "4.2"];
const XFS: &str = "/run/xfs";

/// The count of one kind of call that a mount has made.
fn calls(mount: &Mount, name: &str) -> u64 {
    let prefix = format!("{name}: ");
    let statistics = mount.statistics();
    let line = statistics.lines().find_map(|line| line.trim().strip_prefix(&prefix)).unwrap();
    let figures: Vec<u64> = line.split(' ').map(|it| it.parse().unwrap()).collect();
    let (made, failed) = (figures[0], figures[8]);
    made - failed
}

#[test]
fn both_minor_versions_pass_the_suites() {
    in_guest(|| {
        mount_tmpfs(DATA, "1g");
        sh(format!(
            "modprobe -a loop xfs; truncate -s 300m /run/xfs.img; mkfs.xfs -q /run/xfs.img
             mkdir {XFS}; mount /run/xfs.img {XFS}"
        ));
        let mut daemon = Daemon::start(config(&[(DATA, TRUSTED), (XFS, TRUSTED)]));
        let plain = Mount::new(DATA, "proto=rdma,nconnect=4");
        assert!(plain.statistics().contains("vers=4.2"));
        let mounts = [Mount::new(DATA, "vers=4.1,proto=rdma,nconnect=4"), plain];
        let holes = "flen = 65536\n[opsize]\nmax = 16384\n\
                     [weights]\npunch_hole = 2\nposix_fallocate = 1\ncopy_file_range = 1";
        thread::scope(|scope| {
            // Version 4.1 cannot punch holes.
            for (mount, settings) in
                mounts.iter().zip(["flen = 65536\n[opsize]\nmax = 16384", holes])
            {
                // knfsd fails the same one, which sees the client's silly rename.
                scope.spawn(|| suites::pjdfstest(mount, &["unlink::open_file_not_freed"], 383));
                scope.spawn(|| {
                    let mut fsx = suites::fsx(mount, 2000, settings);
                    assert!(fsx.join().success(), "{}", fsx.log());
                });
            }
        });
        for mount in &mounts {
            suites::verified_io(mount, [3900, 4097, 1 << 20]);
            suites::every_length(mount, (3500..4200).step_by(7));
            assert_eq!(mount.transport_figures(6).iter().filter(|&&sends| sends > 100).count(), 4);
        }
        suites::source_tree(&mounts[1]);
        suites::listing_while_deleting(&mounts[0], 10_000);
        sparse_files_copies_and_extended_attributes(&Mount::new(XFS, "proto=rdma"));
        let top = Mount::new("/", "proto=rdma");
        assert_eq!(sh(format!("ls {top}/run | xargs")), "data xfs");
        // An idle client would hold grace up until it next renewed its lease.
        let [idle, writing] = mounts;
        drop(idle);
        suites::crash_during_writes(&writing, &mut daemon);
    });
}

fn sparse_files_copies_and_extended_attributes(mount: &Mount) {
    let seeks = sh(format!(
        "cd {mount}; head -c 3m /dev/urandom >file; sync file; fallocate -p -o 1m -l 1m file
         xfs_io -c 'seek -a -r 0' file | xargs"
    ));
    assert_eq!(seeks, "Whence Result DATA 0 HOLE 1048576 DATA 2097152 HOLE 3145728");
    sh(format!(
        "cd {mount}; fallocate -l 5m reserved; (( $(stat -c %b {XFS}/reserved) >= 10240 ))
         cp --reflink=always file clone; xfs_io -f -c 'copy_range -s 1 file' copy
         cd {XFS}; cmp file clone; cmp -i 1:0 file copy"
    ));
    sh(format!(
        "cd {mount}; large=$(printf 'x%.0s' {{1..20000}}); setfattr -n trusted.hidden -v 1 {XFS}/file
         setfattr -n user.small -v value file; setfattr -n user.large -v $large file
         echo 3 >/proc/sys/vm/drop_caches
         [[ $(getfattr --only-values -n user.large file) == $large ]]; setfattr -x user.large file"
    ));
    assert_eq!(
        sh(format!("cd {mount}; getfattr -d -m 'user|trusted' file")),
        "# file: file\nuser.small=\"value\""
    );
    assert!(sh_fails(format!("setfattr -x user.large {mount}/file")).contains("No such attribute"));
    for name in ["SEEK", "ALLOCATE", "DEALLOCATE", "CLONE", "GETXATTR", "LISTXATTRS"] {
        assert!(calls(mount, name) > 0, "the client made no {name}");
    }
}

#[test]
fn two_hosts_share_a_database_and_keep_their_locks() {
    in_two_guests(|second| {
        let settings = |lease: u32| {
            format!(
                "[nfs]\nlisten = ['rdma://192.0.2.1', 'rdma://{FIRST_ADDRESS}', 'tcp://{FIRST_ADDRESS}']\nlease_seconds = {lease}\n\
                 [[nfs.export]]\npath = '{DATA}'\nallow = ['192.0.2.1', '{SECOND_ADDRESS}']\nroot_squash = false"
            )
        };
        mount_tmpfs(DATA, "64m");
        let mut daemon = Daemon::start(settings(600));
        let refusal = second.sh(format!(
            "modprobe -a nfsv3 rpcrdma; rpcbind; rpc.statd --no-notify; mkdir /run/3
             mount -t nfs -o {} {FIRST_ADDRESS}:{DATA} /run/3; flock /run/3/old true 2>&1 || umount /run/3",
            Mount::V3
        ));
        assert!(
            refusal.contains("No locks available"),
            "version 3, with no rpcbind here: {refusal}"
        );
        daemon.wait_for_line("a lock: version 3 has none");
        let mounts = VERSIONS.map(|version| {
            second.sh(format!(
                "modprobe -a nfsv4 rpcrdma; mkdir /run/{version}
                 mount -t nfs -o vers={version},proto=rdma {FIRST_ADDRESS}:{DATA} /run/{version}"
            ));
            (version, Mount::new(DATA, &format!("vers={version},proto=rdma")))
        });

        for (version, mount) in &mounts {
            let _step = suites::step("sqlite");
            let sqlite =
                |at: &str| format!("sqlite3 -bail -cmd '.timeout 80000' {at}/{version}.db");
            let (here, there) = (sqlite(&mount.to_string()), sqlite(&format!("/run/{version}")));
            sh(format!(
                "{here} 'create table t(n integer primary key, filler); insert into t values(0, 0)'"
            ));
            let insert = "'begin immediate; insert into t select max(n) + 1, randomblob(3000) from t; commit;'";
            let inserts =
                |into: &str| format!("for _ in {{1..10}}; do echo {insert}; done | {into}");
            thread::scope(|scope| {
                scope.spawn(|| second.sh(inserts(&there)));
                sh(inserts(&here));
            });
            let check = "'pragma integrity_check; select count(*), max(n) from t'";
            assert_eq!(second.sh(format!("{there} {check}")), "ok\n21|20");
        }

        // Each of the four clients holds a lock and keeps writing under it, so it notices a restart.
        let hold = |file: String| {
            format!(
                "bash -ec 'exec 9<>{file}; flock 9; while :; do echo >&9; sync {file}; sleep 0.2; done'"
            )
        };
        let mut holders = mounts.each_ref().map(|(version, mount)| {
            second.spawn(hold(format!("/run/{version}/second{version}")));
            Process::spawn(hold(format!("{mount}/first{version}")))
        });
        let files =
            ["first4.1", "first4.2", "second4.1", "second4.2"].map(|name| format!("{DATA}/{name}"));
        let sizes =
            || files.each_ref().map(|file| std::fs::metadata(file).map_or(0, |it| it.len()));
        let all_write = || {
            let before = sizes();
            wait_until("all to write", || {
                sizes().iter().zip(before).all(|(&now, before)| now > before)
            });
        };
        let is_free =
            |file: String| sh(format!("flock -n -E 75 {file} true || echo $?")).is_empty();
        let locks_hold = || {
            for (version, mount) in &mounts {
                assert!(!is_free(format!("{mount}/second{version}")));
                assert_eq!(
                    second.sh(format!(
                        "flock -n -E 75 /run/{version}/first{version} true || echo $?"
                    )),
                    "75"
                );
            }
        };
        all_write();
        locks_hold();
        daemon.kill();
        daemon.restart();
        let restarted = Instant::now();
        daemon.wait_for_line("grace is over: every client is back");
        all_write();
        println!("I/O resumed {:.1?} after the restart", restarted.elapsed());
        locks_hold();
        assert!(holders.iter_mut().all(Process::is_running));

        // With short leases from here on, the second host dies.
        daemon.stop();
        daemon.write_config(settings(10));
        daemon.restart();
        daemon.wait_for_line("grace is over: every client is back");
        drop(second);
        let _step = suites::step("the dead host's leases");
        for (version, mount) in &mounts {
            wait_until("its lease to end", || is_free(format!("{mount}/second{version}")));
        }
        daemon.wait_for_line("the lease of client \"Linux NFSv4.2 second\"");
    });
}
