//! Counted handles on pieces of a region.

use std::cell::{Cell, RefCell};
use std::ops::{Bound, Range, RangeBounds};
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io, ptr};

use crate::fixed::FixedSlot;
use crate::{DomainId, HOUSEKEEPING, MemoryKey, Permit, Pinned, Region, WaitList};

/// The free buffers of one size in one cache.
#[derive(Default)]
pub(crate) struct Stock {
    pub free: Cell<usize>,
    pub waiters: WaitList,
}

#[derive(Default)]
struct Lease {
    handles: Cell<u32>,
    permit: Cell<Option<Permit>>,
}

pub(crate) struct Backing {
    pub region: Arc<Region>,
    pub fixed: Option<FixedSlot>,
}

/// One poller's view of a region, cut into equal buffers.
pub(crate) struct Slab {
    /// `None` only while being dropped.
    backing: Option<Backing>,
    keys: RefCell<Vec<(DomainId, Option<MemoryKey>)>>,
    /// Where its first buffer starts.
    base: *mut u8,
    stride: usize,
    /// The region was not made for a cache, and outlasts this view of it.
    is_lasting: bool,
    /// Some pages have been replaced, and io_uring still holds the old ones.
    has_moved: Cell<bool>,
    leases: Box<[Lease]>,
    free: RefCell<Vec<usize>>,
    stock: Option<Rc<Stock>>,
    _pinned: Option<Pinned>,
}

impl Slab {
    pub fn new(
        backing: Backing,
        stride: usize,
        stock: Option<Rc<Stock>>,
        pinned: Option<Pinned>,
    ) -> Rc<Self> {
        let count = backing.region.len() / stride;
        Rc::new(Self::cut(backing, stride, count, stock, pinned))
    }

    /// `count` buffers from `offset` on, in a region that other slabs share.
    pub fn lasting(region: Arc<Region>, offset: usize, stride: usize, count: usize) -> Rc<Self> {
        let end = stride.checked_mul(count).and_then(|len| len.checked_add(offset));
        assert!(end.is_some_and(|end| end <= region.len()), "range outside the region");
        let mut slab =
            Self::cut(Backing { region, fixed: None }, stride, count, Some(Rc::default()), None);
        (slab.base, slab.is_lasting) = (slab.base.wrapping_add(offset), true);
        Rc::new(slab)
    }

    fn cut(
        backing: Backing,
        stride: usize,
        count: usize,
        stock: Option<Rc<Stock>>,
        pinned: Option<Pinned>,
    ) -> Self {
        if let Some(stock) = &stock {
            stock.free.set(stock.free.get() + count);
        }
        Self {
            base: backing.region.as_ptr(),
            is_lasting: stock.is_none(),
            has_moved: Cell::new(false),
            backing: Some(backing),
            keys: RefCell::default(),
            stride,
            leases: (0..count).map(|_| Lease::default()).collect(),
            free: RefCell::new((0..count).rev().collect()),
            stock,
            _pinned: pinned,
        }
    }

    #[inline]
    pub fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    fn backing(&self) -> &Backing {
        self.backing.as_ref().expect("present until dropped")
    }

    pub fn capacity(&self) -> usize {
        self.leases.len()
    }

    pub fn is_unused(&self) -> bool {
        self.free.borrow().len() == self.capacity()
    }

    pub fn set_key(&self, domain: DomainId, key: Option<MemoryKey>) {
        let mut keys = self.keys.borrow_mut();
        keys.retain(|(known, _)| *known != domain);
        keys.push((domain, key));
    }

    #[inline]
    pub fn take(self: &Rc<Self>, len: usize) -> Option<Buf> {
        assert!(len <= self.stride);
        let lease = self.free.borrow_mut().pop()?;
        self.leases[lease].handles.set(1);
        if let Some(stock) = &self.stock {
            stock.free.set(stock.free.get() - 1);
        }
        let start = self.base.wrapping_add(lease * self.stride);
        Some(Buf { slab: self.clone(), lease, start, len })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let Some(stock) = &self.stock {
            stock.free.set(stock.free.get() - self.capacity());
        }
        let backing = self.backing.take();
        HOUSEKEEPING.detach(move || drop(backing));
    }
}

/// Bytes that the kernel, a NIC or a peer may be writing, so they are copied in and out and never
/// borrowed. Clones and slices share the memory, which returns to its cache with the last of them.
///
/// A buffer from a cache holds whatever its last user left: fill it before anyone else reads it.
pub struct Buf {
    slab: Rc<Slab>,
    lease: usize,
    start: *mut u8,
    len: usize,
}

