//! Kills, power cuts and the rest, many times over.

use std::time::Duration;

use millrace_lab::faults::{GUID, Stage, cut_the_power, step};
use millrace_lab::{Daemon, FIRST_ADDRESS, Lab, in_guest, in_two_guests, wait_until};

use crate::rounds;

#[test]
fn kills() {
    let kills = rounds("KILLS", 100);
    Lab::new().timeout_s(120 + 15 * kills).test(|| {
        let mut stage = Stage::set_up();
        step(&format!("{kills} kills"), || stage.kill(kills));
        stage.finish();
    });
}

#[test]
fn power_cuts() {
    in_two_guests(|second| cut_the_power(&second, rounds("POWER_CUTS", 20)));
}

fn every_fault() {
    let mut stage = step("no device, and a full store", Stage::set_up_badly);
    step("a storm of resets", || stage.reset(10));
    step("a hung store", || stage.hang_the_store());
    for _ in 0..3 {
        let outage = stage.remove_the_device();
        println!("a new host was served {outage:.1?} after the device's return");
        assert!(outage < Duration::from_secs(3));
    }
    step("a failing store", || stage.fail_the_store());
    step("kills", || stage.kill(2));
    stage.finish();
}

#[test]
fn every_fault_on_roce() {
    in_guest(every_fault);
}

#[test]
fn every_fault_on_iwarp() {
    Lab::new().iwarp().test(every_fault);
}

/// The host has 64 MiB to spare, may fill most of it with dirty pages, and must log in again meanwhile.
#[test]
fn an_attached_disk_under_memory_pressure() {
    in_two_guests(|host| {
        let mut daemon = Daemon::start(format!(
            "bdev = [{{ name = 'disk', kind = 'file', path = '$DIR/disk.img', size = '320MiB' }}]
            [daemon]
            [[srp]]
            name = 'store'
            listen = ['{FIRST_ADDRESS}:5555']
            guid = '{GUID}'
            luns = {{ 0 = 'disk' }}
            allow = ['any']"
        ));
        host.sh(format!(
            "modprobe -a ublk_drv xfs; mkdir /run/hog
            millrace attach srp://{FIRST_ADDRESS}/{GUID}/0 &>$LAB_OUT/attach.log &
            until grep -q ^/dev/ $LAB_OUT/attach.log; do kill -0 $!; sleep 0.1; done
            grep -q '^VmLck:.*[1-9]' /proc/$!/status; mkfs.xfs -q /dev/ublkb0; mount /dev/ublkb0 /mnt
            sysctl vm.dirty_ratio=60 vm.dirty_background_ratio=50
            head -c 1M /dev/urandom >/run/piece; mount -t tmpfs -o size=100% hog /run/hog
            echo 3 >/proc/sys/vm/drop_caches
            fallocate -l $(($(awk '/MemAvailable/ {{print $2}}' /proc/meminfo) - 65536))KiB /run/hog/all"
        ));
        let kib = |name: &str| -> u64 {
            let status = "/proc/$(pidof millrace)/status";
            host.sh(format!("awk '/^{name}:/ {{print $2}}' {status}")).parse().unwrap()
        };
        let idle_kib = kib("VmRSS");
        let data = "for n in {1..128}; do echo $n; cat /run/piece; done";
        host.spawn(format!("{data} >/mnt/file; sync /mnt/file; touch /run/written"));
        for _ in 0..3 {
            wait_until("write-back", || daemon.counters().get("bytes_out") > 16 << 20);
            daemon.kill();
            daemon.restart();
        }
        host.sh("timeout 300 sh -c 'until [ -e /run/written ]; do sleep 0.5; done'");
        let reclaimed =
            host.sh("awk '/^pgsteal_(kswapd|direct)/ {n += $2} END {print n}' /proc/vmstat");
        assert!(reclaimed.parse::<u64>().unwrap() > (32 << 20) / 4096, "there was no pressure");
        let grown_mib = (kib("VmHWM") - idle_kib) >> 10;
        println!("attach grew by {grown_mib} MiB at most");
        assert!(grown_mib <= 20, "it may have left too little for a login");
        host.sh(format!(
            "umount /mnt; mount /dev/ublkb0 /mnt; {data} | cmp - /mnt/file
            umount /mnt; millrace detach /dev/ublkb0"
        ));
        daemon.stop();
    });
}
