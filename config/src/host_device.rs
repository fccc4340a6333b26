//! The `[[ublk]]` and `[[nbd]]` tables: bdevs as block devices of this machine.

use std::collections::HashSet;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Config, Key, Name, Problem, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostDeviceConfig {
    pub bdev: Name,
    /// The N of `/dev/ublkbN` or `/dev/nbdN`.
    pub id: u32,
    /// For ublk. By default, one for each poller.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queues: Option<NonZeroU16>,
    /// For ublk. By default, 128.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queue_depth: Option<NonZeroU16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HostDriver {
    Ublk,
    Nbd,
}

impl HostDriver {
    pub fn path(self, id: u32) -> String {
        match self {
            Self::Ublk => format!("/dev/ublkb{id}"),
            Self::Nbd => format!("/dev/nbd{id}"),
        }
    }
}

impl Config {
    /// Each with its table's key.
    pub fn host_devices(&self) -> impl Iterator<Item = (Key, HostDriver, &HostDeviceConfig)> {
        let lists = [("ublk", HostDriver::Ublk, &self.ublk), ("nbd", HostDriver::Nbd, &self.nbd)];
        lists.into_iter().flat_map(|(table, driver, devices)| {
            let keyed = move |(index, device)| (Key::new(table).index(index), driver, device);
            devices.iter().enumerate().map(keyed)
        })
    }
}

pub(crate) fn check(config: &Config, bdevs: &crate::bdev::Usable) -> Result<(), Problem> {
    let (mut paths, mut attached) = (HashSet::new(), HashSet::new());
    for (key, driver, device) in config.host_devices() {
        bdevs.check(&device.bdev, &key.field("bdev"))?;
        if !paths.insert((driver, device.id)) {
            return Err(key.field("id").twice(driver.path(device.id)));
        }
        // Each device would have a page cache of its own.
        if !attached.insert(&device.bdev) {
            return Err(key.field("bdev").twice(&device.bdev));
        }
        if driver == HostDriver::Nbd && device.queues.or(device.queue_depth).is_some() {
            return Err(key.problem("queues and queue_depth are for ublk; remove them"));
        }
    }
    Ok(())
}
