//! File and socket operations on the poller's io_uring.
//!
//! Operations are submitted together, at the end of the turn at the latest. A buffer stays with the
//! poller until the kernel is done with it, even if the future is dropped. Counts may be short, as
//! in POSIX.

mod driver;
mod personality;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub(crate) use driver::Driver;
use driver::Lent;
pub use driver::Operation;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
pub use personality::Personality;
use rustix::fs::FallocateFlags;

use crate::{Buf, core, turn};

/// When a write may report success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Once the kernel has the data.
    Cached,
    /// Once the data, and what is needed to read it back, is on stable storage.
    Data,
    /// Once the data and all of the file's metadata are on stable storage.
    DataAndMetadata,
}

/// Several copies this long would hold up the poller's other requests for more than a wake-up costs.
const LONG_COPY_LEN: usize = 128 << 10;

/// Linux holds a longer batch back from the disk until all of it is prepared.
const UNPLUGGED_BATCH: usize = 2;

thread_local! {
    static LAST_LONG_COPY: Cell<Option<(u32, u64)>> = const { Cell::new(None) };
}

/// The poller makes the first long copy of a turn itself, so that the fabric is the sooner busy.
#[inline]
fn is_for_a_worker(buf: &Buf) -> bool {
    buf.len() >= LONG_COPY_LEN && LAST_LONG_COPY.replace(Some(turn())) == Some(turn())
}

fn raw(fd: BorrowedFd<'_>) -> Fd {
    Fd(fd.as_raw_fd())
}

fn len_of(buf: &Buf) -> u32 {
    u32::try_from(buf.len()).unwrap_or(1 << 31)
}

/// Queues any operation that completes once, keeping `buf` until it does.
///
/// # Safety
/// All memory that `entry` points to must lie in `buf`, or otherwise stay valid until the
/// operation completes, even if it is dropped first. Its descriptor must stay open until the kernel
/// has looked it up, which for reads, writes and polls is by the time the operation is dropped.
pub unsafe fn submit(entry: squeue::Entry, buf: Option<Buf>) -> Operation {
    // SAFETY: the caller's contract.
    unsafe { Operation::start(entry, Lent { _buf: buf, _fd: None }) }
}

#[inline]
fn read_entry(fd: BorrowedFd<'_>, buf: &Buf, offset: u64) -> squeue::Entry {
    let (fd, start, len) = (raw(fd), buf.as_ptr(), len_of(buf));
    match buf.fixed_index() {
        Some(index) => opcode::ReadFixed::new(fd, start, len, index).offset(offset).build(),
        None => opcode::Read::new(fd, start, len).offset(offset).build(),
    }
}

#[inline]
fn write_entry(
    fd: BorrowedFd<'_>,
    buf: &Buf,
    offset: u64,
    durability: Durability,
) -> squeue::Entry {
    let (fd, start, len) = (raw(fd), buf.as_ptr(), len_of(buf));
    let flags = match durability {
        Durability::Cached => 0,
        Durability::Data => libc::RWF_DSYNC,
        Durability::DataAndMetadata => libc::RWF_SYNC,
    };
    match buf.fixed_index() {
        Some(index) => {
            opcode::WriteFixed::new(fd, start, len, index).offset(offset).rw_flags(flags).build()
        }
        None => opcode::Write::new(fd, start, len).offset(offset).rw_flags(flags).build(),
    }
}

/// A poller with time to spare is waiting for the disk, which in turn should not wait for a batch.
#[inline]
fn hasten(operation: Operation) -> Operation {
    core::with(|core| {
        if core.run_loop.has_time_to_spare() {
            core.ring.submit_if_queued(UNPLUGGED_BATCH);
        }
    });
    operation
}

pub async fn read(fd: impl AsFd, buf: &Buf, offset: u64) -> io::Result<usize> {
    // SAFETY: the entry points into `buf` alone.
    hasten(unsafe { submit(read_entry(fd.as_fd(), buf, offset), Some(buf.clone())) }).await
}

pub async fn write(
    fd: impl AsFd,
    buf: &Buf,
    offset: u64,
    durability: Durability,
) -> io::Result<usize> {
    let entry = write_entry(fd.as_fd(), buf, offset, durability);
    // SAFETY: the entry points into `buf` alone.
    hasten(unsafe { submit(entry, Some(buf.clone())) }).await
}

