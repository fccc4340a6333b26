//! The methods that create, change and remove bdevs.

use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Change, DONE, Off, no_such, refusal, take};
use crate::{
    AbsolutePath, BdevConfig, BdevKind, BlockSize, ByteSize, Cause, Config, Latencies, Limits,
    Name, Problem, Uuid,
};

/// SPDK has a method for each kind of bdev.
pub trait Kind {
    const KIND: BdevKind;
}

macro_rules! kinds {
    ($($kind:ident),*) => {$(
        #[derive(JsonSchema)]
        pub struct $kind;

        impl Kind for $kind {
            const KIND: BdevKind = BdevKind::$kind;
        }
    )*};
}

kinds!(File, Ram, Null, Error, Delay, Srp, VhostUser, Rbd);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "")]
#[schemars(bound = "K: JsonSchema")]
#[expect(dead_code, reason = "a feature that is off is only read")]
pub struct VolatileCreate<K> {
    /// By default, the next of `Malloc0`, `Malloc1` and so on, or `Null0`.
    name: Option<Name>,
    num_blocks: u64,
    block_size: BlockSize,
    uuid: Option<Uuid>,
    /// Only the same as `block_size`.
    physical_block_size: Option<u32>,
    /// Only -1, for any.
    numa_id: Option<i32>,
    optimal_io_boundary: Option<Off>,
    md_size: Option<Off>,
    md_interleave: Option<Off>,
    dif_type: Option<Off>,
    dif_is_head_of_md: Option<Off>,
    dif_pi_format: Option<Off>,
    #[serde(skip)]
    kind: PhantomData<K>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "")]
#[schemars(bound = "K: JsonSchema")]
pub struct DeleteKind<K> {
    name: Name,
    #[serde(skip)]
    kind: PhantomData<K>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "")]
#[schemars(bound = "K: JsonSchema")]
pub struct ResizeKind<K> {
    name: Name,
    /// In MiB.
    new_size: u64,
    #[serde(skip)]
    kind: PhantomData<K>,
}

params! {
    struct Resize {
        name: Name,
        size: ByteSize,
    }

    struct SetLimits {
        name: Name,
        /// 0 removes one, and one that is left out stays.
        limits: Limits,
    }

    struct SrpCreate {
        name: Name,
        /// The paths to one LUN.
        urls: Vec<String>,
    }

    #[expect(dead_code, reason = "these flags are only read")]
    struct FileCreate {
        name: Name,
        filename: AbsolutePath,
        block_size: Option<BlockSize>,
        uuid: Option<Uuid>,
        readonly: Option<bool>,
        /// Makes no difference: discards always free space.
        fallocate: Option<bool>,
        nowait: Option<Off>,
    }

    struct ErrorCreate {
        base_name: Name,
        uuid: Option<Uuid>,
    }

    /// Latencies are in microseconds.
    struct DelayCreate {
        name: Name,
        base_bdev_name: Name,
        avg_read_latency: u32,
        p99_read_latency: u32,
        avg_write_latency: u32,
        p99_write_latency: u32,
        uuid: Option<Uuid>,
    }

    struct DelayUpdate {
        delay_bdev_name: Name,
        latency_type: LatencyType,
        latency_us: u32,
    }

    /// Megabytes are MiB.
    struct SetQos {
        name: Name,
        rw_ios_per_sec: Option<u64>,
        rw_mbytes_per_sec: Option<u32>,
        r_mbytes_per_sec: Option<u32>,
        w_mbytes_per_sec: Option<u32>,
    }

    struct Delete {
        name: Name,
        /// Also removes the LUNs, devices and bdevs that use it.
        force: Option<bool>,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LatencyType {
    AvgRead,
    P99Read,
    AvgWrite,
    P99Write,
}

fn find<'a>(config: &'a mut Config, name: &Name) -> Result<&'a mut BdevConfig, Problem> {
    config.bdev.iter_mut().find(|bdev| bdev.name == *name).ok_or_else(|| no_such("bdev", name))
}

fn find_kind<'a>(
    config: &'a mut Config,
    name: &Name,
    kind: BdevKind,
) -> Result<&'a mut BdevConfig, Problem> {
    match find(config, name)? {
        bdev if bdev.kind == kind => Ok(bdev),
        bdev => {
            Err(refusal(Cause::Missing, format!("{name} is of kind {}, not {kind}", bdev.kind)))
        }
    }
}

fn size_of(count: u64, unit: u32) -> Result<ByteSize, Problem> {
    let bytes = count.checked_mul(unit.into()).filter(|&bytes| i64::try_from(bytes).is_ok());
    bytes
        .map(ByteSize)
        .ok_or_else(|| refusal(Cause::Invalid, "the size is too large; sizes end below 8EiB"))
}

fn name(text: String) -> Result<Name, Problem> {
    text.parse().map_err(|why: String| refusal(Cause::Invalid, why))
}

/// The first of `Stem0`, `Stem1` and so on that follows all those in use.
pub fn next_name(config: &Config, stem: &str) -> Result<Name, Problem> {
    let taken = config.bdev.iter().filter_map(|it| it.name.strip_prefix(stem)?.parse::<u32>().ok());
    name(format!("{stem}{}", taken.max().map_or(0, |last| u64::from(last) + 1)))
}

impl Change for BdevConfig {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.bdev.push(self.clone());
        Ok(json!(self.name))
    }
}

