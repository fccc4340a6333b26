//! The bounded cache of open files.
//!
//! A node leaves only when no request holds it, so that it is closed here, where that may block;
//! and only when it is clean, because closing a dirty file could lose the news of a failed write.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::node::Node;
use super::volume::{POOL, Volume};
use super::{File, FileSystem, Handle, Kind};
use crate::status::Status;

const SHARDS: usize = 16;
const MAX_NODES: u64 = 8192;
/// A node has up to three descriptors, and the cache can be a quarter over its capacity. So nodes
/// get less than half of the process's.
const DESCRIPTORS_PER_NODE: u64 = 8;

/// Least recently used first.
type Shard = Mutex<LinkedHashMap<Handle, Arc<Node>>>;

pub struct NodeCache {
    shards: [Shard; SHARDS],
    shard_capacity: usize,
    trimming: AtomicBool,
    /// Whether trimming has fallen behind.
    overfull: AtomicBool,
    /// Each [`Pin`] holds a clone.
    pins: Arc<()>,
}

/// Keeps a file usable for a client that has it open, even after it loses its last name.
pub struct Pin {
    node: Arc<Node>,
    _counted: Arc<()>,
}

impl File {
    /// `None` once half of the cache is pinned: no number of opens may use up the descriptors.
    pub fn pin(&self) -> Option<Pin> {
        let cache = &self.fs.nodes;
        (Arc::strong_count(&cache.pins) <= cache.shard_capacity * SHARDS / 2).then(|| {
            self.node.pins.fetch_add(1, Relaxed);
            Pin { node: self.node.clone(), _counted: cache.pins.clone() }
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.node.pins.fetch_sub(1, Relaxed);
    }
}

fn is_unheld(node: &Arc<Node>) -> bool {
    Arc::strong_count(node) == 1
}

impl NodeCache {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let nodes = usize::try_from(MAX_NODES.min(descriptors / DESCRIPTORS_PER_NODE));
        Self {
            shards: Default::default(),
            shard_capacity: (nodes.unwrap_or(0) / SHARDS).max(1),
            trimming: AtomicBool::new(false),
            overfull: AtomicBool::new(false),
            pins: Arc::default(),
        }
    }

    fn shard(&self, handle: &Handle) -> &Shard {
        &self.shards[usize::from(handle.signature().to_le_bytes()[0]) % SHARDS]
    }

    #[inline]
    pub fn get(&self, handle: &Handle, volume: *const Volume) -> Option<Arc<Node>> {
        let mut shard = self.shard(handle).lock();
        let node = shard.to_back(handle).filter(|node| Arc::as_ptr(&node.volume) == volume)?;
        node.used.store(true, Relaxed);
        Some(node.clone())
    }

    /// If so, files may be opened only after [`FileSystem::make_room`].
    pub fn is_overfull(&self) -> bool {
        self.overfull.load(Relaxed)
    }

    fn all(&self) -> impl Iterator<Item = Arc<Node>> {
        self.shards.iter().flat_map(|shard| shard.lock().values().cloned().collect::<Vec<_>>())
    }

    /// Closes `handle`'s node if nobody holds it and `allowed` agrees.
    fn evict(&self, handle: &Handle, allowed: impl FnOnce(&Node) -> bool) {
        let mut shard = self.shard(handle).lock();
        if shard.get(handle).is_some_and(|node| is_unheld(node) && allowed(node)) {
            let node = shard.remove(handle);
            drop(shard);
            drop(node);
        }
    }
}

impl FileSystem {
    /// Caches `node`, or returns the one that got there first. Others are closed in the background.
    pub(super) fn adopt(self: &Arc<Self>, node: Node) -> Arc<Node> {
        let cache = &self.nodes;
        let mut shard = cache.shard(&node.handle).lock();
        let known = shard.to_back(&node.handle);
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.volume, &node.volume)) {
            return known.clone();
        }
        let node = Arc::new(node);
        let outdated = shard.insert(node.handle, node.clone());
        let excess = shard.len().saturating_sub(cache.shard_capacity);
        drop(shard);
        if let Some(outdated) = outdated {
            let fs = self.clone();
            POOL.detach(move || fs.retire(outdated));
        }
        if excess > cache.shard_capacity / 4 {
            cache.overfull.store(true, Relaxed);
        }
        if excess > 0 && !cache.trimming.swap(true, Relaxed) {
            let fs = self.clone();
            POOL.detach(move || {
                fs.trim(|node| !node.is_dirty());
                fs.nodes.trimming.store(false, Relaxed);
            });
        }
        node
    }

    /// For a request on `volume` that may open a file. Blocks if the cache is overfull.
    pub(super) fn make_room(&self, volume: &Arc<Volume>) {
        if self.nodes.is_overfull() {
            // Syncing another export's file could make this one wait for a disk that is not its own.
            self.trim(|node| !node.is_dirty() || Arc::ptr_eq(&node.volume, volume));
            self.nodes.overfull.store(false, Relaxed);
        }
    }

    /// Closes the oldest nodes that are `cheap` to close, until an eighth of each shard is free.
    fn trim(&self, cheap: impl Fn(&Node) -> bool) {
        let goal = self.nodes.shard_capacity - self.nodes.shard_capacity / 8;
        for shard in &self.nodes.shards {
            let victims: Vec<_> = {
                let shard = shard.lock();
                let oldest = shard.values().filter(|old| is_unheld(old) && cheap(old));
                oldest.take(shard.len().saturating_sub(goal)).cloned().collect()
            };
            victims.into_iter().for_each(|victim| self.retire(victim));
        }
    }

    fn retire(&self, node: Arc<Node>) {
        if node.is_dirty() {
            // A failure reaches clients through the write verifier.
            let _ = self.sync(&node);
        }
        let handle = node.handle;
        drop(node);
        self.nodes.evict(&handle, |node| !node.is_dirty());
    }

    /// Lets go of a file whose last name has been removed, so that its space is freed now.
    pub(super) fn discard(&self, handle: &Handle) {
        self.nodes.evict(handle, |_| true);
    }

    /// Syncs and closes every file that no request holds.
    pub fn close_all(&self) {
        self.nodes.all().for_each(|node| self.retire(node));
    }

    /// Closes what has not been used since the last sweep, and directories that have been moved
    /// out of their export.
    pub(super) fn sweep(&self) {
        for node in self.nodes.all() {
            if !node.used.swap(false, Relaxed) {
                self.retire(node);
            } else if node.kind == Kind::Directory
                && node.volume.confirm_inside(node.fd()) == Err(Status::Stale)
            {
                self.nodes.shard(&node.handle).lock().remove(&node.handle);
            }
        }
    }
}
