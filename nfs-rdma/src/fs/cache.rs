//! The bounded cache of open files.
//!
//! A node leaves only when no request holds it, so it is closed here and never on a poller; and
//! only when it is clean, because closing a dirty file could lose the news of a failed write.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::node::Node;
use super::volume::Volume;
use super::{File, FileSystem, Handle, Kind};
use crate::status::Status;

const SHARDS: usize = 16;
const MAX_NODES: u64 = 8192;
/// A node has up to three descriptors, and nodes get less than half of the process's.
const DESCRIPTORS_PER_NODE: u64 = 8;

/// Least recently used first.
type Shard = Mutex<LinkedHashMap<Handle, Arc<Node>>>;

pub struct NodeCache {
    shards: [Shard; SHARDS],
    shard_capacity: usize,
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
            pins: Arc::default(),
        }
    }

    fn shard(&self, handle: &Handle) -> &Shard {
        &self.shards[usize::from(handle.signature().to_le_bytes()[0]) % SHARDS]
    }

    pub fn get(&self, handle: &Handle, volume: &Arc<Volume>) -> Option<Arc<Node>> {
        let node = self.shard(handle).lock().to_back(handle)?.clone();
        node.used.store(true, Relaxed);
        Arc::ptr_eq(&node.volume, volume).then_some(node)
    }

    fn all(&self) -> impl Iterator<Item = Arc<Node>> {
        self.shards.iter().flat_map(|shard| shard.lock().values().cloned().collect::<Vec<_>>())
    }

    /// Caches `node`, or returns the one that got there first, if nothing need be closed for it.
    pub fn adopt_if_room(&self, node: Node) -> Option<Arc<Node>> {
        let mut shard = self.shard(&node.handle).lock();
        if let Some(known) = shard.to_back(&node.handle) {
            return Arc::ptr_eq(&known.volume, &node.volume).then(|| known.clone());
        }
        let node = (shard.len() < self.shard_capacity).then(|| Arc::new(node))?;
        shard.insert(node.handle, node.clone());
        Some(node)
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
    /// Caches `node`, or returns the one that got there first. Blocks.
    pub(super) fn adopt(&self, node: Node) -> Arc<Node> {
        let mut shard = self.nodes.shard(&node.handle).lock();
        let known = shard.to_back(&node.handle);
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.volume, &node.volume)) {
            return known.clone();
        }
        let node = Arc::new(node);
        let outdated = shard.insert(node.handle, node.clone());
        let excess = shard.len().saturating_sub(self.nodes.shard_capacity);
        // Syncing another export's file could make this one wait for a disk that is not its own.
        let cheap = |old: &Node| !old.is_dirty() || Arc::ptr_eq(&old.volume, &node.volume);
        let oldest = shard.values().filter(|old| is_unheld(old) && cheap(old));
        let victims: Vec<_> = oldest.take(excess.min(2)).cloned().collect();
        drop(shard);
        outdated.into_iter().chain(victims).for_each(|victim| self.retire(victim));
        node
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
