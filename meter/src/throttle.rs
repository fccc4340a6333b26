//! Rate limits that hold across pollers.
//!
//! Each limit is a timeline on which pollers book their turns. A poller books at least a
//! millisecond's worth and spends that locally, so it writes to shared memory at most about a
//! thousand times a second, whatever the rate.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::Kind;

const BOOKINGS_PER_SECOND: u64 = 1000;
/// Unused time that may still be booked, so that a host's short pauses do not cost it its rate.
const BURST_NS: u64 = 100_000_000;

/// Per second; `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub operations: Option<NonZeroU64>,
    pub bytes: Option<NonZeroU64>,
    pub read_bytes: Option<NonZeroU64>,
    pub written_bytes: Option<NonZeroU64>,
}

/// One allowance, shared by every meter that it is set on.
#[derive(Debug)]
pub struct Throttle {
    rates: Rates,
    epoch: Instant,
    /// For each rate, the end of the last booking, in nanoseconds from `epoch`.
    booked_until: [AtomicU64; 4],
}

impl Throttle {
    /// `None` if the rates limit nothing.
    pub fn new(rates: Rates) -> Option<Arc<Self>> {
        let throttle = Self { rates, epoch: Instant::now(), booked_until: Default::default() };
        (rates != Rates::default()).then(|| Arc::new(throttle))
    }

    pub fn rates(&self) -> Rates {
        self.rates
    }
}

/// What one poller has booked and not yet spent.
pub(crate) struct Lease {
    throttle: Arc<Throttle>,
    bookings: [Cell<Booking>; 4],
}

#[derive(Clone, Copy, Default)]
struct Booking {
    units: u64,
    from_ns: u64,
}

impl Lease {
    pub fn new(throttle: Arc<Throttle>) -> Self {
        Self { throttle, bookings: Default::default() }
    }

    /// Takes an operation's share, and says when it may start.
    pub fn book(&self, kind: Kind, bytes: u64, now: Instant) -> Instant {
        let Throttle { rates, epoch, booked_until } = &*self.throttle;
        let now_ns = saturate(now.saturating_duration_since(*epoch).as_nanos());
        let only = |wanted| if kind == wanted { bytes } else { 0 };
        let (read, written) = (only(Kind::Read), only(Kind::Write));
        let costs = [
            (rates.operations, 1),
            (rates.bytes, read + written),
            (rates.read_bytes, read),
            (rates.written_bytes, written),
        ];
        let mut start_ns = 0;
        for (((rate, cost), booking), timeline) in
            costs.into_iter().zip(&self.bookings).zip(booked_until)
        {
            let Some(rate) = rate.filter(|_| cost > 0) else { continue };
            let Booking { mut units, mut from_ns } = booking.get();
            if units < cost {
                let more = (cost - units).max(rate.get() / BOOKINGS_PER_SECOND);
                let span = saturate(u128::from(more) * 1_000_000_000 / u128::from(rate.get()));
                let start = |booked: u64| booked.max(now_ns.saturating_sub(BURST_NS));
                let extend = |booked| Some(start(booked).saturating_add(span));
                let (Ok(booked) | Err(booked)) = timeline.try_update(Relaxed, Relaxed, extend);
                (units, from_ns) = (units + more, start(booked));
            }
            booking.set(Booking { units: units - cost, from_ns });
            start_ns = start_ns.max(from_ns);
        }
        *epoch + Duration::from_nanos(start_ns)
    }
}

pub(crate) fn saturate(nanoseconds: u128) -> u64 {
    nanoseconds.try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many operations some pollers get through in ten seconds, each waiting for its last.
    fn passed(rates: Rates, pollers: usize, kind: Kind, bytes: u64) -> u64 {
        let throttle = Throttle::new(rates).unwrap();
        let start = throttle.epoch + Duration::from_secs(60);
        let mut clocks: Vec<_> =
            (0..pollers).map(|_| (start, Lease::new(throttle.clone()))).collect();
        (0..)
            .find(|_| {
                let (now, lease) = clocks.iter_mut().min_by_key(|(now, _)| *now).unwrap();
                *now = lease.book(kind, bytes, *now).max(*now) + Duration::from_micros(5);
                *now - start > Duration::from_secs(10)
            })
            .unwrap()
    }

    #[test]
    fn a_limit_holds_across_any_number_of_pollers() {
        let rate = NonZeroU64::new;
        for pollers in [1, 2, 8] {
            for (rates, expected) in [
                (Rates { operations: rate(50), ..Rates::default() }, 500),
                (Rates { operations: rate(33_333), ..Rates::default() }, 333_330),
                (
                    Rates { bytes: rate(4 << 20), operations: rate(5000), ..Rates::default() },
                    10_240,
                ),
                (
                    Rates { read_bytes: rate(1 << 20), written_bytes: rate(1), ..Rates::default() },
                    2560,
                ),
            ] {
                let passed = passed(rates, pollers, Kind::Read, 4096);
                assert!(
                    passed.abs_diff(expected) <= expected / 50,
                    "{rates:?} on {pollers}: {passed}"
                );
            }
        }
    }
}
