//! A vhost-user drive as a LUN, with QEMU's storage daemon as its back end.

use std::os::unix::net::UnixListener;

use millrace_bdev::Stability;
use millrace_lab::*;
use millrace_reactor::block_on;
use millrace_scsi::{SenseKey, cdb};
use serde_json::json;

const SIZE: u64 = 32 << 20;

fn serve(drive: &StorageDaemon, more_keys: &str) -> (Daemon, String) {
    let daemon = Daemon::start(format!(
        "[daemon]\ncores = [0, 1]\n{}{more_keys}
        [[bdev]]
        name = 'ram'
        kind = 'ram'
        size = '8MiB'
        [[srp]]
        name = 'store'
        listen = ['shm:$DIR/srp.sock']
        luns = {{ 0 = 'disk', 1 = 'ram' }}",
        drive.bdev()
    ));
    let url = format!("shm:{}/srp.sock?lun=", daemon.dir().display());
    (daemon, url)
}

/// QEMU keeps a qcow2 image's new mappings in memory, unless its cache has been turned off.
#[test]
fn verified_fio_rides_through_kills_of_the_back_end() {
    let mut drive = StorageDaemon::start("qcow2", SIZE, "");
    let (mut daemon, url) = serve(&drive, "");
    let describe =
        |daemon: &Daemon| daemon.call("bdev_get_bdevs", json!({ "name": "disk" }))[0].take();
    let before = describe(&daemon);
    let fio = Fio::background_load_on(&[&format!("{url}0")], 32);
    for _ in 0..3 {
        daemon.wait_for_writes();
        drive.restart("");
    }
    daemon.wait_for_writes();
    fio.stop();
    assert_eq!(describe(&daemon)["driver_specific"]["virtio"]["copied_bytes"], 0);

    daemon.stop();
    daemon.restart();
    assert_eq!(describe(&daemon)["uuid"], before["uuid"]);
    sh(format!(
        "millrace bench '{url}0' --rw randrw --bs 2m --iodepth 16 --numjobs 2 --runtime 300ms --verify --overwrite"
    ));
    daemon.stop();
}

#[test]
fn a_hung_back_end_fails_only_its_own_commands_and_no_old_write_lands_on_a_newer() {
    let mut drive = StorageDaemon::start("qcow2", SIZE, "");
    let (mut daemon, url) = serve(&drive, "timeout_seconds = 3");
    block_on(async {
        let host = ScsiHost::connect(&daemon.dir().join("srp.sock"), 1).await;
        let write = async |byte| host.run(&cdb::write(0, 1, Stability::Cached), &[byte; 512]).await;
        drive.process.signal(Signal::STOP);
        wait_until("it to stop", || {
            read(format!("/proc/{}/stat", drive.process.pid())).contains(") T ")
        });
        for byte in [1, 2] {
            assert_eq!(write(byte).await.sense.map(|sense| sense.key), Some(SenseKey::NOT_READY));
        }
        sh(format!("millrace bench '{url}1' --rw randrw --runtime 100ms --verify --overwrite"));
        drive.process.signal(Signal::CONT);
        rig::eventually("the drive", async || write(3).await.status == 0).await;
        // No flush has been sent.
        drive.restart("");
        assert_eq!(host.run(&cdb::read(0, 1), &[]).await.data[..512], [3; 512]);
    });
    daemon.stop();
}

#[test]
fn a_drive_that_is_missing_at_the_start_is_served_when_it_comes_and_other_luns_meanwhile() {
    let mut drive = StorageDaemon::start("raw", SIZE, "");
    drive.process.kill();
    let (mut daemon, url) = serve(&drive, "");
    let bench = |lun| {
        try_sh(format!(
            "millrace bench '{url}{lun}' --rw randrw --runtime 100ms --verify --overwrite"
        ))
    };
    let (socket, said) = (drive.socket(), daemon.wait_for_line("bdev disk is not served yet"));
    for text in [said, daemon.manage("status")] {
        assert!(text.contains(socket.to_str().unwrap()), "{text}");
    }
    assert_eq!([0, 1].map(|lun| bench(lun).code == Some(0)), [false, true]);
    daemon.manage("srp remove-lun store 0");
    daemon.manage("bdev create slow --kind delay --base disk");
    daemon.manage("srp add-lun store slow --lun 0");
    assert_eq!(daemon.status()["absent_bdevs"][1]["why"], "it stands on disk");

    drive.restart("");
    daemon.wait_for_line("bdev slow is served now");
    assert_eq!((bench(0).code, &daemon.status()["absent_bdevs"]), (Some(0), &json!([])));
    daemon.stop();
}

#[test]
fn a_bad_socket_is_named_and_spdks_methods_work() {
    let (first, mut second) =
        (StorageDaemon::start("raw", SIZE, ""), StorageDaemon::start("raw", SIZE, ""));
    let (mut daemon, url) = serve(&first, "");
    let attach =
        |socket| json!({ "name": "new", "trtype": "user", "traddr": socket, "dev_type": "blk" });
    let _silent = UnixListener::bind(daemon.dir().join("silent")).unwrap();
    second.restart(",num-queues=1");
    for (socket, cause) in [
        (daemon.dir().join("missing"), "No such file"),
        (daemon.dir().join("silent"), "does not answer"),
        (second.socket(), "num-queues=2"),
    ] {
        let refusal = daemon.refusal("bdev_virtio_attach_controller", attach(socket.clone()));
        assert!(refusal.contains(cause) && refusal.contains(socket.to_str().unwrap()), "{refusal}");
    }
    sh(format!("millrace bench '{url}0' --rw randrw --runtime 100ms --verify --overwrite"));

    second.restart("");
    for _ in 0..2 {
        assert_eq!(
            daemon.call("bdev_virtio_attach_controller", attach(second.socket())),
            json!(["new"])
        );
        assert!(read(daemon.config_path()).contains(second.socket().to_str().unwrap()));
        daemon.call("bdev_virtio_detach_controller", json!({ "name": "new" }));
    }
    daemon.stop();
}
