//! The per-poller mkey cache: registered buffers and memory windows, with no locks.
//!
//! An entry is found by protection domain and access mode (which cache) and by page count (which
//! class of its [`BufferCache`]). A cache lives as long as a connection uses it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use millrace_reactor::{
    Buf, BufferCache, DomainId, HOUSEKEEPING, MemoryKey, Provision, Region, spawn, warn_limited,
};

use crate::limits::MemoryModel;

const WINDOWS_LOW_WATER: usize = 16;
const WINDOWS_PER_REFILL: usize = 64;
const WINDOWS_HIGH_WATER: usize = 4096;

/// A protection domain. Every method but `id` may block.
pub(crate) trait Domain: Send + Sync {
    fn id(&self) -> DomainId;

    /// Gives `region` a key with the rights that `model` needs.
    fn register(&self, region: &Region, model: MemoryModel) -> io::Result<MemoryKey>;

    /// Memory that [`Self::register`] can take.
    fn region(&self, len: usize) -> io::Result<Region> {
        Region::pool(len)
    }

    fn window(&self) -> io::Result<Window> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A type-2 memory window. Dropping it can block.
pub(crate) struct Window {
    pub handle: usize,
    /// The key of its latest binding.
    pub key: u32,
    pub _owner: Box<dyn Send>,
}

impl Window {
    /// Only the low byte of a key is ours to change.
    pub fn advance_key(&mut self) -> u32 {
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        self.key
    }
}

struct Registrar {
    domain: Arc<dyn Domain>,
    model: MemoryModel,
}

impl Provision for Registrar {
    fn domain(&self) -> DomainId {
        self.domain.id()
    }

    fn region(&self, len: usize) -> io::Result<(Arc<Region>, MemoryKey)> {
        let region = self.domain.region(len)?;
        let key = self.domain.register(&region, self.model)?;
        Ok((Arc::new(region), key))
    }
}

/// One poller's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowStats {
    pub hits: u64,
    pub misses: u64,
}

thread_local! {
    static SHARED: RefCell<Vec<Weak<MkeyCache>>> = const { RefCell::new(Vec::new()) };
    static WINDOW_STATS: Cell<WindowStats> = const { Cell::new(WindowStats { hits: 0, misses: 0 }) };
}

pub fn window_stats() -> WindowStats {
    WINDOW_STATS.get()
}

/// Whether a fabric needs keys for local memory, as a NIC does and a CPU's copy does not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LocalKeys {
    Needed,
    Unneeded,
}

pub(crate) struct MkeyCache {
    pub buffers: Rc<BufferCache>,
    pub model: MemoryModel,
    domain: Option<Arc<dyn Domain>>,
    id: DomainId,
    local_keys: LocalKeys,
    /// Used in turn, so that a key's low byte wraps as late as it can.
    windows: RefCell<VecDeque<Window>>,
    refilling: Cell<bool>,
}

impl MkeyCache {
    /// This poller's cache for `domain` and `model`, shared with other connections if it may be.
    pub fn get(
        domain: Arc<dyn Domain>,
        model: MemoryModel,
        local_keys: LocalKeys,
    ) -> io::Result<Rc<Self>> {
        let id = domain.id();
        let known = SHARED.with_borrow_mut(|caches| {
            caches.retain(|cache| cache.strong_count() > 0);
            caches.iter().filter_map(Weak::upgrade).find(|it| it.id == id && it.model == model)
        });
        if let Some(cache) = known {
            return Ok(cache);
        }
        let buffers =
            BufferCache::new(Some(Arc::new(Registrar { domain: domain.clone(), model })))?;
        let cache = Self::new(buffers, model, Some(domain), local_keys);
        if model.is_shared() {
            SHARED.with_borrow_mut(|caches| caches.push(Rc::downgrade(&cache)));
        }
        Ok(cache)
    }

    /// For a connection whose memory needs no keys at all.
    pub fn keyless() -> io::Result<Rc<Self>> {
        Ok(Self::new(BufferCache::plain()?, MemoryModel::Closed, None, LocalKeys::Unneeded))
    }

