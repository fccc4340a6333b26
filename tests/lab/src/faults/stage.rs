//! A daemon and its clients in one guest, and what can be done to them there.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use super::clients::{Clients, GUID, OUR_LUN, RAM_LUN, STORE, Way, config};
use super::{Stable, Witness};
use crate::{Daemon, Process, rdma_device, sh, try_sh, wait_for, wait_until};

const DMSETUP: &str = "DM_DISABLE_UDEV=1 dmsetup";
const WORKING: &str = "0 65536 linear /dev/loop0 0";
/// Spares the inode table: with no journal, ext4 warns if an inode changes as its write fails.
const FAILING: &str = "0 512 linear /dev/loop0 0\n512 65024 error";

pub struct Stage {
    pub daemon: Daemon,
    pub clients: Clients,
}

fn add_device(device: &str) {
    sh(format!("rdma link add {device} type {} netdev lab0", &device[..3]));
}

fn switch_store_to(table: &str) {
    sh(format!("{DMSETUP} load store <<<'{table}'; {DMSETUP} resume --nolockfs store"));
}

impl Stage {
    /// The store is a file system that carries on after its disk has failed.
    fn serve(address: &str) -> Daemon {
        sh(format!(
            "modprobe -a loop ext4 dm_mod; truncate -s 32m /run/store.img
            losetup /dev/loop0 /run/store.img; mkfs.ext4 -q -b 4096 -N 64 -m 0 -O ^has_journal /dev/loop0
            {DMSETUP} create store --table '{WORKING}'; mkdir {STORE}
            mount -o errors=continue /dev/mapper/store {STORE}; mkdir {STORE}/{{stock,ours,nfs}}"
        ));
        Daemon::start(config(address).replace("[daemon]", "[daemon]\ncores = [0, 1]"))
    }

    pub fn set_up() -> Self {
        Self::set_up_along(&Way::within_the_guest())
    }

    pub fn set_up_along(way: &Way) -> Self {
        let (daemon, mut clients) = (Self::serve(way.to), Clients::connect(way, ""));
        clients.start();
        Self { daemon, clients }
    }

    /// The daemon starts before its RDMA device is there, and the clients when its store is full.
    pub fn set_up_badly() -> Self {
        let device = rdma_device();
        sh(format!("rdma link delete {device}"));
        let mut daemon = Self::serve(crate::ADDRESS);
        daemon.wait_for_line("waiting for a device to listen on 192.0.2.1:5555");
        add_device(device);
        for port in [5555, 20049] {
            daemon.wait_for_line(&format!("listening on 192.0.2.1:{port} now"));
        }
        let mut clients = Clients::connect(&Way::within_the_guest(), "&command_timeout=3");

        try_sh(format!("fallocate -l 1g {STORE}/filler; sync; cat /dev/zero >>{STORE}/more"));
        clients.expect_errors(true);
        clients.witnesses.iter_mut().for_each(Witness::start);
        for witness in &clients.witnesses {
            let error = wait_for(witness.name(), || witness.take_error());
            assert_eq!(error.kind(), ErrorKind::StorageFull, "{}: {error}", witness.name());
        }
        sh(format!("rm {STORE}/filler"));
        let stage = Self { daemon, clients };
        stage.recover();
        stage
    }

    fn recover(&self) {
        self.clients.wait_for_io();
        self.clients.expect_errors(false);
        self.clients.witnesses.iter().for_each(|witness| drop(witness.take_error()));
    }

    /// Two kills in three find all clients at work. The other follows a kill, while the daemon
    /// starts or they recover.
    pub fn kill(&mut self, kills: u32) {
        let pause = |most_ms| thread::sleep(Duration::from_millis(fastrand::u64(..most_ms)));
        for kill in 0..kills {
            if kill % 3 == 1 {
                pause(1500);
            } else {
                self.clients.wait_for_io();
                pause(200);
            }
            self.daemon.kill();
            self.daemon.relaunch();
        }
        self.daemon.wait_until_ready();
        self.clients.wait_for_io();
    }

