//! RBD images on a real cluster, through one gateway and through two.

use std::time::{Duration, Instant};

use millrace_bdev::Stability;
use millrace_lab::*;
use millrace_reactor::{block_on, oneshot, spawn};
use millrace_scsi::{Code, SenseKey, cdb, reply};
use serde_json::json;

/// Ceph's defaults, which have the exclusive lock, and what suits several gateways.
const FEATURES: [&str; 2] = ["--image-feature layering", ""];

fn gateway(ceph: &Ceph, image: &str, more_keys: &str) -> Daemon {
    let target = "[[srp]]\nname = 'store'\nlisten = ['shm:$DIR/srp.sock']\nluns = { 0 = 'disk' }";
    Daemon::start(format!("{}{more_keys}\n{target}", ceph.bdev(image)))
}

/// A new image of 32 MiB, and two gateways.
fn pair(ceph: &Ceph, features: &str) -> [Daemon; 2] {
    let image = format!("image{}", features.len());
    ceph.run(format!("rbd create --size 32M {features} {image}"));
    [(); 2].map(|()| gateway(ceph, &image, ""))
}

fn url(gateway: &Daemon) -> String {
    format!("shm:{}/srp.sock", gateway.dir().display())
}

async fn host(gateway: &Daemon) -> ScsiHost {
    ScsiHost::connect(&gateway.dir().join("srp.sock"), 1).await
}

fn write_page(page: u64) -> impl std::ops::Deref<Target = [u8]> {
    cdb::write(page * 8, 8, Stability::Cached).to_vec()
}

fn compare_and_write(lba: u8) -> [u8; 16] {
    [0x89, 0, 0, 0, 0, 0, 0, 0, 0, lba, 0, 0, 0, 1, 0, 0]
}

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn verified_fio_rides_through_a_kill_of_the_osd() {
    let mut ceph = Ceph::start("bluestore");
    ceph.run("rbd create --size 32M image");
    let mut daemon = gateway(&ceph, "image", "");
    let fio = Fio::background_load_on(&[&url(&daemon)], 32);
    daemon.wait_for_writes();
    ceph.osd.kill();
    ceph.restart_osd();
    daemon.wait_for_writes();
    fio.stop();
    daemon.stop();
    assert_eq!(ceph.run("rbd status image"), "Watchers: none");
}

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn verified_fio_on_two_paths_rides_through_a_killed_and_a_stopped_gateway() {
    let ceph = Ceph::start("memstore");
    for features in FEATURES {
        let [mut first, mut second] = pair(&ceph, features);
        let fio = Fio::background_load_on(&[&url(&first), &url(&second)], 32);
        first.wait_for_writes();
        first.kill();
        second.wait_for_writes();
        first.restart();
        first.wait_for_writes();
        first.signal(Signal::STOP);
        second.wait_for_writes();
        first.signal(Signal::CONT);
        first.wait_for_line("joined anew");
        first.wait_for_writes();
        fio.stop();
        first.stop();
        assert_eq!(second.stop().matches("blocklisted").count(), 2);
    }
}

