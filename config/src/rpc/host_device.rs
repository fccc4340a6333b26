//! The methods that start and stop ublk and NBD devices.

use std::num::NonZeroU16;

use serde_json::{Value, json};

use super::{Change, DONE, no_such, refusal, take};
use crate::{Cause, Config, HostDeviceConfig, HostDriver, Name, Problem};

params! {
    struct UblkStartDisk {
        bdev_name: Name,
        ublk_id: u32,
        /// By default, one for each poller.
        num_queues: Option<NonZeroU16>,
        /// By default, 128.
        queue_depth: Option<NonZeroU16>,
    }

    struct UblkRecoverDisk {
        bdev_name: Name,
        ublk_id: u32,
    }

    struct UblkStopDisk {
        ublk_id: u32,
    }

    struct UblkDestroyTarget {}

    struct NbdStartDisk {
        bdev_name: Name,
        /// By default, the first that is free.
        nbd_device: Option<String>,
    }

    struct NbdStopDisk {
        nbd_device: String,
    }
}

impl Change for UblkStartDisk {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.ublk.push(HostDeviceConfig {
            bdev: self.bdev_name.clone(),
            id: self.ublk_id,
            queues: self.num_queues,
            queue_depth: self.queue_depth,
        });
        Ok(json!(self.ublk_id))
    }
}

/// Starting a device takes over what a dead daemon left, so one in the file is already recovered.
impl Change for UblkRecoverDisk {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let (bdev, id) = (self.bdev_name.clone(), self.ublk_id);
        if !config.ublk.iter().any(|device| device.id == id && device.bdev == bdev) {
            config.ublk.push(HostDeviceConfig { bdev, id, queues: None, queue_depth: None });
        }
        Ok(json!(id))
    }
}

impl Change for UblkStopDisk {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let stopped = take(&mut config.ublk, |device| device.id == self.ublk_id);
        stopped.map_or_else(|| Err(no_such("ublk disk", self.ublk_id)), |_| DONE)
    }
}

impl Change for UblkDestroyTarget {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.ublk.clear();
        DONE
    }
}

/// The daemon fills in a device that is left out.
impl Change for NbdStartDisk {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let id =
            self.nbd_device.as_ref().and_then(|path| path.strip_prefix("/dev/nbd")?.parse().ok());
        let id = id.ok_or_else(|| refusal(Cause::Invalid, "nbd_device is not like /dev/nbd0"))?;
        config.nbd.push(HostDeviceConfig {
            bdev: self.bdev_name.clone(),
            id,
            queues: None,
            queue_depth: None,
        });
        Ok(json!(HostDriver::Nbd.path(id)))
    }
}

impl Change for NbdStopDisk {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let stopped =
            take(&mut config.nbd, |device| HostDriver::Nbd.path(device.id) == self.nbd_device);
        stopped.map_or_else(|| Err(no_such("NBD disk", &self.nbd_device)), |_| DONE)
    }
}
