//! SEND, RDMA WRITE and RDMA READ.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use millrace_reactor::Buf;

use super::{Closed, Connection, Phase, Shared, len32};
use crate::RemoteSegment;
use crate::fabric::{Outcome, Span, Work};

/// The longest `head` of a send.
pub const SMALL_MESSAGE_LEN: usize = 256;

/// Names a request whose end can be awaited with [`Connection::completed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub struct Ticket(pub(super) u64);

impl Connection {
    /// Queues a message of at most [`SMALL_MESSAGE_LEN`] bytes.
    #[inline]
    pub fn send(&self, message: &[u8]) -> impl Future<Output = Result<(), Closed>> {
        self.send_revoking(message, None)
    }

    /// [`Self::send_with`] with no body.
    #[inline]
    pub fn send_revoking(
        &self,
        message: &[u8],
        invalidate: Option<u32>,
    ) -> impl Future<Output = Result<(), Closed>> {
        self.0.with_room(move || self.0.push_send(message, Span::EMPTY, None, invalidate))
    }

    /// Whether this many requests can be queued without waiting.
    #[inline]
    pub fn has_room_for(&self, requests: u64) -> bool {
        self.is_open() && self.0.sends.borrow().room() >= requests
    }

    /// [`Self::send_revoking`], for a caller who has seen that there is room.
    #[inline]
    pub fn send_at_once(&self, message: &[u8], invalidate: Option<u32>) {
        assert!(self.0.sends.borrow().has_room());
        self.0.push_send(message, Span::EMPTY, None, invalidate);
    }

    /// Queues one message: a copy of `head`, at most [`SMALL_MESSAGE_LEN`] bytes, then `body`.
    /// `invalidate` is a key of the peer's that it revokes on arrival.
    pub async fn send_with(
        &self,
        head: &[u8],
        body: Option<Buf>,
        invalidate: Option<u32>,
    ) -> Result<(), Closed> {
        let (span, mut body) = match body {
            None => (Span::EMPTY, None),
            Some(body) => match self.0.cache.local_key(&body) {
                Some(key) => (span(&body, key), Some(body)),
                None => self.copy(&body).await.map(|(span, copy)| (span, Some(copy)))?,
            },
        };
        self.0.with_room(|| self.0.push_send(head, span, body.take(), invalidate)).await
    }

    /// Queues a write of `buf`, which may be any buffer, to the start of `to`. A later send
    /// arrives after it.
    #[inline]
    pub async fn write(&self, buf: Buf, to: RemoteSegment) -> Result<(), Closed> {
        let Err(buf) = self.try_write(buf, to) else { return Ok(()) };
        let (local, buf) = match self.0.cache.local_key(&buf) {
            Some(key) => (span(&buf, key), buf),
            None => self.copy(&buf).await?,
        };
        self.0.room().await?;
        self.0.push_write(local, buf, to);
        Ok(())
    }

    /// [`Self::write`], if that would not wait or fail; otherwise `buf` comes back.
    #[inline]
    pub fn try_write(&self, buf: Buf, to: RemoteSegment) -> Result<(), Buf> {
        match self.0.cache.local_key(&buf) {
            Some(key) if self.has_room_for(1) => {
                self.0.push_write(span(&buf, key), buf, to);
                Ok(())
            }
            _ => Err(buf),
        }
    }

    /// The peer's memory itself, on a fabric that maps it. Let go of it before this turn ends.
    #[inline]
    pub fn view(&self, segment: RemoteSegment) -> Option<Buf> {
        self.0.queue_pair.view(segment)
    }

    /// Whether the fabric can read into `buf`, and send from it, in place.
    #[inline]
    pub fn can_use(&self, buf: &Buf) -> bool {
        self.0.cache.local_key(buf).is_some()
    }

    /// Queues a read from the start of `from` into `buf`, which the connection [`Self::can_use`].
    /// Reads end in order, so only the last of several need be awaited.
    pub async fn read(&self, buf: Buf, from: RemoteSegment) -> Result<Ticket, Closed> {
        assert!(buf.len() <= from.len as usize);
        if self.path().limits.reads_issued == 0 {
            return Err(self.0.fail("the peer allows no RDMA READ"));
        }
        let key = self.0.cache.local_key(&buf).expect("a buffer of this connection");
        self.0.room().await?;
        let work = Work::Read { local: span(&buf, key), address: from.address, key: from.key };
        Ok(self.0.push(work, Some(buf)))
    }

    /// Waits for a request to end. On failure that is when the fabric has let go of all memory.
    pub async fn completed(&self, ticket: Ticket) -> Result<(), Closed> {
        poll_fn(|context| {
            let mut sends = self.0.sends.borrow_mut();
            if sends.succeeded >= ticket.0 {
                return Poll::Ready(Ok(()));
            } else if self.0.phase.get() == Phase::Ended {
                return Poll::Ready(Err(Closed));
            }
            sends.wait_for(ticket.0, context.waker());
            Poll::Pending
        })
        .await
    }

