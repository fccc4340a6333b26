//! What a fabric provides: the verbs, with no policy.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use millrace_reactor::Buf;

use crate::DialError;
use crate::mkey_cache::MkeyCache;

/// A range of the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteSegment {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

/// What the peer may do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A range of registered local memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: *mut u8,
    pub len: u32,
    pub key: u32,
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), len: 0, key: 0 };
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// The message is `head`, then `body`; either may be empty.
    Send {
        head: Span,
        body: Span,
        invalidate: Option<u32>,
    },
    Write {
        local: Span,
        address: u64,
        key: u32,
    },
    Read {
        local: Span,
        address: u64,
        key: u32,
    },
    /// Opens `window` on `local`, under `local.key`. Both handles are the fabric's own.
    Bind {
        window: usize,
        registration: usize,
        local: Span,
        access: Access,
    },
    Invalidate {
        key: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SendRequest {
    pub id: u64,
    pub signalled: bool,
    pub work: Work,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReceiveRequest {
    pub id: u64,
    pub into: Span,
}

/// Reported to [`crate::connection::Switchboard`].
pub(crate) type Outcome = Result<Arrival, Fault>;

/// What a receive has brought. For other requests it means nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrival {
    pub len: u32,
    /// The key of ours that the device revoked as the message came.
    pub revoked: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// The queue pair was already in error.
    Flushed,
    Failed(&'static str),
}

/// One reliable connection's queues, on its poller. Requests of a queue complete in order,
/// except that others may overtake a READ. Dropping it destroys it.
pub(crate) trait QueuePair {
    /// An error may leave part of `requests` posted.
    ///
    /// # Safety
    /// Memory and handles must stay valid until the request or a later one has completed, or the
    /// queue pair is destroyed.
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()>;

    /// # Safety
    /// As for [`Self::post_sends`].
    unsafe fn post_receives(&self, requests: &[ReceiveRequest]) -> io::Result<()>;

    /// The peer's memory itself, if this process can reach it.
    fn view(&self, _segment: RemoteSegment) -> Option<Buf> {
        None
    }

    /// Ends the peer's access to a buffer of a closed connection, if destroying does not.
    fn reclaim(&self, _buf: &Buf) {}

    /// Looks after the established connection; ends, with the reason, when the fabric ends it.
    fn attend(self: Rc<Self>) -> BoxedLocal<String>;

    /// Tells the peer, and fails what is queued. True if completions for that will follow.
    fn disconnect(self: Rc<Self>) -> BoxedLocal<bool>;

    /// After success, nothing touches this end's memory any more.
    fn destroy(self: Rc<Self>) -> BoxedLocal<io::Result<()>>;
}

pub(crate) struct Queues {
    pub queue_pair: Rc<dyn QueuePair>,
    pub cache: Rc<MkeyCache>,
}

/// A connection that is being set up, on any thread.
pub(crate) trait Handshake: Send + Sync {
    /// Makes the queues on the calling poller.
    fn open(
        self: Arc<Self>,
        limits: crate::Limits,
        receives: usize,
    ) -> BoxedLocal<io::Result<Queues>>;

    /// May block.
    fn accept(&self, limits: &crate::Limits, private_data: &[u8]) -> io::Result<()>;

    fn reject(&self, private_data: &[u8]);

    /// Gives the private data of the acceptance.
    fn connect(
        self: Arc<Self>,
        limits: crate::Limits,
        private_data: Vec<u8>,
    ) -> BoxedLocal<Result<Vec<u8>, DialError>>;
}
