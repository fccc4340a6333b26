//! What `get_status` returns.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{AbsolutePath, BdevKind, Guid, InitiatorId, Limits, Name, Network, SrpConfig};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// What the rates and percentiles were measured over.
    pub interval_ms: u64,
    pub pollers: Vec<PollerStatus>,
    pub bdevs: Vec<BdevStatus>,
    pub absent_bdevs: Vec<AbsentBdev>,
    pub targets: Vec<TargetStatus>,
    pub exports: Vec<ExportStatus>,
    pub hosts: Vec<HostStatus>,
    pub nfs_clients: Vec<NfsClientStatus>,
    /// Whether new opens and locks are waiting for clients to reclaim their old ones.
    pub nfs_grace: bool,
}

/// Configured, and not served until its back end comes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AbsentBdev {
    pub name: Name,
    pub why: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PollerStatus {
    pub core: usize,
    pub busy_ratio: f64,
    pub connections: usize,
    pub pinned_bytes: usize,
    pub buffers_in_use: usize,
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub window_hits: u64,
    pub window_misses: u64,
    pub registrations: u64,
    pub allocations: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BdevStatus {
    pub name: Name,
    pub kind: BdevKind,
    /// Its path, base or URLs.
    pub source: String,
    pub bytes: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub naa: String,
    pub limits: Limits,
    pub activity: Activity,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetStatus {
    pub guid: Guid,
    pub config: SrpConfig,
    /// How to log in at each listener.
    pub logins: Vec<String>,
    /// Logged-in hosts, once for each listener that they use.
    pub sessions: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportStatus {
    pub path: AbsolutePath,
    pub read_write: Vec<Network>,
    pub read_only: Vec<Network>,
    pub mount: Option<String>,
    pub limits: Limits,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Srp,
    Nfs,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Srp => "srp",
            Self::Nfs => "nfs",
        }
    }
}

/// One connected address and, for SRP, initiator port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    /// From its `[[host]]` table; otherwise its address, or `local`.
    pub name: String,
    pub protocol: Protocol,
    pub address: Option<IpAddr>,
    pub initiator_id: Option<InitiatorId>,
    pub connections: usize,
    /// Its LUNs, as `target/lun=bdev`, or the exports that it has used.
    pub uses: Vec<String>,
    pub limits: Limits,
    pub activity: Activity,
}

/// An NFS version 4 client whose lease is running, connected or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NfsClientStatus {
    /// 16 hex digits.
    pub id: String,
    /// What it calls itself.
    pub name: String,
    pub address: IpAddr,
    pub sessions: usize,
    pub opens: usize,
    pub locks: usize,
    pub lease_left_seconds: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub iops: f64,
    pub read_bytes_per_sec: f64,
    pub write_bytes_per_sec: f64,
    /// Inside the daemon. `None` if no operation ended in the interval.
    pub latency_ns: Option<Percentiles>,
    pub in_flight: u64,
    /// How many of those wait for `limit`, `buffer`, `fabric` or `disk`; empty ones are left out.
    pub waiting: BTreeMap<String, u64>,
    /// Since the start, by `read`, `write`, `discard` and `other`.
    pub operations: BTreeMap<String, u64>,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub errors: u64,
    /// How many operations have had to wait, by cause.
    pub stalls: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
}
