//! The file-system layer under every NFS version: exports, handles, permissions and durability.
//!
//! A protocol turns a handle into a [`File`], which is one file as one caller may use it, and calls
//! its methods on a poller. Whatever can block runs on a pool of threads, as that caller.

pub mod access;
mod admission;
mod attributes;
mod cache;
mod create;
mod data;
mod export;
mod extents;
mod file;
mod glimpse;
mod handle;
mod identity;
mod listing;
mod mounts;
mod namespace;
mod node;
mod search;
mod setattr;
mod sys;
mod versions;
mod volume;
mod xattr;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use admission::LastAdmission;
pub use attributes::{Attributes, Changes, Kind, NewTime, Time, Transition};
pub use cache::Pin;
pub use create::{Collision, NewFile};
pub use data::{MAX_FILE_SIZE, MAX_TRANSFER, Stability, Writer, Written};
pub use export::{Export, ExportTable, Peer};
pub use extents::{Content, MAX_COPY_LEN, Provision, Transfer};
pub use file::{File, FileKey, Found, Space};
pub use handle::{ExportId, Handle, MAX_HANDLE_LEN};
pub use identity::{Identity, MAX_GROUPS};
pub use listing::{Detail, Entry, MAX_LISTING_LEN};
pub use namespace::{MAX_LINKS, MAX_NAME_LEN, Name};
pub use node::Direction;
use parking_lot::RwLock;
pub use xattr::XattrName;

use self::cache::NodeCache;
use self::handle::Key;
use self::mounts::Mounts;
use crate::store::{self, Record};

pub struct FileSystem {
    key: Key,
    mounts: Mounts,
    exports: RwLock<Arc<ExportTable>>,
    /// Counts up after every change to `exports`, or to the directory behind one.
    exports_version: AtomicU64,
    nodes: NodeCache,
    verifier: AtomicU64,
    sweeping: AtomicBool,
}

impl FileSystem {
    pub fn new(state_folder: &Path) -> std::io::Result<Arc<Self>> {
        let record = Record::new(state_folder, "handle-key.json");
        let key = record.load().transpose().unwrap_or_else(|| {
            let key = store::random();
            record.save(&key).map(|()| key)
        });
        Ok(Arc::new(Self {
            key: Key(key?),
            mounts: Mounts::load(state_folder)?,
            exports: RwLock::default(),
            exports_version: AtomicU64::new(0),
            nodes: NodeCache::new(),
            sweeping: AtomicBool::new(false),
            verifier: AtomicU64::new(u64::from_ne_bytes(store::random())),
        }))
    }

    pub fn exports(&self) -> Arc<ExportTable> {
        self.exports.read().clone()
    }

    /// Tells this server from every other, and stays the same across restarts.
    pub fn server_name(&self) -> String {
        format!("millrace-{:016x}", self.key.digest(&[b"server"]))
    }

    /// Changes whenever unstable writes may have been lost, which makes clients send them again.
    pub fn write_verifier(&self) -> u64 {
        self.verifier.load(SeqCst)
    }

    /// Once a second: notices unmounts, and closes what is no longer used. Does not wait.
    pub fn tidy(self: &Arc<Self>) {
        for export in self.exports().iter() {
            export.recheck(self);
        }
        if !self.sweeping.swap(true, SeqCst) {
            let fs = self.clone();
            volume::POOL.detach(move || {
                fs.sweep();
                fs.sweeping.store(false, SeqCst);
            });
        }
    }
}