/// The host fails over as Linux's multipath does, with no reset, and leaves its old login open.
#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn a_stalled_gateways_old_writes_never_land() {
    const PAGES: u64 = 64;
    let ceph = Ceph::start("memstore");
    for features in FEATURES {
        let [mut first, second] = pair(&ceph, features);
        block_on(async {
            let (old, new) = (host(&first).await, host(&second).await);
            assert_eq!(old.run(&write_page(0), &[1; 4096]).await.status, 0);
            // Half are somewhere in the gateway when it stops, and half are unread.
            for page in 0..PAGES {
                old.send(&write_page(page), &[1; 4096]).await;
                if page == PAGES / 2 {
                    assert_eq!(old.answer().await.unwrap().status, 0);
                    first.signal(Signal::STOP);
                }
            }
            millrace_reactor::sleep(Duration::from_secs(3)).await;
            for page in 0..PAGES {
                assert_eq!(new.run(&write_page(page), &[2; 4096]).await.status, 0);
            }
            first.signal(Signal::CONT);
            while old.answer().await.is_some() {}
            assert!(!old.is_connected());
            for host in [new, host(&first).await] {
                for page in 0..PAGES {
                    assert_eq!(
                        host.run(&cdb::read(page * 8, 8), &[]).await.data,
                        [2; 4096],
                        "page {page}"
                    );
                }
            }
        });
    }
}

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn a_reset_through_one_gateway_outlasts_the_writes_in_the_other() {
    let ceph = Ceph::start("memstore");
    let [first, second] = pair(&ceph, FEATURES[0]);
    let limits = json!({ "iops": 4 });
    assert!(
        first
            .refusal("bdev_set_limits", json!({ "name": "disk", "limits": limits }))
            .contains("rbd_qos")
    );
    first.call("host_set", json!({ "name": "slow", "match": ["01".repeat(16)], "limits": limits }));
    block_on(async {
        let (old, new) = (host(&first).await, host(&second).await);
        for page in 0..16 {
            old.send(&write_page(page), &[1; 4096]).await;
        }
        assert_eq!(old.answer().await.unwrap().status, 0);
        assert_eq!(new.reset().await.status, 0);
        for page in 0..16 {
            assert_eq!(new.run(&write_page(page), &[2; 4096]).await.status, 0);
        }
        for _ in 1..16 {
            old.answer().await.unwrap();
        }
        for page in 0..16 {
            assert_eq!(new.run(&cdb::read(page * 8, 8), &[]).await.data, [2; 4096], "page {page}");
        }
        old.send(&cdb::test_unit_ready(), &[]).await;
        assert_eq!(old.answer().await.unwrap().sense.unwrap().code, Code::LUN_RESET);
    });
}

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn two_gateways_are_one_disk() {
    const INCREMENTS: u64 = 200;
    let ceph = Ceph::start("memstore");
    let gateways = pair(&ceph, FEATURES[0]);
    block_on(async {
        let hosts = [host(&gateways[0]).await, host(&gateways[1]).await];
        let mut pages = Vec::new();
        for host in &hosts {
            pages.push(host.run(&cdb::inquiry(Some(0x83), 255), &[]).await.data);
            for refused in [&[0x16, 0, 0, 0, 0, 0][..], &[0x5e, 0, 0, 0, 0, 0, 0, 0, 255, 0]] {
                assert_eq!(
                    host.run(refused, &[]).await.sense.unwrap().code,
                    Code::INVALID_OPERATION_CODE
                );
            }
        }
        assert_eq!(
            reply::unit_designator(&pages[0]).unwrap(),
            reply::unit_designator(&pages[1]).unwrap()
        );
        for port_designator in [[0x41, 0x94, 0, 4], [0x41, 0x92, 0, 16]] {
            let value = |page: &[u8]| {
                let at = page.windows(4).position(|header| header == port_designator).unwrap();
                page[at + 4..][..port_designator[3].into()].to_vec()
            };
            assert_ne!(value(&pages[0]), value(&pages[1]));
        }

        let mut wrong = [0; 1024];
        wrong[77] = 1;
        let sense = hosts[0].run(&compare_and_write(9), &wrong).await.sense.unwrap();
        assert_eq!((sense.key, sense.information), (SenseKey::MISCOMPARE, Some(77)));
        gateways[0].call("bdev_rbd_resize", json!({ "name": "disk", "new_size": 48 }));
        for host in &hosts {
            rig::eventually("the new size", async || {
                let answer = host.run(&cdb::read_capacity(), &[]).await;
                reply::Capacity::parse(&answer.data).unwrap().blocks == (48 << 20) / 512
            })
            .await;
        }

        let count = |block: &[u8]| u64::from_le_bytes(*block.first_chunk().unwrap());
        let race = hosts.map(|host| {
            let (sender, outcome) = oneshot::channel();
            spawn(async move {
                let (mut won, mut lost) = (0, 0);
                while won < INCREMENTS {
                    let mut both = host.run(&cdb::read(9, 1), &[]).await.data[..512].repeat(2);
                    let next = count(&both) + 1;
                    both[512..520].copy_from_slice(&next.to_le_bytes());
                    match host.run(&compare_and_write(9), &both).await.sense.map(|sense| sense.key)
                    {
                        None => won += 1,
                        Some(SenseKey::MISCOMPARE) => lost += 1,
                        other => panic!("{other:?}"),
                    }
                }
                sender.send((host, lost));
            });
            outcome
        });
        let [first, second] = race;
        let ((host, lost), (_, also_lost)) = (first.await.unwrap(), second.await.unwrap());
        assert_eq!(count(&host.run(&cdb::read(9, 1), &[]).await.data), 2 * INCREMENTS);
        assert!(lost + also_lost > 0, "they never raced");
    });
}

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn what_is_missing_is_named_and_a_hung_cluster_fails_only_its_own_commands() {
    let mut ceph = Ceph::start("memstore");
    for command in [
        "create --size 8M image",
        "create --size 8M cached",
        "config image set cached rbd_cache true",
    ] {
        ceph.run(format!("rbd {command}"));
    }
    let mut daemon = gateway(&ceph, "image", "timeout_seconds = 2");
    let (key, false_key) =
        (ceph.run("ceph auth get-key client.gateway"), sh("ceph-authtool --gen-print-key"));
    let keyring = |name: &str, key: &str| {
        let path = daemon.dir().join(name);
        write(&path, format!("[client.gateway]\nkey = {key}\n"));
        json!({ "keyring": path })
    };
    let mut said = String::new();
    for (field, value, cause) in [
        ("image", json!("pond/image"), "there is no pool pond"),
        ("image", json!("rbd/absent"), "there is no image absent"),
        ("image", json!("rbd/cached"), "sets rbd_cache"),
        ("image", json!("rbd/image"), "bdev disk is this image already"),
        ("ceph_conf", json!("/nowhere/ceph.conf"), "cannot read /nowhere/ceph.conf"),
        ("ceph_user", json!("nobody"), "client.nobody"),
        ("ceph_options", json!({ "keyring": "/nowhere/keyring" }), "/nowhere/keyring"),
        ("ceph_options", keyring("false", &false_key), "refuses the key of client.gateway"),
        ("ceph_options", keyring("damaged", &format!("!{key}")), "damaged"),
        ("ceph_options", json!({ "key": key }), "put it in a file"),
        ("ceph_options", json!({ "no_such": "1" }), "no option no_such"),
    ] {
        let mut bdev = json!({ "name": "new", "kind": "rbd", "image": "rbd/image", "ceph_user": "gateway", "ceph_conf": ceph.conf() });
        bdev[field] = value;
        let refusal = daemon.refusal("bdev_create", bdev);
        assert!(refusal.contains(cause), "{refusal}");
        said += &refusal;
    }
    ceph.run("rbd create --size 8M other");
    let config = json!({ "mon_host": ceph.run("ceph-conf mon_host"), "keyring": ceph.run("ceph-conf keyring") });
    let other = json!({ "pool_name": "rbd", "rbd_name": "other", "block_size": 4096, "user_id": "gateway", "config": config });
    assert_eq!(daemon.call("bdev_rbd_create", other), "Ceph0");
    said += &["config_get", "bdev_get_bdevs"]
        .map(|method| daemon.call(method, json!({})).to_string())
        .concat();
    daemon.call("bdev_rbd_delete", json!({ "name": "Ceph0" }));

    daemon.manage("bdev create ram --kind ram --size 8M");
    daemon.manage("srp add-lun store ram");
    block_on(async {
        let host = host(&daemon).await;
        assert_eq!(host.run(&write_page(0), &[1; 4096]).await.status, 0);
        ceph.osd.signal(Signal::STOP);
        let since = Instant::now();
        while host.run(&cdb::read(0, 8), &[]).await.status == 0 {
            assert!(since.elapsed() < Duration::from_secs(60), "the OSD has not stopped");
        }
        assert_eq!(
            host.run(&write_page(0), &[2; 4096]).await.sense.unwrap().key,
            SenseKey::NOT_READY
        );
        sh(format!(
            "millrace bench '{}?lun=1' --rw randrw --runtime 100ms --verify --overwrite",
            url(&daemon)
        ));
        ceph.osd.signal(Signal::CONT);
        rig::eventually("the cluster", async || {
            host.run(&write_page(0), &[3; 4096]).await.status == 0
        })
        .await;
    });
    said += &daemon.stop();

    ceph.run("rbd rename image away");
    daemon.restart();
    said += &daemon.wait_for_line("there is no image image");
    sh(format!("millrace bench '{}?lun=1' --runtime 100ms", url(&daemon)));
    ceph.run("rbd rename away image");
    daemon.wait_for_line("bdev disk is served now");
    said += &daemon.stop();
    assert!(!said.contains(&key) && !said.contains(&false_key), "{said}");
}
