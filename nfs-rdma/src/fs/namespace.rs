//! Looking names up, and removing, renaming and linking them.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use super::node::Node;
use super::volume::{Medium, open_cached_entry, open_entry, path_of};
use super::{Attributes, File, Found, Handle, Kind, Transition, glimpse};
use crate::status::{Result, Status};

pub const MAX_NAME_LEN: usize = 255;
/// What clients are told. The file system has the last word.
pub const MAX_LINKS: u32 = 65_000;
/// Freeing this much memory takes no longer than reading it.
const BRIEFLY_FREED_BYTES: u64 = 256 << 10;

/// One component of a path: it has no slash, so it names an entry of one directory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name(CString);

impl Name {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_NAME_LEN {
            return Err(Status::NameTooLong);
        }
        let name = CString::new(bytes).ok().filter(|_| !bytes.is_empty() && !bytes.contains(&b'/'));
        name.map(Self).ok_or(Status::Access)
    }

    /// Whether it is `.` or `..`.
    pub fn is_dots(&self) -> bool {
        is_dots(&self.0)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(super) fn as_c_str(&self) -> &CStr {
        &self.0
    }
}

pub(super) fn is_dots(name: &CStr) -> bool {
    name == c"." || name == c".."
}

/// A file that is about to lose a name.
struct Doomed {
    handle: Handle,
    attributes: Attributes,
}

impl File {
    /// Changes this file as the caller, with no other client's change in between. Blocks.
    pub(super) fn change<T>(
        &self,
        work: impl FnOnce(&Attributes) -> Result<T>,
    ) -> Result<(T, Transition)> {
        let _changing = self.node.changing.lock();
        let before = self.node.attributes()?;
        let value = self.act(|| work(&before))?;
        before.note_change();
        Ok((value, Transition { before, after: Attributes::of(self.node.fd())? }))
    }

    /// A node for the entry `name` of this directory, which `fd` is open on.
    pub(super) fn entry(&self, name: &Name, fd: OwnedFd) -> Result<(Node, Attributes)> {
        let (volume, attributes) = (&self.node.volume, Attributes::of(fd.as_fd())?);
        if volume.is_foreign(&attributes) {
            return Err(Status::Access);
        }
        let handle = volume.handle(fd.as_fd(), c"", attributes.inode)?;
        if !name.is_dots() {
            volume.remember(attributes.inode, self.node.inode, &name.0);
        }
        Ok((Node::new(volume.clone(), handle, &attributes, fd), attributes))
    }

    pub(super) fn found(&self, node: Node, attributes: Attributes) -> Found {
        Found { file: self.sibling(self.fs.adopt(node)), attributes }
    }

    /// `..` at the top of the export is the top itself, and a mount point is closed to everyone.
    pub async fn lookup(&self, name: Name) -> Result<Found> {
        self.require_directory()?;
        match self.lookup_at_hand(&name) {
            Some(outcome) => outcome,
            None => Box::pin(self.unblock(move |directory| directory.lookup_now(&name))).await,
        }
    }

    /// Saves the trip to another thread when nothing can wait, and the mode alone shows that the
    /// caller may search this directory.
    fn lookup_at_hand(&self, name: &Name) -> Option<Result<Found>> {
        if !self.is_at_hand()
            || name.is_dots()
            || self.fs.nodes.is_overfull()
            || !self
                .evident_rights(&glimpse::attributes(&self.node).ok()?)?
                .contains(Access::EXEC_OK)
        {
            return None;
        }
        // tmpfs does not cache the absence of a name, but has nowhere else to look.
        let in_memory = self.node.volume.medium == Medium::Memory;
        let open = if in_memory { open_entry } else { open_cached_entry };
        let (node, attributes) = match open(self.node.fd(), &name.0) {
            Ok(fd) => self.entry(name, fd).ok()?,
            Err(Errno::NOENT) => return Some(Err(Status::NoEntry)),
            Err(_) => return None,
        };
        Some(Ok(self.found(node, attributes)))
    }

    pub(super) fn lookup_now(&self, name: &Name) -> Result<Found> {
        let upward = name.as_c_str() == c"..";
        let step = if upward && self.is_export_root() { c"." } else { name.as_c_str() };
        let fd = self.act(|| match open_entry(self.node.fd(), step) {
            Err(Errno::XDEV) => Err(Status::Access),
            Err(Errno::NOENT) => self.node.attributes().and(Err(Status::NoEntry)),
            other => Ok(other?),
        })?;
        if upward {
            self.node.volume.confirm_inside(fd.as_fd())?;
        }
        let (node, attributes) = self.entry(name, fd)?;
        Ok(self.found(node, attributes))
    }

    fn doomed(&self, name: &Name) -> Option<Doomed> {
        let attributes = Attributes::at(self.node.fd(), &name.0).ok()?;
        let handle = self.node.volume.handle(self.node.fd(), &name.0, attributes.inode).ok()?;
        Some(Doomed { handle, attributes })
    }

