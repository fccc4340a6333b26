//! One poller's I/O on a file or block device.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::os::fd::AsRawFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use millrace_reactor::ring::{self, Durability};
use millrace_reactor::{Buf, BufferCache, unblock, warn_limited};
use rustix::fs::FallocateFlags;

use super::{FileBdev, PUNCH_HOLE, StoreKind, store};
use crate::{Bdev, Channel, IoError, IoResult, Pending, Request, Stability};

const ZEROES_LEN: usize = 1 << 20;
const BLKDISCARD: libc::Ioctl = 0x1277;

thread_local! {
    /// Apart from every other cache, since its buffers are waited for by holders of those.
    static BOUNCE: RefCell<Weak<BufferCache>> = const { RefCell::new(Weak::new()) };
}

/// Linux reports a failed write-back to one sync only, and drops the data. So syncs take turns,
/// and the first failure stands for as long as the store is open.
#[derive(Default)]
pub(super) struct Syncs {
    begun: AtomicU64,
    failure: async_lock::Mutex<Option<IoError>>,
}

impl Syncs {
    async fn run(&self, disk: &FileBdev) -> IoResult {
        let begun_before = self.begun.load(SeqCst);
        let mut failure = self.failure.lock().await;
        // A sync that began while this one waited has done its work too.
        if failure.is_none() && self.begun.load(SeqCst) == begun_before {
            self.begun.fetch_add(1, SeqCst);
            *failure = ring::fdatasync(&disk.file).await.err().map(|error| lost(disk, &error));
        }
        failure.map_or(Ok(()), Err)
    }

    pub fn run_blocking(&self, disk: &FileBdev) -> io::Result<()> {
        let mut failure = self.failure.lock_blocking();
        disk.file.sync_all().inspect_err(|error| *failure = Some(lost(disk, error)))
    }
}

fn lost(disk: &FileBdev, error: &io::Error) -> IoError {
    warn_limited!(
        "{:?} may have lost writes: a sync failed with {error}. Every flush will fail until the \
         disk is opened again",
        disk.path
    );
    classify(error)
}

fn classify(error: &io::Error) -> IoError {
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => IoError::NoSpace,
        Some(libc::EROFS) => IoError::ReadOnly,
        _ => IoError::Failed,
    }
}

pub(super) struct FileChannel {
    disk: Arc<FileBdev>,
    bounce: OnceCell<Rc<BufferCache>>,
}

impl FileChannel {
    pub fn new(disk: Arc<FileBdev>) -> Self {
        Self { disk, bounce: OnceCell::new() }
    }

    #[cold]
    fn failed(&self, action: &str, offset: u64, error: &io::Error) -> IoError {
        warn_limited!("cannot {action} {:?} at byte {offset}: {error}", self.disk.path);
        classify(error)
    }

    fn is_misaligned(&self, buf: &Buf) -> bool {
        self.disk.direct.is_some_and(|alignment| buf.as_ptr().addr() & (alignment - 1) != 0)
    }

    async fn aligned(&self, len: usize) -> io::Result<Buf> {
        let cache = match BOUNCE.with_borrow(Weak::upgrade) {
            Some(cache) => cache,
            None => BufferCache::new(None).inspect(|cache| BOUNCE.set(Rc::downgrade(cache)))?,
        };
        self.bounce.get_or_init(|| cache).take(len).await
    }

    async fn read(&self, offset: u64, buf: Buf) -> io::Result<()> {
        let bounce = match self.is_misaligned(&buf) {
            true => Some(self.aligned(buf.len()).await?),
            false => None,
        };
        let mut done = 0;
        while done < buf.len() {
            let rest = bounce.as_ref().unwrap_or(&buf).slice(done..);
            let count = ring::read(&self.disk.file, &rest, offset + done as u64).await?;
            done += count;
            // Somebody has cut the file short. Direct I/O cannot go on from within a block.
            if count == 0 || self.disk.direct.is_some_and(|alignment| count & (alignment - 1) != 0)
            {
                rest.slice(count..).fill(0);
                break;
            }
        }
        bounce.inspect(|bounce| buf.copy_from(bounce));
        Ok(())
    }

