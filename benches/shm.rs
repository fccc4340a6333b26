//! Our own cost per I/O: both ends over shared memory, one core a side.
//!
//! `BENCH_PARTS` picks among `memory`, `engine`, `file` and `shapes`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use millrace_lab::bench::{Comparison, as_options, fio_iops, iops, report, seconds, wanted};
use millrace_lab::{Daemon, Fio, fio_engine, sh};
use millrace_reactor::{Buf, Region};

const DISK_LEN: usize = 256 << 20;
const BLOCK_LEN: usize = 4096;
const DEPTH: usize = 32;
const RAM: u16 = 0;
const NULL: u16 = 1;
const FILE: u16 = 2;

/// A name, a LUN and fio's options.
type Workload = (&'static str, u16, &'static str);
const IN_MEMORY: [Workload; 4] = [
    ("RAM, 4 KiB read, depth 32", RAM, "rw=randread bs=4k iodepth=32"),
    ("RAM, 4 KiB write, depth 32", RAM, "rw=randwrite bs=4k iodepth=32"),
    ("RAM, 4 KiB read, depth 1", RAM, "rw=randread bs=4k iodepth=1"),
    ("null, 512 B read, depth 32", NULL, "rw=randread bs=512 iodepth=32"),
];
const ON_DISK: [Workload; 4] = [
    ("4 KiB read, depth 32", FILE, "rw=randread bs=4k iodepth=32"),
    ("4 KiB write, depth 32", FILE, "rw=randwrite bs=4k iodepth=32"),
    ("1 MiB read, depth 8", FILE, "rw=randread bs=1m iodepth=8"),
    ("1 MiB write, depth 8", FILE, "rw=randwrite bs=1m iodepth=8"),
];
const SHAPES: [Workload; 8] = [
    ("512 B read, depth 32", RAM, "rw=randread bs=512 iodepth=32"),
    ("12 KiB, 70% reads, depth 4", RAM, "rw=randrw rwmixread=70 bs=12k iodepth=4"),
    ("4 KiB read, depth 256", RAM, "rw=randread bs=4k iodepth=256"),
    ("4 KiB write and flush, depth 4", RAM, "rw=randwrite bs=4k iodepth=4 fsync=1"),
    ("4 KiB discard, depth 32", RAM, "rw=randtrim bs=4k iodepth=32"),
    ("1 MiB read, depth 8", RAM, "rw=randread bs=1m iodepth=8"),
    ("1 MiB write, depth 8", RAM, "rw=randwrite bs=1m iodepth=8"),
    ("File, 4 KiB write and flush, depth 4", FILE, "rw=randwrite bs=4k iodepth=4 fsync=1"),
];

struct Target(Daemon);

impl Target {
    fn url(&self, lun: u16) -> String {
        format!("shm:{}/store.sock?lun={lun}&initiator_id={:032x}", self.0.dir().display(), 1)
    }

    fn by_bench(&self, workloads: &[Workload]) -> Vec<f64> {
        workloads.iter().map(|(_, lun, job)| iops(&self.url(*lun), &as_options(job))).collect()
    }
}

fn names(workloads: &[Workload]) -> impl Iterator<Item = &'static str> {
    workloads.iter().map(|(name, ..)| *name)
}

fn jobs(workloads: &[Workload]) -> impl Iterator<Item = String> {
    workloads.iter().map(|(.., job)| format!("{job} size={DISK_LEN} cpus_allowed=1"))
}

fn main() {
    let folder = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder");
    let file = folder.path().join("disk.img").display().to_string();
    sh(format!("dd if=/dev/urandom of='{file}' bs=1M count={} conv=fsync", DISK_LEN >> 20));
    let target = Target(Daemon::start(format!(
        "[daemon]
        cores = [0]
        [[bdev]]
        name = 'ram'
        kind = 'ram'
        size = {DISK_LEN}
        [[bdev]]
        name = 'null'
        kind = 'null'
        size = {DISK_LEN}
        [[bdev]]
        name = 'file'
        kind = 'file'
        path = {file:?}
        [[srp]]
        name = 'store'
        listen = ['shm:$DIR/store.sock']
        luns = {{ {RAM} = 'ram', {NULL} = 'null', {FILE} = 'file' }}"
    )));
    // Pages that were never written could all be one page of zeroes.
    iops(&target.url(RAM), "--rw write --bs 1m");
    if wanted("memory") {
        let region = |len| Buf::from_region(Region::private(len).expect("memory").into());
        let (disk, out) = (region(DISK_LEN), region(DEPTH * BLOCK_LEN));
        disk.fill(1);
        Comparison::new("IOPS", names(&IN_MEMORY))
            .contender("4 KiB copy loop", || vec![copies_per_second(&disk, &out); IN_MEMORY.len()])
            .contender("Millrace", || target.by_bench(&IN_MEMORY))
            .run();
    }
    if wanted("engine") {
        let on_ram = &IN_MEMORY[..3];
        let by = |engine: &str| {
            let fio = Fio::new(target.url(RAM)).options(format!("ioengine={engine}"));
            fio_iops(fio.options("clocksource=cpu"), jobs(on_ram))
        };
        Comparison::new("IOPS", names(on_ram))
            .contender("millrace bench", || target.by_bench(on_ram))
            .contender("fio's null engine", || by("null"))
            .contender("Our fio engine", || by(&format!("external:{}", fio_engine().display())))
            .run();
    }
    if wanted("file") {
        Comparison::new("IOPS, one file", names(&ON_DISK))
            .contender("fio with io_uring", || fio_iops(Fio::new(&file), jobs(&ON_DISK)))
            .contender("Millrace", || target.by_bench(&ON_DISK))
            .run();
    }
    if wanted("shapes") {
        let measure = |(_, lun, job): Workload| {
            let report = report(&target.url(lun), &(as_options(job) + "--overwrite"));
            let figure = |pointer| report.pointer(pointer).and_then(|it| it.as_f64());
            [figure("/iops"), figure("/latency_ns/p999").map(|ns| ns / 1000.0)]
        };
        Comparison::new("IOPS", names(&SHAPES).flat_map(|name| [name, "its p99.9, µs"]))
            .contender("Millrace", || SHAPES.into_iter().flat_map(measure).flatten().collect())
            .run();
    }
}

/// Random blocks out of huge pages into a queue's worth of buffers, on one core.
fn copies_per_second(disk: &Buf, out: &Buf) -> f64 {
    let (mut random, mut copies) = (fastrand::Rng::with_seed(1), 0u32);
    let (start, time) = (Instant::now(), Duration::from_secs(seconds() as u64));
    while start.elapsed() < time {
        for index in 0..4096 {
            let from = disk.as_ptr().wrapping_add(random.usize(..DISK_LEN / BLOCK_LEN) * BLOCK_LEN);
            let to = out.as_ptr().wrapping_add(index % DEPTH * BLOCK_LEN);
            // SAFETY: each block lies within its own region.
            unsafe { std::ptr::copy_nonoverlapping(from, black_box(to), BLOCK_LEN) };
        }
        copies += 4096;
    }
    f64::from(copies) / start.elapsed().as_secs_f64()
}
