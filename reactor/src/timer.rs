//! Timers, and the reactor's clock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::future;

use crate::core;

type Key = (Instant, u64);

pub(crate) struct Timers {
    now: Cell<Instant>,
    turns: Cell<u64>,
    serial: Cell<u64>,
    /// Sorted. Unlike a tree it allocates nothing once it has grown.
    pending: RefCell<VecDeque<(Key, Waker)>>,
}

impl Timers {
    pub fn new() -> Self {
        let pending = RefCell::new(VecDeque::with_capacity(256));
        Self { now: Cell::new(Instant::now()), turns: Cell::new(0), serial: Cell::new(0), pending }
    }

    /// Reads the clock and wakes the timers that are due.
    #[inline]
    pub fn advance(&self) -> Instant {
        let now = Instant::now();
        self.now.set(now);
        self.turns.set(self.turns.get() + 1);
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let due = self.pending.borrow_mut().pop_front();
            due.into_iter().for_each(|(_, waker)| waker.wake());
        }
        now
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.pending.borrow().front().map(|((deadline, _), _)| *deadline)
    }

    fn find(&self, key: Key) -> Result<usize, usize> {
        self.pending.borrow().binary_search_by_key(&key, |(key, _)| *key)
    }
}

/// The time at the start of this turn of the reactor; on other threads, the present.
#[inline]
pub fn now() -> Instant {
    core::try_with(|core| core.timers.now.get()).unwrap_or_else(Instant::now)
}

/// Tells this turn of this reactor from every other. Messages and I/O completions are taken in
/// only at the start of a turn.
#[inline]
pub fn turn() -> (u32, u64) {
    core::with(|core| (core.inbox.id, core.timers.turns.get()))
}

/// Ends in the first turn that starts at or after its deadline.
#[must_use = "a timer does nothing until awaited"]
pub struct Sleep {
    deadline: Instant,
    serial: Option<u64>,
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, serial: None }
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(Instant::now() + duration)
}

pub(crate) fn next_turn() -> Sleep {
    sleep_until(now())
}

/// `None` if `limit` passes first, in which case `work` is dropped.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        sleep(limit).await;
        None
    };
    future::or(async { Some(work.await) }, expiry).await
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        core::with(|core| {
            let timers = &core.timers;
            let first_poll = self.serial.is_none();
            let serial =
                *self.serial.get_or_insert_with(|| timers.serial.replace(timers.serial.get() + 1));
            let key = (self.deadline, serial);
            match timers.find(key) {
                Ok(at) => timers.pending.borrow_mut()[at].1.clone_from(context.waker()),
                Err(at) if first_poll => {
                    timers.pending.borrow_mut().insert(at, (key, context.waker().clone()));
                }
                Err(_) => return Poll::Ready(()),
            }
            Poll::Pending
        })
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let Some(serial) = self.serial else { return };
        core::try_with(|core| {
            let at = core.timers.find((self.deadline, serial)).ok()?;
            core.timers.pending.borrow_mut().remove(at)
        });
    }
}
