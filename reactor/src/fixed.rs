//! Registration of regions with a poller's io_uring, which saves pinning pages on every I/O.

use std::sync::Arc;

use io_uring::IoUring;
use parking_lot::Mutex;

use crate::Region;

const SLOTS: u16 = 1024;

/// The ring's table of fixed buffers; other threads fill and empty its slots.
pub(crate) struct FixedTable {
    ring: Arc<IoUring>,
    free: Mutex<Vec<u16>>,
}

pub(crate) struct FixedSlot {
    table: Arc<FixedTable>,
    pub index: u16,
}

impl FixedTable {
    pub fn new(ring: Arc<IoUring>) -> Arc<Self> {
        let slots = ring.submitter().register_buffers_sparse(SLOTS.into()).map_or(0, |()| SLOTS);
        Arc::new(Self { ring, free: Mutex::new((0..slots).rev().collect()) })
    }

    /// `None` if the table is full or memlock is used up: the region then works unregistered.
    pub fn register(self: &Arc<Self>, region: &Region) -> Option<FixedSlot> {
        let index = self.free.lock().pop()?;
        let slot = FixedSlot { table: self.clone(), index };
        self.set(index, region.as_ptr(), region.len()).then_some(slot)
    }

    fn set(&self, index: u16, base: *mut u8, len: usize) -> bool {
        let range = [libc::iovec { iov_base: base.cast(), iov_len: len }];
        // SAFETY: the kernel pins the pages itself, and touches them only for operations that
        // hold a buffer of the region.
        unsafe { self.ring.submitter().register_buffers_update(index.into(), &range, None) }.is_ok()
    }
}

impl Drop for FixedSlot {
    fn drop(&mut self) {
        self.table.set(self.index, std::ptr::null_mut(), 0);
        self.table.free.lock().push(self.index);
    }
}
