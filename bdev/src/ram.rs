//! A disk in memory, which fabrics read in place.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use millrace_reactor::{Buf, Region, yield_now};
use parking_lot::Mutex;

use crate::{Bdev, Channel, Geometry, IoResult, Pending, Request, SizeError, size};

/// The most that is zeroed in one turn of the poller.
const ZEROING_STEP: u64 = 256 << 10;

pub struct RamBdev {
    block_len: u32,
    blocks: AtomicU64,
    /// End to end. Growing adds one, since memory that a NIC knows cannot move.
    regions: Mutex<Vec<Arc<Region>>>,
}

impl RamBdev {
    /// Whether [`Self::new`] can be expected to work. Changes nothing.
    pub fn check(size: u64, block_len: u32) -> Result<(), SizeError> {
        size::whole_blocks(size, block_len)?;
        // Linux lends more than it has, and would end the process when the pages are touched.
        match available_memory() {
            Some(available) if size > available => Err(SizeError::NoMemory(size)),
            _ => Ok(()),
        }
    }

    pub fn new(size: u64, block_len: u32) -> Result<Self, SizeError> {
        size::whole_blocks(size, block_len)?;
        let disk = Self { block_len, blocks: 0.into(), regions: Mutex::default() };
        disk.grow(size).map(|()| disk)
    }

    /// Calls must not overlap.
    pub fn grow(&self, size: u64) -> Result<(), SizeError> {
        let geometry = self.geometry();
        let blocks = size::grown(&geometry, size)?;
        let more = size - geometry.bytes();
        if more > 0 {
            Self::check(more, self.block_len)?;
            let region = usize::try_from(more).ok().and_then(|len| Region::private(len).ok());
            self.regions.lock().push(Arc::new(region.ok_or(SizeError::NoMemory(more))?));
            self.blocks.store(blocks, Release);
        }
        Ok(())
    }
}

fn available_memory() -> Option<u64> {
    let facts = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = facts.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

impl Bdev for RamBdev {
    #[inline]
    fn geometry(&self) -> Geometry {
        size::volatile(self.block_len, self.blocks.load(Acquire))
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(RamChannel { disk: self, regions: RefCell::default() })
    }

    fn discard_zeroes(&self) -> bool {
        true
    }
}

struct RamChannel {
    disk: Arc<RamBdev>,
    regions: RefCell<Vec<Buf>>,
}

impl RamChannel {
    /// As much of the range as lies in one region.
    #[inline]
    fn piece(&self, offset: u64, len: usize) -> Option<Buf> {
        self.known_piece(offset, len).or_else(|| self.new_piece(offset, len))
    }

    #[inline]
    fn known_piece(&self, offset: u64, len: usize) -> Option<Buf> {
        let mut at = usize::try_from(offset).ok()?;
        for region in &*self.regions.borrow() {
            if at < region.len() {
                return Some(region.slice(at..at + len.min(region.len() - at)));
            }
            at -= region.len();
        }
        None
    }

    #[cold]
    fn new_piece(&self, offset: u64, len: usize) -> Option<Buf> {
        let known = self.regions.borrow().len();
        let added = self.disk.regions.lock()[known..].to_vec();
        self.regions.borrow_mut().extend(added.into_iter().map(Buf::from_region));
        self.known_piece(offset, len)
    }

    /// Gives `act` each piece of a checked range, and the piece's place in the range.
    #[inline]
    fn each_piece(&self, offset: u64, len: usize, act: impl Fn(Buf, usize)) {
        let mut done = 0;
        while done < len {
            let piece = self.piece(offset + done as u64, len - done).expect("a checked range");
            let at = done;
            done += piece.len();
            act(piece, at);
        }
    }

    #[inline]
    fn write(&self, offset: u64, buf: &Buf) {
        self.each_piece(offset, buf.len(), |piece, at| {
            piece.stream_from(&buf.slice(at..at + piece.len()));
        });
    }

    async fn zero(self: Rc<Self>, mut offset: u64, len: u64) -> IoResult {
        let end = offset + len;
        loop {
            let step = (end - offset).min(ZEROING_STEP);
            let len = usize::try_from(step).expect("a step is small");
            self.each_piece(offset, len, |piece, _| piece.fill(0));
            offset += step;
            if offset == end {
                return Ok(());
            }
            yield_now().await;
        }
    }
}

impl Channel for RamChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        if let Err(error) = self.disk.geometry().check(&request) {
            return Pending::done(Err(error));
        }
        match request {
            Request::Read { offset, buf } => {
                self.each_piece(offset, buf.len(), |piece, at| buf.slice(at..).copy_from(&piece));
            }
            Request::Write { offset, buf, .. } => self.write(offset, &buf),
            Request::Flush => {}
            Request::Discard { offset, len } | Request::WriteZeroes { offset, len } => {
                return Pending::spawn(move || self.zero(offset, len));
            }
        }
        Pending::done(Ok(()))
    }

    fn view(&self, offset: u64, len: usize) -> Option<Buf> {
        self.piece(offset, len).filter(|piece| piece.len() == len)
    }

    fn store(&self, offset: u64, buf: &Buf) -> bool {
        let fits = self.disk.geometry().holds(offset, buf.len() as u64);
        fits.then(|| self.write(offset, buf)).is_some()
    }
}
