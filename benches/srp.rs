//! The stock initiator to LIO and to our target, and our initiator to our target, in one guest.

use std::thread::sleep;
use std::time::Duration;

use millrace_lab::bench::{Comparison, iops, seconds};
use millrace_lab::{Daemon, Fio, Lab, Lio, LioStore, Login};

const GUID: &str = "0002c90300a1b2c3";
const WORKLOADS: [(&str, &str); 4] = [
    ("4 KiB read, depth 1", "rw=randread bs=4k iodepth=1"),
    ("4 KiB read, depth 32", "rw=randread bs=4k iodepth=32"),
    ("4 KiB write, depth 32", "rw=randwrite bs=4k iodepth=32"),
    ("256 KiB read, depth 8", "rw=randread bs=256k iodepth=8"),
];

fn main() {
    Lab::new().timeout_s(1800).benchmark("srp", || {
        let daemon = Daemon::start(format!(
            "[[bdev]]
            name = 'disk0'
            kind = 'ram'
            size = '256MiB'
            [[srp]]
            name = 'store'
            guid = '{GUID}'
            listen = ['192.0.2.1:5555']
            luns = {{ 0 = 'disk0' }}
            allow = ['192.0.2.1']"
        ));
        let ours = Login::new(5555, GUID).connect().disk(0);
        let theirs = Lio::start(5556, LioStore::Ram { size_mib: 256 }).login().connect().disk(0);
        let fill = "rw=write bs=256k iodepth=8";
        Fio::new(&ours).job(fill).job(format!("{fill} filename={theirs}")).run();
        Comparison::new("IOPS, 256 MiB RAM disk", WORKLOADS.map(|(name, _)| name))
            .contender("ib_srp to LIO", || measure(&theirs))
            .contender("ib_srp to Millrace", || measure(&ours))
            .contender("Millrace to Millrace", || WORKLOADS.map(from_our_initiator).into())
            .run();
        at_rest(&daemon);
    });
}

fn measure(disk: &str) -> Vec<f64> {
    let timing = format!("time_based runtime={} ramp_time=300ms norandommap", seconds());
    let fio = WORKLOADS.iter().fold(Fio::new(disk).options(timing), |fio, (_, job)| fio.job(job));
    fio.run().iter().map(|job| job.iops).collect()
}

fn from_our_initiator((_, job): (&str, &str)) -> f64 {
    let options: Vec<_> = job.split(' ').map(|option| format!("--{option}")).collect();
    iops(&format!("srp://192.0.2.1/{GUID}/0"), &options.join(" "))
}

fn at_rest(daemon: &Daemon) {
    let period = Duration::from_secs(5);
    sleep(Duration::from_secs(1));
    let before = daemon.cpu_time();
    sleep(period);
    let share = (daemon.cpu_time() - before).div_duration_f64(period);
    let resident_mib = (daemon.resident_kib() / 1024).saturating_sub(256);
    println!(
        "\nIdle with one host: {:.2}% of a core, {resident_mib} MiB beside the disk.",
        share * 100.0
    );
}
