//! A daemon on a machine of its own, whose power is cut.

use std::thread;
use std::time::Duration;

use super::clients::{Clients, STORE, Way, config};
use super::{Witness, step};
use crate::{FIRST_ADDRESS, SECOND_ADDRESS, SecondGuest};

/// The guest's page cache, under a loop device, plays each disk's volatile cache. Each client has
/// a disk of its own, so that no other's flush can make up for a missing one.
const DISKS: &str = "modprobe -a virtio_blk loop xfs ext4
    losetup /dev/loop0 /dev/vda; losetup /dev/loop1 /dev/vdb; losetup /dev/loop2 /dev/vdc";

fn start_daemon(second: &SecondGuest) {
    let paths = format!("[daemon]\nstate_dir = '{STORE}/nfs/state'");
    let config = config("0.0.0.0").replace("[daemon]", &paths);
    second.sh(format!(
        "mkdir -p {STORE}/{{stock,ours,nfs}}; mount -t xfs /dev/loop0 {STORE}/stock
        mount -t ext4 /dev/loop1 {STORE}/ours; mount -t xfs /dev/loop2 {STORE}/nfs
        echo \"{config}\" >/run/millrace.toml
        millrace serve --config /run/millrace.toml &>$LAB_OUT/daemon.log &
        until grep -q 'is ready' $LAB_OUT/daemon.log; do
          kill -0 $! || {{ cat $LAB_OUT/daemon.log; exit 1; }}; sleep 0.1
        done"
    ));
}

/// Nothing that was flushed or committed is lost, and no client but ours may see an error: one
/// failed flush for each cut. First its device goes, which the clients here outlast with theirs.
pub fn cut_the_power(second: &SecondGuest, rounds: u32) {
    second.sh(format!(
        "{DISKS}; mkfs.xfs -q /dev/loop0; mkfs.ext4 -q /dev/loop1; mkfs.xfs -q /dev/loop2"
    ));
    start_daemon(second);
    let way = Way { from_device: "rxe1", from: FIRST_ADDRESS, to: SECOND_ADDRESS };
    let mut clients = Clients::connect(&way, "");
    clients.start();
    step("the daemon's device removed", || {
        second.sh("timeout 60 rdma link delete rxe1; rdma link add rxe1 type rxe netdev eth0");
        clients.witnesses.iter().for_each(Witness::prod);
        clients.wait_for_io();
    });
    for round in 1..=rounds {
        step(&format!("power cut {round}"), || {
            thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
            second.cut_power();
            clients.witnesses.iter().for_each(Witness::prod);
            second.sh(DISKS);
            clients.witnesses.iter().for_each(Witness::note_power_cut);
            start_daemon(second);
            clients.wait_for_io();
        });
    }
    let lost: u64 = clients.witnesses.iter().map(Witness::unflushed_sectors_lost).sum();
    println!("{lost} reads of sectors found that an unflushed write was gone");
    assert!(lost > 0, "no unflushed write was lost, so the cuts have shown nothing");
    clients.finish();
}
