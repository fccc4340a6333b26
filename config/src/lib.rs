//! Typed settings for the file, the daemon and the command line.
//!
//! [`ConfigFile::load`] gives a [`Config`] that is right in itself. What depends on the machine is
//! the daemon's to check; it reports a [`Problem`], which the file turns into a line number.

#![forbid(unsafe_code)]

#[macro_use]
mod text;

mod bdev;
mod ceph;
mod daemon;
mod file;
mod host_device;
mod ids;
pub mod import;
mod limits;
mod network;
mod nfs;
mod port_group;
mod problem;
pub mod rpc;
mod size;
mod srp;
mod write_back;

use serde::{Deserialize, Serialize};

pub use bdev::{Backend, BdevConfig, BdevKind, BlockSize, Latencies};
pub use ceph::RbdImage;
pub use daemon::DaemonConfig;
pub use file::{ConfigError, ConfigFile};
pub use host_device::{HostDeviceConfig, HostDriver};
pub use ids::{AbsolutePath, Guid, InitiatorId, Naa, Name, Serial, Uuid};
pub use limits::{HostConfig, Limits};
pub use network::{HostPattern, Network};
pub use nfs::{ExportAccess, ExportConfig, NfsConfig, NfsListen, Terms};
pub use port_group::{PortGroupConfig, PortState};
pub use problem::{Cause, Key, Problem};
pub use size::ByteSize;
pub use srp::{Access, Grant, Listen, Lun, LunNumber, Luns, SrpConfig};
pub use text::Printable;

/// A whole configuration file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip_serializing_if = "is_default")]
    pub daemon: DaemonConfig,
    #[serde(skip_serializing_if = "is_default")]
    pub bdev: Vec<BdevConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub srp: Vec<SrpConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub nfs: NfsConfig,
    #[serde(skip_serializing_if = "is_default")]
    pub host: Vec<HostConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub ublk: Vec<HostDeviceConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub nbd: Vec<HostDeviceConfig>,
}

impl Config {
    /// As a file, with defaults left out.
    pub fn to_toml(&self) -> String {
        write_back::rewrite("", &Self::default(), self).expect("every setting has a TOML form")
    }

    /// Checks what the types cannot: that names are unique and references lead somewhere.
    pub fn check(&self) -> Result<(), Problem> {
        self.daemon.check()?;
        let bdevs = bdev::check(&self.bdev)?;
        srp::check(&self.srp, &bdevs)?;
        host_device::check(self, &bdevs)?;
        limits::check(&self.host)?;
        port_group::check(&self.srp)?;
        self.nfs.check()?;
        Ok(())
    }
}

/// Defaults are left out of what is written back to the file.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