/// A read through the page cache. A long one may be copied by a thread of the kernel's.
#[inline]
pub fn read_cached(file: &Arc<OwnedFd>, buf: &Buf, offset: u64) -> Operation {
    // SAFETY: the entry names `file` and `buf` alone.
    unsafe { copy(read_entry(file.as_fd(), buf, offset), file, buf) }
}

/// A write to the page cache, as [`read_cached`], under other credentials if some are given.
#[inline]
pub fn write_cached(
    personality: Option<&Personality>,
    file: &Arc<OwnedFd>,
    buf: &Buf,
    offset: u64,
) -> Operation {
    let entry = write_entry(file.as_fd(), buf, offset, Durability::Cached);
    // SAFETY: the entry names `file` and `buf` alone.
    unsafe { copy(entry.personality(personality.map_or(0, |it| it.id)), file, buf) }
}

/// # Safety
/// `entry` must name no descriptor but `file`, and no memory outside `buf`.
#[inline]
unsafe fn copy(entry: squeue::Entry, file: &Arc<OwnedFd>, buf: &Buf) -> Operation {
    let (entry, _fd) = match is_for_a_worker(buf) {
        false => (entry, None),
        true => (entry.flags(squeue::Flags::ASYNC), Some(file.clone())),
    };
    // SAFETY: the caller's contract. A worker looks the descriptor up late, so that is lent too.
    unsafe { Operation::start(entry, Lent { _buf: Some(buf.clone()), _fd }) }
}

/// For operations that the kernel hands to a worker, which looks the descriptor up late: they get
/// a duplicate, so that a dropped future cannot leave them acting on a reused number.
async fn on_worker(fd: BorrowedFd<'_>, entry: impl FnOnce(Fd) -> squeue::Entry) -> io::Result<()> {
    let own = fd.try_clone_to_owned()?;
    let entry = entry(raw(own.as_fd()));
    // SAFETY: the callers' entries point to no memory.
    unsafe { Operation::start(entry, Lent { _buf: None, _fd: Some(own.into()) }) }.await.map(drop)
}

pub async fn fsync(fd: impl AsFd) -> io::Result<()> {
    on_worker(fd.as_fd(), |fd| opcode::Fsync::new(fd).build()).await
}

pub async fn fdatasync(fd: impl AsFd) -> io::Result<()> {
    on_worker(fd.as_fd(), |fd| opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build()).await
}

pub async fn fallocate(
    fd: impl AsFd,
    mode: FallocateFlags,
    offset: u64,
    len: u64,
) -> io::Result<()> {
    let mode = mode.bits().cast_signed();
    on_worker(fd.as_fd(), |fd| opcode::Fallocate::new(fd, len).offset(offset).mode(mode).build())
        .await
}

/// Zero means that the peer has closed its end.
pub async fn recv(socket: impl AsFd, buf: &Buf) -> io::Result<usize> {
    let entry = opcode::Recv::new(raw(socket.as_fd()), buf.as_ptr(), len_of(buf)).build();
    // SAFETY: the entry points into `buf` alone.
    unsafe { submit(entry, Some(buf.clone())) }.await
}

/// `flags` are those of send(2); SIGPIPE is never raised.
pub async fn send(socket: impl AsFd, buf: &Buf, flags: i32) -> io::Result<usize> {
    let send = opcode::Send::new(raw(socket.as_fd()), buf.as_ptr(), len_of(buf));
    // SAFETY: the entry points into `buf` alone.
    unsafe { submit(send.flags(flags | libc::MSG_NOSIGNAL).build(), Some(buf.clone())) }.await
}

async fn poll(fd: BorrowedFd<'_>, events: i16) -> io::Result<()> {
    let entry = opcode::PollAdd::new(raw(fd), events.cast_unsigned().into()).build();
    // SAFETY: a poll points to no memory.
    unsafe { submit(entry, None) }.await.map(drop)
}

/// Waits until `fd` has data, an error or a hang-up.
pub async fn readable(fd: impl AsFd) -> io::Result<()> {
    poll(fd.as_fd(), libc::POLLIN).await
}

/// Ends the poller's sleep whenever `fd` gets new data, for as long as it is awaited.
pub async fn alarm(fd: impl AsFd) -> io::Error {
    loop {
        let poll = opcode::PollAdd::new(raw(fd.as_fd()), libc::POLLIN as u32).multi(true);
        // SAFETY: a poll points to no memory.
        if let Err(error) = unsafe { submit(poll.build(), None) }.await {
            return error;
        }
    }
}

pub async fn writable(fd: impl AsFd) -> io::Result<()> {
    poll(fd.as_fd(), libc::POLLOUT).await
}
