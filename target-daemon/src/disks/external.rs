//! Disks that another process or a cluster keeps: vhost-user drives and RBD images.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{DEFAULT_TIMEOUT, RbdDisk, RbdSettings, VhostDisk, VhostSettings};
use millrace_config::{AbsolutePath, BdevConfig, ByteSize, Cause, Key, Problem, RbdImage};
use millrace_scsi::LogicalUnit;

fn timeout(config: &BdevConfig) -> Duration {
    config
        .timeout_seconds
        .map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()))
}

fn problem(key: &Key, error: &io::Error) -> Problem {
    let is_missing =
        matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused);
    key.problem(error).because(if is_missing { Cause::Missing } else { error.into() })
}

pub fn open_drive(
    config: &BdevConfig,
    socket: &AbsolutePath,
    key: &Key,
    pollers: usize,
) -> Result<Arc<VhostDisk>, Problem> {
    let settings = VhostSettings {
        socket: socket.to_path_buf(),
        queues: pollers,
        read_only: config.read_only,
        timeout: timeout(config),
    };
    VhostDisk::connect(settings).map(Arc::new).map_err(|error| problem(&key.field("path"), &error))
}

pub fn open_image(
    config: &BdevConfig,
    image: &RbdImage,
    key: &Key,
    gateway_id: u64,
) -> Result<Arc<RbdDisk>, Problem> {
    let user = config.ceph_user.as_deref().unwrap_or("admin");
    let settings = RbdSettings {
        pool: image.pool.clone(),
        namespace: image.namespace.clone(),
        image: image.name.clone(),
        user: user.trim_prefix("client.").into(),
        conf: config.ceph_conf.as_ref().map(|path| path.to_path_buf()),
        options: config.ceph_options.clone(),
        block_len: config.block_size.unwrap_or_default().into(),
        read_only: config.read_only,
        gateway_id,
        timeout: timeout(config),
    };
    let disk = RbdDisk::connect(settings).map_err(|error| problem(&key.field("image"), &error))?;
    config.size.map(|size| grow_image(&disk, size, key)).transpose()?;
    Ok(Arc::new(disk))
}

/// It cannot be taken back: other gateways may use the new blocks at once.
pub fn grow_image(disk: &RbdDisk, size: ByteSize, key: &Key) -> Result<(), Problem> {
    disk.grow(size.0).map_err(|error| {
        key.field("size")
            .problem(format!("cannot grow the image to {size}: {error}"))
            .because((&error).into())
    })
}

/// Makes a reset through another gateway reach this one's hosts.
pub fn follow_resets(disk: &RbdDisk, unit: &Arc<LogicalUnit>) {
    let unit = Arc::downgrade(unit);
    disk.on_peer_reset(move || match unit.upgrade() {
        Some(unit) => Box::pin(unit.reset()),
        None => Box::pin(async {}),
    });
}
