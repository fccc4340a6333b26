//! From a handle and a caller to a [`File`].

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::export::Grant;
use super::node::Node;
use super::volume::Volume;
use super::{Export, ExportId, File, FileSystem, Handle, Identity, Peer};
use crate::status::{Result, Status};

/// What the last caller on one connection was granted, which the next is likely to be too.
#[derive(Default)]
pub struct LastAdmission(RefCell<Option<Admission>>);

struct Admission {
    exports_version: u64,
    export: ExportId,
    claimed: Option<Identity>,
    /// Weak, so that an idle connection keeps no file system from being unmounted.
    volume: Weak<Volume>,
    grant: Arc<Grant>,
}

impl FileSystem {
    /// [`Self::open`], if the file is open and the caller is the last one again.
    #[inline]
    pub fn reopen(
        self: &Arc<Self>,
        handle: &Handle,
        claimed: Option<&Identity>,
        last: &LastAdmission,
    ) -> Option<File> {
        let last = last.0.borrow();
        let same = last.as_ref().filter(|last| {
            last.exports_version == self.exports_version.load(SeqCst)
                && last.export == handle.export()
                && last.claimed.as_ref() == claimed
        })?;
        // Only genuine handles are cached, so finding this one proves its signature.
        let node = self.nodes.get(handle, same.volume.as_ptr())?;
        Some(File { fs: self.clone(), node, grant: same.grant.clone() })
    }

    /// The file behind a handle, if `peer` may use its export.
    pub async fn open(
        self: &Arc<Self>,
        handle: &Handle,
        peer: Peer,
        claimed: Option<&Identity>,
        last: &LastAdmission,
    ) -> Result<File> {
        let (exports_version, export) = (self.exports_version.load(SeqCst), handle.export());
        let (volume, grant) =
            self.exports.read().get(export).ok_or(Status::Stale)?.admit(peer, claimed)?;
        volume.signer.verify(handle)?;
        let grant = Arc::new(grant);
        last.0.replace(Some(Admission {
            exports_version,
            export,
            claimed: claimed.cloned(),
            volume: Arc::downgrade(&volume),
            grant: grant.clone(),
        }));
        let node = match self.nodes.get(handle, Arc::as_ptr(&volume)) {
            Some(node) => node,
            None => {
                let (fs, handle, inside) = (self.clone(), *handle, volume.clone());
                let find = move || {
                    fs.make_room(&inside);
                    let (fd, attributes) = inside.open(&handle)?;
                    Ok(fs.adopt(Node::new(inside, handle, &attributes, fd)))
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
        claimed: Option<&Identity>,
    ) -> Result<File> {
        let (volume, _) = export.admit(peer, claimed)?;
        self.open(&volume.root_handle, peer, claimed, &LastAdmission::default()).await
    }
}
