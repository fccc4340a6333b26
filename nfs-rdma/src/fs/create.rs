//! Making files of every kind.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use rustix::fs::{Mode, OFlags};

use super::attributes::Device;
use super::volume::{open_entry, path_of};
use super::{Attributes, Changes, File, Found, Kind, Name, NewTime, Time, Transition};
use crate::status::{Result, Status};

/// The process's umask, read without changing it. If it is unknown, any bit may have been masked.
static UMASK: LazyLock<u32> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    mask.and_then(|mask| u32::from_str_radix(mask.trim(), 8).ok()).unwrap_or(0o777)
});

/// What to do if a regular file's name is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collision {
    /// Return what is there, whatever its kind, and change nothing.
    Reuse,
    Refuse,
    /// Refuse, unless an earlier try of this very request made it, as the verifier shows.
    Exclusive([u8; 8]),
}

#[derive(Debug, Clone)]
pub enum NewFile {
    Regular(Collision),
    Directory,
    Symlink(CString),
    Special(Kind, Device),
}

impl NewFile {
    pub fn symlink(target: &[u8]) -> Result<Self> {
        if target.len() >= libc::PATH_MAX as usize {
            return Err(Status::NameTooLong);
        }
        let target = CString::new(target).ok().filter(|target| !target.is_empty());
        target.map(Self::Symlink).ok_or(Status::Invalid)
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Regular(_) => Kind::File,
            Self::Directory => Kind::Directory,
            Self::Symlink(_) => Kind::Symlink,
            Self::Special(kind, _) => *kind,
        }
    }

    fn make(&self, at: BorrowedFd, name: &Name, mode: Mode) -> rustix::io::Result<OwnedFd> {
        let name = name.as_c_str();
        match self {
            Self::Regular(_) => {
                // With O_EXCL, no symlink is followed and no device or FIFO is opened.
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                return rustix::fs::openat(at, name, flags, mode);
            }
            Self::Directory => rustix::fs::mkdirat(at, name, mode)?,
            Self::Symlink(target) => rustix::fs::symlinkat(target, at, name)?,
            Self::Special(kind, (major, minor)) => {
                let device = rustix::fs::makedev(*major, *minor);
                rustix::fs::mknodat(at, name, kind.file_type(), mode, device)?;
            }
        }
        open_entry(at, name)
    }
}

pub struct Created {
    pub found: Found,
    pub directory: Transition,
    /// False if [`Collision::Reuse`] found something there.
    pub is_new: bool,
}

/// The access and modification times that hold an exclusive create's verifier until the client
/// sets real ones. Some file systems keep only 31 bits of seconds.
fn verifier_times(verifier: [u8; 8]) -> [Time; 2] {
    let verifier = i64::from_be_bytes(verifier);
    [verifier >> 32, verifier].map(|half| Time { seconds: half & 0x7fff_ffff, nanoseconds: 0 })
}

fn has_default_acl(directory: BorrowedFd) -> bool {
    rustix::fs::getxattr(path_of(&directory), "system.posix_acl_default", &mut [0_u8; 0]).is_ok()
}

impl File {
    pub async fn create(&self, name: Name, new: NewFile, changes: Changes) -> Result<Created> {
        self.require_changeable_directory()?;
        changes.validate()?;
        if name.is_dots() {
            return Err(Status::Exists);
        }
        self.run(self.is_within_reach(), move |directory| {
            loop {
                let outcome = match (directory.create_now(&name, &new, changes), &new) {
                    (Err(Status::Exists), NewFile::Regular(collision)) => {
                        directory.reuse(&name, *collision)
                    }
                    (outcome, _) => return outcome,
                };
                // It can be removed between the two steps.
                if !matches!(outcome, Err(Status::NoEntry)) {
                    return outcome;
                }
            }
        })
        .await
    }

    fn create_now(&self, name: &Name, new: &NewFile, changes: Changes) -> Result<Created> {
        let kind = new.kind();
        let mode = changes.mode.unwrap_or(if kind == Kind::Directory { 0o700 } else { 0o600 });
        let size = changes.size.filter(|&size| size > 0 && kind == Kind::File);
        let mut rest = Changes { mode: None, size, ..changes };
        if !self.grant.identity.is_root() {
            // Some clients always name an owner; a caller who is squashed could not give it away.
            (rest.uid, rest.gid) = (None, None);
        }
        if let NewFile::Regular(Collision::Exclusive(verifier)) = new {
            [rest.accessed, rest.modified] = verifier_times(*verifier).map(NewTime::At).map(Some);
        }
        let (fd, directory) = self.change(|_| {
            let fd = new.make(self.node.fd(), name, Mode::from_raw_mode(mode & 0o7777))?;
            // The client has applied its own umask, so ours must be undone. Under a default ACL
            // the kernel ignored it.
            let masked = mode & *UMASK;
            if masked != 0 && kind != Kind::Symlink && !has_default_acl(self.node.fd()) {
                rest.mode = Some(Attributes::of(fd.as_fd())?.mode | masked);
            }
            rest.apply(fd.as_fd(), kind)?;
            Ok(fd)
        })?;
        let (node, attributes) = self.entry(name, fd)?;
        let node = if kind == Kind::File { node.already_open() } else { node };
        let found = self.found(node, attributes);
        if matches!(kind, Kind::File | Kind::Directory) {
            self.fs.sync(&found.file.node)?;
        }
        self.fs.sync(&self.node)?;
        Ok(Created { found, directory, is_new: true })
    }

    fn reuse(&self, name: &Name, collision: Collision) -> Result<Created> {
        if collision == Collision::Refuse {
            return Err(Status::Exists);
        }
        let found = self.lookup_now(name)?;
        let is_new = collision != Collision::Reuse;
        if let Collision::Exclusive(verifier) = collision {
            let Attributes { kind, accessed, modified, .. } = found.attributes;
            if kind != Kind::File || verifier_times(verifier) != [accessed, modified] {
                return Err(Status::Exists);
            }
            self.fs.sync(&found.file.node).and_then(|()| self.fs.sync(&self.node))?;
        }
        let unchanged = self.node.attributes()?;
        Ok(Created { found, directory: Transition { before: unchanged, after: unchanged }, is_new })
    }
}
