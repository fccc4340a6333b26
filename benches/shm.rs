//! Our own cost per I/O: both ends over shared memory, one core a side, beside a bare copy loop.

use std::hint::black_box;
use std::time::{Duration, Instant};

use millrace_lab::Daemon;
use millrace_lab::bench::{Comparison, iops, seconds};
use millrace_reactor::{Buf, Region};

const DISK_LEN: usize = 256 << 20;
const BLOCK_LEN: usize = 4096;
const DEPTH: usize = 32;
/// Name, LUN and options.
const WORKLOADS: [(&str, u16, &str); 7] = [
    ("RAM, 4 KiB read, depth 32", 0, "--rw randread --bs 4k --iodepth 32"),
    ("null, 512 B read, depth 32", 1, "--rw randread --bs 512 --iodepth 32"),
    ("RAM, 4 KiB write, depth 32", 0, "--rw randwrite --bs 4k --iodepth 32"),
    ("RAM, 4 KiB read, depth 1", 0, "--rw randread --bs 4k --iodepth 1"),
    ("RAM, 4 KiB read, depth 256", 0, "--rw randread --bs 4k --iodepth 256"),
    ("RAM, 12 KiB 70/30, depth 4", 0, "--rw randrw --rwmixread 70 --bs 12k --iodepth 4"),
    ("RAM, 1 MiB read, depth 8", 0, "--rw randread --bs 1m --iodepth 8"),
];

fn main() {
    let daemon = Daemon::start(
        "[daemon]
        cores = [0]
        [[bdev]]
        name = 'ram'
        kind = 'ram'
        size = '256MiB'
        [[bdev]]
        name = 'null'
        kind = 'null'
        size = '256MiB'
        [[srp]]
        name = 'store'
        listen = ['shm:$DIR/store.sock']
        luns = { 0 = 'ram', 1 = 'null' }",
    );
    let socket = daemon.dir().join("store.sock");
    let measure = |(_, lun, options)| {
        let url = format!("shm:{}?lun={lun}&initiator_id={:032x}", socket.display(), 1);
        iops(&url, options)
    };
    let region = |len| Buf::from_region(Region::private(len).expect("memory").into());
    let (disk, out) = (region(DISK_LEN), region(DEPTH * BLOCK_LEN));
    disk.fill(1);
    Comparison::new("IOPS over shm, 256 MiB", WORKLOADS.map(|(name, ..)| name))
        .contender("4 KiB copy loop", || vec![copies_per_second(&disk, &out); WORKLOADS.len()])
        .contender("Millrace", || WORKLOADS.map(measure).into())
        .run();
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
