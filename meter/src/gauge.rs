//! The shared meter, and each poller's side of it.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use millrace_reactor::{now, sleep_until};
use parking_lot::Mutex;
use pin_project_lite::pin_project;

use crate::throttle::{Lease, saturate};
use crate::{Histogram, Kind, Reading, Throttle, Totals, Wait};

/// How soon an operation that waits for its turn notices a new limit.
const RECHECK_PERIOD: Duration = Duration::from_millis(100);
/// Of the operations that end in the turn in which they began, one in this many reads the clock.
/// A prime, so that it does not keep step with the queue depth.
const CLOCK_SAMPLING: u32 = 37;

/// A number with one writer, which therefore needs no locked instruction.
#[derive(Default)]
struct Count(AtomicU64);

impl Count {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Counts one for as long as the result lives.
    #[inline]
    fn hold(&self) -> Held<'_> {
        self.add(1);
        Held(self)
    }
}

struct Held<'a>(&'a Count);

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

#[derive(Default)]
struct KindCounts {
    operations: Count,
    bytes: Count,
    errors: Count,
    latency_ns: Count,
    least_latency_ns: Count,
    most_latency_ns: Count,
}

/// One thread's counters, on cache lines of their own.
#[repr(align(128))]
struct Shard {
    thread_id: i32,
    in_flight: Count,
    waiting: [Count; 4],
    stalls: [Count; 4],
    kinds: [KindCounts; 4],
    latencies: [Count; Histogram::BUCKETS],
}

impl Shard {
    fn new(thread_id: i32) -> Self {
        let (in_flight, waiting, stalls, kinds) = Default::default();
        let latencies = std::array::from_fn(|_| Count::default());
        Self { thread_id, in_flight, waiting, stalls, kinds, latencies }
    }

    fn read(&self) -> Reading {
        Reading {
            totals: self.kinds.each_ref().map(|kind| Totals {
                operations: kind.operations.get(),
                bytes: kind.bytes.get(),
                errors: kind.errors.get(),
                latency_ns: kind.latency_ns.get(),
                least_latency_ns: kind.least_latency_ns.get(),
                most_latency_ns: kind.most_latency_ns.get(),
            }),
            waiting: self.waiting.each_ref().map(Count::get),
            stalls: self.stalls.each_ref().map(Count::get),
            in_flight: self.in_flight.get(),
            latencies: Histogram(self.latencies.iter().map(Count::get).collect()),
        }
    }
}

/// The counters and the limit of one disk, export or host.
#[derive(Default)]
pub struct Meter {
    /// Changes with `throttle`, so that gauges need not take its lock to see that it has not.
    generation: AtomicU64,
    throttle: Mutex<Option<Arc<Throttle>>>,
    shards: Mutex<Vec<Arc<Shard>>>,
}

impl Meter {
    /// A gauge for the calling poller.
    pub fn open(self: &Arc<Self>) -> Gauge {
        let thread_id = rustix::thread::gettid().as_raw_nonzero().get();
        let mut shards = self.shards.lock();
        let shard = shards.iter().find(|shard| shard.thread_id == thread_id).cloned();
        let shard = shard.unwrap_or_else(|| {
            shards.push(Arc::new(Shard::new(thread_id)));
            shards[shards.len() - 1].clone()
        });
        let (generation, lease, until_sample, sample_ns, stays) = Default::default();
        Gauge {
            meter: self.clone(),
            shard,
            generation,
            lease,
            until_sample,
            sample_ns,
            _stays: stays,
        }
    }

    pub fn throttle(&self) -> Option<Arc<Throttle>> {
        self.throttle.lock().clone()
    }

    /// Takes effect at once, on waiting operations too.
    pub fn set_throttle(&self, throttle: Option<Arc<Throttle>>) {
        let mut own = self.throttle.lock();
        if own.as_ref().map(Arc::as_ptr) != throttle.as_ref().map(Arc::as_ptr) {
            *own = throttle;
            self.generation.fetch_add(1, Release);
        }
    }

    pub fn read(&self) -> Reading {
        self.read_by_thread().iter().fold(Reading::default(), |sum, (_, part)| sum.plus(part))
    }

    /// With the ID of each thread that has opened a gauge.
    pub fn read_by_thread(&self) -> Vec<(i32, Reading)> {
        let shards = self.shards.lock().clone();
        shards.iter().map(|shard| (shard.thread_id, shard.read())).collect()
    }

    /// Starts the least and most latencies afresh.
    pub fn forget_extremes(&self) {
        for kind in self.shards.lock().iter().flat_map(|shard| &shard.kinds) {
            kind.least_latency_ns.set(0);
            kind.most_latency_ns.set(0);
        }
    }
}

/// One poller's side of a [`Meter`].
pub struct Gauge {
    meter: Arc<Meter>,
    shard: Arc<Shard>,
    generation: Cell<u64>,
    lease: RefCell<Option<Lease>>,
    until_sample: Cell<u32>,
    sample_ns: Cell<u64>,
    /// On another thread it would be the shard's second writer.
    _stays: std::marker::PhantomData<*const ()>,
}

