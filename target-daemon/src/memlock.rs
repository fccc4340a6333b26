//! Whether the process may pin as much memory as a configuration can need.

use millrace_bdev::VhostDisk;
use millrace_config::{BdevKind, ByteSize, Config, DaemonConfig, Listen, Problem};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The completion queues, queue pairs and rings, which are pinned beside the buffers.
const QUEUE_ALLOWANCE: u64 = 16 << 20;

/// Takes all that the hard limits allow, of pinned memory and of descriptors.
pub fn raise_limits() {
    for resource in [Resource::Memlock, Resource::Nofile] {
        let limit = getrlimit(resource);
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
}

/// `None` if there is no limit.
pub fn limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).maximum.filter(|_| !exempt)
}

pub fn needed(config: &Config) -> u64 {
    let pollers = config.daemon.cores.as_ref().map_or(1, Vec::len) as u64;
    let ram_disks = config.bdev.iter().filter(|bdev| bdev.kind == BdevKind::Ram);
    let drives = config.bdev.iter().filter(|bdev| bdev.kind == BdevKind::VhostUser).count();
    let queues = QUEUE_ALLOWANCE + (drives * VhostDisk::QUEUE_BYTES) as u64;
    let buffers = (config.daemon.pinned_memory().0 + queues).saturating_mul(pollers);
    ram_disks.filter_map(|bdev| bdev.size).fold(buffers, |sum, size| sum.saturating_add(size.0))
}

/// Without an RDMA device, pinning only makes disk I/O a little faster.
pub fn uses_rdma(config: &Config) -> bool {
    config.srp.iter().flat_map(|target| &target.listen).any(|it| !matches!(it, Listen::Shm(_)))
        || config.bdev.iter().flat_map(|bdev| &bdev.urls).any(|url| url.starts_with("srp"))
        || config.nfs.listen.iter().any(|listen| listen.rdma().is_some())
}

pub fn check(config: &Config) -> Result<(), Problem> {
    match limit() {
        Some(limit) if uses_rdma(config) && limit < needed(config) => {
            Err(DaemonConfig::key("pinned_memory").problem(format!(
                "the memlock limit is {}, and the pollers and RAM disks may pin {}; raise it \
                 (ulimit -l unlimited, or LimitMEMLOCK=infinity), or lower pinned_memory",
                ByteSize(limit),
                ByteSize(needed(config)),
            )))
        }
        _ => Ok(()),
    }
}