    /// Waits until everything queued so far has ended, one way or the other.
    pub async fn settled(&self) {
        let (queued, succeeded) = {
            let sends = self.0.sends.borrow();
            (sends.queued, sends.succeeded)
        };
        if queued > succeeded {
            // On failure no request has this number, so the wait lasts until the teardown is done.
            let ticket = self.0.room().await.map_or(Ticket(u64::MAX), |()| self.0.mark());
            let _ = self.completed(ticket).await;
        }
    }

    /// Ends when the peer's device has acknowledged a request, or with the connection. On iWARP
    /// only this end's device has.
    pub async fn ping(&self) -> Result<(), Closed> {
        self.0.room().await?;
        self.completed(self.0.mark()).await
    }

    /// A copy of `buf` in memory that has a key.
    async fn copy(&self, buf: &Buf) -> Result<(Span, Buf), Closed> {
        self.0.traffic.borrow_mut().copies += 1;
        let copy = self.buffer(buf.len()).await?;
        copy.copy_from(buf);
        let key = self.0.cache.local_key(&copy).expect("the cache's buffers have keys");
        Ok((span(&copy, key), copy))
    }
}

#[inline]
pub(super) fn span(buf: &Buf, key: u32) -> Span {
    Span { start: buf.as_ptr(), len: len32(buf.len()), key }
}

impl Shared {
    /// Waits for a free slot, which the caller must fill before it next awaits.
    #[inline]
    pub(super) fn room(&self) -> impl Future<Output = Result<(), Closed>> {
        self.with_room(|| ())
    }

    /// Runs `fill` once there is a free slot.
    #[inline]
    fn with_room(&self, mut fill: impl FnMut()) -> impl Future<Output = Result<(), Closed>> {
        self.room.until(move || match self.check_open() {
            Ok(()) if !self.sends.borrow().has_room() => {
                self.traffic.borrow_mut().waits_for_send_queue += 1;
                None
            }
            state => Some(state.map(|()| fill())),
        })
    }

    #[inline]
    fn push_write(&self, local: Span, buf: Buf, to: RemoteSegment) {
        assert!(local.len <= to.len);
        let _ = self.push(Work::Write { local, address: to.address, key: to.key }, Some(buf));
    }

    /// Always inlined, so that the request is built in its place in the batch.
    #[inline(always)]
    pub(super) fn push(&self, work: Work, buf: Option<Buf>) -> Ticket {
        let mut sends = self.sends.borrow_mut();
        let id = self.address.send_id(sends.queued + 1);
        sends.push(id, work, buf);
        self.post_this_turn();
        Ticket(sends.queued)
    }

    #[inline]
    fn push_send(&self, head: &[u8], body: Span, buf: Option<Buf>, invalidate: Option<u32>) {
        assert!(head.len() <= SMALL_MESSAGE_LEN);
        // Each slot of the queue has its own place, since a NIC may read it until completion.
        let offset = self.sends.borrow().next_slot * SMALL_MESSAGE_LEN;
        self.memory.write(offset, head);
        let start = self.memory.as_ptr().wrapping_add(offset);
        let head = Span { start, len: len32(head.len()), key: self.memory_key };
        let _ = self.push(Work::Send { head, body, invalidate }, buf);
    }

    /// Queues a signalled request that moves nothing: a write of no bytes needs no key.
    pub(super) fn mark(&self) -> Ticket {
        let ticket = self.push(Work::Write { local: Span::EMPTY, address: 0, key: 0 }, None);
        self.sends.borrow_mut().signal_last();
        ticket
    }

    pub(super) fn post_sends(&self) -> io::Result<()> {
        let mut sends = self.sends.borrow_mut();
        if sends.batch.is_empty() {
            return Ok(());
        }
        sends.seal();
        let mut traffic = self.traffic.borrow_mut();
        traffic.doorbells += 1;
        traffic.work_requests += sends.batch.len() as u64;
        // SAFETY: the requests point into `memory`, lent buffers and exposed ones, all of which are
        // kept until their completion or until the queue pair is destroyed.
        let posted = unsafe { self.queue_pair.post_sends(&sends.batch) };
        sends.batch.clear();
        posted
    }

    #[inline]
    pub(super) fn send_completed(&self, request: u32, outcome: Outcome) {
        self.traffic.borrow_mut().completions += 1;
        let mut sends = self.sends.borrow_mut();
        let number = sends.number_of(request);
        match outcome {
            Ok(_) => {
                sends.succeed(number);
                self.room.wake_all();
            }
            Err(fault) => {
                sends.reaped = sends.reaped.max(number.min(sends.posted));
                self.note_fault(fault);
            }
        }
    }
}
