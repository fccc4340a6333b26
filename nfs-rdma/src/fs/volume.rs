//! An exported directory: how its files are named in handles, and found again from them.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use async_lock::Semaphore;
use millrace_config::ExportConfig;
use millrace_reactor::BlockingPool;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::handle::{Key, Signer};
use super::identity::missing_capabilities;
use super::search::{self, Search};
use super::sys::KernelHandle;
use super::{Attributes, ExportId, Handle, Identity, Kind};
use crate::error::ExportError;
use crate::status::{Result, Status};

/// Apart from the disks' pool, so that no file system can hold a disk up.
pub static POOL: BlockingPool = BlockingPool::new("nfs", 128);
/// One export's share of [`POOL`], so that it cannot hold the others up either.
const THREADS_PER_EXPORT: usize = 32;

/// The first byte of a locator.
const BY_KERNEL: u8 = 0;
const BY_SEARCH: u8 = 1;

/// What a file system's calls may wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    /// Nothing, and there is nothing to sync.
    Memory,
    /// A disk; but the attributes of an open file are always at hand.
    Disk,
    /// Anything: a network, or another process.
    Other,
}

impl Medium {
    fn of(root: BorrowedFd) -> rustix::io::Result<Self> {
        Ok(match rustix::fs::fstatfs(root)?.f_type {
            libc::TMPFS_MAGIC => Self::Memory,
            libc::EXT4_SUPER_MAGIC
            | libc::XFS_SUPER_MAGIC
            | libc::BTRFS_SUPER_MAGIC
            | libc::F2FS_SUPER_MAGIC => Self::Disk,
            _ => Self::Other,
        })
    }
}

enum Finder {
    Kernel,
    Search(Search),
}

pub struct Volume {
    pub id: ExportId,
    pub signer: Signer,
    pub root: OwnedFd,
    pub root_handle: Handle,
    pub medium: Medium,
    /// The directory that holds it.
    pub above: Option<Attributes>,
    root_attributes: Attributes,
    mount: u64,
    finder: Finder,
    threads: Semaphore,
}

type Locator = SmallVec<u8, { super::MAX_HANDLE_LEN }>;

/// A path to the very file that `fd` is open on, for the calls that take no `O_PATH` descriptor.
pub fn path_of(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// An `O_PATH` descriptor of one entry: never through a symlink, nor onto another mount.
pub fn open_entry(directory: BorrowedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    open_entry_with(directory, name, ResolveFlags::empty())
}

/// The same, if the kernel has the name at hand; it never waits.
pub fn open_cached_entry(directory: BorrowedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    open_entry_with(directory, name, ResolveFlags::CACHED)
}

fn open_entry_with(
    directory: BorrowedFd,
    name: &CStr,
    more: ResolveFlags,
) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = more | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(directory, name, flags, Mode::empty(), resolve)
}

/// The mount and the inode at a path.
fn place(directory: BorrowedFd, path: &Path) -> rustix::io::Result<(u64, u64)> {
    let wanted = StatxFlags::MNT_ID | StatxFlags::INO;
    let stat = rustix::fs::statx(directory, path, AtFlags::EMPTY_PATH, wanted)?;
    Ok((stat.stx_mnt_id, stat.stx_ino))
}

impl Finder {
    fn choose(root: BorrowedFd, single_user: bool) -> std::result::Result<Self, ExportError> {
        let handles = KernelHandle::of(root, c"").and_then(|mut handle| handle.open(root));
        let missing = missing_capabilities();
        match (handles, single_user) {
            // In a user namespace the kernel opens directories by handle, but no files.
            (Ok(_), true) if missing.is_empty() && !in_user_namespace() => Ok(Self::Kernel),
            (_, true) => Ok(Self::Search(Search::default())),
            _ if !missing.is_empty() => Err(ExportError::Capabilities(missing.join(", "))),
            (Err(errno), _) => Err(ExportError::NoHandles(errno.into())),
            _ if in_user_namespace() => Err(ExportError::NoHandles(Errno::PERM.into())),
            (Ok(_), false) => {
                let attempt = POOL.run(|| Identity::nobody().act(|| Ok(Self::Kernel)));
                futures_lite::future::block_on(attempt).map_err(ExportError::NoImpersonation)
            }
        }
    }

    fn locate(&self, at: BorrowedFd, name: &CStr, inode: u64) -> rustix::io::Result<Locator> {
        let mut locator = Locator::new();
        match self {
            Self::Kernel => {
                let handle = KernelHandle::of(at, name)?;
                locator.push(BY_KERNEL);
                locator.extend(&handle.kind().to_be_bytes()[1..]);
                locator.extend(handle.bytes());
            }
            Self::Search(_) => {
                locator.push(BY_SEARCH);
                locator.extend(&search::Target::of(at, name, inode).to_bytes());
            }
        }
        Ok(locator)
    }
}

