//! How management scales with the number of disks, and what watching costs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use millrace_lab::bench::{Comparison, seconds};
use millrace_lab::{Daemon, sh};
use serde_json::{Value, json};

fn main() {
    let steps = ["create, in one batch", "list", "start"];
    let mut scaling = Comparison::new("µs for each null disk", steps);
    for count in [250, 1000, 4000] {
        scaling = scaling.contender(&format!("{count} disks"), move || manage(count));
    }
    scaling.run();

    let daemon = Daemon::start(
        "bdev = [{ name = 'disk', kind = 'ram', size = '256MiB' }]
        srp = [{ name = 'store', listen = ['shm:$DIR/store.sock'], luns = { 0 = 'disk' } }]
        [daemon]",
    );
    Comparison::new("IOPS over shared memory", ["4 KiB read, depth 32"])
        .contender("Unwatched", || vec![iops(&daemon, None)])
        .contender("bdev_get_iostat at 10 Hz", || vec![iops(&daemon, Some("bdev_get_iostat"))])
        .contender("get_status at 10 Hz", || vec![iops(&daemon, Some("get_status"))])
        .run();
}

fn manage(count: u32) -> Vec<f64> {
    let each = |start: Instant| start.elapsed().as_secs_f64() * 1e6 / f64::from(count);
    let create = |id| {
        let params = json!({ "name": format!("disk{id}"), "num_blocks": 2048, "block_size": 512 });
        json!({ "id": id, "method": "bdev_null_create", "params": params })
    };
    let (mut daemon, batch) =
        (Daemon::start(""), (0..count).map(create).collect::<Value>().to_string());
    let start = Instant::now();
    daemon.exchange(batch);
    let (created, start) = (each(start), Instant::now());
    let listing = daemon.call("bdev_get_bdevs", json!({}));
    let listed = each(start);
    assert_eq!(listing.as_array().map(Vec::len), Some(count as usize));
    daemon.stop();
    let start = Instant::now();
    daemon.restart();
    vec![created, listed, each(start)]
}

fn iops(daemon: &Daemon, polled: Option<&str>) -> f64 {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(method) = polled.filter(|_| !done.load(Relaxed)) {
                daemon.call(method, json!({}));
                thread::sleep(Duration::from_millis(100));
            }
        });
        let url = format!("shm:{}/store.sock?lun=0", daemon.dir().display());
        let report = sh(format!(
            "millrace bench '{url}' --rw randread --bs 4k --iodepth 32 --runtime {} --json",
            seconds()
        ));
        done.store(true, Relaxed);
        serde_json::from_str::<Value>(&report).expect("a report")["iops"].as_f64().expect("IOPS")
    })
}
