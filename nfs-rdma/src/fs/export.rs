//! Exports, and what each client may do in them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use millrace_config::{ExportConfig, Network, Problem, Terms};
use millrace_reactor::warn_limited;
use parking_lot::RwLock;

use super::volume::{POOL, Volume};
use super::{ExportId, File, FileSystem, Identity, Name, Time};
use crate::error::ExportError;
use crate::status::{Result, Status};

/// The far end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Peer {
    pub address: IpAddr,
    /// A reserved TCP port, or RDMA, whose clients never bind one.
    pub trusted_port: bool,
}

/// What one caller may do in one export.
pub(super) struct Grant {
    pub identity: Identity,
    pub credentials: Credentials,
    pub read_only: bool,
}

/// Under whose credentials the kernel is asked to do a caller's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Credentials {
    /// With every capability that it holds.
    Daemon,
    Caller,
}

/// Who a caller is once `terms` have been applied.
fn squash(terms: &Terms, claimed: Option<&Identity>) -> Identity {
    let Some(claimed) = claimed.filter(|_| !terms.all_squash) else {
        return Identity::new(terms.anon_uid, terms.anon_gid);
    };
    // The kernel reads -1 as "leave unchanged", which would leave the caller root.
    let map = |id: u32, anonymous: u32| {
        if id == u32::MAX || (id == 0 && terms.root_squash) { anonymous } else { id }
    };
    Identity {
        uid: map(claimed.uid, terms.anon_uid),
        gid: map(claimed.gid, terms.anon_gid),
        groups: claimed.groups.iter().map(|&gid| map(gid, terms.anon_gid)).collect(),
    }
}

/// The directory behind an export; it outlives changes to the rules.
#[derive(Default)]
struct Site {
    /// `None` while its file system is not mounted.
    volume: RwLock<Option<Arc<Volume>>>,
    checking: AtomicBool,
    /// When `volume` last came or went.
    changed: RwLock<Time>,
}

pub struct Export {
    pub id: ExportId,
    pub settings: ExportConfig,
    pub rules: Vec<(Network, Terms)>,
    site: Arc<Site>,
}

impl Export {
    pub fn path(&self) -> &Path {
        &self.settings.path
    }

    pub fn is_available(&self) -> bool {
        self.site.volume.read().is_some()
    }

    fn rule_for(&self, address: IpAddr) -> Option<&Terms> {
        let rules = self.rules.iter();
        let ranked = rules.filter_map(|(hosts, terms)| Some((hosts.specificity(address)?, terms)));
        ranked.max_by_key(|&(rank, _)| rank).map(|(_, terms)| terms)
    }

    pub fn names(&self, address: IpAddr) -> bool {
        self.rule_for(address).is_some()
    }

    fn terms_for(&self, peer: Peer) -> std::result::Result<&Terms, &'static str> {
        let terms = self.rule_for(peer.address).ok_or("it is not in `allow`")?;
        if terms.reserved_port && !peer.trusted_port {
            return Err("its port is not below 1024, and `reserved_port` is on");
        }
        Ok(terms)
    }

    pub(super) fn admit(
        &self,
        peer: Peer,
        claimed: Option<&Identity>,
    ) -> Result<(Arc<Volume>, Grant)> {
        let rule = self.terms_for(peer).map_err(|why| {
            warn_limited!("NFS: refused {} on {:?}: {why}", peer.address, self.path());
            Status::Access
        })?;
        let volume = self.site.volume.read().clone().ok_or(Status::Stale)?;
        let single_user = self.settings.single_user;
        let identity = if single_user { Identity::daemon().clone() } else { squash(rule, claimed) };
        let is_daemon = single_user || identity.is_root_like_daemon();
        let credentials = if is_daemon { Credentials::Daemon } else { Credentials::Caller };
        Ok((volume, Grant { identity, credentials, read_only: rule.read_only }))
    }

    /// Stops serving a directory that has left its path, and resumes when it is back. Does not wait.
    pub(super) fn recheck(self: &Arc<Self>, fs: &Arc<FileSystem>) {
        if self.site.checking.swap(true, SeqCst) {
            return;
        }
        let (export, fs) = (self.clone(), fs.clone());
        POOL.detach(move || {
            let (site, path) = (&export.site, export.path());
            let before = site.volume.read().clone();
            if !before.as_ref().is_some_and(|volume| volume.is_at(path)) {
                let now = fs.open_volume(export.id, &export.settings);
                match &now {
                    Ok(_) => tracing::info!("NFS: serving the directory that is now at {path:?}"),
                    Err(why) if before.is_some() => report_unavailable(path, why),
                    Err(_) => {}
                }
                if now.is_ok() || before.is_some() {
                    *site.volume.write() = now.ok();
                    fs.exports_version.fetch_add(1, SeqCst);
                    *site.changed.write() = Time::now();
                }
            }
            site.checking.store(false, SeqCst);
        });
    }
}

fn report_unavailable(path: &Path, why: &ExportError) {
    tracing::error!("NFS: not serving {path:?}: {why}");
}

#[derive(Default)]
pub struct ExportTable {
    listed: Vec<Arc<Export>>,
    by_id: HashMap<ExportId, usize>,
    /// By the last part of their paths.
    by_name: HashMap<Vec<u8>, Vec<usize>>,
    made: Time,
}

