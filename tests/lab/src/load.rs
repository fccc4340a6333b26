//! Our initiator and its load generator, in the test's own process.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_lite::future::block_on;
use millrace_initiator::load::{self, Progress, Report, Workload};
use millrace_initiator::{ConnectError, ConnectSettings, LunUrl, RemoteDisk};
use millrace_reactor::{PollerSettings, Pollers};

use crate::{Cable, read, wait_until};

/// An initiator ID for tests to give a target an ACL for.
pub const INITIATOR_ID: &str = "00000000000000a10000000000000001";

pub fn try_connect(urls: &[impl AsRef<str>]) -> Result<Arc<RemoteDisk>, ConnectError> {
    drop(tracing_subscriber::fmt().with_writer(std::io::stderr).try_init());
    let urls: Vec<LunUrl> = urls.iter().map(|url| url.as_ref().parse().expect("a URL")).collect();
    let state_dir = std::env::temp_dir().join("millrace-initiator");
    RemoteDisk::connect(&urls, ConnectSettings { state_dir, ..Default::default() })
}

#[track_caller]
pub fn connect(urls: &[impl AsRef<str>]) -> Arc<RemoteDisk> {
    try_connect(urls).unwrap_or_else(|error| panic!("{error}"))
}

/// Verified reads and writes in the background, from two pollers.
pub struct Load {
    progress: Arc<Progress>,
    thread: JoinHandle<Report>,
}

impl Load {
    pub fn start(disk: &Arc<RemoteDisk>, block_len: u64, depth: usize) -> Self {
        let workload = Workload {
            pattern: "randrw".parse().expect("a pattern"),
            block_len,
            depth,
            jobs: 2,
            size: Some(8 << 20),
            runtime: Duration::from_secs(300),
            verify: true,
            ..Workload::default()
        };
        let progress = Arc::new(Progress::default());
        let (disk, shared) = (disk.clone(), progress.clone());
        let thread = thread::spawn(move || {
            let pollers = Pollers::start(&PollerSettings::on([0, 1])).expect("two pollers");
            let report = block_on(load::run(disk, &pollers, &workload, &shared)).expect("a load");
            pollers.stop();
            report
        });
        Self { progress, thread }
    }

    /// Waits for more requests to complete than can have been in flight.
    #[track_caller]
    pub fn wait_for_io(&self, count: u64) -> &Self {
        let goal = self.progress.ios() + count;
        wait_until("I/O to flow", || self.progress.ios() >= goal || self.thread.is_finished());
        self
    }

    /// Stops, reads all that was written back, and fails on any error.
    #[track_caller]
    pub fn finish(self) -> Report {
        self.progress.stop();
        let report = self.thread.join().expect("the load's thread");
        assert!(report.errors == 0 && report.verified_bytes > 0, "{report:?}");
        report
    }
}

/// Cuts and mends `cable`, over which the first of `urls` leads, under a verified load.
pub fn survive_cuts(cable: &Cable, block_len: u64, cuts: u32, urls: &[String]) {
    let disk = connect(urls);
    let load = Load::start(&disk, block_len, 8);
    let sent = || read("/sys/class/net/host/statistics/tx_bytes").parse::<u64>().expect("a count");
    let until_cable_is_used = || {
        let before = sent();
        wait_until("data on the first path", || sent() > before + (1 << 20));
    };
    until_cable_is_used();
    for _ in 0..cuts {
        cable.cut();
        wait_until("the path to go down", || !disk.paths()[0].is_up);
        load.wait_for_io(50);
        cable.mend();
        until_cable_is_used();
    }
    load.finish();
    disk.close();
}
