//! Many hosts, many LUNs, a second poller and COMPARE AND WRITE, over shared memory; and the start.

use std::time::{Duration, Instant};

use millrace_initiator::load::Workload;
use millrace_lab::bench::{Comparison, seconds};
use millrace_lab::crowd::Crowd;
use millrace_lab::{Daemon, ScsiHost};
use millrace_reactor::block_on;

const LUNS: usize = 100;
/// A name, the hosts, how many LUNs they spread over, and each one's depth.
const CROWDS: [(&str, usize, usize, usize); 4] = [
    ("One host, depth 64", 1, 1, 64),
    ("Two hosts, depth 32", 2, 1, 32),
    ("64 hosts, depth 4", 64, 1, 4),
    ("100 hosts on a LUN each, depth 4", LUNS, LUNS, 4),
];

fn main() {
    let [one, two] = ["[0]", "[0, 1]"].map(|cores| Daemon::start(config(cores)));
    Comparison::new("IOPS, 4 KiB reads", CROWDS.iter().flat_map(|it| [it.0, "its p99.9, µs"]))
        .contender("One poller", || crowds(&one))
        .contender("Two pollers", || crowds(&two))
        .run();
    Comparison::new("IOPS, one block at depth 1", ["WRITE", "COMPARE AND WRITE"])
        .contender("One poller", || single_blocks(&one))
        .contender("Two pollers", || single_blocks(&two))
        .run();
    Comparison::new("Milliseconds", ["From the start until ready, with a 256 MiB RAM disk"])
        .contender("Millrace", || vec![start()])
        .run();
}

fn config(cores: &str) -> String {
    let disks =
        (0..LUNS).map(|lun| format!("{{ name = 'disk{lun}', kind = 'ram', size = '4MiB' }},"));
    let luns = (0..LUNS).map(|lun| format!("{lun} = 'disk{lun}'\n"));
    format!(
        "bdev = [{}]
        [daemon]
        cores = {cores}
        [[srp]]
        name = 'store'
        listen = ['shm:$DIR/store.sock']
        [srp.luns]
        {}",
        disks.collect::<String>(),
        luns.collect::<String>()
    )
}

/// The latency is that of the host which fares worst.
fn crowds(daemon: &Daemon) -> Vec<f64> {
    let measure = |(_, hosts, luns, depth)| {
        let socket = daemon.dir().join("store.sock");
        let mut crowd =
            Crowd::with_urls(move |host| format!("shm:{}?lun={}", socket.display(), host % luns));
        crowd.add(hosts);
        let pattern = "randread".parse().expect("a pattern");
        let loads = crowd.load(|_| Workload { pattern, depth, ..Workload::default() });
        loads.wait_for_io(100);
        let ios: u64 = loads.shares(Duration::from_secs(seconds() as u64)).iter().sum();
        let slowest = loads.finish().iter().map(|report| report.all.latency_ns.p999).max();
        crowd.leave();
        [ios as f64 / seconds() as f64, slowest.expect("a host") as f64 / 1000.0]
    };
    CROWDS.into_iter().flat_map(measure).collect()
}

fn single_blocks(daemon: &Daemon) -> Vec<f64> {
    block_on(async {
        let socket = daemon.dir().join("store.sock");
        // The second host lands on the other poller, which must then be told of each comparison.
        let (host, _idle) =
            (ScsiHost::connect(&socket, 1).await, ScsiHost::connect(&socket, 2).await);
        let mut rates = Vec::new();
        for (opcode, len) in [(0x8a, 512), (0x89, 1024)] {
            let (cdb, data) = ([opcode, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0], vec![7; len]);
            let (start, mut count) = (Instant::now(), 0);
            while start.elapsed().as_secs() < seconds() as u64 {
                assert_eq!(host.run(&cdb, &data).await.status, 0);
                count += 1;
            }
            rates.push(f64::from(count) / start.elapsed().as_secs_f64());
        }
        rates
    })
}

fn start() -> f64 {
    let start = Instant::now();
    let _daemon = Daemon::start(
        "bdev = [{ name = 'disk', kind = 'ram', size = '256MiB' }]
        srp = [{ name = 'store', listen = ['shm:$DIR/store.sock'], luns = { 0 = 'disk' } }]
        [daemon]",
    );
    start.elapsed().as_secs_f64() * 1000.0
}
