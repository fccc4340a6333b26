//! What every back end provides.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use millrace_reactor::{Arena, Buf, BufferCache, oneshot, spawn_with};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub block_len: u32,
    pub physical_block_len: u32,
    pub blocks: u64,
    pub read_only: bool,
    /// Writes need a flush, or [`Stability::Stable`], to survive a power cut.
    pub write_cache: bool,
    pub can_discard: bool,
}

impl Geometry {
    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_len)
    }

    /// Whether the range is whole blocks within the disk.
    #[inline]
    pub(crate) fn holds(&self, offset: u64, len: u64) -> bool {
        let whole_blocks = (offset | len) & u64::from(self.block_len - 1) == 0;
        whole_blocks && offset.checked_add(len).is_some_and(|end| end <= self.bytes())
    }

    /// Whether a disk of this shape can carry out `request`.
    #[inline]
    pub fn check(&self, request: &Request) -> IoResult {
        let (offset, len) = request.range();
        if !self.holds(offset, len) {
            return Err(IoError::OutOfRange);
        }
        match request {
            Request::Read { .. } | Request::Flush => Ok(()),
            _ if self.read_only => Err(IoError::ReadOnly),
            Request::Discard { .. } if !self.can_discard => Err(IoError::Unsupported),
            _ => Ok(()),
        }
    }
}

/// When a write may complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stability {
    Cached,
    /// Only once it is on stable storage (FUA).
    Stable,
}

/// Offsets and lengths are in bytes, and are whole blocks. A buffer may have any alignment, and
/// holds at most [`millrace_reactor::MAX_BUFFER_LEN`] bytes.
#[derive(Clone, Debug)]
pub enum Request {
    /// Fills all of `buf`, or fails.
    Read {
        offset: u64,
        buf: Buf,
    },
    Write {
        offset: u64,
        buf: Buf,
        stability: Stability,
    },
    /// Makes every write that has completed, on any channel, stable.
    Flush,
    /// Frees the range.
    Discard {
        offset: u64,
        len: u64,
    },
    /// Makes the range read as zeroes.
    WriteZeroes {
        offset: u64,
        len: u64,
    },
}

impl Request {
    /// The offset and length of the bytes that it reads or changes.
    #[inline]
    pub fn range(&self) -> (u64, u64) {
        match self {
            Self::Read { offset, buf } | Self::Write { offset, buf, .. } => {
                (*offset, buf.len() as u64)
            }
            Self::Discard { offset, len } | Self::WriteZeroes { offset, len } => (*offset, *len),
            Self::Flush => (0, 0),
        }
    }
}

/// A write of one block that is made only if the block holds what is expected.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub offset: u64,
    pub expected: Buf,
    pub new: Buf,
    /// Set to the place of the first difference, in which case nothing was written.
    pub mismatch: Rc<Cell<Option<u64>>>,
}

/// A run of bytes that all take space in the store, or all do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub end: u64,
    pub allocated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the range is not whole blocks within the disk")]
    OutOfRange,
    #[error("the disk is read-only")]
    ReadOnly,
    #[error("the store has run out of space")]
    NoSpace,
    #[error("the disk does not support this operation")]
    Unsupported,
    #[error("the store reported an I/O error")]
    Failed,
    #[error("the disk cannot be reached")]
    Offline,
    #[error("the request was turned away, and may be sent again")]
    Interrupted,
}

pub type IoResult = Result<(), IoError>;

pub trait Bdev: Send + Sync {
    /// As of now: a disk can grow.
    fn geometry(&self) -> Geometry;

    /// A channel for the calling poller. Does not block.
    fn open(self: Arc<Self>) -> Rc<dyn Channel>;

    /// The piece in which the store allocates and caches. Smaller writes may cost more, and
    /// smaller discards free nothing.
    fn granule_len(&self) -> u32 {
        self.geometry().physical_block_len
    }

    /// Whether every discarded block reads as zeroes afterwards.
    fn discard_zeroes(&self) -> bool {
        false
    }

    /// Whether a [`Stability::Stable`] write costs no more than another, as of now.
    fn writes_through(&self) -> bool {
        !self.geometry().write_cache
    }