fn in_user_namespace() -> bool {
    std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

impl Volume {
    pub fn new(
        key: Key,
        id: ExportId,
        settings: &ExportConfig,
    ) -> std::result::Result<Self, ExportError> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(&*settings.path, flags, Mode::empty())?;
        rustix::fs::stat(path_of(&root)).map_err(|_| ExportError::NoProc)?;
        let finder = Finder::choose(root.as_fd(), settings.single_user)?;
        let root_attributes = Attributes::of(root.as_fd())?;
        let locator = finder.locate(root.as_fd(), c"", root_attributes.inode)?;
        let signer = Signer::new(key, id, &locator);
        Ok(Self {
            id,
            root_handle: signer.sign(&locator),
            signer,
            medium: Medium::of(root.as_fd())?,
            mount: place(root.as_fd(), Path::new(""))?.0,
            above: settings.path.parent().and_then(|parent| {
                rustix::fs::statx(CWD, parent, AtFlags::empty(), StatxFlags::BASIC_STATS)
                    .ok()
                    .map(Into::into)
            }),
            root,
            root_attributes,
            finder,
            threads: Semaphore::new(THREADS_PER_EXPORT),
        })
    }

    pub async fn unblock<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _thread = self.threads.acquire().await;
        let outcome = POOL.run(job).await;
        super::glimpse::forget();
        outcome
    }

    pub fn is_at(&self, path: &Path) -> bool {
        match place(CWD, path) {
            Ok(found) => found == (self.mount, self.root_attributes.inode),
            // A passing failure must not make every handle stale.
            Err(errno) => !matches!(errno, Errno::NOENT | Errno::NOTDIR),
        }
    }

    pub fn is_root(&self, attributes: &Attributes) -> bool {
        self.root_attributes.is_same_file(attributes)
    }

    /// Whether a directory is the top of a subvolume, whose inode numbers would clash with ours.
    pub fn is_foreign(&self, attributes: &Attributes) -> bool {
        attributes.kind == Kind::Directory && attributes.device != self.root_attributes.device
    }

    /// The handle of `name` in `at`, or of `at` itself if `name` is empty.
    pub fn handle(&self, at: BorrowedFd, name: &CStr, inode: u64) -> Result<Handle> {
        Ok(self.signer.sign(&self.finder.locate(at, name, inode)?))
    }

    /// Notes where a file was seen, if it will have to be searched for.
    pub fn remember(&self, inode: u64, parent: u64, name: &CStr) {
        if let Finder::Search(search) = &self.finder {
            search.remember(inode, parent, name);
        }
    }

    /// Notes that a file is gone, so that it is not searched for.
    pub fn forget(&self, handle: &Handle) {
        if let (Finder::Search(search), [BY_SEARCH, target @ ..]) = (&self.finder, handle.locator())
        {
            search::Target::from_bytes(target).inspect(|&target| search.forget(target));
        }
    }

    /// An `O_PATH` descriptor for a handle whose signature has been verified.
    pub fn open(&self, handle: &Handle) -> Result<(OwnedFd, Attributes)> {
        let fd = match (&self.finder, handle.locator()) {
            (Finder::Kernel, &[BY_KERNEL, a, b, c, ref bytes @ ..]) => {
                let handle = KernelHandle::new(i32::from_be_bytes([0, a, b, c]), bytes);
                handle.ok_or(Status::Stale)?.open(self.root.as_fd()).map_err(gone_is_stale)?
            }
            (Finder::Search(search), [BY_SEARCH, target @ ..]) => {
                let target = search::Target::from_bytes(target).ok_or(Status::Stale)?;
                search.open(self.root.as_fd(), self.root_attributes.inode, target)?
            }
            _ => return Err(Status::Stale),
        };
        let attributes = Attributes::of(fd.as_fd())?;
        if attributes.links == 0 {
            return Err(Status::Stale);
        }
        if attributes.kind == Kind::Directory {
            self.confirm_inside(fd.as_fd())?;
        }
        Ok((fd, attributes))
    }

    /// Fails for a directory that has been moved out of the export on the server.
    pub fn confirm_inside(&self, directory: BorrowedFd) -> Result<()> {
        let mut attributes = Attributes::of(directory)?;
        let mut above: Option<OwnedFd> = None;
        while !self.is_root(&attributes) {
            let from = above.as_ref().map_or(directory, AsFd::as_fd);
            let parent = open_entry(from, c"..").map_err(gone_is_stale)?;
            let below = std::mem::replace(&mut attributes, Attributes::of(parent.as_fd())?);
            if below.is_same_file(&attributes) {
                return Err(Status::Stale);
            }
            above = Some(parent);
        }
        Ok(())
    }
}

fn gone_is_stale(errno: Errno) -> Status {
    if matches!(errno, Errno::NOENT | Errno::XDEV) { Status::Stale } else { errno.into() }
}