    fn new(
        buffers: Rc<BufferCache>,
        model: MemoryModel,
        domain: Option<Arc<dyn Domain>>,
        local_keys: LocalKeys,
    ) -> Rc<Self> {
        let id = domain.as_ref().map_or_else(DomainId::unique, |domain| domain.id());
        let (windows, refilling) = Default::default();
        Rc::new(Self { buffers, model, domain, id, local_keys, windows, refilling })
    }

    /// Memory for a connection's own queues, which no peer can reach.
    pub async fn queue_memory(&self, len: usize) -> io::Result<Buf> {
        let domain = self.domain.clone().filter(|_| self.local_keys == LocalKeys::Needed);
        let registrar = domain.map(|domain| Registrar { domain, model: MemoryModel::Closed });
        self.buffers.dedicated(len, registrar.map(|it| Arc::new(it) as _)).await
    }

    #[inline]
    pub fn key(&self, buf: &Buf) -> Option<MemoryKey> {
        buf.key(self.id).flatten()
    }

    /// The key under which this end's device may use `buf`. Lasting memory, such as a RAM disk,
    /// is registered in the background when first seen; until then it has none.
    #[inline]
    pub fn local_key(&self, buf: &Buf) -> Option<u32> {
        if self.local_keys == LocalKeys::Unneeded {
            return Some(0);
        }
        buf.key(self.id).unwrap_or_else(|| self.adopt(buf)).map(|key| key.local)
    }

    #[cold]
    fn adopt(&self, buf: &Buf) -> Option<MemoryKey> {
        let domain = self.domain.clone().filter(|_| self.model.is_shared() && buf.is_lasting())?;
        let (buf, id) = (buf.clone(), self.id);
        buf.set_key(id, None);
        spawn(async move {
            let region = buf.region().clone();
            match HOUSEKEEPING.run(move || domain.register(&region, MemoryModel::Closed)).await {
                // With no handle, no window is ever bound to it.
                Ok(key) => buf.set_key(id, Some(MemoryKey { handle: 0, ..key })),
                Err(error) => warn_limited!("copying, since sending in place failed: {error}"),
            }
        });
        None
    }

    pub async fn take_window(self: &Rc<Self>) -> io::Result<Window> {
        let mut stats = WINDOW_STATS.get();
        *if self.windows.borrow().is_empty() { &mut stats.misses } else { &mut stats.hits } += 1;
        WINDOW_STATS.set(stats);
        loop {
            let window = self.windows.borrow_mut().pop_front();
            if self.windows.borrow().len() < WINDOWS_LOW_WATER && !self.refilling.replace(true) {
                let cache = self.clone();
                spawn(async move {
                    drop(cache.add_windows(WINDOWS_PER_REFILL).await);
                    cache.refilling.set(false);
                });
            }
            match window {
                Some(window) => return Ok(window),
                None => self.add_windows(1).await?,
            }
        }
    }

    /// Makes sure that `count` windows are free.
    pub async fn stock_windows(&self, count: usize) -> io::Result<()> {
        let lacking = (count + WINDOWS_LOW_WATER).saturating_sub(self.windows.borrow().len());
        self.add_windows(lacking).await
    }

    async fn add_windows(&self, count: usize) -> io::Result<()> {
        let domain = self.domain.clone().ok_or(io::ErrorKind::Unsupported)?;
        let make = move || (0..count).map(|_| domain.window()).collect::<io::Result<Vec<_>>>();
        let made = HOUSEKEEPING.run(make).await?;
        self.windows.borrow_mut().extend(made);
        Ok(())
    }

    /// Takes back a window that is no longer bound.
    pub fn return_window(&self, window: Window) {
        let mut windows = self.windows.borrow_mut();
        if windows.len() < WINDOWS_HIGH_WATER {
            windows.push_back(window);
        } else {
            HOUSEKEEPING.detach(move || drop(window));
        }
    }
}

impl Drop for MkeyCache {
    fn drop(&mut self) {
        let remains = (self.windows.take(), self.domain.take());
        HOUSEKEEPING.detach(move || drop(remains));
    }
}
