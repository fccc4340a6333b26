//! Per-poller caches of buffers in size classes, refilled and trimmed off the poller.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use crate::buf::{Backing, Slab, Stock};
use crate::{Buf, DomainId, HOUSEKEEPING, MemoryKey, PAGE_LEN, Pinned, Region};
use crate::{core, numa, sleep, spawn, warn_limited};

/// Class `n` holds buffers of 2^n pages.
const CLASSES: usize = 10;
pub const MAX_BUFFER_LEN: usize = PAGE_LEN << (CLASSES - 1);
const FIRST_SLAB_LEN: usize = 256 << 10;
/// A later slab holds at least this many buffers, if they fit in a huge page.
const GROWTH_BUFFERS: usize = 16;
/// A class is refilled when its free buffers hold less than this.
const LOW_WATER_BYTES: usize = 64 << 10;
const TRIM_PERIOD: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Makes and registers memory for a cache. Called off the poller.
pub trait Provision: Send + Sync {
    fn domain(&self) -> DomainId;

    fn region(&self, len: usize) -> io::Result<(Arc<Region>, MemoryKey)>;
}

/// Totals over all the caches of one poller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// Buffers that were there when asked for.
    pub hits: u64,
    /// Buffers that were waited for.
    pub misses: u64,
    /// Regions ever made and registered.
    pub registrations: u64,
    pub buffers_in_use: usize,
    pub pinned_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Caches {
    plain: RefCell<Option<Rc<BufferCache>>>,
    all: RefCell<Vec<Weak<BufferCache>>>,
    /// The counts of caches that are gone.
    past: Cell<CacheStats>,
}

impl Caches {
    pub fn stats(&self) -> CacheStats {
        let mut stats = self.past.get();
        self.all.borrow().iter().filter_map(Weak::upgrade).for_each(|it| it.add_to(&mut stats));
        stats
    }

    pub fn clear(&self) {
        drop(self.plain.take());
    }
}

/// A page-aligned buffer that no fabric knows, from this poller's own cache. See
/// [`BufferCache::take`].
pub async fn buffer(len: usize) -> io::Result<Buf> {
    BufferCache::plain()?.take(len).await
}

#[derive(Default)]
struct Class {
    /// Used front first, so that the later ones fall idle and can be trimmed. The one that was
    /// made first is at the back, since it is too small for a huge page.
    slabs: RefCell<Vec<Rc<Slab>>>,
    stock: Rc<Stock>,
    refilling: Cell<bool>,
    /// Why the class has no slab at all.
    failure: RefCell<Option<String>>,
    /// The fewest free buffers since the last trim; `None` if none was taken.
    least_free: Cell<Option<usize>>,
}

pub struct BufferCache {
    classes: [Class; CLASSES],
    provision: Option<Arc<dyn Provision>>,
    hits: Cell<u64>,
    misses: Cell<u64>,
    registrations: Cell<u64>,
    /// Pays for each class's first slab, so that no size can be starved by the others.
    _floor: Pinned,
}

fn stride(class: usize) -> usize {
    PAGE_LEN << class
}

fn low_water(class: usize) -> usize {
    LOW_WATER_BYTES / stride(class)
}

/// Slabs double up to a huge page. Large buffers gain most from one, and get it at their second.
fn slab_len(class: usize, earlier_slabs: usize) -> usize {
    let least = stride(class) * if earlier_slabs == 0 { 1 } else { GROWTH_BUFFERS };
    (FIRST_SLAB_LEN << earlier_slabs.min(CLASSES)).max(least).min(MAX_BUFFER_LEN)
}

#[inline]
fn class_of(len: usize) -> usize {
    assert!(len <= MAX_BUFFER_LEN, "a buffer of {len} bytes is too large for a cache");
    len.div_ceil(PAGE_LEN).next_power_of_two().ilog2() as usize
}

impl BufferCache {
    /// Fails if the poller's pinned memory is used up.
    pub fn new(provision: Option<Arc<dyn Provision>>) -> io::Result<Rc<Self>> {
        let cache = Rc::new(Self {
            classes: Default::default(),
            provision,
            hits: Cell::new(0),
            misses: Cell::new(0),
            registrations: Cell::new(0),
            _floor: Pinned::reserve((0..CLASSES).map(|class| slab_len(class, 0)).sum())?,
        });
        core::with(|core| core.caches.all.borrow_mut().push(Rc::downgrade(&cache)));
        let weak = Rc::downgrade(&cache);
        spawn(async move {
            while weak.upgrade().map(|cache| cache.trim()).is_some() {
                sleep(TRIM_PERIOD).await;
            }
        });
        Ok(cache)
    }

    /// The cache behind [`buffer`].
    pub fn plain() -> io::Result<Rc<Self>> {
        core::with(|core| match &mut *core.caches.plain.borrow_mut() {
            Some(cache) => Ok(cache.clone()),
            none => Ok(none.insert(Self::new(None)?).clone()),
        })
    }

    /// The bytes that a buffer of `len` really takes.
    #[inline]
    pub fn footprint(len: usize) -> usize {
        stride(class_of(len))
    }

    /// A buffer of `len` bytes, at most [`MAX_BUFFER_LEN`], if one is free.
    #[inline]
    pub fn try_take(self: &Rc<Self>, len: usize) -> Option<Buf> {
        let buf = self.pop(len)?;
        self.hits.set(self.hits.get() + 1);
        Some(buf)
    }

