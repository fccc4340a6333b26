//! The running disks, and the plan that makes them match a configuration.

mod absent;
mod device;
mod external;
mod file;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use millrace_bdev::{MeteredDisk, Request};
use millrace_config::{BdevConfig, BdevKind, Cause, Config, Key, Name, Problem, Uuid};
use millrace_meter::{Meter, Reading};
use millrace_reactor::Pollers;
use millrace_scsi::{Identity, LogicalUnit, UnitSettings};
use millrace_transport::WhenAbsent;
use parking_lot::Mutex;

use self::absent::Absent;
pub use self::device::{Device, parse_urls};
use self::file::Undo;
use crate::identities::{Identities, random_identity};
use crate::meters::set_limits;
use crate::targets::Targets;
use crate::unit_records::persistence;

#[derive(Clone)]
pub struct Disk {
    pub config: BdevConfig,
    pub device: Device,
    /// Its bdev is `device` behind `meter`.
    pub unit: Arc<LogicalUnit>,
    pub meter: Arc<Meter>,
    pub marks: Arc<Mutex<Marks>>,
}

/// Earlier readings of a meter, which SPDK's methods count from.
#[derive(Default)]
pub struct Marks {
    /// By thread.
    pub iostat: Vec<(i32, Reading)>,
    pub histogram: Option<Reading>,
}

#[derive(Default)]
pub struct Disks {
    served: HashMap<Name, Disk>,
    absent: HashMap<Name, Absent>,
}

pub struct DiskPlan {
    pub disks: Disks,
    undo: Undo,
}

impl DiskPlan {
    fn add(&mut self, disk: Disk, key: &Key) -> Result<(), Problem> {
        let served = &mut self.disks.served;
        let is_twin = |other: &&Disk| other.unit.identity() == disk.unit.identity();
        if let Some(twin) = disk.config.image.as_ref().and_then(|_| served.values().find(is_twin)) {
            let message = format!("bdev {} is this image already; use that", twin.config.name);
            return Err(key.field("image").problem(message).because(Cause::Duplicate));
        }
        served.insert(disk.config.name.clone(), disk);
        Ok(())
    }
}

impl Disks {
    pub fn get(&self, name: &Name) -> Option<&Disk> {
        self.served.get(name)
    }

    /// `config` must be the one that is live.
    pub fn in_order<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a Disk> {
        config.bdev.iter().filter_map(|bdev| self.get(&bdev.name))
    }

    pub fn absent<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a Absent> {
        config.bdev.iter().filter_map(|bdev| self.absent.get(&bdev.name))
    }

    /// True if any has been reached. The next plan then serves it.
    pub fn retry_absent(&self, identities: &Identities, pollers: usize) -> bool {
        self.absent.values().filter(|absent| absent.retry(identities, pollers)).count() > 0
    }

