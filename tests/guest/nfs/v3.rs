//! Version 3.

use millrace_lab::nfs::Mount;
use millrace_lab::{Daemon, Lab, in_guest, sh, sh_fails, wait_until};

use super::{DATA, TRUSTED, config, mount_tmpfs, serve_data, suites};

/// Columns of the client's RDMA statistics.
const SENDS: usize = 6;
const READ_CHUNKS: usize = 11;
const WRITE_CHUNKS: usize = 12;
const REPLY_CHUNKS: usize = 13;

#[test]
fn posix_semantics_hold() {
    in_guest(|| {
        Mount::start_helpers();
        let mut daemon = serve_data();
        let mount = Mount::new(DATA, Mount::V3);
        // The mount has given the lock manager's place to this machine's own kernel.
        wait_until("the daemon to take it back", || {
            sh("rpcinfo")
                .lines()
                .any(|line| line.contains("192.0.2.1.8.1") && line.contains("nlockmgr"))
        });
        let refusal = sh_fails(format!("timeout 60 flock {mount}/lock true"));
        assert!(refusal.contains("No locks available"), "{refusal}");
        println!("a lock is refused");
        let mut fsx = suites::fsx(&mount, 10_000, "flen = 65536\n[opsize]\nmax = 16384");
        // knfsd fails the same two: one sees the client's silly rename, one v3's 32-bit time.
        suites::pjdfstest(&mount, &["unlink::open_file_not_freed", "utimensat::y2038"], 382);
        assert!(fsx.join().success(), "{}", fsx.log());

        assert_eq!(
            sh("showmount -e --no-headers 192.0.2.1"),
            format!("{DATA} 192.0.2.1,2001:db8::1,127.0.0.1")
        );
        drop(mount);
        daemon.stop();
        assert!(!sh("rpcinfo 127.0.0.1").contains("mountd"));
    });
}

#[test]
fn data_is_right_at_every_size_on_four_connections() {
    in_guest(|| {
        Mount::start_helpers();
        let mut daemon = serve_data();
        let mount = Mount::new(DATA, &format!("{},nconnect=4", Mount::V3));
        suites::verified_io(&mount, [511, 3900, 4096, 4097, 65_539, 1_048_575, 1 << 20]);
        suites::every_length(&mount, (1..9).chain(3300..4200));
        suites::source_tree(&mount);
        suites::listing_while_deleting(&mount, 100_000);
        for column in [SENDS, READ_CHUNKS, WRITE_CHUNKS, REPLY_CHUNKS] {
            let figures = mount.transport_figures(column);
            assert!(figures.len() == 4 && !figures.contains(&0), "column {column}: {figures:?}");
        }
        suites::crash_during_writes(&mount, &mut daemon);
        drop(mount);
        daemon.stop();
    });
}

#[test]
fn the_printed_command_mounts_over_iwarp_and_tcp_works_too() {
    Lab::new().iwarp().test(|| {
        mount_tmpfs(DATA, "64m");
        let mut daemon = Daemon::start(config(&[(DATA, TRUSTED)]));
        let line = daemon.wait_for_line("to mount: ");
        assert!(!line.contains("nolock"), "{line}");
        assert!(sh("showmount -e 192.0.2.1").contains(DATA), "it stands in for rpcbind");

        daemon.stop();

        // This client shares the machine, and needs an rpcbind for its own lock manager.
        Mount::start_helpers();
        daemon.restart();
        let command = line.split_once("to mount: ").unwrap().1.strip_suffix(" /mnt").unwrap();
        let mount = Mount::by(command);
        suites::every_length(&mount, [1, 4096, 70_001, 1 << 20]);
        suites::crowded_reads(&mount);
        drop(mount);
        suites::every_length(&Mount::new(DATA, "vers=3,proto=tcp"), [1, 700, 70_001, 1 << 20]);
    });
}
