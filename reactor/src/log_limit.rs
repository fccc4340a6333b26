//! Rate-limited logging, for lines that a peer can cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 50;

/// The allowance of one logging call site.
#[derive(Default)]
pub struct LogLimit(Mutex<Option<Period>>);

struct Period {
    start: Instant,
    lines: u32,
}

impl LogLimit {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Whether a line may be logged now. Reports how many were dropped in the last period.
    pub fn admit(&self) -> bool {
        let start = Instant::now();
        let mut period = self.0.lock();
        if let Some(ended) = period.take_if(|period| start - period.start >= PERIOD)
            && ended.lines > LINES_PER_PERIOD
        {
            tracing::warn!("{} lines like the next were dropped", ended.lines - LINES_PER_PERIOD);
        }
        let period = period.get_or_insert(Period { start, lines: 0 });
        period.lines = period.lines.saturating_add(1);
        period.lines <= LINES_PER_PERIOD
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! log_limited {
    ($level:ident, $($line:tt)+) => {{
        static LIMIT: $crate::LogLimit = $crate::LogLimit::new();
        if LIMIT.admit() {
            $crate::tracing::$level!($($line)+);
        }
    }};
}

/// `tracing::warn!`, at most 50 times in 10 s from each call site.
#[macro_export]
macro_rules! warn_limited {
    ($($line:tt)+) => { $crate::log_limited!(warn, $($line)+) };
}

/// `tracing::info!`, at most 50 times in 10 s from each call site.
#[macro_export]
macro_rules! info_limited {
    ($($line:tt)+) => { $crate::log_limited!(info, $($line)+) };
}
