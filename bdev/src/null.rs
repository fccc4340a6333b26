//! A disk that forgets what is written, and reads as zeroes.

use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use millrace_reactor::{Buf, MAX_BUFFER_LEN, Region};

use crate::{Bdev, Channel, Extent, Geometry, Pending, Request, SizeError, size};

/// Shared by all null disks, and never written.
static ZEROES: LazyLock<Option<Arc<Region>>> =
    LazyLock::new(|| Region::private(MAX_BUFFER_LEN / 2).ok().map(Arc::new));

pub struct NullBdev {
    block_len: u32,
    blocks: AtomicU64,
}

impl NullBdev {
    pub fn new(size: u64, block_len: u32) -> Result<Self, SizeError> {
        LazyLock::force(&ZEROES);
        Ok(Self { block_len, blocks: size::whole_blocks(size, block_len)?.into() })
    }

    pub fn grow(&self, size: u64) -> Result<(), SizeError> {
        self.blocks.fetch_max(size::grown(&self.geometry(), size)?, Relaxed);
        Ok(())
    }
}

impl Bdev for NullBdev {
    #[inline]
    fn geometry(&self) -> Geometry {
        size::volatile(self.block_len, self.blocks.load(Relaxed))
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(NullChannel { disk: self, zeroes: ZEROES.clone().map(Buf::from_region) })
    }

    fn discard_zeroes(&self) -> bool {
        true
    }

    fn extent(&self, _offset: u64) -> Extent {
        Extent { end: self.geometry().bytes(), allocated: false }
    }
}

struct NullChannel {
    disk: Arc<NullBdev>,
    zeroes: Option<Buf>,
}

impl Channel for NullChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let result = self.disk.geometry().check(&request);
        if let (Ok(()), Request::Read { buf, .. }) = (result, request) {
            buf.fill(0);
        }
        Pending::done(result)
    }

    fn view(&self, offset: u64, len: usize) -> Option<Buf> {
        let zeroes = self.zeroes.as_ref().filter(|zeroes| len <= zeroes.len())?;
        (offset.checked_add(len as u64)? <= self.disk.geometry().bytes())
            .then(|| zeroes.slice(..len))
    }

    fn store(&self, offset: u64, buf: &Buf) -> bool {
        self.disk.geometry().holds(offset, buf.len() as u64)
    }
}
