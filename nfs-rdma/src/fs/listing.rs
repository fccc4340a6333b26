//! Listing a directory.
//!
//! A cookie is the file system's own position after an entry, so it stays good while entries come
//! and go, and across restarts.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, Mode, OFlags, RawDir, SeekFrom, StatxAttributes, StatxFlags};

use super::namespace::is_dots;
use super::volume::path_of;
use super::{Attributes, File, Handle, Kind};
use crate::status::{Result, Status};

/// The most bytes of entries in one reply.
pub const MAX_LISTING_LEN: usize = 128 << 10;

/// How much to find out about each entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Names,
    Handles,
}

impl Detail {
    /// How much of the directory to read at once. What does not fit in the reply is read in vain,
    /// and details make an entry several times as long there.
    fn batch_len(self) -> usize {
        match self {
            Self::Names => 16 << 10,
            Self::Handles => 2 << 10,
        }
    }
}

pub struct Entry<'a> {
    pub name: &'a CStr,
    pub inode: u64,
    /// Not every file system says.
    pub kind: Option<Kind>,
    pub cookie: u64,
    /// Only for [`Detail::Handles`], and never for `.` and `..`.
    pub details: Option<Result<(Attributes, Handle)>>,
}

pub struct Listed<T> {
    pub page: T,
    pub at_end: bool,
}

impl File {
    /// Offers `add` the entries after `cookie` until it declines one.
    pub async fn list<T: Send + 'static>(
        &self,
        cookie: u64,
        detail: Detail,
        mut page: T,
        add: fn(&mut T, Entry) -> bool,
    ) -> Result<Listed<T>> {
        self.require_directory()?;
        self.unblock(move |directory| {
            let list = || directory.list_now(cookie, detail, |entry| add(&mut page, entry));
            let at_end = directory.act(list)?;
            Ok(Listed { page, at_end })
        })
        .await
    }

    fn list_now(
        &self,
        cookie: u64,
        detail: Detail,
        mut add: impl FnMut(Entry) -> bool,
    ) -> Result<bool> {
        self.node.attributes()?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::open(path_of(&self.node.fd()), flags, Mode::empty())?;
        rustix::fs::seek(&fd, SeekFrom::Start(cookie)).map_err(|_| Status::BadCookie)?;
        let mut batch = Vec::with_capacity(detail.batch_len());
        let mut entries = RawDir::new(&fd, batch.spare_capacity_mut());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name();
            let above_export = name == c".." && self.is_export_root();
            let inode = if above_export { self.node.inode } else { entry.ino() };
            let wanted = detail == Detail::Handles && !is_dots(name);
            let details = wanted.then(|| self.describe(fd.as_fd(), name, inode));
            if matches!(details, Some(Err(Status::NoEntry))) {
                continue;
            }
            if !add(Entry {
                name,
                inode,
                kind: Kind::of(entry.file_type()),
                cookie: entry.next_entry_cookie(),
                details,
            }) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn describe(&self, at: BorrowedFd, name: &CStr, listed: u64) -> Result<(Attributes, Handle)> {
        let volume = &self.node.volume;
        let mut inode = listed;
        // The handle is taken between two sightings of one inode, so both describe the same file.
        loop {
            let handle = volume.handle(at, name, inode);
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
            let stat = rustix::fs::statx(at, name, flags, StatxFlags::BASIC_STATS)?;
            let attributes = Attributes::from(stat);
            let mounted = stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
            if mounted || volume.is_foreign(&attributes) {
                return Err(Status::Access);
            }
            if attributes.inode == inode {
                volume.remember(inode, self.node.inode, name);
                return Ok((attributes, handle?));
            }
            if inode != listed {
                return Err(Status::Delay);
            }
            inode = attributes.inode;
        }
    }
}
