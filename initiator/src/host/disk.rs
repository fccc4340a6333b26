//! The disk behind a host device, as one poller uses it.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{Bdev, Channel, IoError, Request, Stability};
use millrace_reactor::{Buf, BufferCache, MAX_BUFFER_LEN, PAGE_LEN, Region, Semaphore};
use millrace_reactor::{now, sleep, unblock};
use rustix::io::Errno;

use crate::split;

/// The longest read or write that the kernel is asked to send.
pub const MAX_IO_LEN: u32 = 1 << 20;
/// The kernel does not send a request again, so one that the disk turns away is retried here.
const RETRY_LIMIT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// What the longer requests may hold between them. Write-back fills a whole queue with such
/// requests just when memory is short, and buffers for all would leave none for a new login.
const QUOTA_BYTES: usize = 8 << 20;
/// Shorter requests are bounded by the queue's depth, and never wait behind write-back.
const SHORT_LEN: usize = 32 << 10;

pub struct Disk {
    channel: Rc<dyn Channel>,
    plain: Rc<BufferCache>,
    quota: Semaphore,
}

impl Disk {
    /// Makes a buffer of every size now, so that write-back can always go on without new memory.
    pub async fn open(bdev: Arc<dyn Bdev>) -> io::Result<Self> {
        super::become_io_flusher();
        let quota = Semaphore::new(QUOTA_BYTES);
        let disk = Self { channel: bdev.open(), plain: BufferCache::plain()?, quota };
        for shift in PAGE_LEN.ilog2()..=MAX_IO_LEN.ilog2() {
            disk.cache().warm(1 << shift, 1).await?;
            disk.plain.warm(1 << shift, 1).await?;
        }
        Ok(disk)
    }

    fn cache(&self) -> Rc<BufferCache> {
        self.channel.buffers().unwrap_or_else(|| self.plain.clone())
    }

    pub async fn buffer(&self, len: usize) -> Result<Buf, Errno> {
        if len <= SHORT_LEN {
            return self.allocate(len).await;
        }
        let permit = self.quota.acquire(len.next_power_of_two().min(QUOTA_BYTES)).await;
        self.allocate(len).await.inspect(|buf| buf.charge(permit))
    }

    async fn allocate(&self, len: usize) -> Result<Buf, Errno> {
        let buf = match len {
            ..=MAX_BUFFER_LEN => match self.cache().take(len).await {
                // The cache's device may just have been removed.
                Err(_) => self.plain.take(len).await,
                taken => taken,
            },
            _ => unblock(move || Region::private(len)).await.map(Arc::new).map(Buf::from_region),
        };
        buf.map_err(|_| Errno::IO)
    }

    pub async fn read(&self, offset: u64, len: usize) -> Result<Buf, Errno> {
        if let Some(buf) = self.channel.view(offset, len) {
            return Ok(buf);
        }
        let buf = self.buffer(len).await?;
        self.run(Request::Read { offset, buf: buf.clone() }).await.map(|()| buf)
    }

    pub async fn write(&self, offset: u64, buf: Buf, force: bool) -> Result<(), Errno> {
        let stability = if force { Stability::Stable } else { Stability::Cached };
        self.run(Request::Write { offset, buf, stability }).await
    }

    pub async fn zero(&self, offset: u64, len: u64, force: bool) -> Result<(), Errno> {
        self.run(Request::WriteZeroes { offset, len }).await?;
        if force { self.run(Request::Flush).await } else { Ok(()) }
    }

    pub async fn run(&self, request: Request) -> Result<(), Errno> {
        let since = now();
        loop {
            match split::submit(&self.channel, request.clone()).await {
                Err(IoError::Interrupted) if now() - since < RETRY_LIMIT => {
                    sleep(RETRY_PAUSE).await
                }
                result => return result.map_err(errno),
            }
        }
    }
}

/// What Linux calls the failure of a block request.
pub fn errno(error: IoError) -> Errno {
    match error {
        IoError::NoSpace => Errno::NOSPC,
        IoError::Unsupported => Errno::OPNOTSUPP,
        IoError::OutOfRange
        | IoError::ReadOnly
        | IoError::Failed
        | IoError::Offline
        | IoError::Interrupted => Errno::IO,
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;
    use millrace_bdev::NullBdev;
    use millrace_reactor::block_on;

    use super::*;

    #[test]
    fn long_requests_wait_for_the_quota_and_short_ones_do_not() {
        const LONG_LEN: usize = MAX_IO_LEN as usize;
        block_on(async {
            let disk = Disk::open(Arc::new(NullBdev::new(1 << 20, 512).unwrap())).await.unwrap();
            // Spare buffers, so that nothing but the quota makes a request wait.
            disk.plain.warm(LONG_LEN, QUOTA_BYTES / LONG_LEN + 1).await.unwrap();
            let mut held = Vec::new();
            while let Some(buf) = poll_once(disk.buffer(LONG_LEN)).await {
                held.push(buf.unwrap());
            }
            assert_eq!(held.len() * LONG_LEN, QUOTA_BYTES);
            assert!(poll_once(disk.buffer(SHORT_LEN)).await.is_some());
            held.pop();
            assert!(poll_once(disk.buffer(LONG_LEN)).await.is_some());
            held.clear();
            // NBD sends requests that are longer than the quota.
            drop(disk.buffer(2 * QUOTA_BYTES).await.unwrap());
            assert_eq!(disk.quota.available(), QUOTA_BYTES);
        });
    }
}
