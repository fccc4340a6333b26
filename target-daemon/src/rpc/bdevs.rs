//! Bdevs as SPDK describes and measures them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_bdev::{Fault, FaultyDisk};
use millrace_config::rpc::{self, ErrorType, IoType, ResetMode, no_such, refusal};
use millrace_config::{BdevKind, ByteSize, Cause, Name};
use millrace_meter::{Histogram, Kind, Reading};
use serde_json::{Map, Value, json};

use super::envelope::{Outcome, RpcError};
use crate::daemon::Daemon;
use crate::disks::{Device, Disk};

/// A tick is a nanosecond.
pub const TICK_RATE: u64 = 1_000_000_000;

pub fn ticks(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn find<'a>(daemon: &'a Daemon, name: &Name) -> Result<&'a Disk, RpcError> {
    let missing = || match daemon.disks.absent(&daemon.config).find(|it| it.config.name == *name) {
        Some(it) => refusal(Cause::Missing, format!("{name} is not served yet: {}", it.why())),
        None => no_such("bdev", name),
    };
    Ok(daemon.disks.get(name).ok_or_else(missing)?)
}

/// The named ones, or else all.
fn select<'a>(daemon: &'a Daemon, names: &[Name]) -> Result<Vec<&'a Disk>, RpcError> {
    match names {
        [] => Ok(daemon.disks.in_order(&daemon.config).collect()),
        names => names.iter().map(|name| find(daemon, name)).collect(),
    }
}

pub fn list(daemon: &Daemon, only: Option<&str>) -> Outcome {
    let config = &daemon.config;
    let luns = config.srp.iter().flat_map(|target| target.all_luns()).map(|lun| &lun.bdev);
    let claimed: HashSet<_> = luns.chain(config.bdev.iter().flat_map(|bdev| &bdev.base)).collect();
    let is_wanted = |disk: &&Disk| {
        only.is_none_or(|name| *name == *disk.config.name || name.parse() == Ok(disk.uuid()))
    };
    let wanted = daemon.disks.in_order(config).filter(is_wanted);
    let described: Vec<_> =
        wanted.map(|disk| describe(disk, claimed.contains(&disk.config.name))).collect();
    match only {
        Some(name) if described.is_empty() => Err(no_such("bdev", name).into()),
        _ => Ok(described.into()),
    }
}

fn describe(disk: &Disk, claimed: bool) -> Value {
    let (config, geometry) = (&disk.config, disk.unit.bdev().geometry());
    let copied = if let Device::VhostUser(drive) = &disk.device { drive.copied_bytes() } else { 0 };
    let (product_name, driver_specific) = match config.kind {
        BdevKind::Ram => ("Malloc disk", json!({})),
        BdevKind::Null => ("Null disk", json!({})),
        BdevKind::File => ("URING bdev", json!({ "uring": { "filename": config.path } })),
        BdevKind::Error => {
            ("Error Injection Disk", json!({ "error_disk": { "base_bdev": config.base } }))
        }
        BdevKind::Delay => ("delay", json!({ "delay": { "base_bdev_name": config.base } })),
        BdevKind::Srp => ("SRP disk", json!({ "srp": { "urls": config.urls } })),
        BdevKind::VhostUser => (
            "VirtioBlk Disk",
            json!({ "virtio": { "type": "user", "socket": config.path, "copied_bytes": copied } }),
        ),
        BdevKind::Rbd => {
            let (pool, name) =
                config.image.as_ref().map(|image| (&image.pool, &image.name)).unzip();
            (
                "Ceph Rbd Disk",
                json!({ "rbd": { "pool_name": pool, "rbd_name": name, "user_id": config.ceph_user } }),
            )
        }
    };
    let mib = |limit: Option<ByteSize>| limit.unwrap_or_default().0.div_ceil(1 << 20);
    let writable = !geometry.read_only;
    json!({
        "name": config.name,
        "aliases": [disk.uuid()],
        "product_name": product_name,
        "block_size": geometry.block_len,
        "num_blocks": geometry.blocks,
        "uuid": disk.uuid(),
        "assigned_rate_limits": {
            "rw_ios_per_sec": config.limits.iops.unwrap_or(0),
            "rw_mbytes_per_sec": mib(config.limits.bandwidth),
            "r_mbytes_per_sec": mib(config.limits.read_bandwidth),
            "w_mbytes_per_sec": mib(config.limits.write_bandwidth),
        },
        "claimed": claimed,
        "zoned": false,
        "supported_io_types": {
            "read": true, "write": writable, "unmap": geometry.can_discard, "flush": true, "reset": true,
            "write_zeroes": writable, "compare": false, "compare_and_write": false, "abort": false,
            "copy": false, "zcopy": false, "seek_hole": false, "seek_data": false,
            "nvme_admin": false, "nvme_io": false,
        },
        "driver_specific": driver_specific,
    })
}

fn counters(label: (&str, Value), reading: &Reading) -> Value {
    let mut fields = Map::from_iter([(label.0.into(), label.1)]);
    let (copies, errors) = (Default::default(), reading.sum(|totals| totals.errors));
    for (verb, participle, totals) in [
        ("read", "read", reading.of(Kind::Read)),
        ("write", "written", reading.of(Kind::Write)),
        ("unmap", "unmapped", reading.of(Kind::Discard)),
        ("copy", "copied", &copies),
    ] {
        fields.extend([
            (format!("bytes_{participle}"), totals.bytes.into()),
            (format!("num_{verb}_ops"), totals.operations.into()),
            (format!("{verb}_latency_ticks"), totals.latency_ns.into()),
            (format!("max_{verb}_latency_ticks"), totals.most_latency_ns.into()),
            (format!("min_{verb}_latency_ticks"), totals.least_latency_ns.into()),
        ]);
    }
    fields.insert(
        "io_error".into(),
        if errors > 0 { json!({ "failed": errors }) } else { json!({}) },
    );
    fields.into()
}

