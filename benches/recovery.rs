//! How long our initiator's I/O stalls when a path is cut, and when its target restarts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_bdev::{Bdev, Request};
use millrace_initiator::RemoteDisk;
use millrace_lab::bench::Comparison;
use millrace_lab::load::{INITIATOR_ID, Load, connect};
use millrace_lab::{ADDRESS, Cable, Daemon, Lab, Lio, LioStore, wait_until};
use millrace_reactor::{block_on, buffer};

/// Long enough for the initiator's back-off to have reached its longest pause.
const OUTAGE: Duration = Duration::from_secs(2);

fn main() {
    Lab::new().timeout_s(900).benchmark("recovery", || {
        let cable = Cable::lay();
        let mut daemon = Daemon::start(
            "[[bdev]]
            name = 'disk0'
            kind = 'file'
            path = '$DIR/disk0.img'
            size = '16MiB'
            [[srp]]
            name = 'store'
            guid = '0002c90300a1b2c3'
            listen = ['0.0.0.0:5555']
            luns = { 0 = 'disk0' }
            allow = ['any']",
        );
        let lio = Lio::start(5556, LioStore::Ram { size_mib: 16 });
        lio.allow(INITIATOR_ID);
        lio.on_device(Cable::TARGET_DEVICE).allow(INITIATOR_ID);
        let paths = |port, guid: &str| {
            let url = |host| format!("srp://{host}:{port}/{guid}/0?initiator_id={INITIATOR_ID}");
            [format!("{}&src={}", url(Cable::TARGET_ADDRESS), Cable::HOST_ADDRESS), url(ADDRESS)]
        };
        let (theirs, ours) = (paths(5556, &lio.guid()), paths(5555, "0002c90300a1b2c3"));
        let rows = ["Longest I/O when one of two paths is cut", "From a target's return to I/O"];
        Comparison::new("Milliseconds, our initiator to", rows)
            .contender("LIO", || {
                let outage = || {
                    lio.set_enabled(false);
                    std::thread::sleep(OUTAGE);
                    lio.set_enabled(true);
                };
                vec![cut_stall_ms(&cable, &theirs), resume_ms(&theirs[1], outage)]
            })
            .contender("Millrace", || {
                let outage = || {
                    daemon.kill();
                    std::thread::sleep(OUTAGE);
                    daemon.restart();
                };
                vec![cut_stall_ms(&cable, &ours), resume_ms(&ours[1], outage)]
            })
            .run();
    });
}

fn cut_stall_ms(cable: &Cable, urls: &[String]) -> f64 {
    let disk = connect(urls);
    let load = Load::start(&disk, 4096, 8);
    load.wait_for_io(1000);
    cable.cut();
    wait_until("the path to go down", || !disk.paths()[0].is_up);
    load.wait_for_io(1000);
    cable.mend();
    let longest_ns = load.finish().all.latency_ns.max;
    disk.close();
    Duration::from_nanos(longest_ns).as_secs_f64() * 1e3
}

fn resume_ms(url: &str, outage: impl FnOnce()) -> f64 {
    let disk: Arc<RemoteDisk> = connect(&[url]);
    let load = Load::start(&disk, 4096, 8);
    load.wait_for_io(1000);
    outage();
    let back = Instant::now();
    let read = async {
        let request = Request::Read { offset: 0, buf: buffer(4096).await.expect("a buffer") };
        disk.clone().open().submit(request).await.expect("a read");
        back.elapsed()
    };
    let waited = block_on(read);
    load.wait_for_io(200);
    load.finish();
    disk.close();
    waited.as_secs_f64() * 1e3
}
