//! A configuration as the calls that would rebuild it, for SPDK's `save_config`.

use serde_json::{Map, Value, json};

use crate::{BdevConfig, BdevKind, ByteSize, Config, HostDriver, Limits};

/// Each with those that it depends on, which come before it.
pub const SUBSYSTEMS: [(&str, &[&str]); 6] = [
    ("bdev", &[]),
    ("host", &[]),
    ("ublk", &["bdev"]),
    ("nbd", &["bdev"]),
    ("srp", &["bdev"]),
    ("nfs", &[]),
];

fn call(method: &str, params: Value) -> Value {
    let given = params.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let params: Map<_, _> = given.map(|(key, value)| (key.clone(), value.clone())).collect();
    json!({ "method": method, "params": params })
}

/// `None` for an unknown subsystem.
pub fn replay(config: &Config, subsystem: &str) -> Option<Vec<Value>> {
    let nfs = &config.nfs;
    Some(match subsystem {
        "bdev" => config
            .bdev
            .iter()
            .flat_map(|bdev| [Some(create(bdev)), limit(bdev)])
            .flatten()
            .collect(),
        "host" => config.host.iter().map(|host| call("host_set", json!(host))).collect(),
        "ublk" => {
            let starts = config.ublk.iter().map(|it| {
                call("ublk_start_disk", json!({
                    "bdev_name": it.bdev, "ublk_id": it.id, "num_queues": it.queues, "queue_depth": it.queue_depth,
                }))
            });
            let target = (!config.ublk.is_empty()).then(|| call("ublk_create_target", json!({})));
            target.into_iter().chain(starts).collect()
        }
        "nbd" => config
            .nbd
            .iter()
            .map(|it| {
                call(
                    "nbd_start_disk",
                    json!({ "bdev_name": it.bdev, "nbd_device": HostDriver::Nbd.path(it.id) }),
                )
            })
            .collect(),
        "srp" => config.srp.iter().map(|target| call("srp_create_target", json!(target))).collect(),
        "nfs" => {
            let listen = call(
                "nfs_set_listen",
                json!({ "listen": nfs.listen, "rpcbind": nfs.rpcbind, "lease_seconds": nfs.lease_seconds }),
            );
            let exports = nfs.export.iter().map(|export| call("nfs_create_export", json!(export)));
            (!nfs.listen.is_empty()).then_some(listen).into_iter().chain(exports).collect()
        }
        _ => return None,
    })
}

/// In SPDK's own terms wherever they can say it all.
fn create(bdev: &BdevConfig) -> Value {
    let BdevConfig { name, uuid, base, latency_us, .. } = bdev;
    let block_size = u32::from(bdev.block_size.unwrap_or_default());
    let volatile = || {
        let num_blocks = bdev.size.unwrap_or_default().0 / u64::from(block_size);
        json!({ "name": name, "num_blocks": num_blocks, "block_size": block_size, "uuid": uuid })
    };
    match bdev.kind {
        BdevKind::Ram => call("bdev_malloc_create", volatile()),
        BdevKind::Null => call("bdev_null_create", volatile()),
        BdevKind::File if bdev.size.is_none() && bdev.naa.is_none() => call(
            "bdev_aio_create",
            json!({
                "name": name, "filename": bdev.path, "block_size": bdev.block_size, "readonly": bdev.read_only, "uuid": uuid,
            }),
        ),
        BdevKind::Error if base.as_deref() == name.strip_prefix("EE_") => {
            call("bdev_error_create", json!({ "base_name": base, "uuid": uuid }))
        }
        BdevKind::Delay => call(
            "bdev_delay_create",
            json!({
                "name": name,
                "base_bdev_name": base,
                "avg_read_latency": latency_us.read,
                "p99_read_latency": latency_us.p99_read.unwrap_or(latency_us.read),
                "avg_write_latency": latency_us.write,
                "p99_write_latency": latency_us.p99_write.unwrap_or(latency_us.write),
                "uuid": uuid,
            }),
        ),
        _ => call("bdev_create", json!(BdevConfig { limits: Limits::default(), ..bdev.clone() })),
    }
}

fn limit(BdevConfig { name, limits, .. }: &BdevConfig) -> Option<Value> {
    let bandwidths = [limits.bandwidth, limits.read_bandwidth, limits.write_bandwidth];
    let in_whole_mib = bandwidths.iter().flatten().all(|limit| limit.0 % (1 << 20) == 0);
    let [both, read, write] = bandwidths.map(|limit| limit.map(|ByteSize(bytes)| bytes >> 20));
    (*limits != Limits::default()).then(|| match in_whole_mib {
        true => call("bdev_set_qos_limit", json!({
            "name": name, "rw_ios_per_sec": limits.iops, "rw_mbytes_per_sec": both, "r_mbytes_per_sec": read, "w_mbytes_per_sec": write,
        })),
        false => call("bdev_set_limits", json!({ "name": name, "limits": limits })),
    })
}
