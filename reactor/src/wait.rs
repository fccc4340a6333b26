//! Ways for the tasks of one thread to wait for each other.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

const WAITERS_AHEAD: usize = 128;

/// Tasks that wait for a condition which other tasks of the thread make true.
#[derive(Default)]
pub struct WaitList(RefCell<Vec<Waker>>);

impl WaitList {
    /// Waits until `check` gives a value; it is asked again after each [`Self::wake_all`].
    #[inline]
    pub fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |context| match check() {
            Some(value) => Poll::Ready(value),
            None => {
                self.add(context.waker());
                Poll::Pending
            }
        })
    }

    pub fn add(&self, waker: &Waker) {
        let mut wakers = self.0.borrow_mut();
        if wakers.capacity() == 0 {
            wakers.reserve(WAITERS_AHEAD);
        }
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    #[inline]
    pub fn wake_all(&self) {
        let mut wakers = self.0.borrow_mut();
        if !wakers.is_empty() {
            wakers.drain(..).for_each(Waker::wake);
        }
    }
}

/// A counted resource, handed out in order of arrival so that large requests do not starve.
#[derive(Clone)]
pub struct Semaphore(Rc<Counter>);

struct Counter {
    available: Cell<usize>,
    next_ticket: Cell<u64>,
    line: RefCell<VecDeque<(u64, Waker)>>,
}

impl Counter {
    #[inline]
    fn wake_first(&self) {
        if let Some((_, waker)) = self.line.borrow().front() {
            waker.wake_by_ref();
        }
    }
}

/// Gives its units back when dropped.
#[must_use]
pub struct Permit {
    counter: Rc<Counter>,
    units: usize,
}

/// Leaves the line when served or cancelled.
struct Place<'a> {
    counter: &'a Counter,
    ticket: u64,
}

impl Semaphore {
    pub fn new(units: usize) -> Self {
        Self(Rc::new(Counter {
            available: Cell::new(units),
            next_ticket: Cell::new(0),
            line: RefCell::new(VecDeque::with_capacity(WAITERS_AHEAD)),
        }))
    }

    pub fn available(&self) -> usize {
        self.0.available.get()
    }

    #[inline]
    fn take(&self, units: usize) -> Option<Permit> {
        self.0.available.set(self.available().checked_sub(units)?);
        Some(Permit { counter: self.0.clone(), units })
    }

    #[inline]
    pub fn try_acquire(&self, units: usize) -> Option<Permit> {
        if self.0.line.borrow().is_empty() { self.take(units) } else { None }
    }

    /// `units` must not exceed the semaphore's total, or this waits for ever.
    pub async fn acquire(&self, units: usize) -> Permit {
        if let Some(permit) = self.try_acquire(units) {
            return permit;
        }
        let counter = &*self.0;
        let place =
            Place { counter, ticket: counter.next_ticket.replace(counter.next_ticket.get() + 1) };
        poll_fn(|context| {
            let mut line = counter.line.borrow_mut();
            let at = line.partition_point(|(ticket, _)| *ticket < place.ticket);
            match line.get_mut(at) {
                Some((_, waker)) => waker.clone_from(context.waker()),
                None => line.push_back((place.ticket, context.waker().clone())),
            }
            let permit = if at == 0 { self.take(units) } else { None };
            permit.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut line = self.counter.line.borrow_mut();
        if let Ok(at) = line.binary_search_by_key(&self.ticket, |(ticket, _)| *ticket) {
            line.remove(at);
        }
        drop(line);
        self.counter.wake_first();
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.counter.available.set(self.counter.available.get() + self.units);
        self.counter.wake_first();
    }
}
