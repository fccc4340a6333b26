//! Mapped memory, and the keys that fabrics attach to it.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

pub const PAGE_LEN: usize = 4096;
const HUGE_PAGE_LEN: usize = 2 << 20;

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// Names a protection domain. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainId(u64);

impl DomainId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// What a domain calls a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryKey {
    pub local: u32,
    /// Present if peers may use the whole region.
    pub remote: Option<u32>,
    /// The fabric's own handle on the registration, valid while the region lives.
    pub handle: usize,
}

struct Attachment {
    domain: DomainId,
    key: MemoryKey,
    _registration: Box<dyn Send + Sync>,
}

/// A zeroed, page-aligned mapping that any thread, the kernel or a NIC may write at any time. It
/// is only ever reached by raw pointer. Making and dropping one can block.
pub struct Region {
    base: NonNull<u8>,
    len: usize,
    memfd: Option<OwnedFd>,
    attachments: Mutex<Vec<Attachment>>,
}

// SAFETY: the mapping belongs to no thread, and no reference into it is ever made.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Memory for a pool: on huge pages if `len` suits, and on reserved ones if there are some.
    pub fn pool(len: usize) -> io::Result<Self> {
        let mut region = Self::shareable_pool(len)?;
        region.memfd = None;
        Ok(region)
    }

    /// Like [`Self::pool`], but it keeps its [`Self::memfd`].
    pub fn shareable_pool(len: usize) -> io::Result<Self> {
        let huge =
            len.is_multiple_of(HUGE_PAGE_LEN).then(|| Self::sealed(len, MemfdFlags::HUGETLB));
        huge.and_then(Result::ok).map_or_else(|| Self::shareable(len), Ok)
    }

    /// Memory that another process can map with [`Self::from_peer`].
    pub fn shareable(len: usize) -> io::Result<Self> {
        Self::sealed(len, MemfdFlags::empty())
    }

    fn sealed(len: usize, flags: MemfdFlags) -> io::Result<Self> {
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let memfd = fs::memfd_create("millrace-pool", flags)?;
        fs::ftruncate(&memfd, len as u64)?;
        fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mut region = Self::map(memfd.as_fd(), len, MapFlags::POPULATE)?;
        if len.is_multiple_of(HUGE_PAGE_LEN) && !flags.contains(MemfdFlags::HUGETLB) {
            region.gather_pages();
        }
        region.memfd = Some(memfd);
        Ok(region)
    }

    /// Asks for transparent huge pages, which a memfd does not get by default. A large transfer is
    /// then one segment for a disk, and not hundreds. Failure leaves the pages as they were.
    fn gather_pages(&self) {
        // SAFETY: the range is our mapping, and the advice does not change its contents.
        unsafe { libc::madvise(self.as_ptr().cast(), self.len, libc::MADV_COLLAPSE) };
    }

    /// Maps a memfd that another process made, if no access to it can fault: it must be sealed
    /// against shrinking, and no longer than `max_len`.
    pub fn from_peer(memfd: BorrowedFd<'_>, max_len: usize) -> io::Result<Self> {
        let refuse = |why| Err(io::Error::new(io::ErrorKind::InvalidData, why));
        if !fs::fcntl_get_seals(memfd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return refuse("shared memory is not sealed against shrinking");
        }
        // A hole punched in a huge-page file faults with SIGBUS when no huge page is free.
        if fs::fstatfs(memfd)?.f_type != libc::TMPFS_MAGIC {
            return refuse("shared memory is not on ordinary pages");
        }
        match usize::try_from(fs::fstat(memfd)?.st_size) {
            Ok(len) if (1..=max_len).contains(&len) => Self::map(memfd, len, MapFlags::empty()),
            _ => refuse("shared memory is empty or too large"),
        }
    }

    /// Private memory on transparent huge pages, all of it present from the start.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, WRITABLE, MapFlags::PRIVATE) }?;
        let region = Self::own(base.cast(), len);
        // SAFETY: the range is the mapping just made, and neither advice changes its contents.
        unsafe {
            let _ = mm::madvise(base, len, Advice::LinuxHugepage);
            mm::madvise(base, len, Advice::LinuxPopulateWrite)?;
        }
        Ok(region)
    }

    fn map(memfd: BorrowedFd<'_>, len: usize, flags: MapFlags) -> io::Result<Self> {
        let rights = WRITABLE.bits().cast_signed();
        let flags = (flags | MapFlags::SHARED).bits().cast_signed();
        // Through libc, where the simulation can see it.
        // SAFETY: the address is only a hint, so the new mapping aliases no Rust value.
        match unsafe { libc::mmap(place_for(len), len, rights, flags, memfd.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            base => Ok(Self::own(base.cast(), len)),
        }
    }

    fn own(base: *mut u8, len: usize) -> Self {
        LIVE.fetch_add(1, Relaxed);
        let base = NonNull::new(base).expect("mmap does not return null");
        Self { base, len, memfd: None, attachments: Mutex::default() }
    }

    /// Moves the pages that hold `range` to private memory at the same address, so that they no
    /// longer change, or show changes, in another process. Nothing else may be writing to them.
    pub(crate) fn unshare(&self, range: Range<usize>) -> io::Result<()> {
        assert!(range.end <= self.len, "range outside the region");
        let start = range.start / PAGE_LEN * PAGE_LEN;
        let len = range.end.next_multiple_of(PAGE_LEN) - start;
        let (copy, shared) = (Self::private(len)?, self.as_ptr().wrapping_add(start));
        // SAFETY: a mapping is whole pages, so both ranges are mapped. The copy takes the place of
        // ours in one step, and is then forgotten, since its old address is free.
        unsafe {
            ptr::copy_nonoverlapping(shared, copy.as_ptr(), len);
            mm::mremap_fixed(copy.as_ptr().cast(), len, len, MremapFlags::MAYMOVE, shared.cast())?;
        }
        std::mem::forget(copy);
        LIVE.fetch_sub(1, Relaxed);
        Ok(())
    }

    /// How many regions this process has.
    pub fn live() -> usize {
        LIVE.load(Relaxed)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    #[expect(clippy::len_without_is_empty, reason = "a mapping is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Present if the region is [`Self::shareable`].
    pub fn memfd(&self) -> Option<BorrowedFd<'_>> {
        self.memfd.as_ref().map(AsFd::as_fd)
    }

    /// The region's key in `domain`, made by `register` if it has none yet. The registration is
    /// dropped with the region, before its memory goes.
    pub fn attach(
        &self,
        domain: DomainId,
        register: impl FnOnce() -> io::Result<(MemoryKey, Box<dyn Send + Sync>)>,
    ) -> io::Result<MemoryKey> {
        let mut attachments = self.attachments.lock();
        if let Some(known) = attachments.iter().find(|known| known.domain == domain) {
            return Ok(known.key);
        }
        let (key, _registration) = register()?;
        attachments.push(Attachment { domain, key, _registration });
        Ok(key)
    }
}

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A hint for `mmap`: huge pages need an aligned address, which the kernel does not pick for a
/// memfd. If another thread takes the place first, the mapping goes elsewhere and has small pages.
fn place_for(len: usize) -> *mut c_void {
    if !len.is_multiple_of(HUGE_PAGE_LEN) {
        return ptr::null_mut();
    }
    let room = len + HUGE_PAGE_LEN;
    // SAFETY: the mapping is new, and is gone again before anything can refer to it.
    let free = unsafe {
        mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)
            .inspect(|&start| _ = mm::munmap(start, room))
    };
    free.map_or(ptr::null_mut(), |start| start.map_addr(|at| at.next_multiple_of(HUGE_PAGE_LEN)))
}

impl Drop for Region {
    fn drop(&mut self) {
        self.attachments.get_mut().clear();
        // SAFETY: the mapping is ours, and whatever points into it keeps the region alive.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
        LIVE.fetch_sub(1, Relaxed);
    }
}
