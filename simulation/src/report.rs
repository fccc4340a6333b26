//! What a seed has to say: its trace, its counts, its digest, and why it failed.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tracing_subscriber::fmt::format::Writer;

use crate::kernel::{self, Exclusive};

static SEED: AtomicU64 = AtomicU64::new(0);
static DIGEST: AtomicU64 = AtomicU64::new(0);
static TRACING: AtomicBool = AtomicBool::new(false);
static COUNTS: Exclusive<BTreeMap<&'static str, u64>> = Exclusive::new(BTreeMap::new());

/// A line for `--trace`. It may hold no address, since those differ from run to run.
macro_rules! trace {
    ($($line:tt)+) => {
        if $crate::report::is_tracing() {
            println!("{} {}", $crate::report::Stamp, format_args!($($line)+));
        }
    };
}

/// Ends the seed as a failure.
macro_rules! violation {
    ($($why:tt)+) => { $crate::report::fail(format_args!($($why)+)) };
}

macro_rules! require {
    ($holds:expr, $($why:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            violation!($($why)+)
        }
    }};
}

/// The virtual time, in seconds.
pub struct Stamp;

impl fmt::Display for Stamp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:10.6}", kernel::now().as_secs_f64())
    }
}

pub fn begin(seed: u64, trace: bool) {
    SEED.store(seed, Relaxed);
    TRACING.store(trace, Relaxed);
    std::panic::set_hook(Box::new(|panic| violation!("{}", panic.to_string().replace('\n', " "))));
    if trace {
        let stamp: fn(&mut Writer<'_>) -> fmt::Result = |out| write!(out, "{Stamp}");
        tracing_subscriber::fmt().with_timer(stamp).with_target(false).init();
    }
}

pub fn is_tracing() -> bool {
    TRACING.load(Relaxed)
}

/// Counts something that a run of many seeds should have met.
pub fn count(name: &'static str) {
    COUNTS.with(|counts| *counts.entry(name).or_default() += 1);
}

pub fn digest(value: u64) {
    let mixed = (DIGEST.load(Relaxed).rotate_left(5) ^ value).wrapping_mul(0x517c_c1b7_2722_0a95);
    DIGEST.store(mixed, Relaxed);
}

pub fn fail(why: fmt::Arguments<'_>) -> ! {
    println!("seed {} at {} s: {why}", SEED.load(Relaxed), Stamp.to_string().trim());
    exit(1)
}

/// Writes the digest, and then each count with its name.
pub fn pass(mut out: impl Write) -> ! {
    let mut summary = format!("{:016x}\n", DIGEST.load(Relaxed));
    summary += &format!("{} virtual milliseconds\n", kernel::now().as_millis());
    COUNTS.with(|counts| counts.iter().for_each(|(name, n)| summary += &format!("{n} {name}\n")));
    out.write_all(summary.as_bytes()).expect("the runner reads");
    exit(0)
}

fn exit(status: i32) -> ! {
    // SAFETY: ends the process, and runs nothing more.
    unsafe { libc::_exit(status) }
}
