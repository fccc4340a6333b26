//! Operating the daemon under real hosts.

use std::path::Path;
use std::time::{Duration, Instant};

use millrace_lab::{
    Daemon, Fio, Lio, LioStore, Login, Process, Signal, in_guest, node_guid, read, sh, sh_fails,
    wait_until, write,
};
use serde_json::{Value, json};

use crate::stock_initiator::{GUID, one_disk};

fn bytes_of(disk: &str) -> u64 {
    sh(format!("blockdev --getsize64 {disk}")).parse().unwrap()
}

/// Waits for three seconds in which `count` grows at `rate`, within 5%, and fails if it is passed.
#[track_caller]
fn settles_at(rate: f64, count: impl Fn() -> f64) {
    wait_until(&format!("a rate of {rate}"), || {
        let (start, before) = (Instant::now(), count());
        std::thread::sleep(Duration::from_secs(3));
        let measured = (count() - before) / start.elapsed().as_secs_f64();
        eprintln!("{measured:.1} a second, for a limit of {rate}");
        assert!(measured < rate * 1.5, "{measured} a second");
        (measured / rate - 1.0).abs() < 0.05
    });
}

/// The reads and writes that the kernel has completed on a disk.
fn completed(disk: &str) -> f64 {
    let counts = read(disk.replace("/dev", "/sys/block") + "/stat");
    counts.split_whitespace().step_by(4).take(2).map(|count| count.parse::<f64>().unwrap()).sum()
}

#[test]
fn live_changes_disturb_only_what_they_touch() {
    in_guest(|| {
        let mut daemon =
            Daemon::start(one_disk("kind = 'file'\npath = '$DIR/disk.img'\nsize = '320MiB'"));
        let id = |host: u64| format!("{host:016x}{}", node_guid());
        daemon.manage("srp export $DIR/ours.img --size 320M --to 192.0.2.1");
        let [stock, revoked] = [1, 2].map(|host| Login::new(5555, GUID).as_host(host).connect());
        // This kernel cannot resize a ublk device.
        sh("modprobe nbd");
        let mut attach = Process::spawn(format!(
            "millrace attach --nbd 'srp://192.0.2.1/{GUID}/1?initiator_id={}'",
            id(3)
        ));
        let disks = [(stock.disk(0), "disk0"), (attach.wait_for_line("/dev/nbd"), "ours")];
        let mut fio = Fio::verified("/run/disk0/data")
            .options("bs=4k iodepth=8 size=8m verify_backlog=64 time_based runtime=1h");
        for (disk, name) in &disks {
            sh(format!("mkfs.xfs -q {disk}; mkdir /run/{name}; mount {disk} /run/{name}"));
            fio = fio.job(format!("filename=/run/{name}/data stonewall=0"));
        }
        let mut load = fio.spawn();
        let mut flows = || disks.iter().for_each(|(disk, _)| load.wait_for_io(disk));
        flows();

        for (disk, name) in &disks {
            daemon.manage(format!("bdev grow {name} 400M"));
            if *name == "disk0" {
                wait_until("the unit attention", || {
                    sh("dmesg").contains("Capacity data has changed")
                });
                write(stock.lun_dir(0).join("rescan"), "1");
            }
            wait_until("the host to see the new size", || bytes_of(disk) == 400 << 20);
            assert!(sh(format!("xfs_growfs /run/{name}")).contains("to 102400"));
        }

        daemon.manage("bdev create extra --kind ram --size 8M");
        assert_eq!(daemon.manage("srp add-lun store extra --host 192.0.2.1"), "2");
        wait_until("the unit attention", || {
            sh("dmesg").contains("LUN assignments on this target have changed")
        });
        stock.scan();
        let extra = stock.disk(2);
        let mut reader = Process::spawn(format!(
            "bash -c 'while dd if={extra} of=/dev/null bs=64k iflag=direct; do :; done'"
        ));
        wait_until("the new LUN to be busy", || completed(&extra) > 100.0);
        daemon.manage("bdev delete extra --force");
        reader.wait();

        let hosts = || daemon.manage("host list");
        assert!([1, 2, 3].iter().all(|&host| hosts().contains(&id(host))));
        daemon.manage(format!("srp revoke store {}", id(2)));
        assert!(!hosts().contains(&id(2)));
        revoked.logout();
        assert!(Login::new(5555, GUID).as_host(2).try_connect().is_err());

        daemon.manage(format!("host limit {} --iops 200", id(1)));
        daemon.manage("bdev limit ours --bandwidth 400k");
        settles_at(200.0, || completed(&disks[0].0));
        settles_at(100.0, || completed(&disks[1].0));
        daemon.manage(format!("host forget {}", id(1)));
        daemon.manage("bdev limit ours --bandwidth 0");

        daemon.write_config("[[srp]\n");
        daemon.signal_and_wait_for_line(Signal::HUP, "the reload changed nothing");
        flows();
        load.stop();
        let log = daemon.log();
        let was_dropped = |line: &str| {
            line.contains("logged out") && (line.contains(&id(1)) || line.contains(&id(3)))
        };
        assert!(!log.lines().any(was_dropped), "{log}");
        sh("umount /run/disk0 /run/ours");
        attach.stop();
        daemon.stop();
    });
}

