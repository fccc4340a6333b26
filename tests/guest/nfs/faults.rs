//! Full, frozen, failing and powerless disks.

use std::fs;

use millrace_lab::nfs::v3::{NFS, place};
use millrace_lab::nfs::{Mount, RpcClient};
use millrace_lab::{Daemon, in_guest, sh, sh_fails};

use super::{TRUSTED, config, mount_tmpfs, rules};

const DISK: &str = "/run/disk";
const SMALL: &str = "/run/small";
const FLAKY: &str = "/run/flaky";
const DMSETUP: &str = "DM_DISABLE_UDEV=1 dmsetup";

#[test]
fn rules_and_failing_disks() {
    in_guest(|| {
        rules::callers_have_their_own_rights_and_no_more();
        rules::a_daemon_that_is_not_root_lends_and_loses_no_capability();

        mount_tmpfs(SMALL, "1m");
        sh(format!(
            "modprobe -a loop xfs ext4 dm_mod; mkdir {DISK} {FLAKY}; sysctl vm.dirty_writeback_centisecs=0
             truncate -s 300m /run/disk.img; mkfs.xfs -q /run/disk.img; mount /run/disk.img {DISK}
             truncate -s 64m /run/flaky.img; losetup /dev/loop7 /run/flaky.img
             mkfs.ext4 -q -O ^has_journal /dev/loop7
             {DMSETUP} create flaky --table '0 131072 linear /dev/loop7 0'
             mount -o errors=continue /dev/mapper/flaky {FLAKY}"
        ));
        Mount::start_helpers();
        let terms = format!("{TRUSTED}\nreserved_port = false");
        let mut daemon = Daemon::start(config(&[(DISK, &terms), (SMALL, &terms), (FLAKY, &terms)]));

        let small = Mount::new(SMALL, Mount::V3);
        let refusal =
            sh_fails(format!("dd if=/dev/zero of={small}/fill bs=64k count=20 conv=fsync"));
        assert!(refusal.contains("No space left"), "{refusal}");
        sh(format!("rm {small}/fill; dd if=/dev/zero of={small}/fits bs=64k count=14 conv=fsync"));

        a_frozen_disk_stalls_only_itself(&small);
        a_failed_sync_changes_the_verifier();
        what_was_committed_survives_a_power_cut(&mut daemon);
    });
}

fn a_frozen_disk_stalls_only_itself(other: &Mount) {
    let mut client = RpcClient::connect(1, 2049);
    let root = client.mount(DISK).unwrap();
    sh(format!("fsfreeze -f {DISK}"));
    let mut stalled = [1, 1].map(|host| RpcClient::connect(host, 2049));
    for (number, which) in (0..200).zip([0, 1].into_iter().cycle()) {
        let mkdir = place(&root, &number.to_string()).words(&[0; 6]);
        stalled[which].send(&client.message([NFS, 3, 9], &mkdir));
    }
    sh(format!("timeout 60 mkdir {other}/meanwhile; fsfreeze -u {DISK}"));
    for which in [0, 1].repeat(100) {
        stalled[which].results().unwrap().status().unwrap();
    }
}

fn a_failed_sync_changes_the_verifier() {
    let switch_to = |target: &str| {
        sh(format!(
            "{DMSETUP} load flaky --table '0 131072 {target}'; {DMSETUP} resume --nolockfs flaky"
        ));
    };
    let mut client = RpcClient::connect(1, 2049);
    let root = client.mount(FLAKY).unwrap();
    let file = client.create(&root, "file", 0o644).unwrap();
    let verifier = client.write(&file, &vec![0; 1 << 20]).unwrap();
    assert_eq!(client.commit(&file), Ok(verifier));
    switch_to("error");
    assert_eq!(client.write(&file, &vec![1; 1 << 20]), Ok(verifier));
    // The daemon's own sync of an idle file may meet the failure first.
    assert_ne!(client.commit(&file), Ok(verifier));
    switch_to("linear /dev/loop7 0");
    assert_ne!(client.commit(&file), Ok(verifier), "success is not claimed for what was lost");
    assert_ne!(client.write(&file, b"again").unwrap(), verifier);
}

fn what_was_committed_survives_a_power_cut(daemon: &mut Daemon) {
    let mount = Mount::new(DISK, Mount::V3);
    let describe =
        |at: &str| sh(format!("cd {at}/kept; stat -c '%N %a %h %s' *; cksum committed stable"));
    sh(format!(
        "mkdir {mount}/kept; cd {mount}/kept; touch removed
         dd if=/dev/urandom of=draft bs=300k count=5 conv=fsync; mv draft committed
         ln -s committed symlink; rm removed; ln committed hardlink; chmod 604 committed
         dd if=/dev/urandom of=stable bs=4k count=3 oflag=direct"
    ));
    let before = describe(DISK);
    sh(format!("echo lost >{DISK}/control; xfs_io -x -c shutdown {DISK}"));
    daemon.kill();
    sh(format!(
        "for _ in $(seq 300); do umount {DISK} && break; sleep 0.1; done; mount /run/disk.img {DISK}"
    ));
    assert!(fs::read(format!("{DISK}/control")).unwrap_or_default().is_empty(), "the cut was real");
    daemon.restart();
    sh("echo 3 >/proc/sys/vm/drop_caches");
    assert_eq!(describe(&mount.to_string()), before);
}
