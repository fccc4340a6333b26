//! One value from one task to another on the same thread, in recycled memory.

use std::cell::Cell;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use crate::recycle;

struct State<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
    /// Set by whichever end goes first; the second frees the state.
    alone: Cell<bool>,
}

struct End<T>(NonNull<State<T>>);

impl<T> End<T> {
    #[inline]
    fn state(&self) -> &State<T> {
        // SAFETY: the state lives until both ends are dropped.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for End<T> {
    #[inline]
    fn drop(&mut self) {
        if self.state().alone.replace(true) {
            // SAFETY: made by `recycle::store`, and the other end is gone.
            unsafe { recycle::release(self.0) };
        }
    }
}

pub struct Sender<T>(End<T>);

/// Yields `None` if the sender is dropped without sending.
#[must_use = "a receiver does nothing until awaited"]
pub struct Receiver<T>(End<T>);

#[inline]
pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let state = recycle::store(|| State {
        value: Cell::new(None),
        waker: Cell::new(None),
        alone: Cell::new(false),
    });
    (Sender(End(state)), Receiver(End(state)))
}

impl<T> Sender<T> {
    #[inline]
    pub fn send(self, value: T) {
        self.0.state().value.set(Some(value));
    }
}

impl<T> Drop for Sender<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(waker) = self.0.state().waker.take() {
            waker.wake();
        }
    }
}

impl<T> Unpin for Receiver<T> {}

impl<T> Future for Receiver<T> {
    type Output = Option<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let state = self.0.state();
        if state.alone.get() {
            return Poll::Ready(state.value.take());
        }
        state.waker.set(Some(context.waker().clone()));
        Poll::Pending
    }
}
