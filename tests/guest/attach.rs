//! `attach`, `detach` and the fio engine over RDMA, against our target and LIO.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use millrace_lab::*;

const URL: &str = "srp://192.0.2.1:5556/0002c90300a1b2c3/0";

fn config(file: &str) -> String {
    format!(
        r#"
        [[bdev]]
        name = "disk"
        kind = "file"
        path = "$DIR/{file}"
        size = "320MiB"

        [[srp]]
        name = "store"
        guid = "0002c90300a1b2c3"
        listen = ["192.0.2.1:5556"]
        luns = {{ 0 = "disk" }}
        allow = ["192.0.2.1"]
        "#
    )
}

fn attach(arguments: &str) -> (Process, String) {
    let mut process = Process::spawn(format!("millrace attach {arguments}"));
    let device = process.wait_for_line("/dev/");
    assert!(device.starts_with("/dev/"), "{device}");
    (process, device)
}

fn detach(mut process: Process, device: &str) {
    sh(format!("millrace detach {device}"));
    assert!(process.wait().success());
}

/// Leaves it mounted on /mnt.
fn xfs_passes_verified_fio(device: &str) {
    // The log is zeroed with write-zeroes, and the rest is discarded.
    sh(format!("mkfs.xfs -qf {device} && mount {device} /mnt"));
    Fio::verified("/mnt/file")
        .job("bs=4k iodepth=32 size=2m fsync=100")
        .job("bsrange=512-2m iodepth=4 size=8m sync=1")
        .run();
    assert!(sh_fails(format!("millrace detach {device}")).contains("is mounted"));
}

fn the_engine_passes_verified_fio(url: &str) {
    Fio::verified(url)
        .options(format!("ioengine=external:{}", fio_engine().display()))
        .job("bsrange=512-1m iodepth=16 size=8m end_fsync=1")
        .run();
}

fn recovers_under_load(mut process: Process, device: &str) -> Process {
    let job = "bs=4k iodepth=256 size=2m verify_backlog=64 time_based runtime=1h";
    let mut load = Fio::verified("/mnt/file").job(job).spawn();
    for end in [Process::kill, |process: &mut Process| drop(process.stop())] {
        load.wait_for_io(device);
        end(&mut process);
        let again;
        (process, again) = attach(URL);
        assert_eq!(again, device);
    }
    load.wait_for_io(device);
    load.stop();
    process
}

fn with_ublk(daemon: &mut Daemon) {
    assert!(sh_fails(format!("millrace attach {URL}")).contains("modprobe ublk_drv"));
    sh("modprobe ublk_drv");
    let (process, device) = attach(&format!("{URL} --queues 2"));
    assert_eq!(
        sh("cd /sys/block/ublkb0; ls mq; cat queue/{write_cache,fua}"),
        "0\n1\nwrite back\n1"
    );
    // PF_MEMALLOC_NOIO, in the flags of every thread but io_uring's own.
    let flags =
        sh(format!("cat /proc/{}/task/*/stat | grep -v iou- | cut -d' ' -f9", process.pid()));
    assert!(flags.lines().all(|flags| flags.parse::<u32>().unwrap() & 0x8_0000 != 0), "{flags}");
    assert!(sh_fails(format!("millrace attach {URL}")).contains("already attached as /dev/ublkb0"));
    xfs_passes_verified_fio(&device);
    let mut process = recovers_under_load(process, &device);

    let sum = sh("md5sum /mnt/file");
    process.kill();
    let mut serve = |file| {
        daemon.stop();
        daemon.write_config(config(file));
        daemon.restart();
    };
    serve("other.img");
    assert!(sh_fails(format!("millrace attach {URL}")).contains("a different one is there now"));
    serve("disk.img");
    let (process, _) = attach(URL);
    assert_eq!(
        sh(format!("umount /mnt && mount {device} /mnt && md5sum /mnt/file && umount /mnt")),
        sum
    );

    let used = || daemon.dir().join("disk.img").metadata().unwrap().blocks();
    assert!(used() > 0);
    sh(format!("blkdiscard -f {device}"));
    assert_eq!(used(), 0);
    detach(process, &device);

    attach(URL).0.kill();
    sh(format!("millrace detach {device}"));
    attach(URL).0.stop();
    assert_eq!(fs::read_dir("/sys/class/ublk-char").unwrap().count(), 0);
}

