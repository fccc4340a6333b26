//! Any [`Bdev`] as a block device of this host, through ublk or NBD.
//!
//! Everything here blocks, and waits for pollers: call it from another thread.

mod disk;
mod nbd;
mod ublk;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use disk::errno;
use futures_lite::future;
use millrace_bdev::Bdev;
use millrace_reactor::{PollerGone, Pollers, warn_limited};
#[cfg(feature = "fuzzing")]
pub use nbd::serve as serve_nbd;
use rustix::fs::{major, minor};

const SIZE_CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    #[default]
    Ublk,
    Nbd,
}

#[derive(Clone, Debug)]
pub struct HostSettings {
    pub driver: Driver,
    /// The N of `/dev/ublkbN` or `/dev/nbdN`. By default, the first that is free.
    pub number: Option<u32>,
    /// For ublk. By default one for each poller; the kernel allows one for each CPU.
    pub queues: Option<u16>,
    /// For ublk, the requests that each queue holds.
    pub depth: u16,
    /// For ublk. With it, I/O waits while this process is dead, and the next one carries on.
    pub recovery: Option<Recovery>,
}

impl Default for HostSettings {
    fn default() -> Self {
        Self { driver: Driver::Ublk, number: None, queues: None, depth: 128, recovery: None }
    }
}

/// How a new process finds the device that a dead one left.
#[derive(Clone, Debug)]
pub struct Recovery {
    /// What tells the disk from all others. A device is only ever taken over for the same one.
    pub identity: Vec<u8>,
    /// Where the disk was found. Finding another disk there is an error, not a new device.
    pub origin: String,
}

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("the ublk driver is not loaded; run `modprobe ublk_drv`, or use --nbd")]
    NoUblk,
    #[error("this kernel's ublk driver is too old; it takes Linux 6.5, or use --nbd")]
    OldUblk,
    #[error("the NBD driver is not loaded; run `modprobe nbd`")]
    NoNbd,
    #[error("every NBD device is taken; detach one, or load the driver with a larger nbds_max")]
    NoFreeNbd,
    #[error("block devices can be attached and detached only by root; use sudo")]
    NotRoot,
    #[error("the disk has {0}-byte blocks, and this kernel takes none larger than a page")]
    BlockLen(u32),
    #[error("{} is taken; choose another number", .0.display())]
    Taken(PathBuf),
    #[error("this disk is already attached as {}", .0.display())]
    AlreadyAttached(PathBuf),
    #[error(
        "{path} is waiting for the disk that was at this address, and a different one is there now; \
         bring the old one back, or give it up with `millrace detach --force {path}`",
        path = .0.display()
    )]
    DifferentDisk(PathBuf),
    #[error("{} is mounted or in use; unmount it, or stop whatever holds it", .0.display())]
    InUse(PathBuf),
    #[error("{0:?} is not a device that millrace attached")]
    NotOurs(PathBuf),
    #[error("cannot {action}: {error}")]
    Io { action: String, error: io::Error },
    #[error(transparent)]
    Poller(#[from] PollerGone),
}

/// For `map_err`.
fn cannot(action: impl Into<String>) -> impl FnOnce(io::Error) -> HostError {
    |error| match error.kind() {
        io::ErrorKind::PermissionDenied => HostError::NotRoot,
        _ => HostError::Io { action: action.into(), error },
    }
}

impl Driver {
    /// Whether a device could be made now.
    pub fn check(self) -> Result<(), HostError> {
        match self {
            Self::Ublk => ublk::check(),
            Self::Nbd => nbd::check(),
        }
    }

    fn stem(self) -> &'static str {
        match self {
            Self::Ublk => "ublkb",
            Self::Nbd => "nbd",
        }
    }

    fn path(self, number: u32) -> PathBuf {
        format!("/dev/{}{number}", self.stem()).into()
    }

    fn sysfs(self, number: u32, attribute: &str) -> PathBuf {
        format!("/sys/block/{}{number}/{attribute}", self.stem()).into()
    }
}

/// Keeps this thread, and those that it starts afterwards, from waiting for write-back when they
/// need memory: behind a block device, that would be waiting for themselves. Pollers that serve a
/// device do it anyway; call it before starting any thread to cover their helpers too.
pub fn become_io_flusher() {
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true) {
        warn_limited!(
            "cannot set PR_SET_IO_FLUSHER ({error}), so the device may hang when memory is \
             short; grant CAP_SYS_RESOURCE"
        );
    }
}

/// Locks the code and data that the process has now. Reading them back takes memory, which may all
/// be waiting for this process to write it out.
pub fn stay_resident() {
    if let Err(error) = rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT) {
        warn_limited!(
            "cannot lock the program in memory ({error}), so the device may hang when memory is \
             short; grant CAP_IPC_LOCK"
        );
    }
}

/// Every task that serves a device holds one. The device has ended when all are dropped.
type Serving = mpsc::Sender<!>;

/// What a driver gives back once its device works.
struct Started {
    number: u32,
    recovered: bool,
    /// The size that the kernel has.
    bytes: u64,
    resize: Box<dyn FnMut(u64) -> io::Result<()> + Send>,
}

