//! A reliable connection on its poller.

mod exposure;
mod lifetime;
mod receive;
mod send;
mod send_queue;
mod table;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

pub use exposure::Exposure;
use millrace_reactor::{Buf, BufferCache, Semaphore, WaitList};
pub use receive::Message;
pub use send::{SMALL_MESSAGE_LEN, Ticket};
use send_queue::SendQueue;
use slab::Slab;
use table::Address;
pub(crate) use table::Switchboard;

use crate::Path;
use crate::fabric::{Arrival, QueuePair, ReceiveRequest};
use crate::limits::Layout;
use crate::mkey_cache::MkeyCache;

/// The pooled memory that one connection may hold, so that a stalled peer starves no other.
const QUOTA_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the connection is closed")]
pub struct Closed;

/// A connection's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Batches posted to the send queue.
    pub doorbells: u64,
    pub work_requests: u64,
    /// Of sends and receives.
    pub completions: u64,
    /// Buffers copied because the device had no key for them.
    pub copies: u64,
    pub waits_for_send_queue: u64,
    pub waits_for_buffer: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Prepared,
    Established,
    Closing,
    /// The queue pair is destroyed.
    Ended,
}

struct Shared {
    /// First, so that it is destroyed before any buffer is freed.
    queue_pair: Rc<dyn QueuePair>,
    switchboard: Switchboard,
    address: Address,
    path: Path,
    cache: Rc<MkeyCache>,
    quota: Semaphore,
    handles: Cell<usize>,
    phase: Cell<Phase>,
    phase_changed: WaitList,
    reason: OnceCell<String>,
    traffic: RefCell<Traffic>,
    will_post: Cell<bool>,

    /// Holds small sends and all receives.
    memory: Buf,
    memory_key: u32,
    layout: Layout,
    message_len: u32,

    sends: RefCell<SendQueue>,
    room: WaitList,
    exposed: RefCell<Slab<exposure::Open>>,

    reposts: RefCell<Vec<ReceiveRequest>>,
    receives_posted: Cell<usize>,
    /// Each with the index of its buffer.
    arrived: RefCell<VecDeque<(u32, Arrival)>>,
    arrival: WaitList,
}

/// Clones share the connection, which closes with the last of them.
///
/// Work is posted, in order, at the end of the poller's turn. Any error closes the connection.
pub struct Connection(Rc<Shared>);

impl Connection {
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn traffic(&self) -> Traffic {
        *self.0.traffic.borrow()
    }

    /// The cache whose buffers this connection uses with no copy.
    pub fn buffers(&self) -> &Rc<BufferCache> {
        &self.0.cache.buffers
    }

    /// A registered buffer, charged to this connection until it returns to the cache. Wait for
    /// one only while holding none, except those already handed to `write` or `send`.
    #[inline]
    pub async fn buffer(&self, len: usize) -> Result<Buf, Closed> {
        match self.try_buffer(len) {
            Some(buf) => Ok(buf),
            None => self.wait_for_buffer(len).await,
        }
    }

    #[inline]
    pub fn try_buffer(&self, len: usize) -> Option<Buf> {
        let permit = self.0.quota.try_acquire(BufferCache::footprint(len))?;
        self.buffers().try_take(len).inspect(|buf| buf.charge(permit))
    }

    async fn wait_for_buffer(&self, len: usize) -> Result<Buf, Closed> {
        self.0.traffic.borrow_mut().waits_for_buffer += 1;
        let permit = self.0.quota.acquire(BufferCache::footprint(len)).await;
        self.0.check_open()?;
        let buf = self.buffers().take(len).await.map_err(|error| self.0.fail(error))?;
        buf.charge(permit);
        Ok(buf)
    }
}

impl Shared {
    #[inline]
    fn check_open(&self) -> Result<(), Closed> {
        if self.phase.get() < Phase::Closing { Ok(()) } else { Err(Closed) }
    }

    #[inline]
    fn post_this_turn(&self) {
        if !self.will_post.replace(true) {
            self.switchboard.post_this_turn(self.address);
        }
    }

    /// Receives go first, since a send may grant the peer credit for them.
    fn post(&self) {
        self.will_post.set(false);
        if self.check_open().is_ok()
            && let Err(error) = self.post_receives().and_then(|()| self.post_sends())
        {
            self.fail(error);
        }
    }
}

impl Clone for Connection {
    #[inline]
    fn clone(&self) -> Self {
        self.0.handles.set(self.0.handles.get() + 1);
        Self(self.0.clone())
    }
}

impl Drop for Connection {
    #[inline]
    fn drop(&mut self) {
        self.0.handles.set(self.0.handles.get() - 1);
        if self.0.handles.get() == 0 {
            self.0.fail("closed by this end");
        }
    }
}

/// Buffers hold a few MiB at most.
#[inline]
fn len32(len: usize) -> u32 {
    u32::try_from(len).expect("a transfer under 4 GiB")
}
