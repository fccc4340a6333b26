//! Counts of the fabric objects that exist, to show that none is left behind.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) static QUEUE_PAIRS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static COMPLETION_QUEUES: AtomicUsize = AtomicUsize::new(0);
pub(crate) static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static WINDOWS: AtomicUsize = AtomicUsize::new(0);

/// What this process holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub queue_pairs: usize,
    pub completion_queues: usize,
    pub memory_regions: usize,
    pub memory_windows: usize,
}

pub fn census() -> Census {
    Census {
        queue_pairs: QUEUE_PAIRS.load(Relaxed),
        completion_queues: COMPLETION_QUEUES.load(Relaxed),
        memory_regions: REGISTRATIONS.load(Relaxed),
        memory_windows: WINDOWS.load(Relaxed),
    }
}

/// Counts its owner for as long as it lives.
pub(crate) struct Counted(&'static AtomicUsize);

impl Counted {
    pub fn new(count: &'static AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
