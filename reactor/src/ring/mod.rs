//! File and socket operations on the poller's io_uring.
//!
//! Operations are submitted together at the end of the turn. A buffer stays with the poller until
//! the kernel is done with it, even if the future is dropped. Counts may be short, as in POSIX.

mod driver;
mod personality;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

pub(crate) use driver::Driver;
use driver::Lent;
pub use driver::Operation;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
pub use personality::Personality;
use rustix::fs::FallocateFlags;

use crate::Buf;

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

pub async fn read(fd: impl AsFd, buf: &Buf, offset: u64) -> io::Result<usize> {
    let (fd, start, len) = (raw(fd.as_fd()), buf.as_ptr(), len_of(buf));
    let entry = match buf.fixed_index() {
        Some(index) => opcode::ReadFixed::new(fd, start, len, index).offset(offset).build(),
        None => opcode::Read::new(fd, start, len).offset(offset).build(),
    };
    // SAFETY: the entry points into `buf` alone.
    unsafe { submit(entry, Some(buf.clone())) }.await
}

pub fn write(
    fd: impl AsFd,
    buf: &Buf,
    offset: u64,
    durability: Durability,
) -> impl Future<Output = io::Result<usize>> {
    write_as(None, fd, buf, offset, durability)
}

/// Like [`write()`], under other credentials if some are given.
pub async fn write_as(
    personality: Option<&Personality>,
    fd: impl AsFd,
    buf: &Buf,
    offset: u64,
    durability: Durability,
) -> io::Result<usize> {
    let (fd, start, len) = (raw(fd.as_fd()), buf.as_ptr(), len_of(buf));
    let flags = match durability {
        Durability::Cached => 0,
        Durability::Data => libc::RWF_DSYNC,
        Durability::DataAndMetadata => libc::RWF_SYNC,
    };
    let entry = match buf.fixed_index() {
        Some(index) => {
            opcode::WriteFixed::new(fd, start, len, index).offset(offset).rw_flags(flags).build()
        }
        None => opcode::Write::new(fd, start, len).offset(offset).rw_flags(flags).build(),
    };
    let entry = entry.personality(personality.map_or(0, |personality| personality.id));
    // SAFETY: the entry points into `buf` alone.
    unsafe { submit(entry, Some(buf.clone())) }.await
}

/// For operations that the kernel hands to a worker, which looks the descriptor up late: they get
/// a duplicate, so that a dropped future cannot leave them acting on a reused number.
async fn on_worker(fd: BorrowedFd<'_>, entry: impl FnOnce(Fd) -> squeue::Entry) -> io::Result<()> {
    let own = fd.try_clone_to_owned()?;
    let entry = entry(raw(own.as_fd()));
    // SAFETY: the callers' entries point to no memory.
    unsafe { Operation::start(entry, Lent { _buf: None, _fd: Some(own) }) }.await.map(drop)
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