/// By thread, since the last reset.
fn readings(disk: &Disk) -> impl Iterator<Item = (i32, Reading)> {
    let marks = disk.marks.lock();
    disk.meter.read_by_thread().into_iter().map(move |(thread, reading)| {
        match marks.iostat.iter().find(|(marked, _)| *marked == thread) {
            Some((_, mark)) => (thread, reading.since(mark)),
            None => (thread, reading),
        }
    })
}

fn reset(disk: &Disk, mode: ResetMode) {
    if mode == ResetMode::All {
        disk.marks.lock().iostat = disk.meter.read_by_thread();
    }
    if mode != ResetMode::None {
        disk.meter.forget_extremes();
    }
}

pub fn iostat(daemon: &Daemon, params: rpc::GetIostat) -> Outcome {
    let names: Vec<_> = params.names.into_iter().flatten().chain(params.name).collect();
    let disks = select(daemon, &names)?;
    let mut result = json!({ "tick_rate": TICK_RATE, "ticks": ticks(daemon.started.elapsed()) });
    if params.per_channel == Some(true) {
        let [name] = &names[..] else {
            return Err(RpcError::invalid_params("per_channel needs exactly one name"));
        };
        let id_of = |thread| {
            daemon
                .pollers
                .all()
                .iter()
                .position(|it| it.thread_id() == thread)
                .map(|index| index + 1)
        };
        let channels = readings(disks[0])
            .map(|(thread, it)| counters(("thread_id", json!(id_of(thread))), &it));
        (result["name"], result["channels"]) = (json!(name), channels.collect());
    } else {
        let total =
            |disk| readings(disk).fold(Reading::default(), |sum, (_, part)| sum.plus(&part));
        result["bdevs"] = disks
            .iter()
            .map(|disk| counters(("name", json!(disk.config.name)), &total(disk)))
            .collect();
    }
    disks.iter().for_each(|disk| reset(disk, params.reset_mode.unwrap_or(ResetMode::None)));
    Ok(result)
}

pub fn reset_iostat(daemon: &Daemon, params: rpc::ResetIostat) -> Result<(), RpcError> {
    let mode = params.mode.unwrap_or(ResetMode::All);
    select(daemon, params.name.as_slice())?.iter().for_each(|disk| reset(disk, mode));
    Ok(())
}

pub fn enable_histogram(daemon: &Daemon, params: &rpc::EnableHistogram) -> Result<(), RpcError> {
    let disk = find(daemon, &params.name)?;
    let mark = &mut disk.marks.lock().histogram;
    *mark = params.enable.then(|| mark.take().unwrap_or_else(|| disk.meter.read()));
    Ok(())
}

pub fn histogram(daemon: &Daemon, name: &Name) -> Outcome {
    let disk = find(daemon, name)?;
    let mark = disk.marks.lock().histogram.clone();
    let mark = mark.ok_or_else(|| {
        refusal(Cause::Invalid, format!("{name} has no histogram; call bdev_enable_histogram"))
    })?;
    let counts: Vec<_> =
        disk.meter.read().since(&mark).latencies.counts().flat_map(u64::to_le_bytes).collect();
    Ok(json!({
        "histogram": BASE64_STANDARD.encode(counts),
        "granularity": Histogram::GRANULARITY,
        "min_range": 0,
        "max_range": Histogram::RANGES - 1,
        "tsc_rate": TICK_RATE,
    }))
}

pub fn rescan(daemon: &Daemon, name: &Name) -> Result<(), RpcError> {
    let disk = find(daemon, name)?;
    if disk.config.kind != BdevKind::File {
        return Err(no_such("file bdev", name).into());
    }
    disk.grow();
    daemon.disks.follow_sizes();
    Ok(())
}

pub fn faulty<'a>(daemon: &'a Daemon, name: &Name) -> Result<&'a Arc<FaultyDisk>, RpcError> {
    match &find(daemon, name)?.device {
        Device::Error(disk) => Ok(disk),
        _ => Err(no_such("error bdev", name).into()),
    }
}

pub fn inject(daemon: &Daemon, params: &rpc::InjectError) -> Result<(), RpcError> {
    let disk = faulty(daemon, &params.name)?;
    let fault = match (params.error_type, params.corrupt_value) {
        (ErrorType::Failure, _) => Fault::Fail,
        (ErrorType::Pending, _) => Fault::Hold,
        (ErrorType::CorruptData, Some(mask @ 1..)) => {
            Fault::Corrupt { offset: params.corrupt_offset.unwrap_or(0), mask }
        }
        (ErrorType::CorruptData, _) => {
            return Err(RpcError::invalid_params("corrupt_data needs a corrupt_value above 0"));
        }
    };
    let kinds: &[_] = match params.io_type {
        IoType::Read => &[Kind::Read],
        IoType::Write => &[Kind::Write],
        IoType::Unmap => &[Kind::Discard],
        IoType::Flush => &[Kind::Other],
        IoType::All | IoType::Clear => &Kind::ALL,
    };
    let count = if params.io_type == IoType::Clear { 0 } else { params.num.unwrap_or(1) };
    kinds.iter().for_each(|&kind| disk.inject(kind, fault, count.into()));
    Ok(())
}
