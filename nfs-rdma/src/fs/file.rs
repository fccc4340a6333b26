//! A file as one caller may use it: attributes and permissions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, CWD};
use smallvec::SmallVec;

use super::export::{Credentials, Grant};
use super::node::{Direction, Node};
use super::volume::{Medium, path_of};
use super::{Attributes, ExportId, FileSystem, Handle, Identity, Kind, access, glimpse};
use crate::status::{Result, Status};

/// How long a change to an ACL can go unnoticed by reads and writes that are already flowing.
const VERDICT_LIFETIME: Duration = Duration::from_secs(1);
const MAX_VERDICTS: usize = 8;

/// What the kernel said that one caller may do.
struct Verdict {
    identity: Identity,
    /// Mode, owner and group.
    basis: [u32; 3],
    rights: Access,
    given: Instant,
}

#[derive(Default)]
pub struct Verdicts(Mutex<SmallVec<Box<Verdict>, 1>>);

fn basis(attributes: &Attributes) -> [u32; 3] {
    [attributes.mode, attributes.uid, attributes.gid]
}

#[derive(Clone)]
pub struct File {
    pub(super) fs: Arc<FileSystem>,
    pub(super) node: Arc<Node>,
    pub(super) grant: Arc<Grant>,
}

/// The same for one file through any name or export, and for no other file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileKey(pub u64);

/// A file, and its attributes when it was reached.
pub struct Found {
    pub file: File,
    pub attributes: Attributes,
}

/// Each is the total, what is free, and what is free for users other than root.
#[derive(Clone, Copy, Default)]
pub struct Space {
    pub bytes: [u64; 3],
    pub files: [u64; 3],
}

impl File {
    pub fn handle(&self) -> &Handle {
        &self.node.handle
    }

    #[inline]
    pub fn key(&self) -> FileKey {
        *self.node.key.get_or_init(|| {
            let (major, minor) = self.node.device;
            let device = rustix::fs::makedev(major, minor).to_be_bytes();
            FileKey(self.fs.key.digest(&[&device, self.handle().locator()]))
        })
    }

    pub fn kind(&self) -> Kind {
        self.node.kind
    }

    pub fn export(&self) -> ExportId {
        self.node.volume.id
    }

    pub fn is_export_root(&self) -> bool {
        self.node.handle == self.node.volume.root_handle
    }

