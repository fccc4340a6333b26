//! SRP in one guest: the stock initiator to LIO and to our target, and our initiator to our target.
//!
//! `BENCH_PARTS` picks among `peers`, `fabric`, `shapes` and `neighbour`.

use std::cell::Cell;
use std::thread::sleep;
use std::time::Duration;

use millrace_lab::bench::{Comparison, as_options, fio_iops, fio_round, iops, seconds, wanted};
use millrace_lab::nfs::{Knfsd, Mount};
use millrace_lab::{ADDRESS, Daemon, Fio, Lab, Lio, LioStore, Login, Process, sh, wait_until};

const GUID: &str = "0002c90300a1b2c3";
const URL: &str = "srp://192.0.2.1/0002c90300a1b2c3/0";
/// A name, and fio's options.
type Workload = (&'static str, &'static str);
const READ_1: Workload = ("4 KiB read, depth 1", "rw=randread bs=4k iodepth=1");
const WRITE_1: Workload = ("4 KiB write, depth 1", "rw=randwrite bs=4k iodepth=1");
const READ_32: Workload = ("4 KiB read, depth 32", "rw=randread bs=4k iodepth=32");
const WRITE_32: Workload = ("4 KiB write, depth 32", "rw=randwrite bs=4k iodepth=32");
const LARGE: Workload = ("256 KiB read, depth 8", "rw=randread bs=256k iodepth=8");
const HUGE: Workload = ("1 MiB read, depth 8", "rw=randread bs=1m iodepth=8");
const SHAPES: [Workload; 7] = [
    ("512 B read, depth 32", "rw=randread bs=512 iodepth=32"),
    ("12 KiB write, depth 32", "rw=randwrite bs=12k iodepth=32"),
    ("512 B to 64 KiB, unaligned, depth 16", "rw=randrw bsrange=512-64k ba=512 iodepth=16"),
    ("4 KiB, 70% reads, depth 4", "rw=randrw rwmixread=70 bs=4k iodepth=4"),
    ("4 KiB, 70% reads, depth 256", "rw=randrw rwmixread=70 bs=4k iodepth=256"),
    ("4 KiB write and flush, depth 4", "rw=randwrite bs=4k iodepth=4 fsync=1"),
    ("256 KiB write, depth 8", "rw=randwrite bs=256k iodepth=8"),
];
const VERBS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/verbs");

fn main() {
    if std::env::var_os("LAB_GUEST").is_none() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/verbs.c");
        sh(format!("cc -O2 '{source}' -o '{VERBS}' -libverbs -lrdmacm"));
    }
    Lab::new().timeout_s(3600).benchmark("srp", || {
        let daemon = Daemon::start(config(""));
        let ours = Login::new(5555, GUID).connect().disk(0);
        let theirs = Lio::start(5556, LioStore::Ram { size_mib: 256 }).login().connect().disk(0);
        let fill = "rw=write bs=256k iodepth=8";
        Fio::new(&ours).job(fill).job(format!("{fill} filename={theirs}")).run();
        if wanted("peers") {
            at_rest(&daemon);
            beside_lio(&theirs, &ours);
        }
        if wanted("fabric") {
            beside_the_fabric(&ours);
        }
        if wanted("shapes") {
            shapes(&theirs, &ours);
        }
        if wanted("neighbour") {
            beside_nfs(daemon, &ours);
        }
    });
}

fn config(more: &str) -> String {
    format!(
        "[[bdev]]
        name = 'disk0'
        kind = 'ram'
        size = '256MiB'
        [[srp]]
        name = 'store'
        guid = '{GUID}'
        listen = ['192.0.2.1:5555']
        luns = {{ 0 = 'disk0' }}
        allow = ['192.0.2.1']
        {more}"
    )
}

fn names(workloads: &[Workload]) -> impl Iterator<Item = &'static str> {
    workloads.iter().map(|(name, _)| *name)
}

fn by_fio(disk: &str, workloads: &[Workload]) -> Vec<f64> {
    fio_iops(Fio::new(disk), workloads.iter().map(|(_, job)| job))
}

fn by_our_initiator(workloads: &[Workload]) -> Vec<f64> {
    workloads.iter().map(|(_, job)| iops(URL, &as_options(job))).collect()
}

fn beside_lio(theirs: &str, ours: &str) {
    let workloads = &[READ_1, WRITE_1, READ_32, WRITE_32, LARGE];
    Comparison::new("IOPS, 256 MiB RAM disk", names(workloads))
        .contender("ib_srp to LIO", || by_fio(theirs, workloads))
        .contender("ib_srp to Millrace", || by_fio(ours, workloads))
        .contender("Millrace to Millrace", || by_our_initiator(workloads))
        .run();
}