fn with_nbd(daemon: &mut Daemon) {
    assert!(sh_fails(format!("millrace attach --nbd {URL}")).contains("modprobe nbd"));
    sh("modprobe nbd nbds_max=2");
    let (mut process, device) = attach(&format!("--nbd {URL}"));
    write("/sys/block/nbd0/queue/max_sectors_kb", "8192");
    xfs_passes_verified_fio(&device);
    sh("head -c 8M /dev/urandom >/run/noise && cp /run/noise /mnt/");
    process.signal_and_wait_for_line(Signal::TERM, "as soon as it is unmounted");
    sh("umount /mnt");
    assert!(process.wait().success());

    let (process, device) = attach(&format!("--nbd {URL}"));
    sh(format!("mount {device} /mnt && cmp /run/noise /mnt/noise && umount /mnt"));
    daemon.write_config(config("disk.img").replace("320MiB", "384MiB"));
    daemon.signal_and_wait_for_line(Signal::HUP, "reloaded");
    wait_until("the device to grow", || {
        let read = format!("dd if={device} of=/dev/null count=1 iflag=direct");
        sh(format!("{read}; blockdev --getsize64 {device}")) == (384 << 20).to_string()
    });
    detach(process, &device);
    assert_eq!(read("/sys/block/nbd0/size"), "0");
    assert!(sh_fails("millrace detach /dev/nbd0").contains("not a device that millrace attached"));
}

/// The device has no cache to flush, so its writes must stay stable when the target gets one.
fn with_a_cache_turned_on_later() {
    let store = sh("truncate -s 320M /run/store; modprobe loop; losetup -f --show /run/store");
    let mut daemon = Daemon::start(config("disk.img").replace("$DIR/disk.img", &store));
    let admin = Login::new(5556, "0002c90300a1b2c3").connect().disk(0);
    let set_cache = |bit| sh(format!("sg_wr_mode -p 8 -c 8,12,{bit} -m 0,0,4 {admin}"));
    set_cache(0);
    let (process, device) = attach(URL);
    assert_eq!(read(format!("/sys/block/{}/queue/write_cache", &device[5..])), "write through");
    set_cache(4);
    let flushes = || {
        let counts = read(format!("/sys/block/{}/stat", &store[5..]));
        counts.split_whitespace().nth(15).unwrap().parse::<u32>().unwrap()
    };
    let before = flushes();
    sh(format!("dd if=/dev/urandom of={device} bs=4k count=8 oflag=direct"));
    assert!(flushes() >= before + 8);
    detach(process, &device);
    daemon.stop();
}

fn against_lio() {
    const ID: &str = "000000000000000100000000000000aa";
    sh("truncate -s 320M /run/lio.img");
    let lio = Lio::start(5555, LioStore::File(Path::new("/run/lio.img")));
    lio.allow(ID);
    let url = format!("srp://{ADDRESS}:5555/{}/0?initiator_id={ID}", lio.guid());
    let (process, device) = attach(&format!("'{url}'"));
    xfs_passes_verified_fio(&device);
    sh("umount /mnt");
    detach(process, &device);
    the_engine_passes_verified_fio(&url);
}

#[test]
fn attached_devices_carry_a_file_system() {
    in_guest(|| {
        let mut daemon = Daemon::start(config("disk.img"));
        with_ublk(&mut daemon);
        with_nbd(&mut daemon);
        the_engine_passes_verified_fio(URL);
        daemon.stop();
        against_lio();
        with_a_cache_turned_on_later();
    });
}
