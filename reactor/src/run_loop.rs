//! The loop: poll the sources, run the tasks, flush, and sleep when nothing comes.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::budget::Budget;
use crate::core::{self, Core};
use crate::remote::Inbox;
use crate::ring::Driver;
use crate::scheduling::{Priority, is_core_wanted, set_priority};
use crate::task::{self, Tasks};
use crate::timer::Timers;
use crate::{CacheStats, DEFAULT_PINNED_BYTES, allocations, recycle};

/// How to wait for a source between its events. A poller follows the most modest of its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Idling {
    /// The source's work is done by kernel threads that need this core.
    Yield,
    /// The source's work is done by hardware or on another core.
    Spin,
}

/// How long a poller that has run out of work keeps looking before it sleeps.
const PATIENCE: Duration = Duration::from_micros(200);
/// The same, where kernel threads serve a source and make round trips long. Timers do not earn it.
const SOFT_PATIENCE: Duration = Duration::from_millis(1);
/// A spinning poller still offers its core this often, in case its peer shares it.
const SPIN_STRETCH: Duration = Duration::from_micros(20);
/// An offer that lasts this long was taken, or met an interrupt.
const SLOW_OFFER: Duration = Duration::from_micros(3);
/// Once another thread has taken the core, it is offered at every turn for this long.
const SHARING_MEMORY: Duration = Duration::from_millis(5);
/// A poller that has not been idle for this long is short of time.
const LEISURE_MEMORY: Duration = Duration::from_micros(100);

/// How long [`note_crowd`] holds.
const CROWD_MEMORY: Duration = Duration::from_millis(100);

/// More than it takes to empty a full completion queue, for a poller that is never idle.
const BACKLOG_TURNS: usize = 1024;

/// Something that is polled on every turn, such as a completion queue.
pub trait Source {
    /// Takes in what has arrived; true if anything had.
    fn poll(&self) -> bool;

    /// Sends off what this turn's tasks have queued.
    fn flush(&self) {}

    /// Arranges for the next event to end the poller's sleep, by way of [`crate::ring::alarm`]
    /// or a task's wait on a descriptor. The source is polled once more before the poller sleeps.
    fn arm(&self);

    /// The poller is awake again, and needs no wake-ups.
    fn disarm(&self) {}

    fn idling(&self) -> Idling;
}

/// Polls `source` on this thread's reactor until it is dropped.
pub fn watch(source: &Rc<impl Source + 'static>) {
    let source = Rc::downgrade(source);
    core::with(|core| core.run_loop.sources.borrow_mut().push(source));
}

/// Waits until the tasks have seen all that had arrived at this poller's sources.
pub async fn catch_up() {
    for _ in 0..BACKLOG_TURNS {
        crate::yield_now().await;
        if !core::with(|core| core.run_loop.had_arrivals.get()) {
            return;
        }
    }
}

/// Says that a queue is deep enough to give kernel threads work for every core. If such threads
/// serve this poller, it then sleeps at once, since they are placed better around a poller that
/// sleeps than around one that yields. It also gives up its priority, which cuts their batches short.
#[inline]
pub fn note_crowd() {
    core::with(|core| core.run_loop.crowded_until.set(crate::now() + CROWD_MEMORY));
}

/// One poller's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Time in turns that found work.
    pub busy: Duration,
    /// Time spent looking for work, or asleep.
    pub idle: Duration,
    pub sleeps: u64,
    /// Heap allocations on this thread, if [`crate::CountingAllocator`] is in use.
    pub allocations: u64,
    pub cache: CacheStats,
}

pub fn stats() -> Stats {
    core::with(|core| {
        let (state, pinned_bytes) = (&core.run_loop, core.budget.used());
        Stats {
            busy: state.started.elapsed().saturating_sub(state.idle.get()),
            idle: state.idle.get(),
            sleeps: state.sleeps.get(),
            allocations: allocations::on_this_thread(),
            cache: CacheStats { pinned_bytes, ..core.caches.stats() },
        }
    })
}

pub(crate) struct LoopState {
    sources: RefCell<Vec<Weak<dyn Source>>>,
    started: Instant,
    idle: Cell<Duration>,
    sleeps: Cell<u64>,
    crowded_until: Cell<Instant>,
    shared_until: Cell<Instant>,
    /// In this turn.
    had_arrivals: Cell<bool>,
    /// When work last came from anywhere but a timer.
    heard: Cell<Instant>,
    at_leisure_until: Cell<Instant>,
}

impl LoopState {
    /// Whether it has just been idle, on a core that no fabric's threads need.
    #[inline]
    pub fn has_time_to_spare(&self) -> bool {
        crate::now() < self.at_leisure_until.get()
    }

    /// Sources may be added or dropped by `visit`.
    #[inline]
    fn each_source(&self, mut visit: impl FnMut(&dyn Source)) {
        let mut at = 0;
        while let Some(source) = { self.sources.borrow().get(at).map(Weak::upgrade) } {
            match source {
                Some(source) => {
                    visit(&*source);
                    at += 1;
                }
                None => drop(self.sources.borrow_mut().swap_remove(at)),
            }
        }
    }
}

/// Makes the calling thread a poller for as long as it lives.
pub struct Reactor(Rc<Core>);

