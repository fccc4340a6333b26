//! A disk in a regular file or on a block device, through io_uring.

mod channel;
mod store;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Access, FallocateFlags, SeekFrom};
use rustix::io::Errno;
pub use store::{OpenError, Problem, Store, StoreKind};

use crate::{Bdev, Channel, Extent, Geometry, size};

const PUNCH_HOLE: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSettings {
    pub block_len: u32,
    pub read_only: bool,
}

impl Default for FileSettings {
    fn default() -> Self {
        Self { block_len: 512, read_only: false }
    }
}

/// Holds its store exclusively until it and all of its channels are dropped.
pub struct FileBdev {
    path: PathBuf,
    file: File,
    kind: StoreKind,
    /// All but the number of blocks.
    shape: Geometry,
    blocks: AtomicU64,
    granule_len: u32,
    /// The alignment that memory needs, if I/O bypasses the page cache.
    direct: Option<usize>,
    syncs: channel::Syncs,
}

impl FileBdev {
    /// Whether the store at `path` could be opened now. Changes nothing.
    pub fn check(path: &Path, settings: FileSettings) -> Result<Store, OpenError> {
        let look = || Store::of(&store::claim(path, settings)?);
        look().map_err(|problem| problem.at(path))
    }

    /// Whether [`Self::create`] can be expected to work. Changes nothing.
    pub fn check_create(path: &Path, size: u64, settings: FileSettings) -> Result<(), OpenError> {
        size::whole_blocks(size, settings.block_len).map_err(|it| Problem::from(it).at(path))?;
        let folder = folder_of(path);
        rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK)
            .map_err(|error| Problem::from(error).at(folder))
    }

    /// Opens an existing store, at its present size. A part block at its end is left out.
    pub fn open(path: &Path, settings: FileSettings) -> Result<Self, OpenError> {
        store::claim(path, settings)
            .and_then(|file| Self::serve(path, file, settings, None))
            .map_err(|problem| problem.at(path))
    }

    /// Opens an existing store, and [grows](Self::grow) it to `size` bytes. It may be empty.
    pub fn open_grown(path: &Path, size: u64, settings: FileSettings) -> Result<Self, OpenError> {
        store::claim(path, settings)
            .and_then(|file| Self::serve(path, file, settings, Some(size)))
            .map_err(|problem| problem.at(path))
    }

    /// Makes a sparse file that only its owner can read, where nothing is yet.
    pub fn create(path: &Path, size: u64, settings: FileSettings) -> Result<Self, OpenError> {
        Self::check_create(path, size, settings)?;
        let mut options = OpenOptions::new();
        let file = options.read(true).write(true).create_new(true).mode(0o600).open(path);
        let file = file.map_err(|error| Problem::from(error).at(path))?;
        let fill = || {
            store::lock(&file, settings)?;
            let disk = Self::serve(path, file, settings, Some(size))?;
            File::open(folder_of(path))?.sync_all()?;
            Ok(disk)
        };
        fill().map_err(|problem: Problem| {
            let _ = std::fs::remove_file(path);
            problem.at(path)
        })
    }

    fn serve(
        path: &Path,
        file: File,
        settings: FileSettings,
        size: Option<u64>,
    ) -> Result<Self, Problem> {
        let FileSettings { block_len, read_only } = settings;
        let Store { kind, bytes } = Store::of(&file)?;
        let usable = bytes - bytes.checked_rem(block_len.into()).unwrap_or(0);
        size::whole_blocks(size.unwrap_or(usable), block_len)?;
        let (device, granule, can_discard) = match kind {
            StoreKind::File { device, .. } => (
                device,
                file.metadata()?.blksize().min(4096),
                !read_only && rustix::fs::fallocate(&file, PUNCH_HOLE, bytes, 1).is_ok(),
            ),
            StoreKind::Device { number } => {
                let discards = store::device_attribute(number, "queue/discard_max_bytes");
                (number, 0, discards.unwrap_or(0) > 0)
            }
        };
        let at_least = |least: u32, len: u64| {
            u32::try_from(len).ok().filter(|len| len.is_power_of_two()).unwrap_or(0).max(least)
        };
        let sector = store::device_attribute(device, "queue/physical_block_size").unwrap_or(0);
        let physical_block_len = at_least(block_len, sector);
        let disk = Self {
            path: path.into(),
            kind,
            shape: Geometry {
                block_len,
                physical_block_len,
                blocks: 0,
                read_only,
                write_cache: !read_only,
                can_discard: can_discard && !read_only,
            },
            blocks: (usable / u64::from(block_len)).into(),
            granule_len: at_least(physical_block_len, granule),
            direct: store::go_direct(&file, block_len),
            syncs: channel::Syncs::default(),
            file,
        };
        size.map_or(Ok(()), |size| disk.extend(size)).map(|()| disk)
    }

    /// Lengthens a file to `size` bytes, or takes up that much of a store that has grown.
    pub fn grow(&self, size: u64) -> Result<(), OpenError> {
        self.extend(size).map_err(|problem| problem.at(&self.path))
    }

    fn extend(&self, size: u64) -> Result<(), Problem> {
        let blocks = size::grown(&self.geometry(), size)?;
        let present = Store::of(&self.file)?.bytes;
        if size > present {
            if let StoreKind::Device { .. } = self.kind {
                return Err(Problem::FixedSize(present));
            }
            self.file.set_len(size)?;
            self.syncs.run_blocking(self)?;
        }
        self.blocks.fetch_max(blocks, Relaxed);
        Ok(())
    }

    /// Takes up whatever others have added to the store, as with `lvextend`.
    pub fn rescan(&self) -> Result<(), OpenError> {
        self.blocks.fetch_max(self.store()?.bytes / u64::from(self.shape.block_len), Relaxed);
        Ok(())
    }

    pub fn store(&self) -> Result<Store, OpenError> {
        Store::of(&self.file).map_err(|problem| problem.at(&self.path))
    }

    /// The open store, for its extended attributes and the like.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether I/O bypasses the page cache.
    pub fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    fn is_file(&self) -> bool {
        matches!(self.kind, StoreKind::File { .. })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.is_empty()).unwrap_or(Path::new("."))
}

impl Bdev for FileBdev {
    #[inline]
    fn geometry(&self) -> Geometry {
        Geometry { blocks: self.blocks.load(Relaxed), ..self.shape }
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(channel::FileChannel::new(self))
    }

    fn granule_len(&self) -> u32 {
        self.granule_len
    }

    fn discard_zeroes(&self) -> bool {
        self.is_file()
    }

    fn extent(&self, offset: u64) -> Extent {
        let (end, block_len) = (self.geometry().bytes(), u64::from(self.shape.block_len));
        let data =
            match self.is_file().then(|| rustix::fs::seek(&self.file, SeekFrom::Data(offset))) {
                Some(Ok(data)) => data - data % block_len,
                Some(Err(Errno::NXIO)) => end,
                _ => return Extent { end, allocated: true },
            };
        if data > offset {
            return Extent { end: data.min(end), allocated: false };
        }
        let hole = rustix::fs::seek(&self.file, SeekFrom::Hole(offset)).unwrap_or(end);
        Extent { end: hole.max(offset + 1).next_multiple_of(block_len).min(end), allocated: true }
    }
}
