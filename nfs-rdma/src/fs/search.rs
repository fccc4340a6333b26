//! Finds files by inode number where the kernel will not open them by handle.
//!
//! The places where files were last seen are remembered, up to a bound. A file that is not where
//! it was, as after a restart or a rename on the server, costs one walk of the export.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hashlink::LruCache;
use parking_lot::Mutex;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Attributes;
use super::handle::Key;
use super::sys::KernelHandle;
use super::volume::open_entry;
use crate::status::{Result, Status};

const MAX_PLACES: usize = 1 << 18;
const MAX_GONE: usize = 1 << 14;
const MAX_DEPTH: usize = 512;

/// An inode, and what tells it from later files with the same number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    inode: u64,
    generation: u64,
}

impl Target {
    pub fn of(at: BorrowedFd, name: &CStr, inode: u64) -> Self {
        let handle = KernelHandle::of(at, name).or_else(|_| KernelHandle::for_comparing(at, name));
        let generation = handle.map_or(0, |handle| Key([0; 16]).digest(&[handle.bytes()]));
        Self { inode, generation }
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.inode) << 64 | u128::from(self.generation)).to_be_bytes()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (inode, generation) = bytes.split_first_chunk()?;
        let generation = u64::from_be_bytes(generation.try_into().ok()?);
        Some(Self { inode: u64::from_be_bytes(*inode), generation })
    }
}

#[derive(Clone)]
struct Place {
    parent: u64,
    name: CString,
}

pub struct Search {
    places: Mutex<LruCache<u64, Place>>,
    gone: Mutex<LruCache<Target, ()>>,
    /// One walk at a time: it teaches the places that the others are waiting for.
    walking: Mutex<()>,
}

impl Default for Search {
    fn default() -> Self {
        let (places, gone) = (LruCache::new(MAX_PLACES), LruCache::new(MAX_GONE));
        Self { places: Mutex::new(places), gone: Mutex::new(gone), walking: Mutex::new(()) }
    }
}

fn open_directory(at: BorrowedFd, name: &CStr) -> rustix::io::Result<(u64, Dir)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    let fd = rustix::fs::openat2(at, name, flags, Mode::empty(), resolve)?;
    Ok((Attributes::of(fd.as_fd())?.inode, Dir::new(fd)?))
}

impl Search {
    pub fn remember(&self, inode: u64, parent: u64, name: &CStr) {
        self.places.lock().insert(inode, Place { parent, name: name.into() });
    }

    pub fn forget(&self, target: Target) {
        self.places.lock().remove(&target.inode);
        self.gone.lock().insert(target, ());
    }

    pub fn open(&self, root: BorrowedFd, root_inode: u64, target: Target) -> Result<OwnedFd> {
        let recall = || self.recall(root, root_inode, target.inode);
        let mut found = recall();
        if found.is_none() && !self.gone.lock().contains_key(&target) {
            let _alone = self.walking.lock();
            found = recall();
            if found.is_none() {
                self.walk(root, target.inode)?;
                found = recall();
            }
            if found.is_none() {
                self.forget(target);
            }
        }
        found.filter(|fd| Target::of(fd.as_fd(), c"", target.inode) == target).ok_or(Status::Stale)
    }

    /// Opens `inode` if it is still where it was last seen.
    fn recall(&self, root: BorrowedFd, root_inode: u64, inode: u64) -> Option<OwnedFd> {
        let (mut names, mut at) = (Vec::new(), inode);
        while at != root_inode && names.len() <= MAX_DEPTH {
            let place = self.places.lock().get(&at)?.clone();
            names.push(place.name);
            at = place.parent;
        }
        let top = open_entry(root, c".").ok()?;
        let fd = names.iter().rev().try_fold(top, |at, name| open_entry(at.as_fd(), name)).ok()?;
        (Attributes::of(fd.as_fd()).ok()?.inode == inode).then_some(fd)
    }

    /// Walks the tree until it meets `wanted`, and remembers the way there.
    fn walk(&self, root: BorrowedFd, wanted: u64) -> Result<()> {
        let (root_inode, top) = open_directory(root, c".")?;
        let mut trail: Vec<(u64, Dir, Option<Place>)> = vec![(root_inode, top, None)];
        while let Some((parent, directory, _)) = trail.last_mut() {
            let Some(entry) = directory.next().and_then(|entry| entry.ok()) else {
                trail.pop();
                continue;
            };
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let place = Place { parent: *parent, name: name.into() };
            let below = match entry.file_type() {
                FileType::Directory | FileType::Unknown => open_directory(directory.fd()?, name),
                _ => Err(Errno::NOTDIR),
            };
            let inode = match &below {
                Ok((inode, _)) => *inode,
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(*errno)?,
                Err(_) => entry.ino(),
            };
            let mut places = self.places.lock();
            if inode == wanted {
                let way = trail.into_iter().filter_map(|(inode, _, place)| Some((inode, place?)));
                places.extend(way.chain([(inode, place)]));
                return Ok(());
            }
            // What is met on the way must not push out what clients are using.
            if places.len() < MAX_PLACES {
                places.insert(inode, place.clone());
            }
            if let (Ok((_, below)), true) = (below, trail.len() < MAX_DEPTH) {
                trail.push((inode, below, Some(place)));
            }
        }
        Ok(())
    }
}
