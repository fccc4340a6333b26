//! Noticing that a device is being removed, and letting go of it.
//!
//! A driver that cannot cut its users off, as Soft-RoCE and siw cannot, makes the removal wait until
//! every process has closed the device, and may tell them nothing meanwhile. librdmacm never closes
//! a machine's last device. So its entry in sysfs is watched, and its descriptors are taken away
//! beneath the library.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_channel::{Receiver, Sender};
use parking_lot::Mutex;

pub(super) const REMOVED: &str = "the RDMA device was removed";

pub(super) struct Presence {
    /// The name goes to the next device, but the inode does not.
    entry: PathBuf,
    inode: Option<u64>,
    /// `None` once the device is removed.
    lease: Mutex<Option<(Arc<Lease>, Sender<()>)>>,
    /// Nothing is sent: it closes when the device is removed.
    removal: Receiver<()>,
}

/// Keeps a device's descriptors working. Queues hold one, since they must be destroyed through
/// them. The kernel frees domains and registrations by itself when the last is dropped.
pub(super) struct Lease {
    commands: RawFd,
    events: RawFd,
    dead_end: File,
}

impl Presence {
    /// # Safety
    /// The descriptors must be those of a context that is never closed once [`Self::end`] is called.
    pub unsafe fn new(entry: PathBuf, commands: RawFd, events: RawFd) -> io::Result<Self> {
        let (present, removal) = async_channel::bounded(1);
        let dead_end = File::open("/dev/null")?;
        Ok(Self {
            inode: fs::metadata(&entry).ok().map(|found| found.ino()),
            entry,
            lease: Mutex::new(Some((Arc::new(Lease { commands, events, dead_end }), present))),
            removal,
        })
    }

    pub fn lease(&self) -> io::Result<Arc<Lease>> {
        let lease = self.lease.lock().as_ref().map(|(lease, _)| lease.clone());
        lease.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, REMOVED))
    }

    /// Whether the kernel has withdrawn the device.
    pub fn is_withdrawn(&self) -> bool {
        self.inode.is_some_and(|inode| match fs::metadata(&self.entry) {
            Ok(found) => found.ino() != inode,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        })
    }

    pub fn end(&self) {
        self.lease.lock().take();
    }

    pub async fn ended(&self) {
        let _ = self.removal.recv().await;
    }
}

impl Drop for Presence {
    /// Only a device that could not be opened is dropped, and the library may yet close that.
    fn drop(&mut self) {
        std::mem::forget(self.lease.get_mut().take());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the library never closes either descriptor. It may still send commands, so that
        // number stays taken, by a file that refuses them. Only holders of a lease use the other.
        unsafe {
            libc::dup3(self.dead_end.as_raw_fd(), self.commands, libc::O_CLOEXEC);
            libc::close(self.events);
        }
    }
}