impl<K: Kind> Change for VolatileCreate<K> {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let block_len = self.block_size.into();
        if self.physical_block_size.is_some_and(|len| len != 0 && len != block_len) {
            return Err(refusal(
                Cause::Invalid,
                "physical_block_size must be block_size; leave it out",
            ));
        }
        if self.numa_id.is_some_and(|node| node != -1) {
            return Err(refusal(
                Cause::Invalid,
                "a disk cannot be placed by numa_id; leave it out",
            ));
        }
        let next_name =
            || next_name(config, if K::KIND == BdevKind::Ram { "Malloc" } else { "Null" });
        let bdev = BdevConfig {
            size: Some(size_of(self.num_blocks, block_len)?),
            block_size: Some(self.block_size).filter(|size| *size != BlockSize::default()),
            uuid: self.uuid,
            ..BdevConfig::new(self.name.clone().map_or_else(next_name, Ok)?, K::KIND)
        };
        bdev.apply(config)
    }
}

impl Change for FileCreate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let bdev = BdevConfig {
            path: Some(self.filename.clone()),
            block_size: self.block_size,
            read_only: self.readonly == Some(true),
            uuid: self.uuid,
            ..BdevConfig::new(self.name.clone(), BdevKind::File)
        };
        bdev.apply(config)
    }
}

impl Change for SrpCreate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        BdevConfig { urls: self.urls.clone(), ..BdevConfig::new(self.name.clone(), BdevKind::Srp) }
            .apply(config)
    }
}

impl Change for ErrorCreate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let blank = BdevConfig::new(name(format!("EE_{}", self.base_name))?, BdevKind::Error);
        config.bdev.push(BdevConfig {
            base: Some(self.base_name.clone()),
            uuid: self.uuid,
            ..blank
        });
        DONE
    }
}

impl Change for DelayCreate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let bdev = BdevConfig {
            base: Some(self.base_bdev_name.clone()),
            latency_us: Latencies {
                read: self.avg_read_latency,
                p99_read: Some(self.p99_read_latency),
                write: self.avg_write_latency,
                p99_write: Some(self.p99_write_latency),
            },
            uuid: self.uuid,
            ..BdevConfig::new(self.name.clone(), BdevKind::Delay)
        };
        bdev.apply(config)
    }
}

impl Change for DelayUpdate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let latencies = &mut find_kind(config, &self.delay_bdev_name, BdevKind::Delay)?.latency_us;
        match self.latency_type {
            LatencyType::AvgRead => latencies.read = self.latency_us,
            LatencyType::P99Read => latencies.p99_read = Some(self.latency_us),
            LatencyType::AvgWrite => latencies.write = self.latency_us,
            LatencyType::P99Write => latencies.p99_write = Some(self.latency_us),
        }
        DONE
    }
}

impl Change for Resize {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find(config, &self.name)?.size = Some(self.size);
        DONE
    }
}

impl<K: Kind> Change for ResizeKind<K> {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find_kind(config, &self.name, K::KIND)?.size = Some(size_of(self.new_size, 1 << 20)?);
        DONE
    }
}

impl Change for SetLimits {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find(config, &self.name)?.limits.update(self.limits);
        DONE
    }
}

impl Change for SetQos {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let bytes = |mib: Option<u32>| mib.map(|mib| ByteSize(u64::from(mib) << 20));
        let limits = Limits {
            iops: self.rw_ios_per_sec,
            bandwidth: bytes(self.rw_mbytes_per_sec),
            read_bandwidth: bytes(self.r_mbytes_per_sec),
            write_bandwidth: bytes(self.w_mbytes_per_sec),
        };
        if limits == Limits::default() {
            return Err(refusal(Cause::Invalid, "no limit was given"));
        }
        SetLimits { name: self.name.clone(), limits }.apply(config)
    }
}

impl Change for Delete {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let name = &self.name;
        take(&mut config.bdev, |bdev| bdev.name == *name).ok_or_else(|| no_such("bdev", name))?;
        if self.force != Some(true) {
            return match config.user_of(name) {
                Some(user) => Err(refusal(
                    Cause::Busy,
                    format!("{name} is used by {user}; remove that first, or force it"),
                )),
                None => DONE,
            };
        }
        for target in &mut config.srp {
            target.remove_luns(|_, lun| lun.bdev == *name);
        }
        config.ublk.retain(|device| device.bdev != *name);
        config.nbd.retain(|device| device.bdev != *name);
        match config.bdev.iter().find(|bdev| bdev.base.as_ref() == Some(name)) {
            Some(upper) => Self { name: upper.name.clone(), force: Some(true) }.apply(config),
            None => DONE,
        }
    }
}

impl<K: Kind> Change for DeleteKind<K> {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find_kind(config, &self.name, K::KIND)?;
        Delete { name: self.name.clone(), force: Some(true) }.apply(config)
    }
}

impl Config {
    /// The first thing that uses a bdev, in words.
    fn user_of(&self, name: &Name) -> Option<String> {
        let target = self.srp.iter().find(|it| it.all_luns().any(|lun| lun.bdev == *name));
        let upper = || self.bdev.iter().find(|it| it.base.as_ref() == Some(name));
        let device = || self.host_devices().find(|(.., device)| device.bdev == *name);
        target
            .map(|target| format!("target {}", target.name))
            .or_else(|| upper().map(|bdev| format!("bdev {}", bdev.name)))
            .or_else(|| device().map(|(_, driver, device)| driver.path(device.id)))
    }
}