/// Runs `future`, and the tasks that it spawns, on a new reactor on this thread.
///
/// # Panics
/// If io_uring is not available; [`Reactor::new`] returns that as an error.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    Reactor::new(DEFAULT_PINNED_BYTES).expect("a reactor").block_on(future)
}

impl Reactor {
    pub fn new(pinned_bytes: usize) -> io::Result<Self> {
        let core = Rc::new(Core {
            inbox: Inbox::new()?,
            tasks: Tasks::new(),
            timers: Timers::new(),
            ring: Driver::new()?,
            budget: Budget::new(pinned_bytes),
            caches: Default::default(),
            run_loop: LoopState {
                sources: RefCell::default(),
                started: Instant::now(),
                idle: Cell::default(),
                sleeps: Cell::default(),
                crowded_until: Cell::new(Instant::now()),
                shared_until: Cell::new(Instant::now()),
                had_arrivals: Cell::default(),
                heard: Cell::new(Instant::now()),
                at_leisure_until: Cell::new(Instant::now()),
            },
        });
        // SAFETY: the core is on the heap, and `drop` uninstalls it before it goes.
        unsafe { core::install(&core) };
        Ok(Self(core))
    }

    /// Turns until `future` ends. Spawned tasks stay, and go on in the next call.
    pub fn block_on<T>(&mut self, future: impl Future<Output = T>) -> T {
        let core = &*self.0;
        let waker = task::waker(core.inbox.id, task::ROOT);
        let mut future = pin!(future);
        core.timers.advance();
        core.tasks.schedule(task::ROOT);
        loop {
            if core.tasks.take_root_wake() {
                let outcome = future.as_mut().poll(&mut Context::from_waker(&waker));
                if let Poll::Ready(value) = outcome {
                    self.flush();
                    return value;
                }
            }
            if !self.step() {
                self.idle();
            }
        }
    }

    /// One turn that never waits, for a caller with a loop of its own. True if it found work.
    pub fn turn(&mut self) -> bool {
        self.0.tasks.take_root_wake();
        self.step()
    }

    #[inline]
    fn step(&self) -> bool {
        let core = &*self.0;
        let mut worked = false;
        let now = core.timers.advance();
        let was_woken = core.inbox.drain(|task| core.tasks.schedule(task));
        core.run_loop.each_source(|source| worked |= source.poll());
        core.run_loop.had_arrivals.set(worked);
        worked |= core.ring.reap();
        if worked || was_woken {
            core.run_loop.heard.set(now);
        }
        worked |= core.tasks.run(core.inbox.id);
        self.flush();
        worked || core.tasks.any_ready()
    }

    #[inline]
    fn flush(&self) {
        self.0.run_loop.each_source(|source| source.flush());
        self.0.ring.submit();
    }

    /// Returns once a turn has found work.
    fn idle(&self) {
        let state = &self.0.run_loop;
        let since = crate::now();
        let mut idling = None;
        state.each_source(|source| {
            idling = Some(source.idling().min(idling.unwrap_or(Idling::Spin)));
        });
        let gives_way = idling == Some(Idling::Yield) && since < state.crowded_until.get();
        set_priority(if gives_way { Priority::Ordinary } else { Priority::High });
        let patient_until = match idling {
            _ if gives_way => since,
            Some(Idling::Yield) => (state.heard.get() + SOFT_PATIENCE).max(since + PATIENCE),
            Some(Idling::Spin) => since + PATIENCE,
            // All that can come, such as TCP, comes by way of the kernel, which wakes us.
            None => since,
        };
        let (mut spin_until, mut counted) = (since + SPIN_STRETCH, since);
        loop {
            let now = crate::now();
            if now >= patient_until {
                if self.sleep() {
                    break;
                }
                // Counted before the turn, so that a task which reads the totals sees this sleep.
                let woke = Instant::now();
                state.idle.set(state.idle.get() + (woke - counted));
                counted = woke;
            } else if idling != Some(Idling::Spin) || now < state.shared_until.get() {
                std::thread::yield_now();
            } else if now >= spin_until {
                std::thread::yield_now();
                if now.elapsed() > SLOW_OFFER && is_core_wanted() {
                    state.shared_until.set(now + SHARING_MEMORY);
                }
                spin_until = now + SPIN_STRETCH;
            } else {
                std::hint::spin_loop();
            }
            if self.step() {
                break;
            }
        }
        if idling == Some(Idling::Spin) {
            state.at_leisure_until.set(crate::now() + LEISURE_MEMORY);
        }
        state.idle.set(state.idle.get() + crate::now().saturating_duration_since(counted));
    }

    /// True if the last look before sleeping found work.
    fn sleep(&self) -> bool {
        let core = &*self.0;
        core.run_loop.each_source(|source| source.arm());
        // Arming ignores what had already arrived.
        let worked = self.step();
        if !worked && core.inbox.fall_asleep() {
            let limit =
                core.timers.next_deadline().map(|at| at.saturating_duration_since(crate::now()));
            core.run_loop.sleeps.set(core.run_loop.sleeps.get() + 1);
            core.ring.wait(core.inbox.doorbell(), limit);
        }
        core.inbox.wake_up();
        core.run_loop.each_source(|source| source.disarm());
        worked
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.0.tasks.clear();
        crate::lasting::finish(|| self.step());
        self.0.tasks.clear();
        self.0.ring.cancel_all();
        self.0.caches.clear();
        core::uninstall();
        recycle::purge();
    }
}