impl ExportTable {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Export>> {
        self.listed.iter()
    }

    pub fn get(&self, id: ExportId) -> Option<&Arc<Export>> {
        self.by_id.get(&id).map(|&index| &self.listed[index])
    }

    /// The exports that have a rule for `address`.
    pub fn open_to(&self, address: IpAddr) -> impl Iterator<Item = &Arc<Export>> {
        self.iter().filter(move |export| export.names(address))
    }

    /// When the set of exports that are served last changed.
    pub fn changed(&self) -> Time {
        self.iter().map(|export| *export.site.changed.read()).fold(self.made, Time::max)
    }

    /// The export, open to `address`, whose top is `name` in `directory`.
    pub fn junction(&self, directory: &File, name: &Name, address: IpAddr) -> Option<&Arc<Export>> {
        let here = (directory.node.device, directory.node.inode);
        let mut named = self.by_name.get(name.as_bytes())?.iter().map(|&index| &self.listed[index]);
        named.find(|export| {
            let above = export.site.volume.read().as_ref().and_then(|volume| volume.above);
            export.names(address) && above.is_some_and(|above| (above.device, above.inode) == here)
        })
    }

    /// Fails, and logs why, unless some export would serve `peer`.
    pub fn require_welcome(&self, peer: Peer) -> Result<()> {
        let mut refusal = "no export allows it";
        for export in self.open_to(peer.address) {
            match export.terms_for(peer) {
                Ok(_) => return Ok(()),
                Err(why) => refusal = why,
            }
        }
        warn_limited!("NFS: refused {}: {refusal}", peer.address);
        Err(Status::Access)
    }

    pub fn admits(&self, address: IpAddr) -> bool {
        self.open_to(address).next().is_some()
    }
}

impl FileSystem {
    pub fn export_id(&self, path: &Path) -> ExportId {
        ExportId::of(&self.key, path.components().collect::<PathBuf>().as_os_str().as_bytes())
    }

    fn open_volume(
        &self,
        id: ExportId,
        settings: &ExportConfig,
    ) -> std::result::Result<Arc<Volume>, ExportError> {
        self.mounts.confirm(&settings.path)?;
        let volume = Volume::new(self.key, id, settings)?;
        // An unmount between the check and the open would have left us the bare directory.
        self.mounts.confirm(&settings.path)?;
        Ok(Arc::new(volume))
    }

    fn site(
        &self,
        id: ExportId,
        settings: &ExportConfig,
    ) -> std::result::Result<Arc<Site>, ExportError> {
        let serving = self.exports().get(id).cloned();
        if let Some(same) = serving.filter(|old| old.settings.single_user == settings.single_user) {
            return Ok(same.site.clone());
        }
        let volume = match self.open_volume(id, settings) {
            // One missing disk must not keep the other exports down.
            Err(why @ ExportError::NotMounted(_)) => {
                report_unavailable(&settings.path, &why);
                None
            }
            other => Some(other?),
        };
        Ok(Arc::new(Site { volume: RwLock::new(volume), ..Site::default() }))
    }

    /// Opens and checks every export, changing nothing that is being served. Blocks.
    pub fn prepare(&self, exports: &[ExportConfig]) -> std::result::Result<ExportTable, Problem> {
        let mut table = ExportTable { made: Time::now(), ..ExportTable::default() };
        for (index, settings) in exports.iter().enumerate() {
            let id = self.export_id(&settings.path);
            let site = self.site(id, settings).map_err(|why| why.problem(index, &settings.path))?;
            let (rules, settings) = (settings.rules().collect(), settings.clone());
            table.by_id.insert(id, index);
            let name = settings.path.file_name().unwrap_or_default().as_bytes();
            table.by_name.entry(name.into()).or_default().push(index);
            table.listed.push(Arc::new(Export { id, settings, rules, site }));
        }
        Ok(table)
    }

    /// Serves `table` from now on. Blocks.
    pub fn commit(&self, table: ExportTable) {
        let table = Arc::new(table);
        let _closed_outside_the_lock = std::mem::replace(&mut *self.exports.write(), table.clone());
        self.exports_version.fetch_add(1, SeqCst);
        self.mounts.retain(|path| table.get(self.export_id(path)).is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn squashing_covers_supplementary_groups_and_minus_one() {
        let identity = |uid, gid, groups: &[u32]| Identity { uid, gid, groups: groups.into() };
        let usual = Terms { anon_uid: 7, anon_gid: 8, ..Terms::default() };
        let (open, all) =
            (Terms { root_squash: false, ..usual }, Terms { all_squash: true, ..usual });
        let root = identity(0, 0, &[0, 5]);
        assert_eq!(squash(&usual, Some(&root)), identity(7, 8, &[8, 5]));
        assert_eq!(squash(&open, Some(&root)), root);
        assert_eq!(squash(&all, Some(&identity(3, 4, &[5]))), identity(7, 8, &[]));
        assert_eq!(squash(&open, None), identity(7, 8, &[]));
        let unchanged = identity(u32::MAX, u32::MAX, &[u32::MAX]);
        assert_eq!(squash(&open, Some(&unchanged)), identity(7, 8, &[8]));
    }
}
