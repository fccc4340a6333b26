//! Backing files and block devices: when one may be made, and how a change to one is taken back.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use millrace_bdev::{FileBdev, FileSettings, OpenError, Problem as Refusal, Store, StoreKind};
use millrace_config::{AbsolutePath, BdevConfig, ByteSize, Cause, Key, Problem};

use crate::identities::Identities;

/// Takes back what a plan did to files, unless forgotten.
#[derive(Default)]
pub struct Undo {
    created: Vec<PathBuf>,
    lengthened: Vec<(Arc<FileBdev>, u64)>,
}

impl Undo {
    pub fn forget(mut self) {
        self.created.clear();
        self.lengthened.clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.created.iter().for_each(|path| drop(fs::remove_file(path)));
        self.lengthened.iter().for_each(|(disk, len)| drop(disk.file().set_len(*len)));
    }
}

fn problem(key: &Key, error: &OpenError) -> Problem {
    let (field, cause) = match &error.problem {
        Refusal::Missing => ("path", Cause::Missing),
        Refusal::DeviceInUse | Refusal::FileInUse | Refusal::LoopedBack(_) => ("path", Cause::Busy),
        Refusal::FixedSize(_) | Refusal::Size(_) => ("size", Cause::Invalid),
        Refusal::Io(error) => ("path", error.into()),
        _ => ("path", Cause::Invalid),
    };
    key.field(field).problem(error).because(cause)
}

/// A block device's own block size is the default for it.
fn settings(config: &BdevConfig, path: &AbsolutePath, store: Option<Store>) -> FileSettings {
    let own = || {
        store.filter(|store| matches!(store.kind, StoreKind::Device { .. }))?;
        rustix::fs::ioctl_blksszget(File::open(path).ok()?).ok()
    };
    let block_len = config.block_size.map(u32::from).or_else(own).unwrap_or(512);
    FileSettings { block_len, read_only: config.read_only }
}

fn inspect(path: &AbsolutePath, key: &Key) -> Result<Option<Store>, Problem> {
    match Store::inspect(path) {
        Err(OpenError { problem: Refusal::Missing, .. }) => Ok(None),
        found => found.map(Some).map_err(|error| problem(key, &error)),
    }
}

pub fn check(
    config: &BdevConfig,
    path: &AbsolutePath,
    key: &Key,
    identities: &Identities,
) -> Result<(), Problem> {
    let store = inspect(path, key)?;
    let settings = settings(config, path, store);
    let missing =
        |why: &str| Err(key.field("path").problem(format!("{path} {why}")).because(Cause::Missing));
    let checked = match (store, config.size) {
        (Some(store), Some(size)) if size.0 > store.bytes && config.read_only => {
            return Err(key.field("size").problem(format!(
                "{path} has {} bytes, and a read-only disk is not grown; remove size",
                store.bytes
            )));
        }
        (Some(_), _) => FileBdev::check(path, settings).map(drop),
        _ if identities.was_served(path) || config.naa.is_some() => {
            return missing(
                "was served before and is now missing; restore it or mount its file system, or, \
                 for a blank disk, create an empty file there",
            );
        }
        _ if path.starts_with("/dev") && !path.starts_with("/dev/shm") || config.read_only => {
            return missing("does not exist; correct the path");
        }
        (None, None) => {
            return missing("does not exist; correct the path, or add a size to create it");
        }
        (None, Some(size)) => FileBdev::check_create(path, size.0, settings),
    };
    checked.map_err(|error| problem(key, &error))
}

pub fn open(
    config: &BdevConfig,
    path: &AbsolutePath,
    key: &Key,
    undo: &mut Undo,
) -> Result<Arc<FileBdev>, Problem> {
    let store = inspect(path, key)?;
    let settings = settings(config, path, store);
    let opened = match (store, config.size) {
        (None, Some(size)) => FileBdev::create(path, size.0, settings)
            .map(Arc::new)
            .inspect(|_| undo.created.push(path.to_path_buf())),
        (Some(store), Some(size)) if size.0 > store.bytes => {
            FileBdev::open_grown(path, size.0, settings)
                .map(Arc::new)
                .inspect(|disk| undo.lengthened.push((disk.clone(), store.bytes)))
        }
        (Some(store), Some(size)) if size.0 < store.bytes => {
            tracing::warn!(
                "{path} is larger than its size of {size}; all {} bytes are served",
                store.bytes
            );
            FileBdev::open(path, settings).map(Arc::new)
        }
        _ => FileBdev::open(path, settings).map(Arc::new),
    };
    opened.map_err(|error| problem(key, &error))
}

pub fn lengthen(
    disk: &Arc<FileBdev>,
    size: ByteSize,
    key: &Key,
    undo: &mut Undo,
) -> Result<(), Problem> {
    let Store { kind, bytes } = disk.store().map_err(|error| key.problem(error))?;
    match kind {
        _ if size.0 <= bytes => {}
        StoreKind::Device { .. } => {
            return Err(key.problem(format!(
                "the block device has {bytes} bytes; grow it first, as with lvextend"
            )));
        }
        StoreKind::File { .. } => {
            disk.file().set_len(size.0).map_err(|error| {
                key.problem(format!("cannot grow the file to {size}: {error}"))
                    .because((&error).into())
            })?;
            undo.lengthened.push((disk.clone(), bytes));
        }
    }
    Ok(())
}
