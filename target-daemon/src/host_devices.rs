//! Bdevs as ublk and NBD devices of this machine.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_config::{BdevKind, Cause, Config, HostDeviceConfig, HostDriver, Key, Problem};
use millrace_initiator::host::{Driver, HostDevice, HostError, HostSettings, Recovery, WhenBusy};
use millrace_reactor::Pollers;
use millrace_scsi::LogicalUnit;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::disks::{Disk, Disks};

type Slot = (HostDriver, u32);

struct Running {
    config: HostDeviceConfig,
    unit: Arc<LogicalUnit>,
    device: HostDevice,
    /// Whether the next daemon can take it over.
    is_recoverable: bool,
}

#[derive(Default)]
pub struct HostDevices(HashMap<Slot, Rc<Running>>);

#[derive(Default)]
pub struct HostDevicePlan {
    wanted: HashMap<Slot, Rc<Running>>,
    /// Stopped again unless the plan is committed.
    started: Vec<Rc<Running>>,
}

impl Drop for HostDevicePlan {
    fn drop(&mut self) {
        let new = self.started.iter().filter(|it| !it.device.is_recovered());
        new.for_each(|running| running.stop(WhenBusy::Force));
    }
}

impl HostDevices {
    pub fn is_live(&self, driver: HostDriver, id: u32) -> bool {
        self.0.get(&(driver, id)).is_some_and(|running| !running.device.has_ended())
    }

    pub fn prepare(
        &self,
        config: &Config,
        disks: &Disks,
        pollers: &Pollers,
    ) -> Result<HostDevicePlan, Problem> {
        let mut plan = HostDevicePlan::default();
        for (key, driver, device) in config.host_devices() {
            let Some(disk) = disks.get(&device.bdev) else { continue };
            let slot = (driver, device.id);
            let running = match self.0.get(&slot) {
                Some(running) if running.serves(device, disk) => running.clone(),
                Some(_) => {
                    let message = format!(
                        "{} cannot change while it exists; remove it first",
                        driver.path(device.id)
                    );
                    return Err(key.problem(message).because(Cause::Busy));
                }
                None => {
                    let running = Rc::new(
                        Running::start(driver, device, disk, pollers)
                            .map_err(|it| problem(&key, &it))?,
                    );
                    plan.started.push(running.clone());
                    running
                }
            };
            plan.wanted.insert(slot, running);
        }
        let mut unwanted = self.0.iter().filter(|(slot, _)| !plan.wanted.contains_key(slot));
        match unwanted.find(|(_, running)| running.is_mounted()) {
            Some((_, running)) => {
                Err(problem(&Key::default(), &HostError::InUse(running.device.path())))
            }
            None => Ok(plan),
        }
    }

    pub fn commit(&mut self, mut plan: HostDevicePlan) {
        plan.started.clear();
        let old = std::mem::replace(&mut self.0, std::mem::take(&mut plan.wanted));
        for (_, running) in old.iter().filter(|(slot, _)| !self.0.contains_key(slot)) {
            running.stop(WhenBusy::Refuse);
        }
    }

    /// A mounted device that the next daemon can take over is left, and its I/O waits.
    pub fn shut_down(&mut self) {
        for (_, running) in self.0.drain() {
            if running.is_recoverable && running.is_mounted() {
                tracing::warn!(
                    "{} is in use; its I/O waits for the next start",
                    running.device.path().display()
                );
            } else {
                running.stop(WhenBusy::Refuse);
            }
        }
    }
}

pub fn queue_depth(config: &HostDeviceConfig) -> u16 {
    config.queue_depth.map_or(HostSettings::default().depth, Into::into)
}

fn problem(key: &Key, error: &HostError) -> Problem {
    key.problem(error).because(match error {
        HostError::Taken(_) | HostError::InUse(_) | HostError::AlreadyAttached(_) => Cause::Busy,
        HostError::NoUblk | HostError::NoNbd => Cause::Missing,
        _ => Cause::Invalid,
    })
}

impl Running {
    fn start(
        driver: HostDriver,
        config: &HostDeviceConfig,
        disk: &Disk,
        pollers: &Pollers,
    ) -> Result<Self, HostError> {
        let is_recoverable = driver == HostDriver::Ublk && disk.config.kind == BdevKind::File;
        let identity = disk.unit.identity().naa.into();
        let settings = HostSettings {
            driver: if driver == HostDriver::Ublk { Driver::Ublk } else { Driver::Nbd },
            number: Some(config.id),
            queues: config.queues.map(Into::into),
            depth: queue_depth(config),
            recovery: is_recoverable.then(|| Recovery { identity, origin: driver.path(config.id) }),
        };
        let device = HostDevice::start(disk.unit.bdev().clone(), pollers, &settings)?;
        tracing::info!("{} is {}", config.bdev, device.path().display());
        Ok(Self { config: config.clone(), unit: disk.unit.clone(), device, is_recoverable })
    }

    fn serves(&self, config: &HostDeviceConfig, disk: &Disk) -> bool {
        let shape = |config: &HostDeviceConfig| (config.queues, config.queue_depth);
        self.unit == disk.unit && shape(&self.config) == shape(config)
    }

    fn is_mounted(&self) -> bool {
        let claim =
            || rustix::fs::open(self.device.path(), OFlags::EXCL | OFlags::CLOEXEC, Mode::empty());
        !self.device.has_ended() && claim().is_err_and(|error| error == Errno::BUSY)
    }

    /// Gently first, so that the kernel's cache is written out.
    fn stop(&self, busy: WhenBusy) {
        if let Err(error) = self.device.stop(busy) {
            tracing::warn!("{error}");
            if busy == WhenBusy::Refuse {
                self.stop(WhenBusy::Force);
            }
        }
    }
}
