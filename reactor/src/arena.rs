//! Buffers of a few sizes in a fixed part of a region that another process also maps.

use std::rc::Rc;
use std::sync::Arc;

use crate::buf::Slab;
use crate::{Buf, Region};

/// One poller's buffers in a range of a region. A fabric registers the region when it first sees
/// one of them. No two arenas may cover the same bytes.
pub struct Arena(Vec<Rc<Slab>>);

impl Arena {
    /// `classes` are the length and number of each size, smallest first, laid out from `offset`.
    pub fn new(region: &Arc<Region>, mut offset: usize, classes: &[(usize, usize)]) -> Self {
        let slab = |&(stride, count): &(usize, usize)| {
            offset += stride * count;
            Slab::lasting(region.clone(), offset - stride * count, stride, count)
        };
        Self(classes.iter().map(slab).collect())
    }

    /// A free buffer of `len` bytes, if there is one. It holds what its last user left.
    #[inline]
    pub fn try_take(&self, len: usize) -> Option<Buf> {
        self.0.iter().filter(|slab| len <= slab.stride()).find_map(|slab| slab.take(len))
    }
}
