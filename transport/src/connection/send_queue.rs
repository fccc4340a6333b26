//! A connection's table of send-queue operations: what is queued, what is lent, who waits.

use std::collections::VecDeque;
use std::task::Waker;

use millrace_reactor::Buf;

use crate::fabric::{SendRequest, Work};

/// Slots come back only with a signalled completion, so ask for one at least this often.
const SIGNAL_EVERY: u64 = 64;
/// Buffers this long are few, and a batch of them is slow to end. So each asks for its own
/// completion, and is free again before the peer can ask for the next.
const LARGE_LEN: usize = 128 << 10;

/// Requests are numbered from 1, and each mark below is the number of the last one that is so.
pub(super) struct SendQueue {
    depth: u64,
    pub queued: u64,
    pub posted: u64,
    pub signalled: u64,
    pub succeeded: u64,
    /// Completed, whether well or not.
    pub reaped: u64,
    /// The place in the queue of the next request.
    pub next_slot: usize,
    /// Someone needs to hear that the requests so far have ended.
    pub wants_signal: bool,
    /// The highest that has succeeded, and the READs that have not. On iWARP a later request can
    /// complete while a READ still awaits its data.
    highest_success: u64,
    open_reads: VecDeque<u64>,
    pub batch: Vec<SendRequest>,
    lent: VecDeque<(u64, Buf)>,
    waiters: VecDeque<(u64, Waker)>,
}

impl SendQueue {
    pub fn new(depth: usize) -> Self {
        Self {
            depth: depth as u64,
            queued: 0,
            posted: 0,
            signalled: 0,
            succeeded: 0,
            reaped: 0,
            next_slot: 0,
            wants_signal: false,
            highest_success: 0,
            open_reads: VecDeque::with_capacity(depth),
            batch: Vec::with_capacity(depth),
            lent: VecDeque::with_capacity(depth),
            waiters: VecDeque::with_capacity(depth),
        }
    }

    #[inline]
    pub fn room(&self) -> u64 {
        self.depth - (self.queued - self.reaped)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.room() > 0
    }

    /// Only before the first request.
    pub fn set_depth(&mut self, depth: usize) {
        self.depth = depth as u64;
    }

    pub fn holds_buffers(&self) -> bool {
        !self.lent.is_empty()
    }

    /// `buf` stays here until the request has completed.
    #[inline(always)]
    pub fn push(&mut self, id: u64, work: Work, buf: Option<Buf>) {
        self.queued += 1;
        self.next_slot =
            if self.next_slot as u64 + 1 == self.depth { 0 } else { self.next_slot + 1 };
        self.batch.push(SendRequest { id, signalled: false, work });
        if matches!(work, Work::Read { .. }) {
            self.open_reads.push_back(self.queued);
            self.signal_last();
        }
        if let Some(buf) = buf {
            if buf.is_pooled() && buf.len() >= LARGE_LEN {
                self.signal_last();
            }
            self.wants_signal |= buf.is_pooled() && self.signalled < self.queued;
            self.lent.push_back((self.queued, buf));
        }
    }

    /// Asks for a completion of the request just pushed.
    #[inline]
    pub fn signal_last(&mut self) {
        if let Some(last) = self.batch.last_mut() {
            last.signalled = true;
            self.signalled = self.queued;
            self.wants_signal = false;
        }
    }

    /// Makes the batch ready to post.
    #[inline]
    pub fn seal(&mut self) {
        if self.wants_signal || self.queued - self.signalled >= SIGNAL_EVERY.min(self.depth / 2) {
            self.signal_last();
        }
        self.posted = self.queued;
    }

    /// The full number of a request in flight, from the low bits that its completion carries.
    #[inline]
    pub fn number_of(&self, low_bits: u32) -> u64 {
        self.succeeded + (u64::from(low_bits).wrapping_sub(self.succeeded) & u64::from(u32::MAX))
    }

    #[inline]
    pub fn succeed(&mut self, number: u64) {
        self.open_reads.pop_front_if(|read| *read == number);
        self.highest_success = self.highest_success.max(number);
        let before_reads = self.open_reads.front().map_or(u64::MAX, |read| read - 1);
        let number = self.highest_success.min(before_reads);
        (self.succeeded, self.reaped) = (number, self.reaped.max(number));
        while self.lent.pop_front_if(|(lent_by, _)| *lent_by <= number).is_some() {}
        while let Some((_, waker)) = self.waiters.pop_front_if(|(awaited, _)| *awaited <= number) {
            waker.wake();
        }
    }

    #[inline]
    pub fn wait_for(&mut self, number: u64, waker: &Waker) {
        let at = self.waiters.partition_point(|(awaited, _)| *awaited < number);
        let mut same = self.waiters.range(at..).take_while(|(awaited, _)| *awaited == number);
        if !same.any(|(_, known)| known.will_wake(waker)) {
            self.waiters.insert(at, (number, waker.clone()));
        }
    }

    /// Wakes everybody, and gives up the lent buffers.
    pub fn end(&mut self) -> VecDeque<(u64, Buf)> {
        self.batch.clear();
        self.waiters.drain(..).for_each(|(_, waker)| waker.wake());
        std::mem::take(&mut self.lent)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millrace_reactor::{Arena, Region};

    use super::*;
    use crate::fabric::Span;

    #[test]
    fn only_a_large_buffer_comes_back_before_its_batch_ends() {
        let region = Arc::new(Region::pool(4 * LARGE_LEN).unwrap());
        let (arena, mut queue) = (Arena::new(&region, 0, &[(LARGE_LEN, 4)]), SendQueue::new(16));
        for len in [4096, LARGE_LEN, 4096, 4096] {
            let work = Work::Write { local: Span::EMPTY, address: 0, key: 0 };
            queue.push(0, work, Some(arena.try_take(len).unwrap()));
        }
        queue.seal();
        let signalled: Vec<_> = queue.batch.iter().map(|request| request.signalled).collect();
        assert_eq!(signalled, [false, true, false, true]);
        assert!(arena.try_take(LARGE_LEN).is_none());
        queue.succeed(2);
        assert!(arena.try_take(LARGE_LEN).is_some());
    }

    #[test]
    fn a_read_is_not_taken_for_done_when_a_later_send_is() {
        let (local, mut queue) = (Span::EMPTY, SendQueue::new(8));
        queue.push(1, Work::Write { local, address: 0, key: 0 }, None);
        queue.push(2, Work::Read { local, address: 0, key: 0 }, None);
        queue.push(3, Work::Send { head: local, body: local, invalidate: None }, None);
        queue.succeed(queue.number_of(3));
        assert_eq!(queue.succeeded, 1);
        queue.succeed(queue.number_of(2));
        assert_eq!(queue.succeeded, 3);
    }
}
