//! How a command's data reaches and leaves the host.

use std::pin::Pin;
use std::rc::Rc;

use millrace_reactor::{Arena, Buf};

/// Commands move their data in pieces of this length, which is whole blocks of any size.
pub(crate) const CHUNK_LEN: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disconnected;

/// One command's data path. Each `len` is above zero and at most
/// [`millrace_reactor::MAX_BUFFER_LEN`], and their sum stays within what the host offered. A
/// command waits for a buffer only while it holds none.
#[expect(async_fn_in_trait, reason = "a transfer never leaves its poller")]
pub trait Transfer {
    /// The room that the host offered for data-in.
    fn data_in_len(&self) -> usize;

    /// The data-out that the host offered.
    fn data_out_len(&self) -> usize;

    /// Asks that this command's buffers come from the disk's own memory where they can.
    fn prefer(&mut self, _arena: &Rc<Arena>) {}

    /// A buffer that can be pushed with no copy.
    async fn buffer(&mut self, len: usize) -> Result<Buf, Disconnected>;

    /// The next `len` bytes of data-out, all of them.
    async fn fetch(&mut self, len: usize) -> Result<Buf, Disconnected>;

    /// Queues the next bytes of data-in.
    async fn push(&mut self, buf: Buf) -> Result<(), Disconnected>;
}

pub(crate) type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// [`Transfer`] as an object, so that the rare commands are compiled once and fit in a table.
pub(crate) trait AnyTransfer {
    fn room_in(&self) -> usize;
    fn offered_out(&self) -> usize;
    fn take(&mut self, len: usize) -> Boxed<'_, Result<Buf, Disconnected>>;
    fn receive(&mut self, len: usize) -> Boxed<'_, Result<Buf, Disconnected>>;
    fn send(&mut self, buf: Buf) -> Boxed<'_, Result<(), Disconnected>>;
}

impl<T: Transfer> AnyTransfer for T {
    fn room_in(&self) -> usize {
        self.data_in_len()
    }

    fn offered_out(&self) -> usize {
        self.data_out_len()
    }

    fn take(&mut self, len: usize) -> Boxed<'_, Result<Buf, Disconnected>> {
        Box::pin(self.buffer(len))
    }

    fn receive(&mut self, len: usize) -> Boxed<'_, Result<Buf, Disconnected>> {
        Box::pin(self.fetch(len))
    }

    fn send(&mut self, buf: Buf) -> Boxed<'_, Result<(), Disconnected>> {
        Box::pin(self.push(buf))
    }
}