    async fn write(&self, offset: u64, mut buf: Buf, durability: Durability) -> io::Result<()> {
        if self.is_misaligned(&buf) {
            let bounce = self.aligned(buf.len()).await?;
            bounce.copy_from(&buf);
            buf = bounce;
        }
        let mut done = 0;
        while done < buf.len() {
            let (rest, at) = (buf.slice(done..), offset + done as u64);
            match ring::write(&self.disk.file, &rest, at, durability).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => done += count,
            }
        }
        Ok(())
    }

    async fn store(&self, offset: u64, buf: Buf, stability: Stability) -> IoResult {
        // Through the page cache, a synchronous write could swallow the failure of another.
        let (durability, then_sync) = match stability {
            Stability::Cached => (Durability::Cached, false),
            Stability::Stable if self.disk.is_direct() => (Durability::Data, false),
            Stability::Stable => (Durability::Cached, true),
        };
        self.write(offset, buf, durability)
            .await
            .map_err(|it| self.failed("write", offset, &it))?;
        if then_sync { self.disk.syncs.run(&self.disk).await } else { Ok(()) }
    }

    async fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let StoreKind::Device { number } = self.disk.kind else {
            return ring::fallocate(&self.disk.file, PUNCH_HOLE, offset, len).await;
        };
        let disk = self.disk.clone();
        unblock(move || {
            let sector = store::device_attribute(number, "queue/logical_block_size").unwrap_or(512);
            let (start, end) = (offset.next_multiple_of(sector), (offset + len) / sector * sector);
            if start >= end {
                return Ok(());
            }
            // SAFETY: the request reads two 64-bit numbers, which outlive the call.
            match unsafe { libc::ioctl(disk.file.as_raw_fd(), BLKDISCARD, &[start, end - start]) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
        .await
    }

    async fn zero(&self, mut offset: u64, len: u64) -> io::Result<()> {
        let mode = FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE;
        match ring::fallocate(&self.disk.file, mode, offset, len).await {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)) => {
            }
            outcome => return outcome,
        }
        let end = offset + len;
        let step = |at| usize::try_from(end - at).map_or(ZEROES_LEN, |left| left.min(ZEROES_LEN));
        let zeroes = self.aligned(step(offset)).await?;
        zeroes.fill(0);
        while offset < end {
            self.write(offset, zeroes.slice(..step(offset)), Durability::Cached).await?;
            offset += step(offset) as u64;
        }
        Ok(())
    }
}

impl Channel for FileChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        if let Err(error) = self.disk.geometry().check(&request) {
            return Pending::done(Err(error));
        }
        match request {
            Request::Read { offset, buf } => Pending::spawn(move || async move {
                self.read(offset, buf).await.map_err(|error| self.failed("read", offset, &error))
            }),
            Request::Write { offset, buf, stability } => {
                Pending::spawn(move || async move { self.store(offset, buf, stability).await })
            }
            Request::Flush if self.disk.shape.read_only => Pending::done(Ok(())),
            Request::Flush => {
                Pending::spawn(move || async move { self.disk.syncs.run(&self.disk).await })
            }
            Request::Discard { len: 0, .. } | Request::WriteZeroes { len: 0, .. } => {
                Pending::done(Ok(()))
            }
            Request::Discard { offset, len } => Pending::spawn(move || async move {
                self.discard(offset, len).await.map_err(|it| self.failed("discard", offset, &it))
            }),
            Request::WriteZeroes { offset, len } => Pending::spawn(move || async move {
                self.zero(offset, len).await.map_err(|error| self.failed("zero", offset, &error))
            }),
        }
    }
}
