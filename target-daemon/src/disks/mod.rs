//! The running disks, and the plan that makes them match a configuration.

mod device;
mod file;

use std::collections::HashMap;
use std::sync::Arc;

use millrace_config::{BdevConfig, Config, Key, Name, Problem};
use millrace_scsi::{Identity, LogicalUnit, UnitSettings};

pub use self::device::Device;
use self::file::Undo;
use crate::identities::{Identities, random_identity};
use crate::unit_records::persistence;

#[derive(Clone)]
pub struct Disk {
    pub config: BdevConfig,
    pub device: Device,
    pub unit: Arc<LogicalUnit>,
}

#[derive(Default)]
pub struct Disks(HashMap<Name, Disk>);

pub struct DiskPlan {
    pub disks: Disks,
    undo: Undo,
}

impl Disks {
    pub fn get(&self, name: &Name) -> Option<&Disk> {
        self.0.get(name)
    }

    /// For each of `config`'s bdevs, the running disk that it continues. A file is followed by
    /// its path, so that renaming its bdev disturbs nobody.
    fn continued<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Option<&'a Disk>> {
        let by_path: HashMap<_, _> =
            self.0.values().filter_map(|disk| Some((disk.config.path.as_ref()?, disk))).collect();
        config.bdev.iter().map(move |bdev| match &bdev.path {
            Some(path) => by_path.get(path).copied(),
            None => self.get(&bdev.name).filter(|disk| disk.config.kind == bdev.kind),
        })
    }

    /// Finds what can be found wrong without creating or changing anything.
    pub fn check(&self, config: &Config, identities: &Identities) -> Result<(), Problem> {
        for (index, (bdev, running)) in config.bdev.iter().zip(self.continued(config)).enumerate() {
            let key = BdevConfig::key(index);
            match running {
                Some(disk) => disk.check_change(bdev, &key)?,
                None => Device::check(bdev, &key, identities)?,
            }
        }
        Ok(())
    }

    /// Opens, creates and lengthens. Call [`Self::check`] first.
    pub fn prepare(
        &self,
        config: &Config,
        identities: &mut Identities,
    ) -> Result<DiskPlan, Problem> {
        let mut plan = DiskPlan { disks: Self::default(), undo: Undo::default() };
        for (index, (bdev, running)) in config.bdev.iter().zip(self.continued(config)).enumerate() {
            let key = BdevConfig::key(index);
            let disk = match running {
                Some(disk) => {
                    if let Some(size) = bdev.size.filter(|_| bdev.size != disk.config.size) {
                        disk.device.reserve(size, &key, &mut plan.undo)?;
                    }
                    Disk { config: bdev.clone(), ..disk.clone() }
                }
                None => Disk::open(bdev, &key, identities, &mut plan.undo)?,
            };
            plan.disks.0.insert(bdev.name.clone(), disk);
        }
        Ok(plan)
    }

    pub fn commit(&mut self, plan: DiskPlan) {
        plan.undo.forget();
        *self = plan.disks;
        for disk in self.0.values() {
            if disk.config.size.is_some_and(|size| size.0 > disk.bytes()) {
                disk.grow();
            }
        }
    }

    /// Puts every write on stable storage; false if that failed.
    pub fn flush(&self) -> bool {
        let failures = self.0.values().filter(|disk| {
            let flushed = disk.device.flush();
            flushed
                .inspect_err(|error| tracing::error!("cannot flush {}: {error}", disk.config.name))
                .is_err()
        });
        failures.count() == 0
    }
}

impl Disk {
    fn open(
        config: &BdevConfig,
        key: &Key,
        identities: &mut Identities,
        undo: &mut Undo,
    ) -> Result<Self, Problem> {
        let device = Device::open(config, key, undo)?;
        let failed = |error: std::io::Error| key.problem(&error).because((&error).into());
        let stored =
            config.path.as_ref().map(|path| identities.disk(path)).transpose().map_err(failed)?;
        let identity = match (config.naa, &config.serial, stored) {
            (Some(naa), Some(serial), _) => Identity::new(naa.0, serial.to_string()),
            (_, _, Some(naa)) => Identity::from_random(naa.0),
            _ => random_identity(),
        };
        let settings = UnitSettings {
            lost_power: stored.is_some() && identities.lost_power(),
            persistence: stored.map(|_| persistence(identities.state_dir(), &identity)),
        };
        let unit = LogicalUnit::with_settings(device.bdev(), identity, settings).map_err(failed)?;
        Ok(Self { config: config.clone(), device, unit })
    }

    pub fn bytes(&self) -> u64 {
        self.unit.bdev().geometry().bytes()
    }

    fn check_change(&self, new: &BdevConfig, key: &Key) -> Result<(), Problem> {
        let (old, block_len) = (&self.config, self.unit.bdev().geometry().block_len);
        let fixed = [
            (
                "block_size",
                new.block_size != old.block_size
                    && u32::from(new.block_size.unwrap_or_default()) != block_len,
            ),
            ("read_only", new.read_only != old.read_only),
            ("serial", new.serial != old.serial),
            ("naa", new.naa != old.naa),
        ];
        if let Some((field, _)) = fixed.iter().find(|(_, changed)| *changed) {
            return Err(key.field(field).problem(format!(
                "the {field} of {} cannot change while it is served; remove the bdev first, or restart",
                old.name
            )));
        }
        match new.size.filter(|_| new.size != old.size) {
            Some(size) => self.device.check_growth(size, &key.field("size")),
            None => Ok(()),
        }
    }

    /// Takes up the configured size, or all of a store that others have grown, and tells hosts.
    pub fn grow(&self) {
        let (name, before) = (&self.config.name, self.bytes());
        match self.device.grow(self.config.size) {
            Ok(()) if self.bytes() == before => {}
            Ok(()) => tracing::info!("{name} now has {} bytes", self.bytes()),
            Err(error) => tracing::error!("{name} keeps its old size: {error}"),
        }
        self.unit.refresh();
    }
}
