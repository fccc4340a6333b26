//! The system calls that rustix lacks. All of this crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};

/// The longest kernel handle that fits in an NFSv3 handle beside our own fields.
pub const MAX_KERNEL_HANDLE: usize = 40;

/// The kernel's `struct file_handle`, with room for its bytes.
#[repr(C)]
pub struct KernelHandle {
    len: u32,
    kind: i32,
    bytes: [u8; MAX_KERNEL_HANDLE],
}

fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

impl KernelHandle {
    pub fn new(kind: i32, bytes: &[u8]) -> Option<Self> {
        let len = u32::try_from(bytes.len()).ok()?;
        let mut handle = Self { len, kind, bytes: [0; MAX_KERNEL_HANDLE] };
        handle.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(handle)
    }

    /// The handle of `name` in `directory`, or of `directory` itself if `name` is empty. A symlink
    /// is not followed.
    pub fn of(directory: BorrowedFd, name: &CStr) -> Result<Self> {
        Self::with_flags(directory, name, libc::AT_EMPTY_PATH)
    }

    /// Like [`Self::of`], but good only for comparing, which more file systems support.
    pub fn for_comparing(directory: BorrowedFd, name: &CStr) -> Result<Self> {
        Self::with_flags(directory, name, libc::AT_EMPTY_PATH | libc::AT_HANDLE_FID)
    }

    fn with_flags(directory: BorrowedFd, name: &CStr, flags: i32) -> Result<Self> {
        let mut handle = Self::new(0, &[0; MAX_KERNEL_HANDLE]).ok_or(Errno::OVERFLOW)?;
        let mut mount = 0;
        // SAFETY: `handle` is laid out as `file_handle`, and its `len` states the room that follows.
        let status = unsafe {
            let handle = (&raw mut handle).cast();
            libc::name_to_handle_at(directory.as_raw_fd(), name.as_ptr(), handle, &mut mount, flags)
        };
        if status == 0 { Ok(handle) } else { Err(last_error()) }
    }

    /// An `O_PATH` descriptor, so that no device, FIFO or symlink is acted on.
    pub fn open(&mut self, mount: BorrowedFd) -> Result<OwnedFd> {
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: `self` is laid out as `file_handle`, and `len` never exceeds `bytes`.
        let fd =
            unsafe { libc::open_by_handle_at(mount.as_raw_fd(), (&raw mut *self).cast(), flags) };
        if fd < 0 {
            return Err(last_error());
        }
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn kind(&self) -> i32 {
        self.kind
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len as usize]
    }
}

/// Sets the IDs by which this thread alone reaches files.
pub fn set_file_ids(uid: u32, gid: u32) -> Result<()> {
    // Neither call reports failure, but each returns the ID in force when given an invalid one.
    // SAFETY: the calls take plain integers and touch no memory.
    let in_force = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(u32::MAX), libc::setfsgid(u32::MAX))
    };
    if in_force == (uid.cast_signed(), gid.cast_signed()) { Ok(()) } else { Err(Errno::PERM) }
}

/// Makes `len` bytes of `target` share the blocks of `source`; 0 means all the rest.
pub fn clone_range(
    source: BorrowedFd,
    from: u64,
    target: BorrowedFd,
    to: u64,
    len: u64,
) -> Result<()> {
    let src_fd = source.as_raw_fd().into();
    let range =
        libc::file_clone_range { src_fd, src_offset: from, src_length: len, dest_offset: to };
    // SAFETY: this request reads one `file_clone_range`, and writes no memory.
    let status = unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &raw const range) };
    if status == 0 { Ok(()) } else { Err(last_error()) }
}