    /// Runs `job` where it may block. It starts with the daemon's credentials: see [`Self::act`].
    pub(super) async fn unblock<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.clone();
        let job = move || {
            file.fs.make_room(&file.node.volume);
            job(&file)
        };
        self.node.volume.unblock(job).await
    }

    /// Whether the poller itself can make a small change to this file: there is no device or other
    /// client to wait for, and no need of other credentials.
    pub(super) fn is_within_reach(&self) -> bool {
        self.node.volume.medium == Medium::Memory
            && self.grant.credentials == Credentials::Daemon
            && !self.node.changing.is_locked()
            && !self.fs.nodes.is_overfull()
    }

    /// Runs `job` here if it `is_brief`, which saves two wake-ups, and else as [`Self::unblock`].
    pub(super) async fn run<T: Send + 'static>(
        &self,
        is_brief: bool,
        job: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if !is_brief {
            return self.unblock(job).await;
        }
        glimpse::forget();
        job(self)
    }

    /// Runs `work` with the caller's credentials, so that the kernel decides what is allowed.
    pub(super) fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.grant.credentials {
            Credentials::Daemon => work(),
            Credentials::Caller => self.grant.identity.act(work),
        }
    }

    /// Another file of the same export, for the same caller.
    pub(super) fn sibling(&self, node: Arc<Node>) -> Self {
        Self { fs: self.fs.clone(), node, grant: self.grant.clone() }
    }

    pub fn require_writable(&self) -> Result<()> {
        if self.grant.read_only { Err(Status::ReadOnly) } else { Ok(()) }
    }

    pub fn require_directory(&self) -> Result<()> {
        if self.kind() == Kind::Directory { Ok(()) } else { Err(Status::NotDirectory) }
    }

    pub fn require_regular(&self) -> Result<()> {
        match self.kind() {
            Kind::File => Ok(()),
            Kind::Directory => Err(Status::IsDirectory),
            _ => Err(Status::Invalid),
        }
    }

    /// Always fresh, so that changes made on the server are seen.
    #[inline]
    pub async fn attributes(&self) -> Result<Attributes> {
        if self.is_at_hand() {
            return glimpse::attributes(&self.node);
        }
        Box::pin(self.unblock(|file| file.node.attributes())).await
    }

    /// Whether its attributes can be had without waiting.
    #[inline]
    pub(super) fn is_at_hand(&self) -> bool {
        self.node.volume.medium != Medium::Other
    }

    /// The caller's rights where the mode alone settles them, whatever ACL the file has.
    pub(super) fn evident_rights(&self, attributes: &Attributes) -> Option<Access> {
        let identity = &self.grant.identity;
        let bits = if identity.is_root() {
            0o6 | u32::from(attributes.kind == Kind::Directory || attributes.mode & 0o111 != 0)
        } else if identity.uid == attributes.uid {
            attributes.mode >> 6 & 0o7
        } else {
            return None;
        };
        Some(Access::from_bits_retain(bits))
    }

    fn remembered_rights(&self, attributes: &Attributes) -> Option<Access> {
        let verdicts = self.node.verdicts.0.lock();
        let verdict = verdicts.iter().find(|verdict| verdict.identity == self.grant.identity)?;
        let fresh = millrace_reactor::now() < verdict.given + VERDICT_LIFETIME;
        (fresh && verdict.basis == basis(attributes)).then_some(verdict.rights)
    }

    /// Asks the kernel. Blocks.
    fn ask_rights(&self, attributes: &Attributes) -> Result<Access> {
        let (path, given) = (path_of(&self.node.fd()), Instant::now());
        let allowed =
            |&right: &Access| rustix::fs::accessat(CWD, &path, right, AtFlags::EACCESS).is_ok();
        let all = [Access::READ_OK, Access::WRITE_OK, Access::EXEC_OK];
        let rights = self.act(|| Ok(all.into_iter().filter(allowed).collect()))?;
        let identity = self.grant.identity.clone();
        let mut verdicts = self.node.verdicts.0.lock();
        verdicts.retain(|verdict| verdict.identity != identity);
        verdicts.truncate(MAX_VERDICTS - 1);
        verdicts.insert(0, Box::new(Verdict { identity, basis: basis(attributes), rights, given }));
        Ok(rights)
    }

    /// Which of the ACCESS bits in `wanted` the caller has.
    pub async fn access(&self, wanted: u32, attributes: &Attributes) -> Result<u32> {
        let attributes = *attributes;
        let mut rights = match self.evident_rights(&attributes) {
            Some(rights) => rights,
            None => self.unblock(move |file| file.ask_rights(&attributes)).await?,
        };
        rights.set(Access::WRITE_OK, rights.contains(Access::WRITE_OK) && !self.grant.read_only);
        Ok(access::granted(attributes.kind, rights) & wanted)
    }

    /// Whether the caller may move data, if that is known without asking the kernel.
    ///
    /// NFS has no open file whose rights would outlive a `chmod`, so the owner always may; and a
    /// program must be read to be executed.
    fn may(&self, direction: Direction, attributes: &Attributes) -> Option<bool> {
        match self.evident_rights(attributes) {
            Some(_) => Some(true),
            None => self.remembered_rights(attributes).map(|rights| permits(rights, direction)),
        }
    }

    /// Checks the caller's permission and opens the file's channel. Blocks.
    pub(super) fn authorize_now(
        &self,
        direction: Direction,
        attributes: &Attributes,
    ) -> Result<()> {
        let allowed = match self.may(direction, attributes) {
            Some(known) => known,
            None => permits(self.ask_rights(attributes)?, direction),
        };
        if allowed { self.node.channel(direction).map(drop) } else { Err(Status::Access) }
    }

    fn require_data(&self, direction: Direction) -> Result<()> {
        self.require_regular()?;
        if direction == Direction::Write { self.require_writable() } else { Ok(()) }
    }

    #[inline]
    fn is_cleared(&self, direction: Direction, attributes: &Attributes) -> bool {
        self.node.open_channel(direction).is_some() && self.may(direction, attributes) == Some(true)
    }

    /// [`Self::authorize`], if it would succeed without waiting.
    #[inline]
    pub(super) fn authorize_at_once(&self, direction: Direction) -> Option<Attributes> {
        self.require_data(direction).ok().filter(|()| self.is_at_hand())?;
        glimpse::attributes(&self.node).ok().filter(|it| self.is_cleared(direction, it))
    }

    /// Checks that the caller may move data, and returns the attributes.
    pub async fn authorize(&self, direction: Direction) -> Result<Attributes> {
        self.require_data(direction)?;
        let attributes = self.attributes().await?;
        if !self.is_cleared(direction, &attributes) {
            self.unblock(move |file| file.authorize_now(direction, &attributes)).await?;
        }
        Ok(attributes)
    }

    pub async fn read_link(&self) -> Result<Vec<u8>> {
        if self.kind() != Kind::Symlink {
            return Err(Status::Invalid);
        }
        self.unblock(|file| Ok(rustix::fs::readlinkat(file.node.fd(), c"", [])?.into_bytes())).await
    }

    /// The size and use of the file system.
    pub async fn space(&self) -> Result<Space> {
        let stat = self.unblock(|file| Ok(rustix::fs::fstatvfs(file.node.fd())?)).await?;
        let blocks = [stat.f_blocks, stat.f_bfree, stat.f_bavail];
        let bytes = blocks.map(|blocks| blocks.saturating_mul(stat.f_frsize));
        Ok(Space { bytes, files: [stat.f_files, stat.f_ffree, stat.f_favail] })
    }
}

fn permits(rights: Access, direction: Direction) -> bool {
    rights.intersects(match direction {
        Direction::Read => Access::READ_OK | Access::EXEC_OK,
        Direction::Write => Access::WRITE_OK,
    })
}
