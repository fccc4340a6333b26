//! The lab itself: a test that should fail does.

use millrace_lab::{Fio, Lio, LioStore, in_guest, sh, write};

/// The body passes, so only the kernel's warning flag can fail this.
#[test]
#[should_panic(expected = "failed in the guest (exit status: 125)")]
fn a_kernel_warning_fails_the_test() {
    in_guest(|| write("/proc/sys/kernel/tainted", "512"));
}

#[test]
fn verified_fio_notices_damaged_data() {
    in_guest(|| {
        let lio = Lio::start(5555, LioStore::Ram { size_mib: 16 });
        let session = lio.login().connect();
        let disk = session.disk(0);
        let mut load = Fio::background_load(&disk, 4);
        load.wait_for_io(&disk);
        load.stop();

        let check = || Fio::verified(&disk).job("rw=read bs=4k size=64k").run();
        Fio::verified(&disk).job("rw=write bs=4k size=64k").run();
        check();
        sh(format!("dd if=/dev/urandom of={disk} bs=512 seek=9 count=1 oflag=direct"));
        assert!(std::panic::catch_unwind(check).is_err());
        session.logout();
    });
}
