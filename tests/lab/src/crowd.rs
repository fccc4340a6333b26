//! Many hosts on one LUN, on any fabric.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_lite::future::block_on;
use millrace_initiator::load::{self, Progress, Report, Workload};
use millrace_initiator::{ConnectError, RemoteDisk};
use millrace_reactor::{PollerSettings, Pollers};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::faults::GUID;
use crate::load::try_connect;
use crate::{Daemon, read, wait_until};

/// The part of the disk that each host writes.
const BYTES_EACH: u64 = 256 << 10;
/// What a daemon needs beside its pinned memory and its disk: code, stacks and heap.
const UNPINNED_ALLOWANCE_MIB: u64 = 48;
const DISK_MIB: u64 = 64;

/// A daemon with one poller and a RAM disk.
pub fn serve(listen: &str, pinned_mib: u64) -> Daemon {
    Daemon::start(format!(
        "[daemon]
        pinned_memory = '{pinned_mib}MiB'
        [[bdev]]
        name = 'disk'
        kind = 'ram'
        size = '{DISK_MIB}MiB'
        [[srp]]
        name = 'store'
        guid = '{GUID}'
        listen = ['{listen}']
        luns = {{ 0 = 'disk' }}
        allow = ['any']"
    ))
}

/// Checks the daemon's count of pinned memory, and the kernel's count of all that it has.
#[track_caller]
pub fn check_memory(daemon: &mut Daemon, pinned_mib: u64) {
    let (mut own_kib, mut queues_kib, mut is_queue) = (0, 0, false);
    for line in read(format!("/proc/{}/smaps", daemon.pid())).lines() {
        let mut words = line.split_whitespace();
        let key = words.next().expect("a word");
        if !key.ends_with(':') {
            is_queue = line.contains("/infiniband/");
        } else if key.starts_with("Private_") {
            // What is shared is its hosts' pools and rings.
            let kib: u64 = words.next().and_then(|it| it.parse().ok()).expect("a size");
            *if is_queue { &mut queues_kib } else { &mut own_kib } += kib;
        }
    }
    let pinned = daemon.counters().get("pinned_bytes") >> 20;
    let (own, queues) = ((own_kib >> 10).saturating_sub(DISK_MIB), queues_kib >> 10);
    println!(
        "of {pinned_mib} MiB, {pinned} are pinned; the daemon has {own} MiB beside its disk, and \
         {queues} of the driver's queues"
    );
    assert!(pinned <= pinned_mib && own <= pinned_mib + UNPINNED_ALLOWANCE_MIB);
}

/// Our initiator many times over, each with an ID of its own and two channels.
pub struct Crowd {
    url_of: Box<dyn Fn(usize) -> String>,
    disks: Vec<Arc<RemoteDisk>>,
    pollers: Pollers,
}

/// A load from each host of a crowd.
pub struct Loads(Vec<(Arc<Progress>, JoinHandle<Report>)>);

impl Crowd {
    /// `url` has options already.
    pub fn new(url: &str) -> Self {
        let url = url.to_owned();
        Self::with_urls(move |_| url.clone())
    }

    pub fn with_urls(url_of: impl Fn(usize) -> String + 'static) -> Self {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).expect("a limit");
        let last = thread::available_parallelism().map_or(0, |cores| cores.get().min(2) - 1);
        let settings = PollerSettings { cores: vec![last], pinned_bytes: 4 << 30 };
        let pollers = Pollers::start(&settings).expect("a poller");
        Self { url_of: Box::new(url_of), disks: Vec::new(), pollers }
    }

    pub fn try_add(&mut self) -> Result<(), ConnectError> {
        let url = (self.url_of)(self.hosts());
        let disk = try_connect(&[format!("{url}&initiator_id={:032x}", self.hosts() + 1)])?;
        self.disks.push(disk);
        Ok(())
    }

    #[track_caller]
    pub fn add(&mut self, hosts: usize) {
        (0..hosts).for_each(|_| self.try_add().unwrap_or_else(|error| panic!("{error}")));
    }

    pub fn keep_only(&mut self, hosts: usize) {
        self.disks.drain(hosts..).for_each(|disk| disk.close());
    }

    pub fn hosts(&self) -> usize {
        self.disks.len()
    }

    /// Reads and writes, which each host verifies.
    pub fn verify(&self) -> Loads {
        self.load_own_parts("randrw", 16 << 10, true)
    }

    /// Reads, which cost the target more than its hosts.
    pub fn read(&self) -> Loads {
        self.load_own_parts("randread", 64 << 10, false)
    }

    fn load_own_parts(&self, pattern: &str, block_len: u64, verify: bool) -> Loads {
        self.load(|host| Workload {
            pattern: pattern.parse().expect("a pattern"),
            block_len,
            depth: 4,
            offset: host * BYTES_EACH,
            size: Some(BYTES_EACH),
            verify,
            ..Workload::default()
        })
    }

    /// Each host runs its workload until it is told to finish.
    pub fn load(&self, workload_of: impl Fn(u64) -> Workload) -> Loads {
        let start = |(host, disk): (u64, &Arc<RemoteDisk>)| {
            let workload = Workload { runtime: Duration::from_secs(600), ..workload_of(host) };
            let progress = Arc::new(Progress::default());
            let (disk, pollers, shared) = (disk.clone(), self.pollers.clone(), progress.clone());
            let run = move || block_on(load::run(disk, &pollers, &workload, &shared));
            (progress, thread::spawn(|| run().expect("a load")))
        };
        Loads((0..).zip(&self.disks).map(start).collect())
    }

    /// Fails if a host has had to log in twice.
    #[track_caller]
    pub fn leave(mut self) {
        assert!(self.disks.iter().all(|disk| disk.paths()[0].logins == 1), "a host was dropped");
        self.keep_only(0);
        self.pollers.stop();
    }
}

impl Loads {
    fn counts(&self) -> Vec<u64> {
        self.0.iter().map(|(progress, _)| progress.ios()).collect()
    }

    /// Waits until every host has completed `count` more requests.
    #[track_caller]
    pub fn wait_for_io(&self, count: u64) {
        let before = self.counts();
        wait_until("I/O from every host", || {
            assert!(!self.0.iter().any(|(_, thread)| thread.is_finished()), "a load has ended");
            self.counts().iter().zip(&before).all(|(now, before)| *now >= before + count)
        });
    }

    /// What each host completes in `time`.
    pub fn shares(&self, time: Duration) -> Vec<u64> {
        let before = self.counts();
        thread::sleep(time);
        self.counts().iter().zip(before).map(|(now, before)| now - before).collect()
    }

    #[track_caller]
    pub fn finish(self) -> Vec<Report> {
        self.0.iter().for_each(|(progress, _)| progress.stop());
        let reports: Vec<_> =
            self.0.into_iter().map(|(_, thread)| thread.join().expect("a load's thread")).collect();
        assert!(reports.iter().all(|report| report.errors == 0), "{reports:?}");
        reports
    }
}