#[test]
fn a_disk_moved_from_lio_is_the_same_disk() {
    in_guest(|| {
        // targetctl insists on this folder, which cannot be set once there is a store.
        sh("modprobe target_core_mod; mkdir -p /etc/rtslib-fb-target
            echo /etc/rtslib-fb-target >/sys/kernel/config/target/dbroot");
        sh("truncate -s 16M /run/moved.img");
        let lio = Lio::start(5555, LioStore::File(Path::new("/run/moved.img")));
        let (login, guid) = (lio.login(), lio.guid());
        let facts = |disk: &str| {
            sh(format!(
                "sg_inq --export --page=di {disk} | grep LUN_NAA; sg_vpd --page=sn {disk} | tail -n 1
                blockdev --getss --getsize64 {disk}; dd if={disk} bs=1M count=1 iflag=direct | md5sum"
            ))
        };
        let session = login.connect();
        sh(format!("dd if=/dev/urandom of={} bs=1M count=1 oflag=direct", session.disk(0)));
        let before = facts(&session.disk(0));
        session.logout();
        assert!(sh("millrace doctor").contains("modprobe -r ib_srpt"));

        sh(
            "targetctl save /run/saveconfig.json; targetctl clear; rmdir /sys/kernel/config/target/srpt; modprobe -r ib_srpt",
        );
        let mut daemon = Daemon::start(sh(format!(
            "millrace config import /run/saveconfig.json --listen 192.0.2.1:5555 --guid {guid}"
        )));
        assert_eq!(facts(&login.connect().disk(0)), before);
        assert!(login.as_host(1).try_connect().is_err());

        let refusal = sh_fails(format!(
            "sed /rpc_socket/d {} | millrace doctor --config /dev/stdin",
            daemon.config_path().display()
        ));
        assert!(
            refusal.contains("rxe0/1 (Roce) is up") && refusal.contains("the port is in use"),
            "{refusal}"
        );
        daemon.stop();
    });
}

#[test]
fn host_devices_remote_luns_and_exports_are_managed_live() {
    in_guest(|| {
        sh("modprobe -a ublk_drv nbd rpcrdma nfsv3");
        let mut remote = Daemon::start(one_disk("kind = 'ram'\nsize = '8MiB'"));
        let mut daemon = Daemon::start("");
        daemon.call(
            "bdev_srp_create",
            json!({ "name": "far", "urls": [format!("srp://192.0.2.1/{GUID}/0")] }),
        );
        assert_eq!(daemon.call("nbd_start_disk", json!({ "bdev_name": "far" })), "/dev/nbd0");
        sh("dd if=/bin/bash of=/dev/nbd0 bs=64k count=4 oflag=direct");
        sh(format!("cmp -n 256k /bin/bash {}", Login::new(5555, GUID).connect().disk(0)));
        daemon.call("bdev_srp_delete", json!({ "name": "far" }));
        assert_eq!(daemon.call("nbd_get_disks", json!({})), json!([]));
        remote.stop();

        daemon.manage("bdev create near $DIR/near.img --size 320M");
        daemon.call("ublk_create_target", json!({}));
        daemon.call("ublk_start_disk", json!({ "bdev_name": "near", "ublk_id": 3 }));
        assert_eq!(daemon.call("ublk_get_disks", json!({}))[0]["ublk_device"], "/dev/ublkb3");
        sh("mkfs.xfs -q /dev/ublkb3; mount /dev/ublkb3 /mnt; cp /bin/bash /mnt; sync");
        assert!(daemon.manage_fails("bdev delete near --force").contains("is mounted"));
        daemon.kill();
        daemon.restart();
        sh("echo 3 >/proc/sys/vm/drop_caches; cmp /bin/bash /mnt/bash; umount /mnt");
        daemon.call("ublk_stop_disk", json!({ "ublk_id": 3 }));

        sh(
            "mkdir /run/data /run/small; mount -t tmpfs tmpfs /run/data; truncate -s 1G /run/data/file",
        );
        daemon.manage("host name client 192.0.2.1");
        let printed = daemon.manage("nfs export /run/data --to 192.0.2.1 --listen rdma://192.0.2.1 --listen tcp://192.0.2.1");
        assert!(printed.starts_with("mount "), "{printed}");
        sh(
            "mount -t nfs -o vers=3,proto=rdma,port=20049,mountport=2049,mountproto=tcp,nolock 192.0.2.1:/run/data /mnt",
        );
        daemon.manage("nfs limit /run/data --iops 40");
        let reader = Process::spawn("dd if=/mnt/file of=/dev/null bs=4k iflag=direct");
        let reads = || {
            read(format!("/proc/{}/io", reader.pid()))
                .lines()
                .find_map(|it| it.strip_prefix("syscr: ")?.parse().ok())
                .unwrap()
        };
        settles_at(40.0, reads);
        daemon.manage("host limit client --read-bandwidth 80k");
        settles_at(20.0, reads);
        let host: Value =
            daemon.call("get_status", json!({ "interval_ms": 500 }))["hosts"][0].take();
        assert_eq!(
            [&host["name"], &host["protocol"], &host["uses"][0]],
            ["client", "nfs", "/run/data"]
        );
        assert!(host["activity"]["latency_ns"]["p99"].is_u64(), "{host}");
        drop(reader);
        sh("umount /mnt");
        daemon.manage("nfs unexport /run/data");
        daemon.stop();

        // The configuration file's own disk is full.
        sh(format!(
            "mount -t tmpfs -o size=8k tmpfs /run/small; cd {}; mv millrace.toml /run/small; ln -s /run/small/millrace.toml .",
            daemon.dir().display()
        ));
        daemon.restart();
        daemon.manage("host forget client");
        sh_fails("cat /dev/zero >/run/small/filler");
        let before = (read("/run/small/millrace.toml"), daemon.manage("config show"));
        assert!(
            daemon.manage_fails("bdev create new $DIR/new.img --size 1M").contains("No space left")
        );
        assert_eq!((read("/run/small/millrace.toml"), daemon.manage("config show")), before);
        assert!(!before.0.contains("client") && !daemon.dir().join("new.img").exists());
        daemon.stop();
    });
}