/// An operation in flight. If dropped, it is not counted.
#[must_use]
pub struct Operation<'a> {
    gauge: &'a Gauge,
    began: Instant,
    _in_flight: Held<'a>,
}

impl Operation<'_> {
    #[inline]
    pub fn end(self, kind: Kind, bytes: u64, succeeded: bool) {
        self.gauge.record(kind, bytes, succeeded, now().saturating_duration_since(self.began));
    }
}

impl Gauge {
    #[inline]
    pub fn begin(&self) -> Operation<'_> {
        Operation { gauge: self, began: now(), _in_flight: self.shard.in_flight.hold() }
    }

    /// Counts an operation that began and ended in this turn of the poller.
    #[inline]
    pub fn count(&self, kind: Kind, bytes: u64, succeeded: bool) {
        self.record(kind, bytes, succeeded, Duration::ZERO);
    }

    #[inline]
    fn record(&self, kind: Kind, bytes: u64, succeeded: bool, across_turns: Duration) {
        let counts = &self.shard.kinds[kind as usize];
        if !succeeded {
            return counts.errors.add(1);
        }
        let latency = match across_turns {
            Duration::ZERO => self.time_in_this_turn_ns(),
            longer => saturate(longer.as_nanos()),
        };
        counts.operations.add(1);
        counts.bytes.add(bytes);
        counts.latency_ns.add(latency);
        if latency > counts.most_latency_ns.get() {
            counts.most_latency_ns.set(latency);
        }
        if latency <= counts.least_latency_ns.get().wrapping_sub(1) {
            counts.least_latency_ns.set(latency);
        }
        self.shard.latencies[Histogram::bucket_of(latency)].add(1);
    }

    #[inline]
    fn time_in_this_turn_ns(&self) -> u64 {
        let left = self.until_sample.get().checked_sub(1);
        self.until_sample.set(left.unwrap_or(CLOCK_SAMPLING - 1));
        if left.is_none() {
            self.sample_ns.set(saturate(now().elapsed().as_nanos()).max(1));
        }
        self.sample_ns.get()
    }

    /// Runs `work`, and shows any time that it has to wait as `wait`.
    #[inline]
    pub fn waiting_for<F: Future>(&self, wait: Wait, work: F) -> impl Future<Output = F::Output> {
        Watched { work, shard: &self.shard, wait, waiting: None }
    }

    /// If not, [`Self::take_turn`] has nothing to do.
    #[inline]
    pub fn is_limited(&self) -> bool {
        let generation = self.meter.generation.load(Acquire);
        if generation != self.generation.get() {
            self.renew_lease(generation);
        }
        self.lease.borrow().is_some()
    }

    #[cold]
    fn renew_lease(&self, generation: u64) {
        self.generation.set(generation);
        self.lease.replace(self.meter.throttle().map(Lease::new));
    }

    /// Waits until the limit lets an operation start. [`Kind::Other`] is never held back.
    pub async fn take_turn(&self, kind: Kind, bytes: u64) {
        while kind != Kind::Other && self.is_limited() {
            let generation = self.generation.get();
            let book = |lease: &Lease| lease.book(kind, bytes, now());
            let Some(turn) = self.lease.borrow().as_ref().map(book) else { return };
            let limit_stands = || self.meter.generation.load(Relaxed) == generation;
            let pause = async {
                while now() < turn && limit_stands() {
                    sleep_until(turn.min(now() + RECHECK_PERIOD)).await;
                }
            };
            self.waiting_for(Wait::Limit, pause).await;
            if now() >= turn {
                return;
            }
        }
    }
}

pin_project! {
    /// As an `async fn` it would hold `work` twice.
    struct Watched<'a, F> {
        #[pin]
        work: F,
        shard: &'a Shard,
        wait: Wait,
        waiting: Option<Held<'a>>,
    }
}

impl<F: Future> Future for Watched<'_, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let outcome = this.work.poll(context);
        if outcome.is_pending() && this.waiting.is_none() {
            this.shard.stalls[*this.wait as usize].add(1);
            *this.waiting = Some(this.shard.waiting[*this.wait as usize].hold());
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use millrace_reactor::{block_on, spawn, yield_now};

    use super::*;
    use crate::Rates;

    #[test]
    fn lifting_a_limit_frees_those_that_wait() {
        let meter = Arc::new(Meter::default());
        meter.set_throttle(Throttle::new(Rates { bytes: NonZeroU64::new(1), ..Rates::default() }));
        block_on(async {
            for _ in 0..3 {
                let gauge = meter.open();
                spawn(async move {
                    let operation = gauge.begin();
                    gauge.take_turn(Kind::Read, 1 << 20).await;
                    operation.end(Kind::Read, 1 << 20, true);
                });
            }
            yield_now().await;
            let reading = meter.read();
            assert_eq!((reading.of(Kind::Read).operations, reading.waiting(Wait::Limit)), (1, 2));
            meter.set_throttle(None);
            while meter.read().in_flight > 0 {
                yield_now().await;
            }
        });
        let reading = meter.read();
        assert_eq!((reading.of(Kind::Read).bytes, reading.stalls(Wait::Limit)), (3 << 20, 2));
        assert_eq!(reading.waiting(Wait::Limit), 0);
    }
}
