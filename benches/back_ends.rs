//! What SRP over shared memory costs in front of a vhost-user drive and an RBD image.
//!
//! The argument `vhost` or `rbd` picks one.

use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{DEFAULT_TIMEOUT, VhostDisk, VhostSettings};
use millrace_initiator::load::{self, Workload};
use millrace_lab::bench::{Comparison, iops, seconds};
use millrace_lab::{Ceph, Daemon, Fio, StorageDaemon, read, sh, write};
use millrace_reactor::{PollerSettings, Pollers, block_on};

const SIZE: u64 = 256 << 20;
/// Name, pattern, block size and depth.
const WORKLOADS: [(&str, &str, u64, usize); 4] = [
    ("4 KiB read, depth 32", "randread", 4 << 10, 32),
    ("4 KiB write, depth 32", "randwrite", 4 << 10, 32),
    ("1 MiB read, depth 8", "randread", 1 << 20, 8),
    ("1 MiB write, depth 8", "randwrite", 1 << 20, 8),
];

fn main() {
    let is_unwanted = |other: &str| std::env::args().any(|argument| argument == other);
    if !is_unwanted("rbd") {
        vhost("a drive", &StorageDaemon::start_on_drive(env!("CARGO_TARGET_TMPDIR"), SIZE));
        vhost("tmpfs", &StorageDaemon::start("raw", SIZE, ""));
    }
    if !is_unwanted("vhost") {
        rbd();
    }
}

/// A back end takes one client at a time, so the daemon lasts for a round.
fn through_a_daemon(bdev: &str) -> Vec<f64> {
    let target = "[[srp]]\nname = 'store'\nlisten = ['shm:$DIR/srp.sock']\nluns = { 0 = 'disk' }";
    let mut daemon = Daemon::start(format!("[daemon]\ncores = [0]\n{bdev}{target}"));
    let url = format!("shm:{}/srp.sock", daemon.dir().display());
    let figures = WORKLOADS
        .map(|(_, rw, bs, depth)| iops(&url, &format!("--rw {rw} --bs {bs} --iodepth {depth}")));
    daemon.stop();
    figures.into()
}

fn vhost(medium: &str, drive: &StorageDaemon) {
    sh(format!("head -c {SIZE} /dev/urandom 1<>{0}; sync {0}", drive.image().display()));
    let direct = || {
        let settings = VhostSettings {
            socket: drive.socket(),
            queues: 1,
            read_only: false,
            timeout: DEFAULT_TIMEOUT,
        };
        let disk = Arc::new(VhostDisk::connect(settings).expect("the drive"));
        let pollers = Pollers::start(&PollerSettings::on([0])).expect("a poller");
        let figures = WORKLOADS.map(|(_, rw, block_len, depth)| {
            let (runtime, ramp_time) =
                (Duration::from_secs(seconds() as u64), Duration::from_millis(200));
            let pattern = rw.parse().expect("a pattern");
            let workload =
                Workload { pattern, block_len, depth, runtime, ramp_time, ..Workload::default() };
            let report = block_on(load::run(disk.clone(), &pollers, &workload, &Arc::default()))
                .expect("a load");
            assert_eq!(report.errors, 0);
            report.all.iops
        });
        pollers.stop();
        figures.into()
    };
    Comparison::new(
        &format!("IOPS, qemu-storage-daemon on {medium}"),
        WORKLOADS.map(|(name, ..)| name),
    )
    .contender("Driven directly", direct)
    .contender("Millrace over shm", || through_a_daemon(&drive.bdev()))
    .run();
}

fn rbd() {
    let ceph = Ceph::start("memstore");
    ceph.run(format!("rbd create --size {SIZE}B --image-feature layering image"));
    // The cache would complete writes that are not yet in the cluster.
    let conf = ceph.conf().with_file_name("uncached.conf");
    write(&conf, read(ceph.conf()) + "\n[client]\nrbd_cache = false\n");
    let fio = || {
        let fio = Fio::new("image").environment(format!("CEPH_CONF={}", conf.display()));
        fio.options("ioengine=rbd clientname=gateway pool=rbd rbdname=image")
    };
    fio().job("rw=write bs=4m iodepth=4").run();
    let direct = || {
        let timed = fio().options(format!("time_based runtime={} ramp_time=200ms", seconds()));
        let job =
            |fio: Fio, (_, rw, bs, depth)| fio.job(format!("rw={rw} bs={bs} iodepth={depth}"));
        WORKLOADS.into_iter().fold(timed, job).run().iter().map(|job| job.iops).collect()
    };
    Comparison::new("IOPS, one OSD in memory", WORKLOADS.map(|(name, ..)| name))
        .contender("fio's rbd engine", direct)
        .contender("Millrace over shm", || through_a_daemon(&ceph.bdev("image")))
        .run();
}