    /// For each of `config`'s bdevs, the running disk that it continues. A file is followed by
    /// its path, so that renaming its bdev disturbs nobody.
    fn continued<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Option<&'a Disk>> {
        let by_path: HashMap<_, _> = self
            .served
            .values()
            .filter_map(|disk| Some((disk.config.path.as_ref()?, disk)))
            .collect();
        let mut unchanged = HashSet::new();
        config.bdev.iter().map(move |bdev| {
            let is_same = |Disk { config: old, .. }: &&Disk| {
                (old.kind, &old.base, &old.urls, &old.image)
                    == (bdev.kind, &bdev.base, &bdev.urls, &bdev.image)
                    && bdev.base.iter().all(|base| unchanged.contains(base))
            };
            let running = match &bdev.path {
                Some(path) => {
                    by_path.get(path).copied().filter(|disk| disk.config.kind == bdev.kind)
                }
                None => self.get(&bdev.name).filter(is_same),
            };
            unchanged
                .extend(running.filter(|disk| disk.config.name == bdev.name).map(|_| &bdev.name));
            running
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

    /// Opens, creates and lengthens. Call [`Self::check`] first. `when_absent` is for the new back
    /// ends that other processes keep.
    pub fn prepare(
        &self,
        config: &Config,
        identities: &mut Identities,
        pollers: usize,
        when_absent: WhenAbsent,
    ) -> Result<DiskPlan, Problem> {
        let mut plan = DiskPlan { disks: Self::default(), undo: Undo::default() };
        for (index, (bdev, running)) in config.bdev.iter().zip(self.continued(config)).enumerate() {
            let key = BdevConfig::key(index);
            if let Some(disk) = running {
                if let Some(size) = bdev.size.filter(|_| bdev.size != disk.config.size) {
                    disk.device.reserve(size, &key, &mut plan.undo)?;
                }
                plan.add(Disk { config: bdev.clone(), ..disk.clone() }, &key)?;
                continue;
            }
            let awaited = self.absent.get(&bdev.name).filter(|absent| absent.config == *bdev);
            let base = bdev.base.as_ref().and_then(|base| plan.disks.get(base)).cloned();
            let opened = match (&bdev.base, &base, awaited) {
                (Some(name), None, _) => Err(key.problem(format!("it stands on {name}"))),
                (None, _, Some(absent)) => {
                    absent.take_device().ok_or_else(|| key.problem(absent.why()))
                }
                _ => {
                    let beneath = base.as_ref().map(|base| base.unit.bdev().clone());
                    Device::open(bdev, beneath, &key, identities, pollers, &mut plan.undo)
                }
            };
            let added = opened
                .and_then(|device| Disk::new(bdev, device, base.as_ref(), &key, identities))
                .and_then(|disk| plan.add(disk, &key));
            let Err(problem) = added else { continue };
            let is_mistake = problem.cause == Cause::Duplicate;
            let may_wait = when_absent == WhenAbsent::Wait
                && !is_mistake
                && matches!(bdev.kind, BdevKind::VhostUser | BdevKind::Rbd);
            let absent = match awaited {
                Some(absent) => {
                    absent.explain(problem.message);
                    is_mistake.then(|| absent.give_up());
                    absent.clone()
                }
                None if may_wait || (bdev.base.is_some() && base.is_none()) => {
                    Absent::new(bdev, problem.message)
                }
                None => return Err(problem),
            };
            plan.disks.absent.insert(bdev.name.clone(), absent);
        }
        Ok(plan)
    }

    pub fn commit(&mut self, plan: DiskPlan) {
        plan.undo.forget();
        let old = std::mem::replace(self, plan.disks);
        let removed = old
            .served
            .iter()
            .filter(|(name, old)| self.get(name).is_none_or(|new| new.unit != old.unit));
        removed.for_each(|(_, disk)| disk.hold_nothing_back());
        for name in old.absent.keys().filter(|name| self.served.contains_key(name)) {
            tracing::info!("bdev {name} is served now");
        }
        for disk in self.served.values() {
            set_limits(&disk.meter, &disk.config.limits);
            disk.device.set_latencies(disk.config.latency_us);
            if disk.config.size.is_some_and(|size| size.0 > disk.bytes()) {
                disk.grow();
            }
        }
        self.follow_sizes();
    }

    /// Tells the hosts of disks that take their size from another.
    pub fn follow_sizes(&self) {
        let followers = self.served.values().filter(|disk| {
            !matches!(disk.config.kind, BdevKind::File | BdevKind::Ram | BdevKind::Null)
        });
        followers.for_each(|disk| disk.unit.refresh());
    }

    /// Disconnects the hosts of each image that has had a lapse, and then lets it serve again.
    pub fn settle_lapses(&self, targets: &Targets) -> impl Future<Output = ()> + use<> {
        let lapsed = |disk: &Disk| match &disk.device {
            Device::Rbd(image) => Some((image.lapse()?, image.clone(), disk.unit.clone())),
            _ => None,
        };
        let lapsed: Vec<_> = self.served.values().filter_map(lapsed).collect();
        let targets: Vec<_> = targets.all().iter().map(|running| running.target.clone()).collect();
        async move {
            for (lapse, image, unit) in lapsed {
                for target in &targets {
                    target.disconnect_users_of(&unit).await;
                }
                image.resume(lapse);
            }
        }
    }

    /// Lets all that is in flight finish.
    pub fn hold_nothing_back(&self) {
        self.served.values().for_each(Disk::hold_nothing_back);
    }

    /// Puts every write on stable storage; false if that failed.
    pub async fn flush(&self, pollers: &Pollers) -> bool {
        let mut all_flushed = true;
        for disk in self.served.values() {
            let flushed = match disk.device.clone() {
                // Only a poller has a queue to it.
                Device::VhostUser(_) => {
                    let bdev = disk.device.bdev();
                    let flush = pollers.all()[0].call(|| bdev.open().submit(Request::Flush));
                    flush
                        .await
                        .map_err(io::Error::other)
                        .and_then(|it| it.map_err(io::Error::other))
                }
                device => device.flush(),
            };
            if let Err(error) = flushed {
                tracing::error!("cannot flush {}: {error}", disk.config.name);
                all_flushed = false;
            }
        }
        all_flushed
    }
}

impl Disk {
    fn new(
        config: &BdevConfig,
        device: Device,
        base: Option<&Disk>,
        key: &Key,
        identities: &mut Identities,
    ) -> Result<Self, Problem> {
        let failed = |error: io::Error| key.problem(&error).because((&error).into());
        let stored = match (&device, &config.path) {
            (Device::VhostUser(drive), Some(socket)) => {
                Some(identities.drive(socket, drive.serial()))
            }
            (_, path) => {
                path.as_ref().map(|path| identities.disk(path)).transpose().map_err(failed)?
            }
        };
        let identity = match (config.naa, &config.serial, stored, &device) {
            (Some(naa), Some(serial), ..) => Identity::new(naa.0, serial.to_string()),
            (_, _, Some(naa), _) => Identity::from_random(naa.0),
            (.., Device::Rbd(image)) => Identity::from_random(image.identity()),
            // Hosts cannot reach a base, so its identity is free.
            _ => base.map_or_else(random_identity, |base| base.unit.identity().clone()),
        };
        let has_cache_here = stored.is_some() || base.is_some();
        let settings = UnitSettings {
            persistence: stored.map(|_| persistence(identities.state_dir(), &identity)),
            lost_power: has_cache_here && identities.lost_power(),
            power_cuts: if has_cache_here { identities.power_cuts() } else { 0 },
        };
        let meter = Arc::<Meter>::default();
        let bdev = Arc::new(MeteredDisk::new(device.bdev(), meter.clone()));
        let unit = LogicalUnit::with_settings(bdev, identity, settings).map_err(failed)?;
        if let Device::Rbd(image) = &device {
            external::follow_resets(image, &unit);
        }
        Ok(Self { config: config.clone(), device, unit, meter, marks: Arc::default() })
    }

    /// Unless one is configured, it is made from the identity and, to tell a bdev from its base,
    /// the name.
    pub fn uuid(&self) -> Uuid {
        let mix = |sum: u128, byte: u8| sum.wrapping_mul(31).wrapping_add(byte.into());
        let name = self.config.base.as_ref().map_or(0, |_| self.config.name.bytes().fold(0, mix));
        self.config.uuid.unwrap_or(Uuid(u128::from_be_bytes(self.unit.identity().naa) ^ name))
    }

    fn hold_nothing_back(&self) {
        self.meter.set_throttle(None);
        self.device.set_latencies(Default::default());
        if let Device::Error(disk) = &self.device {
            disk.heal();
        }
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
            ("ceph_user", new.ceph_user != old.ceph_user),
            ("ceph_conf", new.ceph_conf != old.ceph_conf),
            ("ceph_options", new.ceph_options != old.ceph_options),
            ("timeout_seconds", new.timeout_seconds != old.timeout_seconds),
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
