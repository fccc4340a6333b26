//! The file-system layer under every NFS version: exports, handles, permissions and durability.
//!
//! A protocol turns a handle into a [`File`], which is one file as one caller may use it, and calls
//! its methods on a poller. Whatever can block runs on a pool of threads, as that caller.

pub mod access;
mod attributes;
mod cache;
mod create;
mod data;
mod export;
mod extents;
mod file;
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
use crate::status::{Result, Status};
use crate::store::{self, Record};

pub struct FileSystem {
    key: Key,
    mounts: Mounts,
    exports: RwLock<Arc<ExportTable>>,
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

    /// The file behind a handle, if `peer` may use its export.
    pub async fn open(
        self: &Arc<Self>,
        handle: &Handle,
        peer: Peer,
        identity: Option<&Identity>,
    ) -> Result<File> {
        let (volume, grant) = {
            let exports = self.exports.read();
            exports.get(handle.export()).ok_or(Status::Stale)?.admit(peer, identity)?
        };
        volume.signer.verify(handle)?;
        let node = match self.nodes.get(handle, &volume) {
            Some(node) => node,
            None => {
                let (fs, handle, inside) = (self.clone(), *handle, volume.clone());
                let find = move || {
                    let (fd, attributes) = inside.open(&handle)?;
                    Ok(fs.adopt(node::Node::new(inside, handle, &attributes, fd)))
                };
                volume.unblock(find).await?
            }
        };
        Ok(File { fs: self.clone(), node, grant })
    }

    /// The top of an export, if `peer` may use it.
    pub async fn open_root(
        self: &Arc<Self>,
        export: &Export,
        peer: Peer,
        identity: Option<&Identity>,
    ) -> Result<File> {
        let (volume, _) = export.admit(peer, identity)?;
        self.open(&volume.root_handle, peer, identity).await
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