    /// Waits for a buffer of `len` bytes, at most [`MAX_BUFFER_LEN`]. Running out is
    /// back-pressure, so wait only while holding no other buffer. Fails only if no buffer of
    /// this size can be made at all.
    pub async fn take(self: &Rc<Self>, len: usize) -> io::Result<Buf> {
        if let Some(buf) = self.try_take(len) {
            return Ok(buf);
        }
        self.misses.set(self.misses.get() + 1);
        let class = &self.classes[class_of(len)];
        let failure = || class.failure.borrow().clone().map(|why| Err(io::Error::other(why)));
        class.stock.waiters.until(|| self.pop(len).map(Ok).or_else(failure)).await
    }

    /// Makes `len`'s class hold `count` buffers now, as far as the budget allows. Those that stay
    /// unused are trimmed again.
    pub async fn warm(self: &Rc<Self>, len: usize, count: usize) -> io::Result<()> {
        let index = class_of(len);
        while self.classes[index].stock.free.get() < count && self.grow(index).await? {}
        Ok(())
    }

    /// A region of its own, outside the classes, made by `provision` and counted with this cache.
    pub async fn dedicated(
        &self,
        len: usize,
        provision: Option<Arc<dyn Provision>>,
    ) -> io::Result<Buf> {
        let pinned = Pinned::reserve(len)?;
        let (backing, key) = self.make(len, provision).await?;
        let buf = Buf::whole(backing, Some(pinned));
        key.into_iter().for_each(|(domain, key)| buf.set_key(domain, Some(key)));
        Ok(buf)
    }

    /// A region of its own, of any length, that is registered like this cache's buffers.
    pub async fn arena(&self, len: usize) -> io::Result<Buf> {
        self.dedicated(len, self.provision.clone()).await
    }

    #[inline]
    fn pop(self: &Rc<Self>, len: usize) -> Option<Buf> {
        let index = class_of(len);
        let class = &self.classes[index];
        let buf = class.slabs.borrow().iter().find_map(|slab| slab.take(len));
        let free = class.stock.free.get();
        class.least_free.set(Some(class.least_free.get().map_or(free, |least| least.min(free))));
        if (buf.is_none() || free < low_water(index)) && !class.refilling.replace(true) {
            spawn(self.clone().refill(index));
        }
        buf
    }

    async fn refill(self: Rc<Self>, index: usize) {
        let class = &self.classes[index];
        let grown = self.grow(index).await.unwrap_or_else(|error| {
            warn_limited!("cannot add {}-byte buffers: {error}", stride(index));
            if class.slabs.borrow().is_empty() {
                class.failure.replace(Some(error.to_string()));
                class.stock.waiters.wake_all();
            }
            false
        });
        if !grown {
            sleep(RETRY_PAUSE).await;
        }
        class.failure.take();
        class.refilling.set(false);
        class.stock.waiters.wake_all();
    }

    /// Adds a slab; false if the budget has no room for one.
    async fn grow(&self, index: usize) -> io::Result<bool> {
        let class = &self.classes[index];
        let earlier = class.slabs.borrow().len();
        let len = slab_len(index, earlier);
        let pinned = match earlier {
            0 => None,
            _ => match Pinned::for_growth(len) {
                None => return Ok(false),
                some => some,
            },
        };
        let (backing, key) = self.make(len, self.provision.clone()).await?;
        let slab = Slab::new(backing, stride(index), Some(class.stock.clone()), pinned);
        key.into_iter().for_each(|(domain, key)| slab.set_key(domain, Some(key)));
        let mut slabs = class.slabs.borrow_mut();
        let before_first = slabs.len().saturating_sub(1);
        slabs.insert(before_first, slab);
        Ok(true)
    }

    async fn make(
        &self,
        len: usize,
        provision: Option<Arc<dyn Provision>>,
    ) -> io::Result<(Backing, Option<(DomainId, MemoryKey)>)> {
        self.registrations.set(self.registrations.get() + 1);
        let table = core::with(|core| core.ring.fixed());
        let node = numa::current_node();
        let job = move || {
            let _local = numa::Preference::for_node(node);
            let (region, key) = match provision {
                Some(provision) => {
                    let (region, key) = provision.region(len)?;
                    (region, Some((provision.domain(), key)))
                }
                None => (Arc::new(Region::pool(len)?), None),
            };
            Ok((Backing { fixed: table.register(&region), region }, key))
        };
        HOUSEKEEPING.run(job).await
    }

    /// Drops the slabs, except each first, that the last period did not come near needing.
    fn trim(&self) {
        for (index, class) in self.classes.iter().enumerate() {
            let mut spare = match class.least_free.take() {
                Some(least) => least.saturating_sub(2 * low_water(index) + 1),
                None => usize::MAX,
            };
            let mut slabs = class.slabs.borrow_mut();
            for at in (0..slabs.len().saturating_sub(1)).rev() {
                if slabs[at].is_unused() && slabs[at].capacity() <= spare {
                    spare -= slabs.remove(at).capacity();
                }
            }
        }
    }

    fn add_to(&self, stats: &mut CacheStats) {
        stats.hits += self.hits.get();
        stats.misses += self.misses.get();
        stats.registrations += self.registrations.get();
        for class in &self.classes {
            let buffers: usize = class.slabs.borrow().iter().map(|slab| slab.capacity()).sum();
            stats.buffers_in_use += buffers - class.stock.free.get();
        }
    }
}

impl Drop for BufferCache {
    fn drop(&mut self) {
        core::try_with(|core| {
            let mut past = core.caches.past.get();
            self.add_to(&mut past);
            core.caches.past.set(CacheStats { buffers_in_use: 0, ..past });
            core.caches.all.borrow_mut().retain(|cache| cache.strong_count() > 0);
        });
    }
}
