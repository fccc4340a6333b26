//! What a meter shows.

use crate::Histogram;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    Discard,
    /// Flushes, and all that moves no data.
    Other,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Discard, Self::Other];

    pub fn name(self) -> &'static str {
        ["read", "write", "discard", "other"][self as usize]
    }
}

/// What an operation that is not running waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Limit,
    Buffer,
    Fabric,
    Disk,
}

impl Wait {
    pub const ALL: [Self; 4] = [Self::Limit, Self::Buffer, Self::Fabric, Self::Disk];

    pub fn name(self) -> &'static str {
        ["limit", "buffer", "fabric", "disk"][self as usize]
    }
}

/// The operations of one kind that have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub operations: u64,
    pub bytes: u64,
    pub errors: u64,
    pub latency_ns: u64,
    /// The extremes are 0 until an operation has ended.
    pub least_latency_ns: u64,
    pub most_latency_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub(crate) totals: [Totals; 4],
    pub(crate) waiting: [u64; 4],
    pub(crate) stalls: [u64; 4],
    pub in_flight: u64,
    pub latencies: Histogram,
}

impl Reading {
    pub fn of(&self, kind: Kind) -> &Totals {
        &self.totals[kind as usize]
    }

    /// One field, summed over the kinds.
    pub fn sum(&self, field: fn(&Totals) -> u64) -> u64 {
        self.totals.iter().map(field).sum()
    }

    /// How many operations wait for this now.
    pub fn waiting(&self, wait: Wait) -> u64 {
        self.waiting[wait as usize]
    }

    /// How many have ever had to.
    pub fn stalls(&self, wait: Wait) -> u64 {
        self.stalls[wait as usize]
    }

    /// What was counted after `earlier`. Extremes and present values stay as they are.
    #[must_use]
    pub fn since(mut self, earlier: &Self) -> Self {
        self.combine_counts(earlier, u64::saturating_sub);
        self
    }

    #[must_use]
    pub fn plus(mut self, other: &Self) -> Self {
        self.combine_counts(other, u64::wrapping_add);
        for (own, other) in self.totals.iter_mut().zip(&other.totals) {
            let known =
                [own.least_latency_ns, other.least_latency_ns].into_iter().filter(|&it| it > 0);
            own.least_latency_ns = known.min().unwrap_or(0);
            own.most_latency_ns = own.most_latency_ns.max(other.most_latency_ns);
        }
        self.waiting.iter_mut().zip(other.waiting).for_each(|(own, other)| *own += other);
        self.in_flight += other.in_flight;
        self
    }

    fn combine_counts(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        for (own, other) in self.totals.iter_mut().zip(&other.totals) {
            own.operations = with(own.operations, other.operations);
            own.bytes = with(own.bytes, other.bytes);
            own.errors = with(own.errors, other.errors);
            own.latency_ns = with(own.latency_ns, other.latency_ns);
        }
        self.stalls.iter_mut().zip(other.stalls).for_each(|(own, other)| *own = with(*own, other));
        self.latencies.combine(&other.latencies, with);
    }
}