/// A block device that pollers are serving. It follows the disk's growth. Dropping this changes
/// nothing: the device lasts until it is detached, or its pollers stop.
pub struct HostDevice {
    driver: Driver,
    number: u32,
    recovered: bool,
    /// Closed when the device has ended.
    alive: async_channel::Receiver<()>,
}

impl HostDevice {
    /// Returns once the device can be opened.
    pub fn start(
        bdev: Arc<dyn Bdev>,
        pollers: &Pollers,
        settings: &HostSettings,
    ) -> Result<Self, HostError> {
        Self::start_or_recover(bdev, pollers, settings, || ())
    }

    /// The same. If a dead process's device is taken over, `on_recovery` runs before its I/O does.
    pub fn start_or_recover(
        bdev: Arc<dyn Bdev>,
        pollers: &Pollers,
        settings: &HostSettings,
        on_recovery: impl FnOnce(),
    ) -> Result<Self, HostError> {
        let (driver, block_len) = (settings.driver, bdev.geometry().block_len);
        if block_len as usize > rustix::param::page_size() {
            return Err(HostError::BlockLen(block_len));
        }
        let (serving, served) = mpsc::channel();
        let Started { number, recovered, mut bytes, mut resize } = match driver {
            Driver::Ublk => ublk::start(&bdev, pollers, settings, serving, on_recovery)?,
            Driver::Nbd => nbd::start(&bdev, pollers, settings.number, serving)?,
        };
        let (living, alive) = async_channel::bounded(1);
        let watch = move || {
            while served.recv_timeout(SIZE_CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
                let now = bdev.geometry().bytes();
                if std::mem::replace(&mut bytes, now) != now {
                    let path = driver.path(number);
                    match resize(now) {
                        Ok(()) => tracing::info!("{} now has {now} bytes", path.display()),
                        Err(error) => tracing::warn!(
                            "the disk now has {now} bytes, but {} cannot follow: {error}",
                            path.display()
                        ),
                    }
                }
            }
            drop((bdev, resize));
            drop(living);
        };
        let thread = std::thread::Builder::new().name("device-watch".into());
        thread.spawn(watch).map_err(cannot("start a thread"))?;
        Ok(Self { driver, number, recovered, alive })
    }

    pub fn path(&self) -> PathBuf {
        self.driver.path(self.number)
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether a dead process had left it.
    pub fn is_recovered(&self) -> bool {
        self.recovered
    }

    pub fn has_ended(&self) -> bool {
        self.alive.is_closed()
    }

    /// Waits until it has been detached, by anybody, and has let go of the disk. Does not block.
    pub async fn ended(&self) {
        let _ = self.alive.recv().await;
    }

    /// Writes out what the host has cached, and removes the device.
    pub fn stop(&self, busy: WhenBusy) -> Result<(), HostError> {
        if !self.has_ended() {
            remove(self.driver, self.number, busy)?;
            future::block_on(self.ended());
        }
        Ok(())
    }
}

/// What to do about a device that is mounted, or otherwise held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenBusy {
    Refuse,
    /// Whatever the host has not written yet is lost.
    Force,
}

/// Ends a device that any process attached, or that a dead one left.
pub fn detach(path: &Path, busy: WhenBusy) -> Result<(), HostError> {
    let facts = fs::metadata(path).map_err(cannot(format!("find {path:?}")))?;
    let link = format!("/sys/dev/block/{}:{}", major(facts.rdev()), minor(facts.rdev()));
    let folder = fs::read_link(link).ok().filter(|_| facts.file_type().is_block_device());
    let found = [Driver::Ublk, Driver::Nbd].into_iter().find_map(|driver| {
        let name = folder.as_ref()?.file_name()?.to_str()?;
        Some((driver, name.strip_prefix(driver.stem())?.parse().ok()?))
    });
    let (driver, number) = found.ok_or_else(|| HostError::NotOurs(path.into()))?;
    remove(driver, number, busy)
}

fn remove(driver: Driver, number: u32, busy: WhenBusy) -> Result<(), HostError> {
    match driver {
        Driver::Ublk => ublk::remove(number, busy),
        Driver::Nbd => nbd::remove(number, busy),
    }
}

/// Keeps the device from being mounted, and writes out its cache if anybody is there to take it.
fn seize(path: &Path, busy: WhenBusy, is_served: bool) -> Result<Option<File>, HostError> {
    if busy == WhenBusy::Force {
        return Ok(None);
    }
    let device = match OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            Err(HostError::InUse(path.into()))
        }
        other => other.map_err(cannot(format!("open {}", path.display()))),
    }?;
    if is_served {
        let action = format!("flush {} (--force detaches it regardless)", path.display());
        device.sync_all().map_err(cannot(action))?;
    }
    Ok(Some(device))
}

/// The name of a thread, unless it is dead.
fn thread_name(id: i32) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let (name, rest) = status.split_once('(')?.1.rsplit_once(") ")?;
    (!rest.starts_with(['Z', 'X'])).then(|| name.into())
}