    /// Of the stock initiator's LUN and session, and of our initiator's LUN by another host.
    pub fn reset(&self, rounds: u32) {
        let [stock, ours] = [0, OUR_LUN].map(|lun| self.clients.session.generic(lun));
        let round = [("device", &stock), ("device", &ours), ("device", &ours), ("host", &stock)];
        for (what, disk) in (0..rounds).flat_map(|_| round) {
            // Linux refuses while it is logging in again, as it may have to after its own reset.
            let reset = format!("sg_reset --no-escalate --{what} {disk}");
            wait_until(&reset, || try_sh(&reset).code == Some(0));
        }
        self.clients.wait_for_io();
    }

    /// For so long that our initiator aborts its commands. Only that store's users wait.
    pub fn hang_the_store(&mut self) {
        let timeouts = |attach: &Process| attach.log().matches("timed out; aborting").count();
        let (ram, before) = (self.clients.session.disk(RAM_LUN), timeouts(&self.clients.attach));
        sh(format!("{DMSETUP} suspend --nolockfs store"));
        wait_until("a command to time out", || timeouts(&self.clients.attach) > before);
        self.daemon.status();
        sh(format!(
            "timeout 20 dd if={ram} of=/dev/null bs=64k count=4 iflag=direct; {DMSETUP} resume store"
        ));
        self.clients.wait_for_io();
    }

    /// Every client hears of it. A disk whose sync has failed fails flushes until it is reopened.
    pub fn fail_the_store(&mut self) {
        sh("sync");
        self.clients.expect_errors(true);
        // Linux's default. With no limit, it repeats a write that met a medium error for ever.
        self.clients.session.limit_retries(Some(5));
        switch_store_to(FAILING);
        for witness in &self.clients.witnesses {
            wait_for(&format!("an error at {}", witness.name()), || witness.take_error());
        }
        switch_store_to(WORKING);
        self.clients.session.limit_retries(None);
        self.daemon.kill();
        self.daemon.restart();
        self.recover();
    }

    /// Gives the time from the device's return until a new host has found the target and read.
    pub fn remove_the_device(&mut self) -> Duration {
        let (device, stock) = (rdma_device(), self.clients.witnesses.remove(0));
        // Linux deletes the stock initiator's disks with their device.
        stock.finish();
        let ram = self.clients.session.disk(RAM_LUN);
        sh(format!("dd if={ram} of=/dev/null count=1 iflag=direct"));
        let mut removal = Process::spawn(format!("rdma link delete {device}"));
        assert!(removal.wait().success(), "{}", removal.log());
        add_device(device);
        let back = Instant::now();
        // iWARP has no MADs by which to find the GUID.
        let guid = if device == "siw0" { format!("{GUID}/") } else { String::new() };
        let url = format!("srp://{}/{guid}{RAM_LUN}", crate::ADDRESS);
        wait_for("a login", || crate::load::try_connect(&[&url]).ok()).close();
        let outage = back.elapsed();

        self.clients.session = Way::within_the_guest().log_in();
        let disk = self.clients.session.disk(0);
        sh(format!("dd if=/dev/zero of={disk} bs={} count=1 oflag=direct", Witness::LEN));
        let mut stock = Witness::new("the stock initiator", &disk, Stable::WhenFlushedBeforeACut);
        stock.start();
        self.clients.witnesses.insert(0, stock);
        self.clients.wait_for_io();
        outage
    }

    /// When the clients have gone, the daemon holds nothing for them.
    pub fn finish(mut self) {
        self.clients.finish();
        wait_until("every queue and buffer to be freed", || {
            let counters = self.daemon.counters();
            ["queue_pairs", "completion_queues", "buffers_in_use"].map(|it| counters.get(it))
                == [0; 3]
        });
        self.daemon.stop();
    }
}
