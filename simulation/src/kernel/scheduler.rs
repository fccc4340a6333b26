//! The agenda, and the baton that lets one thread run.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;

use super::{Exclusive, readiness};
use crate::chance::{self, Hazard, Pace};
use crate::report;

/// Every fault ends within 25 s, so a run that lasts this long is stuck.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// A thread's own clock runs ahead while it works or spins, which spares a switch of threads for
/// every turn of a poller.
const CLOCK_READING: Duration = Duration::from_micros(11);
const YIELDING: Duration = Duration::from_micros(200);
const LONGEST_LEAD: Duration = Duration::from_millis(2);

static NOW_NS: AtomicU64 = AtomicU64::new(0);
static SCHEDULER: Exclusive<Scheduler> = Exclusive::new(Scheduler {
    agenda: BTreeMap::new(),
    entries: 0,
    threads: Vec::new(),
    waiting: Vec::new(),
});

thread_local! {
    static THIS: Cell<Option<usize>> = const { Cell::new(None) };
    static OWN_CLOCK: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// What a thread can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Futex(usize),
    Exit(usize),
    Ring(usize),
    Readable(i32),
    DeviceEvent(usize),
    Acknowledgement,
    Machine(usize),
}

/// A time, and a number that keeps entries of one time in order.
type Slot = (Duration, u64);

enum Entry {
    Resume(usize),
    Run(Box<dyn FnOnce() + Send>),
}

struct Thread {
    baton: &'static AtomicU32,
    resumes: Option<Slot>,
    frozen_until: Duration,
}

struct Scheduler {
    agenda: BTreeMap<Slot, Entry>,
    entries: u64,
    threads: Vec<Thread>,
    waiting: Vec<(Topic, usize)>,
}

impl Scheduler {
    fn add(&mut self, at: Duration, entry: Entry) -> Slot {
        self.entries += 1;
        self.agenda.insert((at, self.entries), entry);
        (at, self.entries)
    }

    fn resume(&mut self, thread: usize, at: Duration) {
        let slot = self.add(at.max(self.threads[thread].frozen_until), Entry::Resume(thread));
        self.threads[thread].resumes.replace(slot).map(|earlier| self.agenda.remove(&earlier));
    }

    fn new_thread(&mut self) -> usize {
        let baton = Box::leak(Box::default());
        self.threads.push(Thread { baton, resumes: None, frozen_until: Duration::ZERO });
        self.threads.len() - 1
    }
}

pub fn begin() {
    THIS.set(Some(SCHEDULER.with(Scheduler::new_thread)));
}

/// `None` outside the simulation.
pub fn this_thread() -> Option<usize> {
    THIS.get()
}

pub fn now() -> Duration {
    Duration::from_nanos(NOW_NS.load(Relaxed))
}

pub(super) fn own_clock() -> Duration {
    OWN_CLOCK.get().max(now())
}

pub(super) fn read_clock() -> Duration {
    OWN_CLOCK.set(own_clock() + CLOCK_READING);
    OWN_CLOCK.get()
}

/// Runs `act`, which must not block, between the turns of threads.
pub fn after(delay: Duration, act: impl FnOnce() + Send + 'static) {
    SCHEDULER.with(|it| it.add(now() + delay, Entry::Run(Box::new(act))));
}

/// Keeps `thread` from running for a while.
pub fn freeze(thread: usize, time: Duration) {
    SCHEDULER.with(|it| {
        it.threads[thread].frozen_until = now() + time;
        it.threads[thread].resumes.inspect(|(at, _)| it.resume(thread, *at));
    });
}

fn latency() -> Duration {
    if chance::strikes(Hazard::Stall) { chance::outage() } else { chance::delay(Pace::Thread) }
}

/// Wakes at most `most` of those who wait for `topic`, and says how many.
pub(super) fn wake_some(topic: Topic, most: usize) -> usize {
    SCHEDULER.with(|it| {
        let mut woken = 0;
        while let Some(at) = it.waiting.iter().position(|(awaited, _)| *awaited == topic)
            && woken < most
        {
            let (_, thread) = it.waiting.remove(at);
            it.resume(thread, now() + latency());
            woken += 1;
        }
        woken
    })
}

pub fn wake(topic: Topic) {
    wake_some(topic, usize::MAX);
}

/// False if the deadline came first.
pub(super) fn wait(topic: Option<Topic>, deadline: Option<Duration>) -> bool {
    let this = THIS.get().expect("a simulated thread");
    SCHEDULER.with(|it| {
        it.waiting.extend(topic.map(|topic| (topic, this)));
        deadline.inspect(|&deadline| it.resume(this, deadline));
    });
    let (next, baton) = (next_thread(), SCHEDULER.with(|it| it.threads[this].baton));
    if next != this {
        hand_over(next);
        take(baton);
    }
    SCHEDULER.with(|it| {
        let place = it.waiting.iter().position(|(_, thread)| *thread == this);
        place.map(|at| it.waiting.remove(at)).is_none()
    })
}

pub fn until<T>(topic: Topic, mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => wait(Some(topic), None),
        };
    }
}

/// A point where others may get ahead. The product must hold no lock here, or the order of those
/// that wait for it would depend on its address.
pub fn preempt() {
    if own_clock() > now() + LONGEST_LEAD {
        wait(None, Some(own_clock()));
    } else if chance::one_in(24) {
        wait(None, Some(now() + latency()));
    }
}

pub(super) fn yield_now() {
    OWN_CLOCK.set(own_clock() + YIELDING);
    preempt();
}

/// Works through the agenda as far as a thread that is to run.
fn next_thread() -> usize {
    readiness::collect();
    loop {
        let next = SCHEDULER.with(|it| it.agenda.pop_first());
        let Some(((at, _), entry)) = next else { violation!("deadlock: every thread waits") };
        NOW_NS.fetch_max(at.as_nanos() as u64, Relaxed);
        require!(at < TIME_LIMIT, "deadlock: the run does not end");
        report::digest(at.as_nanos() as u64);
        match entry {
            Entry::Run(act) => act(),
            Entry::Resume(thread) => {
                report::digest(thread as u64);
                SCHEDULER.with(|it| it.threads[thread].resumes = None);
                return thread;
            }
        }
    }
}

fn hand_over(thread: usize) {
    let baton = SCHEDULER.with(|it| it.threads[thread].baton);
    baton.store(1, Release);
    futex::wake(baton, futex::Flags::PRIVATE, 1).expect("a futex");
}

fn take(baton: &AtomicU32) {
    while baton.swap(0, Acquire) == 0 {
        let _ = futex::wait(baton, futex::Flags::PRIVATE, 0, None);
    }
}

/// Gives a new thread's number, and what it must call before anything else.
pub(super) fn enlist() -> (usize, impl FnOnce() + Send) {
    let (thread, baton) = SCHEDULER.with(|it| {
        let thread = it.new_thread();
        it.resume(thread, now() + latency());
        (thread, it.threads[thread].baton)
    });
    let start = move || {
        take(baton);
        THIS.set(Some(thread));
    };
    (thread, start)
}

/// The last thing that a thread does.
pub(super) fn retire() {
    let next = next_thread();
    THIS.set(None);
    hand_over(next);
}
