//! A load generator for any [`Bdev`]. Its settings mean what fio's of the same names do.
//!
//! Latency is taken from the poller's clock, which is read once a turn, so measuring costs
//! almost nothing and is exact to a turn.

mod job;
mod ledger;

use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use std::{fmt, io};

use hdrhistogram::Histogram;
use millrace_bdev::{Bdev, Geometry, IoError};
use millrace_reactor::{PollerGone, Pollers};
use serde::Serialize;

const MAX_BLOCK_LEN: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    Read,
    Write,
    ReadWrite,
    Trim,
}

/// fio's `rw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub mix: Mix,
    pub random: bool,
}

impl Pattern {
    pub fn changes_data(self) -> bool {
        self.mix != Mix::Read
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let ordered = name.strip_prefix("rand");
        let mix = match ordered.unwrap_or(&name) {
            "read" => Mix::Read,
            "write" => Mix::Write,
            "rw" | "readwrite" => Mix::ReadWrite,
            "trim" => Mix::Trim,
            _ => {
                return Err(
                    "use read, write, rw or trim, each with or without rand before it".into()
                );
            }
        };
        Ok(Self { mix, random: ordered.is_some() })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mix = match self.mix {
            Mix::Read => "read",
            Mix::Write => "write",
            Mix::ReadWrite => "rw",
            Mix::Trim => "trim",
        };
        write!(out, "{}{mix}", if self.random { "rand" } else { "" })
    }
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub pattern: Pattern,
    /// Of a [`Mix::ReadWrite`].
    pub read_percent: u8,
    pub block_len: u64,
    /// For each job.
    pub depth: usize,
    /// They take turns at the pollers. Jobs that verify, or go in order, share out the range.
    pub jobs: usize,
    pub runtime: Duration,
    /// Run before `runtime`, and not measured.
    pub ramp_time: Duration,
    pub offset: u64,
    /// By default, the rest of the disk.
    pub size: Option<u64>,
    /// A flush follows this many writes; 0 is never.
    pub writes_per_flush: u32,
    /// Writes use FUA.
    pub sync: bool,
    /// Checks reads against the writes before them, and reads back all that was written.
    pub verify: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            pattern: Pattern { mix: Mix::Read, random: true },
            read_percent: 50,
            block_len: 4096,
            depth: 32,
            jobs: 1,
            runtime: Duration::from_secs(5),
            ramp_time: Duration::ZERO,
            offset: 0,
            size: None,
            writes_per_flush: 0,
            sync: false,
            verify: false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{name} is {value}, which is not a multiple of the disk's {block_len}-byte blocks")]
    Unaligned { name: &'static str, value: u64, block_len: u32 },
    #[error("bs must be between one block and 64MiB")]
    BlockLen,
    #[error("iodepth and numjobs must be at least 1")]
    NoWork,
    #[error("offset and size reach past the end of the disk, which has {0} bytes")]
    PastTheEnd(u64),
    #[error("the range has less than one bs for each job; raise size, or lower bs or numjobs")]
    TooSmall,
    #[error("the disk is read-only; use a pattern that only reads")]
    ReadOnly,
    #[error("the disk cannot discard; use another pattern")]
    NoDiscard,
    #[error("a trim leaves nothing to verify; use a pattern that reads or writes")]
    VerifiedTrim,
    #[error("cannot get buffers: {0}; lower iodepth or bs")]
    Memory(#[from] io::Error),
    #[error(transparent)]
    Poller(#[from] PollerGone),
}

impl Workload {
    /// How many blocks of `block_len` the range has.
    fn blocks(&self, disk: &Geometry) -> Result<u64, LoadError> {
        for (name, value) in [("bs", self.block_len), ("offset", self.offset)] {
            if !value.is_multiple_of(disk.block_len.into()) {
                return Err(LoadError::Unaligned { name, value, block_len: disk.block_len });
            }
        }
        let rest = disk.bytes().checked_sub(self.offset);
        let rest = rest.filter(|rest| self.size.is_none_or(|size| size <= *rest));
        let size = self.size.unwrap_or(rest.unwrap_or(0));
        match self.pattern.mix {
            _ if !(1..=MAX_BLOCK_LEN).contains(&self.block_len) => Err(LoadError::BlockLen),
            _ if self.depth == 0 || self.jobs == 0 => Err(LoadError::NoWork),
            _ if rest.is_none() => Err(LoadError::PastTheEnd(disk.bytes())),
            _ if size / self.block_len < self.jobs as u64 => Err(LoadError::TooSmall),
            _ if disk.read_only && self.pattern.changes_data() => Err(LoadError::ReadOnly),
            Mix::Trim if self.verify => Err(LoadError::VerifiedTrim),
            Mix::Trim if !disk.can_discard => Err(LoadError::NoDiscard),
            _ => Ok(size / self.block_len),
        }
    }
}

/// A view of a running load, for any thread. It is updated ten times a second.
#[derive(Default)]
pub struct Progress {
    ios: AtomicU64,
    stopped: AtomicBool,
}

impl Progress {
    /// Completed so far.
    pub fn ios(&self) -> u64 {
        self.ios.load(Relaxed)
    }

    /// Ends the run early, with a report of what was done.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("at byte {offset}: {error}")]
    Io { offset: u64, error: IoError },
    #[error("at byte {offset}: the data is not what was written")]
    Mismatch { offset: u64 },
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Latency {
    pub mean: f64,
    pub min: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

/// About the I/O that succeeded.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Figures {
    pub ios: u64,
    pub iops: f64,
    pub bytes_per_sec: f64,
    pub latency_ns: Latency,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub all: Figures,
    pub read: Figures,
    /// Trims count as writes.
    pub write: Figures,
    pub runtime_sec: f64,
    /// Failed requests and mismatches, in any phase.
    pub errors: u64,
    /// What was read and found to be what a verifying run wrote there.
    pub verified_bytes: u64,
    #[serde(skip)]
    pub first_fault: Option<Fault>,
}

/// What one job, or several, did.
struct Tally {
    reads: Histogram<u64>,
    writes: Histogram<u64>,
    elapsed: Duration,
    errors: u64,
    verified_bytes: u64,
    first_fault: Option<Fault>,
}

impl Tally {
    fn new() -> Self {
        let hour = 3_600_000_000_000;
        let nanoseconds = || Histogram::new_with_max(hour, 3).expect("valid bounds");
        Self {
            reads: nanoseconds(),
            writes: nanoseconds(),
            elapsed: Duration::ZERO,
            errors: 0,
            verified_bytes: 0,
            first_fault: None,
        }
    }

    fn add(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.errors += other.errors;
        self.verified_bytes += other.verified_bytes;
        self.first_fault = self.first_fault.or(other.first_fault);
    }

    fn report(self, block_len: u64) -> Report {
        let runtime_sec = self.elapsed.as_secs_f64();
        let figures = |times: &Histogram<u64>| {
            let iops = if times.is_empty() { 0.0 } else { times.len() as f64 / runtime_sec };
            let [p50, p90, p99, p999] =
                [0.5, 0.9, 0.99, 0.999].map(|at| times.value_at_quantile(at));
            let (mean, min, max) = (times.mean(), times.min(), times.max());
            let latency_ns = Latency { mean, min, p50, p90, p99, p999, max };
            Figures { ios: times.len(), iops, bytes_per_sec: iops * block_len as f64, latency_ns }
        };
        let mut all = self.reads.clone();
        all += &self.writes;
        Report {
            all: figures(&all),
            read: figures(&self.reads),
            write: figures(&self.writes),
            runtime_sec,
            errors: self.errors,
            verified_bytes: self.verified_bytes,
            first_fault: self.first_fault,
        }
    }
}

/// Runs `workload` on `pollers`. Works from any thread or executor.
pub async fn run(
    bdev: Arc<dyn Bdev>,
    pollers: &Pollers,
    workload: &Workload,
    progress: &Arc<Progress>,
) -> Result<Report, LoadError> {
    let (blocks, jobs) = (workload.blocks(&bdev.geometry())?, workload.jobs as u64);
    let (report, reports) = async_channel::unbounded();
    for (index, poller) in (0..jobs).zip(pollers.all().iter().cycle()) {
        let edge = |index: u64| blocks / jobs * index + (blocks % jobs).min(index);
        let is_shared = workload.pattern.random && !workload.verify;
        let range = if is_shared { 0..blocks } else { edge(index)..edge(index + 1) };
        let (bdev, workload, progress) = (bdev.clone(), workload.clone(), progress.clone());
        let report = report.clone();
        let job = move || async move {
            drop(report.send(job::run(bdev, workload, range, progress).await).await);
        };
        poller.spawn(job).await?;
    }
    drop(report);
    let (mut total, mut outcome) = (Tally::new(), Ok(()));
    for _ in 0..jobs {
        match reports.recv().await.map_err(|_| PollerGone)? {
            Ok(tally) => total.add(tally),
            Err(error) => {
                progress.stop();
                outcome = Err(error);
            }
        }
    }
    Ok(outcome.map(|()| total.report(workload.block_len))?)
}