    /// The extent that starts at `offset`, which is a block within the disk. May block.
    fn extent(&self, _offset: u64) -> Extent {
        Extent { end: self.geometry().bytes(), allocated: true }
    }

    /// False while requests are bound to fail, so that hosts can take another path.
    fn is_ready(&self) -> bool {
        true
    }

    /// For a store that other machines serve too: this one's number among them, below 64. Nothing
    /// that is held or remembered here alone means anything for such a store.
    fn gateway(&self) -> Option<u16> {
        None
    }

    /// Ends once no command that another gateway has begun can reach the store any more.
    fn stop_other_gateways(&self) -> Pending {
        Pending::done(Ok(()))
    }
}

pub trait Channel {
    /// Starts `request`. It runs to its end even if the result is dropped.
    fn submit(self: Rc<Self>, request: Request) -> Pending;

    /// The disk's own memory for a range, if it can be read in place.
    fn view(&self, _offset: u64, _len: usize) -> Option<Buf> {
        None
    }

    /// Offers `take` a [`Self::view`], and counts as a read only if it says yes.
    fn lend(&self, offset: u64, len: usize, take: &mut dyn FnMut(Buf) -> bool) -> bool {
        self.view(offset, len).is_some_and(take)
    }

    /// Carries out a stable write within the call, if the disk can. If not, nothing has changed.
    fn store(&self, _offset: u64, _buf: &Buf) -> bool {
        false
    }

    /// The cache whose buffers this channel can use with no copy, if that is not true of all. It
    /// can change, so ask for each request.
    fn buffers(&self) -> Option<Rc<BufferCache>> {
        None
    }

    /// The same for a back end that has a fixed memory of its own, which a fabric may use too.
    fn arena(&self) -> Option<Rc<Arena>> {
        None
    }

    /// Offered by a store that has a [`Bdev::gateway`].
    fn compare_and_write(self: Rc<Self>, _exchange: Exchange) -> Pending {
        Pending::done(Err(IoError::Unsupported))
    }
}

/// The result of a request, to be awaited.
#[must_use = "a request can fail"]
pub struct Pending(State);

enum State {
    Done(IoResult),
    Running(oneshot::Receiver<IoResult>),
}

impl Pending {
    /// For a request that ended inside `submit`.
    #[inline]
    pub fn done(result: IoResult) -> Self {
        Self(State::Done(result))
    }

    /// The result of a request that ended inside `submit`.
    #[inline]
    pub(crate) fn result(&self) -> Option<IoResult> {
        match self.0 {
            State::Done(result) => Some(result),
            State::Running(_) => None,
        }
    }

    /// For a request that is completed from elsewhere. Dropping the sender fails it.
    #[inline]
    pub fn later() -> (oneshot::Sender<IoResult>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(State::Running(receiver)))
    }

    /// For a request that is carried out by a task of its own. That makes the future itself, so
    /// that it is never copied.
    #[inline]
    pub fn spawn<F: Future<Output = IoResult>>(work: impl FnOnce() -> F + 'static) -> Self {
        let (sender, pending) = Self::later();
        spawn_with(|| async move { sender.send(work().await) });
        pending
    }
}

impl Future for Pending {
    type Output = IoResult;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<IoResult> {
        match &mut self.0 {
            State::Done(result) => Poll::Ready(*result),
            State::Running(receiver) => {
                Pin::new(receiver).poll(context).map(|sent| sent.unwrap_or(Err(IoError::Offline)))
            }
        }
    }
}

/// For a [`Bdev`] that stands on `self.base`: the methods that only describe the disk.
macro_rules! shaped_like_base {
    () => {
        #[inline]
        fn geometry(&self) -> $crate::Geometry {
            self.base.geometry()
        }

        fn granule_len(&self) -> u32 {
            self.base.granule_len()
        }

        fn discard_zeroes(&self) -> bool {
            self.base.discard_zeroes()
        }

        fn extent(&self, offset: u64) -> $crate::Extent {
            self.base.extent(offset)
        }

        fn is_ready(&self) -> bool {
            self.base.is_ready()
        }

        fn gateway(&self) -> Option<u16> {
            self.base.gateway()
        }

        fn stop_other_gateways(&self) -> $crate::Pending {
            self.base.stop_other_gateways()
        }
    };
}
pub(crate) use shaped_like_base;
