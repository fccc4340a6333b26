//! Each kind of back end: how it is checked, opened and grown.

use std::error::Error;
use std::io;
use std::sync::Arc;

use millrace_bdev::{
    Bdev, Delay, DelayDisk, FaultyDisk, FileBdev, NullBdev, RamBdev, RbdDisk, SizeError, VhostDisk,
    whole_blocks,
};
use millrace_config::{Backend, BdevConfig, ByteSize, Cause, Key, Latencies, Problem};
use millrace_initiator::{ConnectSettings, LunUrl, RemoteDisk};

use super::external;
use super::file::{self, Undo};
use crate::identities::Identities;

#[derive(Clone)]
pub enum Device {
    File(Arc<FileBdev>),
    Ram(Arc<RamBdev>),
    Null(Arc<NullBdev>),
    Error(Arc<FaultyDisk>),
    Delay(Arc<DelayDisk>),
    Srp(Arc<RemoteDisk>),
    VhostUser(Arc<VhostDisk>),
    Rbd(Arc<RbdDisk>),
}

impl Device {
    /// Whether [`Self::open`] can be expected to work. Changes nothing.
    pub(super) fn check(
        config: &BdevConfig,
        key: &Key,
        identities: &Identities,
    ) -> Result<(), Problem> {
        match config.backend(key)? {
            Backend::File { path, .. } => file::check(config, path, key, identities),
            Backend::Ram { size } => RamBdev::check(size.0, block_len(config))
                .map_err(|it| key.field("size").problem(it)),
            Backend::Srp { urls } => parse_urls(urls, key).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn open(
        config: &BdevConfig,
        base: Option<Arc<dyn Bdev>>,
        key: &Key,
        identities: &mut Identities,
        pollers: usize,
        undo: &mut Undo,
    ) -> Result<Self, Problem> {
        let base = || base.expect("a base comes before what stands on it");
        let bad_size = |error| key.field("size").problem(error);
        Ok(match config.backend(key)? {
            Backend::File { path, .. } => Self::File(file::open(config, path, key, undo)?),
            Backend::Ram { size } => {
                Self::Ram(RamBdev::new(size.0, block_len(config)).map_err(bad_size)?.into())
            }
            Backend::Null { size } => {
                Self::Null(NullBdev::new(size.0, block_len(config)).map_err(bad_size)?.into())
            }
            Backend::Error { .. } => Self::Error(FaultyDisk::new(base()).into()),
            Backend::Delay { .. } => Self::Delay(DelayDisk::new(base()).into()),
            Backend::VhostUser { socket } => {
                Self::VhostUser(external::open_drive(config, socket, key, pollers)?)
            }
            Backend::Rbd { image } => {
                Self::Rbd(external::open_image(config, image, key, identities.gateway())?)
            }
            Backend::Srp { urls } => {
                let (purpose, state_dir) = ("bdev".into(), identities.state_dir().into());
                let settings = ConnectSettings { purpose, state_dir, ..ConnectSettings::default() };
                let connected = RemoteDisk::connect(&parse_urls(urls, key)?, settings);
                Self::Srp(
                    connected
                        .map_err(|why| key.field("urls").problem(why).because(Cause::Missing))?,
                )
            }
        })
    }

    pub(super) fn set_latencies(&self, latencies: Latencies) {
        let delay = |usual: u32, rare: Option<u32>| Delay {
            usual_us: usual.into(),
            rare_us: rare.unwrap_or(usual).into(),
        };
        if let Self::Delay(disk) = self {
            disk.set(
                delay(latencies.read, latencies.p99_read),
                delay(latencies.write, latencies.p99_write),
            );
        }
    }

    pub(super) fn bdev(&self) -> Arc<dyn Bdev> {
        match self.clone() {
            Self::File(disk) => disk,
            Self::Ram(disk) => disk,
            Self::Null(disk) => disk,
            Self::Error(disk) => disk,
            Self::Delay(disk) => disk,
            Self::Srp(disk) => disk,
            Self::VhostUser(disk) => disk,
            Self::Rbd(disk) => disk,
        }
    }

    pub(super) fn check_growth(&self, size: ByteSize, key: &Key) -> Result<(), Problem> {
        let geometry = self.bdev().geometry();
        let checked = match (size.0.checked_sub(geometry.bytes()), self) {
            (None, _) => Err(SizeError::Shrink { present: geometry.bytes(), wanted: size.0 }),
            (Some(more @ 1..), Self::Ram(_)) => RamBdev::check(more, geometry.block_len),
            _ => whole_blocks(size.0, geometry.block_len).map(drop),
        };
        checked.map_err(|error| key.problem(error))
    }

    /// Does the part of growing that can fail. Hosts see nothing until [`Self::grow`].
    pub(super) fn reserve(
        &self,
        size: ByteSize,
        key: &Key,
        undo: &mut Undo,
    ) -> Result<(), Problem> {
        match self {
            Self::File(disk) => file::lengthen(disk, size, &key.field("size"), undo),
            Self::Rbd(disk) => external::grow_image(disk, size, key),
            _ => Ok(()),
        }
    }

    pub(super) fn grow(&self, size: Option<ByteSize>) -> Result<(), Box<dyn Error>> {
        match (self, size) {
            (Self::File(disk), _) => Ok(disk.rescan()?),
            (Self::Ram(disk), Some(size)) => Ok(disk.grow(size.0)?),
            (Self::Null(disk), Some(size)) => Ok(disk.grow(size.0)?),
            _ => Ok(()),
        }
    }

    /// Its last use. Blocks.
    pub(super) fn flush(&self) -> io::Result<()> {
        match self {
            Self::File(disk) if !disk.geometry().read_only => disk.file().sync_data(),
            Self::Rbd(disk) => {
                disk.close();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn block_len(config: &BdevConfig) -> u32 {
    config.block_size.unwrap_or_default().into()
}

/// The `urls` of the bdev at `key`.
pub fn parse_urls(urls: &[String], key: &Key) -> Result<Vec<LunUrl>, Problem> {
    let parse = |(index, url): (usize, &String)| {
        url.parse().map_err(|why| key.field("urls").index(index).problem(why))
    };
    urls.iter().enumerate().map(parse).collect()
}