impl Buf {
    /// The whole of `region`, for this thread. It allocates: keep the result, and slice it.
    pub fn from_region(region: Arc<Region>) -> Self {
        Self::whole(Backing { region, fixed: None }, None)
    }

    pub(crate) fn whole(backing: Backing, pinned: Option<Pinned>) -> Self {
        let len = backing.region.len();
        Slab::new(backing, len, None, pinned).take(len).expect("a new slab has a free buffer")
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    #[track_caller]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "range outside the buffer");
        self.start.wrapping_add(offset)
    }

    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let from = match range.start_bound() {
            Bound::Included(&from) => from,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let to = match range.end_bound() {
            Bound::Included(&last) => last + 1,
            Bound::Excluded(&to) => to,
            Bound::Unbounded => self.len,
        };
        let len = to.checked_sub(from).expect("the range runs backwards");
        let start = self.at(from, len);
        let handles = &self.slab.leases[self.lease].handles;
        handles.set(handles.get() + 1);
        Self { slab: self.slab.clone(), lease: self.lease, start, len }
    }

    /// Copies `bytes` into the buffer at `offset`.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no reference such as `bytes` points into a region.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    /// Fills `bytes` from the buffer at `offset`.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let from = self.at(offset, bytes.len());
        // SAFETY: as in `write`.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies all of `source` to the start of this buffer.
    #[inline]
    #[track_caller]
    pub fn copy_from(&self, source: &Buf) {
        // SAFETY: both ranges lie in live regions, and `copy` allows them to overlap.
        unsafe { ptr::copy(source.start, self.at(0, source.len), source.len) }
    }

    #[inline]
    pub fn fill(&self, byte: u8) {
        // SAFETY: the range lies in a live region.
        unsafe { ptr::write_bytes(self.start, byte, self.len) }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes, 0..self.len);
        bytes
    }

    #[inline]
    #[track_caller]
    pub fn append_to(&self, bytes: &mut Vec<u8>, range: Range<usize>) {
        let (from, len) = (self.at(range.start, range.len()), range.len());
        bytes.reserve(len);
        // SAFETY: `at` checks the range, and the copy fills what has just been reserved.
        unsafe {
            ptr::copy_nonoverlapping(from, bytes.as_mut_ptr().add(bytes.len()), len);
            bytes.set_len(bytes.len() + len);
        }
    }

    /// Takes its pages, with their contents, away from any other process that has them mapped.
    pub fn unshare(&self) -> io::Result<()> {
        let start = self.start.addr() - self.region().as_ptr().addr();
        self.slab.has_moved.set(true);
        self.region().unshare(start..start + self.len)
    }

    /// Keeps `permit` until the memory returns to its cache.
    #[inline]
    pub fn charge(&self, permit: Permit) {
        self.slab.leases[self.lease].permit.set(Some(permit));
    }

    /// Whether others may be waiting for this memory to return to a cache.
    #[inline]
    pub fn is_pooled(&self) -> bool {
        self.slab.stock.is_some()
    }

    /// Whether its region stays long enough to be worth registering with another device.
    #[inline]
    pub fn is_lasting(&self) -> bool {
        self.slab.is_lasting
    }

    #[inline]
    pub fn region(&self) -> &Arc<Region> {
        &self.slab.backing().region
    }

    /// What [`Self::set_key`] last said of this buffer's region in `domain`, if anything.
    #[inline]
    pub fn key(&self, domain: DomainId) -> Option<Option<MemoryKey>> {
        self.slab.keys.borrow().iter().find(|(known, _)| *known == domain).map(|(_, key)| *key)
    }

    /// Notes, for this thread, the region's key in `domain` or that it has none.
    pub fn set_key(&self, domain: DomainId, key: Option<MemoryKey>) {
        self.slab.set_key(domain, key);
    }

    #[inline]
    pub(crate) fn fixed_index(&self) -> Option<u16> {
        let slot = self.slab.backing().fixed.as_ref();
        slot.filter(|_| !self.slab.has_moved.get()).map(|slot| slot.index)
    }
}

impl Clone for Buf {
    #[inline]
    fn clone(&self) -> Self {
        self.slice(..)
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        let lease = &self.slab.leases[self.lease];
        lease.handles.set(lease.handles.get() - 1);
        if lease.handles.get() == 0 {
            self.slab.free.borrow_mut().push(self.lease);
            drop(lease.permit.take());
            if let Some(stock) = &self.slab.stock {
                stock.free.set(stock.free.get() + 1);
                stock.waiters.wake_all();
            }
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Buf({} bytes)", self.len)
    }
}
