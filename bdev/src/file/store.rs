//! Finding out what is at a path, and taking it for ourselves alone.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, FlockOperation, OFlags, StatxFlags, major, minor};

use super::FileSettings;
use crate::SizeError;

/// A process that was killed keeps its files until the kernel has ended its last I/O.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("{path:?} {problem}")]
pub struct OpenError {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("does not exist")]
    Missing,
    #[error("is neither a regular file nor a block device")]
    WrongKind,
    #[error("is mounted or in use; unmount it, or stop whatever holds it")]
    DeviceInUse,
    #[error("is in use by another disk or program; stop that one first")]
    FileInUse,
    #[error("is in use as /dev/{0}; detach it with `losetup -d /dev/{0}`")]
    LoopedBack(String),
    #[error("is a read-only device; serve it read-only")]
    ReadOnlyDevice,
    #[error("is a block device of {0} bytes, which cannot be resized from here")]
    FixedSize(u64),
    #[error("cannot be a disk: {0}")]
    Size(#[from] SizeError),
    #[error("cannot be used: {0}")]
    Io(io::Error),
}

impl Problem {
    pub(super) fn at(self, path: &Path) -> OpenError {
        OpenError { path: path.into(), problem: self }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOENT) => Self::Missing,
            Some(libc::EBUSY) => Self::DeviceInUse,
            Some(libc::EAGAIN) => Self::FileInUse,
            _ => Self::Io(error),
        }
    }
}

impl From<rustix::io::Errno> for Problem {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}

/// What tells one store from another, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreKind {
    /// `device` can change when the machine restarts. `born` tells a reused inode from the old.
    File {
        device: u64,
        inode: u64,
        born: Option<SystemTime>,
    },
    Device {
        number: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Store {
    pub kind: StoreKind,
    pub bytes: u64,
}

impl Store {
    /// Looks at what is at `path`, even if it is in use. Changes nothing.
    pub fn inspect(path: &Path) -> Result<Self, OpenError> {
        let look = || {
            kind_of(&fs::metadata(path)?)?;
            Self::of(&File::open(path)?)
        };
        look().map_err(|problem| problem.at(path))
    }

    pub(super) fn of(mut file: &File) -> Result<Self, Problem> {
        Ok(Self { kind: kind_of(&file.metadata()?)?, bytes: file.seek(SeekFrom::End(0))? })
    }
}

fn kind_of(facts: &fs::Metadata) -> Result<StoreKind, Problem> {
    if facts.is_file() {
        Ok(StoreKind::File { device: facts.dev(), inode: facts.ino(), born: facts.created().ok() })
    } else if facts.file_type().is_block_device() {
        Ok(StoreKind::Device { number: facts.rdev() })
    } else {
        Err(Problem::WrongKind)
    }
}

/// A number from a block device's folder in sysfs or, for a partition, from its disk's.
pub(super) fn device_attribute(number: u64, name: &str) -> Option<u64> {
    let folder = format!("/sys/dev/block/{}:{}", major(number), minor(number));
    let read = |place| fs::read_to_string(format!("{folder}/{place}/{name}"));
    read(".").or_else(|_| read("..")).ok()?.trim().parse().ok()
}

/// Opens an existing store, if nothing else has it.
pub(super) fn claim(path: &Path, settings: FileSettings) -> Result<File, Problem> {
    let deadline = Instant::now() + RELEASE_PATIENCE;
    loop {
        match try_claim(path, settings) {
            Err(Problem::DeviceInUse | Problem::FileInUse) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

fn try_claim(path: &Path, settings: FileSettings) -> Result<File, Problem> {
    let mut options = OpenOptions::new();
    options.read(true).write(!settings.read_only);
    match kind_of(&fs::metadata(path)?)? {
        StoreKind::Device { number } => {
            if !settings.read_only && device_attribute(number, "ro") == Some(1) {
                return Err(Problem::ReadOnlyDevice);
            }
            Ok(options.custom_flags(libc::O_EXCL).open(path)?)
        }
        kind @ StoreKind::File { .. } => {
            if let Some(device) = loop_device_over(kind) {
                return Err(Problem::LoopedBack(device));
            }
            let file = options.open(path)?;
            lock(&file, settings)?;
            Ok(file)
        }
    }
}

/// Takes both kinds of lock, since neither sees the other and QEMU takes only record locks.
pub(super) fn lock(file: &File, settings: FileSettings) -> Result<(), Problem> {
    rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive)?;
    let kind = if settings.read_only { libc::F_RDLCK } else { libc::F_WRLCK };
    let l_type = kind.try_into().expect("a lock type is small");
    let whole = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the command reads one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &whole) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error().into()),
    }
}

fn loop_device_over(file: StoreKind) -> Option<String> {
    fs::read_dir("/sys/block").ok()?.flatten().find_map(|device| {
        let name = device.file_name().into_string().ok().filter(|it| it.starts_with("loop"))?;
        let backing = fs::read_to_string(device.path().join("loop/backing_file")).ok()?;
        let facts = fs::metadata(backing.strip_suffix('\n')?).ok()?;
        (kind_of(&facts).ok()? == file).then_some(name)
    })
}

/// Turns O_DIRECT on if every block can go that way, and gives the alignment that memory then
/// needs. Blocks smaller than the store's all go through the page cache instead, because Linux
/// does not keep a mix of direct and cached I/O coherent.
pub(super) fn go_direct(file: &File, block_len: u32) -> Option<usize> {
    let facts = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let (memory, offset) = match facts.stx_mask & StatxFlags::DIOALIGN.bits() {
        0 => (4096, 4096),
        _ => (facts.stx_dio_mem_align, facts.stx_dio_offset_align),
    };
    if !(1..=block_len).contains(&offset) || !(1..=4096).contains(&memory) {
        return None;
    }
    rustix::fs::fcntl_setfl(file, OFlags::DIRECT).ok()?;
    // A device also wants each page's part of a buffer to be whole sectors.
    Some(memory.max(offset) as usize)
}
