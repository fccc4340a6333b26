//! One ublk queue on one poller: a task for each tag.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use io_uring::opcode::UringCmd16;
use io_uring::types::Fd;
use millrace_bdev::{Bdev, Request, Stability};
use millrace_reactor::{Buf, ring, spawn, warn_limited};
use rustix::io::Errno;
use rustix::ioctl::opcode::read_write;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::host::Serving;
use crate::host::disk::Disk;

const FETCH: u32 = read_write::<[u8; 16]>(b'u', 0x20);
const COMMIT_AND_FETCH: u32 = read_write::<[u8; 16]>(b'u', 0x21);
const MAX_DEPTH: u16 = 4096;
const FUA: u32 = 1 << 13;

/// A request, as the kernel describes it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Descriptor {
    operation_and_flags: u32,
    sectors: u32,
    first_sector: u64,
    _address: u64,
}

fn table_len(depth: u16) -> usize {
    (usize::from(depth) * size_of::<Descriptor>()).next_multiple_of(rustix::param::page_size())
}

struct Queue {
    device: Arc<File>,
    index: u16,
    depth: u16,
    descriptors: *mut Descriptor,
    disk: Disk,
    /// Of a write that does not ask for FUA.
    stability: Stability,
    _serving: Serving,
}

/// Starts to serve a queue. Its tasks end when the device is stopped.
pub async fn start(
    device: Arc<File>,
    index: u16,
    depth: u16,
    bdev: Arc<dyn Bdev>,
    stability: Stability,
    _serving: Serving,
) -> io::Result<()> {
    let disk = Disk::open(bdev).await?;
    let (len, offset) = (table_len(depth), u64::from(index) * table_len(MAX_DEPTH) as u64);
    // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
    let table = unsafe {
        mm::mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &device, offset)
    }?;
    let queue = Rc::new(Queue {
        device,
        index,
        depth,
        descriptors: table.cast(),
        disk,
        stability,
        _serving,
    });
    (0..depth).for_each(|tag| spawn(queue.clone().serve(tag)));
    Ok(())
}

impl Queue {
    async fn serve(self: Rc<Self>, tag: u16) {
        let mut fetched = self.command(FETCH, tag, 0).await;
        while fetched.is_ok() {
            let result = self.carry_out(tag).await.unwrap_or_else(|errno| -errno.raw_os_error());
            fetched = self.command(COMMIT_AND_FETCH, tag, result).await;
        }
        if let Some(error) = fetched.err().filter(|it| it.raw_os_error() != Some(libc::ENODEV)) {
            warn_limited!("ublk queue {} has lost tag {tag}: {error}", self.index);
        }
    }

    fn command(&self, code: u32, tag: u16, result: i32) -> ring::Operation {
        let mut payload = [0; 16];
        payload[..2].copy_from_slice(&self.index.to_ne_bytes());
        payload[2..4].copy_from_slice(&tag.to_ne_bytes());
        payload[4..8].copy_from_slice(&result.to_ne_bytes());
        let entry = UringCmd16::new(Fd(self.device.as_raw_fd()), code).cmd(payload).build();
        // SAFETY: the entry points to no memory, and the queue keeps the descriptor open.
        unsafe { ring::submit(entry, None) }
    }

    /// Gives the number of bytes moved.
    async fn carry_out(&self, tag: u16) -> Result<i32, Errno> {
        // SAFETY: the tag is within the table, and the kernel leaves its entry alone until the
        // request is committed.
        let request = unsafe { self.descriptors.add(tag.into()).read_volatile() };
        let (offset, len) = (request.first_sector << 9, u64::from(request.sectors) << 9);
        let data_len = (request.sectors as usize) << 9;
        let force = request.operation_and_flags & FUA != 0 || self.stability == Stability::Stable;
        match request.operation_and_flags & 0xff {
            0 => self.copy(tag, &self.disk.read(offset, data_len).await?, Direction::ToKernel),
            1 => {
                let buf = self.disk.buffer(data_len).await?;
                let copied = self.copy(tag, &buf, Direction::FromKernel)?;
                self.disk.write(offset, buf, force).await.map(|()| copied)
            }
            2 => self.disk.run(Request::Flush).await.map(|()| 0),
            3 => self.disk.run(Request::Discard { offset, len }).await.map(|()| 0),
            5 => self.disk.zero(offset, len, force).await.map(|()| 0),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// Copies between `buf` and the request's pages. It never waits.
    fn copy(&self, tag: u16, buf: &Buf, direction: Direction) -> Result<i32, Errno> {
        let place = 0x8000_0000 + (i64::from(self.index) << 41 | i64::from(tag) << 25);
        let (device, start) = (self.device.as_raw_fd(), buf.as_ptr().cast());
        // SAFETY: the range is the buffer's own, which no reference points into.
        let copied = unsafe {
            match direction {
                Direction::ToKernel => libc::pwrite(device, start, buf.len(), place),
                Direction::FromKernel => libc::pread(device, start, buf.len(), place),
            }
        };
        i32::try_from(copied).ok().filter(|_| copied.cast_unsigned() == buf.len()).ok_or(Errno::IO)
    }
}

#[derive(Clone, Copy)]
enum Direction {
    ToKernel,
    FromKernel,
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        let _ = unsafe { mm::munmap(self.descriptors.cast(), table_len(self.depth)) };
    }
}