fn beside_the_fabric(ours: &str) {
    // A port stays busy for a while after its connection has closed.
    let port = &Cell::new(7000);
    let next_port = || port.replace(port.get() + 1);
    let verbs = |read_options: &str| {
        let run = |options: &str| {
            let rate = sh(format!("{VERBS} {options} -i -t {} -P {}", seconds(), next_port()));
            rate.parse::<f64>().expect("a rate")
        };
        // Each with the way of waiting that suits it best.
        vec![
            run(&format!("-d 1 -p yield {read_options}")),
            run(&format!("-d 32 -b 32 -g 8 -p sleep {read_options}")),
            run("-d 32 -b 32 -g 8 -p sleep -o write"),
        ]
    };
    let small = &[READ_1, READ_32, WRITE_32];
    Comparison::new("IOPS", names(small))
        .contender("Bare verbs", || verbs(""))
        .contender("With a window for each read", || verbs("-w"))
        .contender("Millrace to Millrace", || by_our_initiator(small))
        .run();

    let perftest = |len: usize| {
        let (port, count) = (next_port(), (seconds() << 28) / len);
        let command =
            format!("ib_write_bw -F -s {len} -t 8 -n {count} -p {port} --output=message_rate");
        let _server = Process::spawn(&command);
        wait_until("perftest to listen", || sh("ss -ltn").contains(&format!(":{port} ")));
        let millions = sh(format!("{command} {ADDRESS} 2>/dev/null | tail -n 1"));
        millions.trim().parse::<f64>().expect("a rate") * 1e6
    };
    let large = &[LARGE, HUGE];
    Comparison::new("IOPS", names(large))
        .contender("perftest", || vec![perftest(256 << 10), perftest(1 << 20)])
        .contender("ib_srp to Millrace", || by_fio(ours, large))
        .contender("Millrace to Millrace", || by_our_initiator(large))
        .run();
}

/// Work that nothing was tuned to, and the host device of our own initiator.
fn shapes(theirs: &str, ours: &str) {
    sh("modprobe ublk_drv");
    let mut attach = Process::spawn(format!("millrace attach {URL}"));
    let attached = attach.wait_for_line("/dev/");
    let workloads = &[&[READ_32, WRITE_32], &SHAPES[..]].concat();
    let measure = |disk: &str| {
        let jobs = fio_round(Fio::new(disk), workloads.iter().map(|(_, job)| job));
        jobs.iter().flat_map(|job| [job.iops, job.latency_us(99.9)]).collect()
    };
    let rows = names(workloads).flat_map(|name| [name, "its p99.9, µs"]);
    Comparison::new("IOPS", rows)
        .contender("ib_srp to LIO", || measure(theirs))
        .contender("ib_srp to Millrace", || measure(ours))
        .contender("Attached by ublk", || measure(&attached))
        .run();
    sh(format!("millrace detach {attached}"));
}

/// SRP's latency while a client creates and removes files: served by the same poller and, to show
/// what the client and the fabric cost by themselves, by knfsd.
fn beside_nfs(mut daemon: Daemon, ours: &str) {
    sh("for it in /run/export /run/theirs; do mkdir $it; mount -t tmpfs tmpfs $it; done");
    Mount::start_helpers();
    Knfsd::start(&["/run/theirs"]);
    daemon.write_config(config(
        "[nfs]
        listen = ['rdma://192.0.2.1']
        rpcbind = false
        [[nfs.export]]
        path = '/run/export'
        allow = ['192.0.2.1']
        root_squash = false",
    ));
    daemon.signal_and_wait_for_line(millrace_lab::Signal::HUP, "to mount");
    let (same_poller, knfsd) =
        (Mount::new("/run/export", "proto=rdma,port=20049"), Mount::new("/", Knfsd::OPTIONS));
    let workloads = &[READ_1, READ_32];
    let p99 = || -> Vec<f64> {
        let jobs = fio_round(Fio::new(ours), workloads.iter().map(|(_, job)| job));
        jobs.iter().map(|job| job.latency_us(99.0)).collect()
    };
    let with_churn = |mount: &Mount| {
        std::thread::scope(|scope| {
            let measuring = scope.spawn(p99);
            while !measuring.is_finished() {
                std::fs::File::create(mount.join("file")).expect("create");
                std::fs::remove_file(mount.join("file")).expect("remove");
            }
            measuring.join().expect("a measurement")
        })
    };
    Comparison::new("p99, µs", names(workloads))
        .contender("SRP alone", p99)
        .contender("Beside our NFS", || with_churn(&same_poller))
        .contender("Beside knfsd", || with_churn(&knfsd))
        .run();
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
