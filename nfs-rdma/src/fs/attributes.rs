//! A file's attributes.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, FileType, Statx, StatxFlags, StatxTimestamp};
use rustix::io::Result;

use super::versions;

/// Numbered as both NFS versions number them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    File = 1,
    Directory = 2,
    Block = 3,
    Character = 4,
    Symlink = 5,
    Socket = 6,
    Fifo = 7,
}

impl Kind {
    const ALL: [(Self, FileType); 7] = [
        (Self::File, FileType::RegularFile),
        (Self::Directory, FileType::Directory),
        (Self::Block, FileType::BlockDevice),
        (Self::Character, FileType::CharacterDevice),
        (Self::Symlink, FileType::Symlink),
        (Self::Socket, FileType::Socket),
        (Self::Fifo, FileType::Fifo),
    ];

    pub fn from_wire(number: u32) -> Option<Self> {
        Self::ALL.iter().map(|&(kind, _)| kind).find(|&kind| kind as u32 == number)
    }

    pub(super) fn file_type(self) -> FileType {
        Self::ALL[self as usize - 1].1
    }

    pub(super) fn of(file_type: FileType) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == file_type).map(|&(kind, _)| kind)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Time {
    pub(super) fn now() -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: now.as_secs().cast_signed(), nanoseconds: now.subsec_nanos() }
    }

    pub(super) fn in_nanoseconds(self) -> u64 {
        self.seconds
            .cast_unsigned()
            .wrapping_mul(1_000_000_000)
            .wrapping_add(self.nanoseconds.into())
    }
}

impl From<StatxTimestamp> for Time {
    fn from(time: StatxTimestamp) -> Self {
        Self { seconds: time.tv_sec, nanoseconds: time.tv_nsec }
    }
}

/// A major and a minor number.
pub type Device = (u32, u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attributes {
    pub kind: Kind,
    /// Permission bits only.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub used: u64,
    /// The device that a special file stands for.
    pub special: Device,
    /// The device that holds the file.
    pub device: Device,
    pub inode: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    /// Differs after every change that a client makes, however soon after the last.
    pub version: u64,
}

impl Attributes {
    /// For something that no file system has: root's, and open to all but for changes.
    pub fn made_up(kind: Kind, inode: u64, time: Time) -> Self {
        Self {
            kind,
            mode: 0o555,
            links: 2,
            uid: 0,
            gid: 0,
            size: 0,
            used: 0,
            special: (0, 0),
            device: (0, 0),
            inode,
            accessed: time,
            modified: time,
            changed: time,
            version: time.in_nanoseconds(),
        }
    }

    /// With the changes that have been noted since they were fetched counted in.
    #[inline]
    pub(super) fn recounted(&self) -> Self {
        Self { version: versions::version(self.device, self.inode, self.changed), ..*self }
    }

    /// Call it after changing the file.
    pub(super) fn note_change(&self) {
        versions::note_change(self.device, self.inode);
    }

    pub(super) fn of(file: BorrowedFd) -> Result<Self> {
        Self::at(file, c"")
    }

    pub(super) fn at(directory: BorrowedFd, name: &CStr) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        Ok(rustix::fs::statx(directory, name, flags, StatxFlags::BASIC_STATS)?.into())
    }

    pub(super) fn is_same_file(&self, other: &Self) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }
}

impl From<Statx> for Attributes {
    fn from(stat: Statx) -> Self {
        let (mode, device) = (u32::from(stat.stx_mode), (stat.stx_dev_major, stat.stx_dev_minor));
        Self {
            kind: Kind::of(FileType::from_raw_mode(mode)).unwrap_or(Kind::Socket),
            mode: mode & 0o7777,
            links: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            used: stat.stx_blocks.saturating_mul(512),
            special: (stat.stx_rdev_major, stat.stx_rdev_minor),
            device,
            inode: stat.stx_ino,
            accessed: stat.stx_atime.into(),
            modified: stat.stx_mtime.into(),
            changed: stat.stx_ctime.into(),
            version: versions::version(device, stat.stx_ino, stat.stx_ctime.into()),
        }
    }
}

/// A file just before and just after a change, with no other client's change between.
#[derive(Debug, Clone, Copy)]
pub struct Transition {
    pub before: Attributes,
    pub after: Attributes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NewTime {
    Now,
    At(Time),
}

/// Attributes to set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}
