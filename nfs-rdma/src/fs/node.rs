//! One file's descriptors, shared by all of its callers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use millrace_reactor::warn_limited;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::attributes::Device;
use super::file::Verdicts;
use super::volume::{Medium, Volume, path_of};
use super::{Attributes, FileKey, FileSystem, Handle, Identity, Kind, versions};
use crate::status::{Result, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A place in the count of a file's changes.
#[derive(Clone, Copy)]
pub struct SyncTicket(u64);

pub struct Node {
    pub volume: Arc<Volume>,
    pub handle: Handle,
    pub kind: Kind,
    pub device: Device,
    pub inode: u64,
    pub key: OnceLock<FileKey>,
    /// Open with `O_PATH`, or for both directions if we made the file.
    fd: Arc<OwnedFd>,
    /// By [`Direction`]; opened with the daemon's rights, so each use needs a permission check.
    channels: [OnceLock<Arc<OwnedFd>>; 2],
    pub verdicts: Verdicts,
    /// Held across a change, so that the attributes before and after it belong to it alone.
    pub changing: Mutex<()>,
    /// Counts changes that a sync has yet to cover, as far as `synced` says.
    writes: AtomicU64,
    synced: AtomicU64,
    syncing: Mutex<()>,
    /// Held by the one stable write that has a thread for its sync.
    pub awaiting_sync: async_lock::Mutex<()>,
    sync_failures: AtomicU32,
    /// Whether it has been asked for since the last sweep.
    pub used: AtomicBool,
    /// How many opens keep it, even if it is deleted.
    pub pins: AtomicU32,
}

impl Volume {
    /// tmpfs never waits for a device but does not say so. These flags let io_uring serve it at
    /// once, and not on a worker thread.
    pub(super) fn hurry(&self, file: BorrowedFd) {
        if self.medium == Medium::Memory {
            let _ = rustix::fs::fcntl_setfl(file, OFlags::NONBLOCK | OFlags::DIRECT);
        }
    }
}

impl Node {
    pub fn new(volume: Arc<Volume>, handle: Handle, attributes: &Attributes, fd: OwnedFd) -> Self {
        Self {
            volume,
            handle,
            kind: attributes.kind,
            device: attributes.device,
            inode: attributes.inode,
            key: OnceLock::new(),
            fd: Arc::new(fd),
            channels: Default::default(),
            verdicts: Verdicts::default(),
            changing: Mutex::new(()),
            writes: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            syncing: Mutex::new(()),
            awaiting_sync: async_lock::Mutex::new(()),
            sync_failures: AtomicU32::new(0),
            used: AtomicBool::new(true),
            pins: AtomicU32::new(0),
        }
    }

    /// Says that the descriptor given to [`Self::new`] can read and write.
    pub fn already_open(mut self) -> Self {
        self.volume.hurry(self.fd());
        self.channels = [self.fd.clone().into(), self.fd.clone().into()];
        self
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn attributes(&self) -> Result<Attributes> {
        // Our descriptor keeps a deleted file alive, but only an open may keep its handle alive.
        let lives = |found: &Attributes| found.links > 0 || self.pins.load(SeqCst) > 0;
        Some(Attributes::of(self.fd())?).filter(lives).ok_or(Status::Stale)
    }

    pub fn open_channel(&self, direction: Direction) -> Option<&Arc<OwnedFd>> {
        self.channels[direction as usize].get()
    }

    /// A descriptor for the data of a regular file, or for syncing a directory. Blocks.
    pub fn channel(&self, direction: Direction) -> Result<BorrowedFd<'_>> {
        if let Some(fd) = self.open_channel(direction) {
            return Ok(fd.as_fd());
        }
        let (access, bit) = match (self.kind, direction) {
            (Kind::File | Kind::Directory, Direction::Read) => (OFlags::RDONLY, Mode::RUSR),
            (Kind::File, Direction::Write) => (OFlags::WRONLY, Mode::WUSR),
            _ => return Err(Status::Invalid),
        };
        let open = || rustix::fs::open(path_of(&self.fd), access | OFlags::CLOEXEC, Mode::empty());
        let fd = match open() {
            Err(Errno::ACCESS) if self.kind == Kind::File => self.with_owner_bit(bit, open)?,
            other => other?,
        };
        self.volume.hurry(fd.as_fd());
        Ok(self.channels[direction as usize].get_or_init(|| Arc::new(fd)).as_fd())
    }

    /// A client may write to a file that it created read-only, as git does. A daemon without
    /// privileges can open that file only by lending itself the permission for a moment.
    fn with_owner_bit(
        &self,
        bit: Mode,
        open: impl FnOnce() -> rustix::io::Result<OwnedFd>,
    ) -> Result<OwnedFd> {
        let _changing = self.changing.lock();
        let attributes = self.attributes()?;
        if attributes.uid != Identity::daemon().uid {
            return Err(Status::Access);
        }
        let (path, mode) = (path_of(&self.fd), Mode::from_raw_mode(attributes.mode));
        rustix::fs::chmod(&path, mode | bit)?;
        let opened = open();
        rustix::fs::chmod(&path, mode)?;
        Ok(opened?)
    }

    pub fn note_write(&self) {
        versions::note_change(self.device, self.inode);
        if self.volume.medium != Medium::Memory {
            self.writes.fetch_add(1, SeqCst);
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.writes.load(SeqCst) != self.synced.load(SeqCst)
    }

    pub fn sync_failures(&self) -> u32 {
        self.sync_failures.load(SeqCst)
    }

    pub fn ask_for_sync(&self) -> SyncTicket {
        SyncTicket(self.writes.fetch_add(1, SeqCst) + 1)
    }

    /// `None` until a sync that began after `ticket` was taken has ended. It is a failure if any
    /// sync has failed since the caller counted `failures`.
    pub fn outcome_for(&self, ticket: SyncTicket, failures: u32) -> Option<Result<()>> {
        let outcome = || if self.sync_failures() == failures { Ok(()) } else { Err(Status::Io) };
        (self.synced.load(SeqCst) >= ticket.0).then(outcome)
    }

    fn sync_now(&self) -> rustix::io::Result<()> {
        // The writer has been open for all of our writes, so it hears of all of their failures.
        let writer = self.open_channel(Direction::Write).map(AsFd::as_fd);
        match writer.or_else(|| self.channel(Direction::Read).ok()) {
            Some(fd) => rustix::fs::fsync(fd),
            None => rustix::fs::syncfs(&self.volume.root),
        }
    }
}

impl FileSystem {
    /// Puts all that has been done to `node` on stable storage. Blocks.
    ///
    /// The kernel reports a lost write once, to whoever syncs first. So syncs of one file take
    /// turns, and a failure is published before the next one can succeed.
    pub(super) fn sync(&self, node: &Node) -> Result<()> {
        if node.volume.medium == Medium::Memory {
            return Ok(());
        }
        if node.kind == Kind::File && node.open_channel(Direction::Write).is_none() {
            // Opening may need `changing`, which must not be taken under `syncing`.
            let _ = node.channel(Direction::Read);
        }
        let failures = node.sync_failures();
        let ticket = node.ask_for_sync();
        let _turn = node.syncing.lock();
        if let Some(outcome) = node.outcome_for(ticket, failures) {
            return outcome;
        }
        let covered = node.writes.load(SeqCst);
        let outcome = node.sync_now();
        if let Err(errno) = outcome {
            self.verifier.fetch_add(1, SeqCst);
            node.sync_failures.fetch_add(1, SeqCst);
            warn_limited!("NFS: cannot sync inode {}: {errno}; clients will resend", node.inode);
        }
        node.synced.store(covered, SeqCst);
        Ok(outcome?)
    }
}