    fn bury(&self, doomed: Option<Doomed>) {
        doomed.iter().for_each(|doomed| doomed.attributes.note_change());
        let last_name =
            |it: &Doomed| it.attributes.links == 1 || it.attributes.kind == Kind::Directory;
        if let Some(Doomed { handle, .. }) = doomed.filter(last_name) {
            self.node.volume.forget(&handle);
            self.fs.discard(&handle);
        }
    }

    pub(super) fn require_changeable_directory(&self) -> Result<()> {
        self.require_directory().and_then(|()| self.require_writable())
    }

    /// Removes an empty directory if `kind` says so, any other file if it says anything else, and
    /// whatever is there if it says nothing.
    pub async fn remove(&self, name: Name, kind: Option<Kind>) -> Result<Transition> {
        self.require_changeable_directory()?;
        if name.is_dots() {
            return Err(Status::Invalid);
        }
        let is_small = |it: Attributes| it.used <= BRIEFLY_FREED_BYTES;
        let is_brief =
            self.is_within_reach() && Attributes::at(self.node.fd(), &name.0).is_ok_and(is_small);
        self.run(is_brief, move |directory| {
            let (doomed, transition) = directory.change(|_| {
                let doomed = directory.doomed(&name);
                let flags = match kind.or(doomed.as_ref().map(|doomed| doomed.attributes.kind)) {
                    Some(Kind::Directory) => AtFlags::REMOVEDIR,
                    _ => AtFlags::empty(),
                };
                rustix::fs::unlinkat(directory.node.fd(), &name.0, flags)?;
                Ok(doomed)
            })?;
            directory.bury(doomed);
            directory.fs.sync(&directory.node)?;
            Ok(transition)
        })
        .await
    }

    fn require_same_export(&self, other: &Self) -> Result<()> {
        let same = Arc::ptr_eq(&self.node.volume, &other.node.volume);
        same.ok_or(Status::CrossDevice)
    }

    /// Returns what became of this directory and of `target`.
    pub async fn rename(&self, from: Name, target: &Self, to: Name) -> Result<[Transition; 2]> {
        self.require_changeable_directory()?;
        target.require_directory()?;
        self.require_same_export(target)?;
        if from.is_dots() || to.is_dots() {
            return Err(Status::Invalid);
        }
        let target = target.clone();
        self.unblock(move |source| source.rename_now(&from, &target, &to)).await
    }

    fn rename_now(&self, from: &Name, target: &Self, to: &Name) -> Result<[Transition; 2]> {
        let mut nodes = vec![&self.node, &target.node];
        nodes.sort_by_key(|node| Arc::as_ptr(node));
        nodes.dedup_by_key(|node| Arc::as_ptr(node));
        let changing: Vec<_> = nodes.iter().map(|node| node.changing.lock()).collect();
        let before = [self.node.attributes()?, target.node.attributes()?];
        let replaced = target.doomed(to);
        self.act(|| Ok(rustix::fs::renameat(self.node.fd(), &from.0, target.node.fd(), &to.0)?))?;
        let moved = Attributes::at(target.node.fd(), &to.0).ok();
        let mut after = before;
        // Between two names of one file, a rename does nothing.
        if moved.zip(replaced.as_ref()).is_none_or(|(new, old)| !new.is_same_file(&old.attributes))
        {
            before.iter().for_each(Attributes::note_change);
            after = [Attributes::of(self.node.fd())?, Attributes::of(target.node.fd())?];
            self.bury(replaced);
        }
        if let Some(moved) = moved {
            moved.note_change();
            self.node.volume.remember(moved.inode, target.node.inode, &to.0);
        }
        let transitions =
            [0, 1].map(|side| Transition { before: before[side], after: after[side] });
        drop(changing);
        nodes.into_iter().try_for_each(|node| self.fs.sync(node))?;
        Ok(transitions)
    }

    /// Gives `file` another name in this directory.
    pub async fn link(&self, name: Name, file: &Self) -> Result<Transition> {
        self.require_changeable_directory()?;
        self.require_same_export(file)?;
        if file.kind() == Kind::Directory {
            return Err(Status::IsDirectory);
        }
        if name.is_dots() {
            return Err(Status::Exists);
        }
        let file = file.clone();
        self.unblock(move |directory| {
            let linked = file.node.attributes()?;
            let (path, flags) = (path_of(&file.node.fd()), AtFlags::SYMLINK_FOLLOW);
            let link = || rustix::fs::linkat(CWD, path, directory.node.fd(), &name.0, flags);
            let ((), transition) = directory.change(|_| Ok(link()?))?;
            linked.note_change();
            directory.node.volume.remember(file.node.inode, directory.node.inode, &name.0);
            directory.fs.sync(&directory.node)?;
            Ok(transition)
        })
        .await
    }
}
