//! A vhost-user drive over RDMA, to the stock initiator.

use millrace_lab::*;
use serde_json::json;

#[test]
fn a_vhost_user_drive_is_read_and_written_in_place() {
    in_guest(|| {
        let mut drive = StorageDaemon::start("raw", 32 << 20, "");
        let mut daemon = Daemon::start(format!(
            "{}[[srp]]
            name = 'store'
            guid = '0002c90300a1b2c3'
            listen = ['{ADDRESS}:5555']
            luns = {{ 0 = 'disk' }}
            allow = ['{ADDRESS}']",
            drive.bdev()
        ));
        let session = Login::new(5555, "0002c90300a1b2c3").connect();
        let disk = session.disk(0);
        let mut fio = Fio::background_load(&disk, 8);
        drive.restart("");
        fio.wait_for_io(&disk);
        fio.stop();

        let copied = || {
            daemon.call("bdev_get_bdevs", json!({}))[0]["driver_specific"]["virtio"]["copied_bytes"]
                .take()
        };
        // The first buffer of each size is copied, while its key is being looked up.
        wait_until("a round with no copy", || {
            let before = copied();
            sh(format!(
                "head -c 2M /dev/urandom >/run/data; dd if=/run/data of={disk} bs=256k oflag=direct
                dd if={disk} bs=256k count=8 iflag=direct | cmp - /run/data"
            ));
            copied() == before
        });
        session.logout();
        daemon.stop();
    });
}
