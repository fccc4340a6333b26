//! What the daemon is doing, for `status`, `top` and the metrics.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use millrace_config::rpc::{
    AbsentBdev, Activity, BdevStatus, ExportStatus, HostStatus, Percentiles, PollerStatus,
    Protocol, Status, TargetStatus,
};
use millrace_config::{HostConfig, Naa};
use millrace_meter::{Kind, Meter, Reading, Wait};
use millrace_nfs_rdma::Meters;
use millrace_reactor::{Stats, stats};
use millrace_transport::window_stats;

use crate::admission::caller;
use crate::daemon::Daemon;
use crate::meters::Caller;

/// Every counter at one moment, for a later status to measure rates from.
pub struct Sample {
    taken: Instant,
    /// By the meter's address, which holding the meter keeps from being used again.
    readings: HashMap<*const Meter, (Arc<Meter>, Instant, Reading)>,
    pollers: Vec<Stats>,
}

struct Survey<'a> {
    daemon: &'a Daemon,
    earlier: Option<&'a Sample>,
    now: Sample,
}

/// How many connections a caller has, and what it uses through them.
type Presence = BTreeMap<Caller, (usize, BTreeSet<String>)>;

/// Without an earlier sample, rates are 0, and percentiles and load are since the start.
pub async fn take(daemon: &Daemon, earlier: Option<&Sample>) -> (Status, Sample) {
    let now = Sample { taken: Instant::now(), readings: HashMap::new(), pollers: Vec::new() };
    let (mut survey, mut presence) = (Survey { daemon, earlier, now }, Presence::new());
    let interval = earlier.map_or_default(|earlier| survey.now.taken - earlier.taken);
    let targets = survey.targets(&mut presence).await;
    for report in daemon.nfs.hosts().await {
        let caller = Caller { address: Some(report.address.to_canonical()), id: None };
        let (connections, uses) = presence.entry(caller).or_default();
        *connections += report.connections;
        uses.extend(report.exports.iter().map(|path| path.display().to_string()));
    }
    let status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        interval_ms: interval.as_millis().try_into().unwrap_or(u64::MAX),
        pollers: survey.pollers().await,
        bdevs: survey.bdevs(),
        absent_bdevs: daemon
            .disks
            .absent(&daemon.config)
            .map(|absent| AbsentBdev { name: absent.config.name.clone(), why: absent.why() })
            .collect(),
        targets,
        exports: survey.exports(),
        hosts: survey.hosts(presence),
        nfs_clients: daemon.nfs.clients(),
        nfs_grace: daemon.nfs.in_grace(),
    };
    (status, survey.now)
}

impl Survey<'_> {
    async fn pollers(&mut self) -> Vec<PollerStatus> {
        let mut all = Vec::new();
        for poller in self.daemon.pollers.all() {
            let (stats, windows) =
                poller.call(|| async { (stats(), window_stats()) }).await.unwrap_or_default();
            let before = self.earlier.map_or_default(|earlier| earlier.pollers[poller.index()]);
            let (busy, idle) =
                (stats.busy.saturating_sub(before.busy), stats.idle.saturating_sub(before.idle));
            self.now.pollers.push(stats);
            all.push(PollerStatus {
                core: poller.core(),
                busy_ratio: if busy.is_zero() { 0.0 } else { busy.div_duration_f64(busy + idle) },
                connections: poller.connections(),
                pinned_bytes: stats.cache.pinned_bytes,
                buffers_in_use: stats.cache.buffers_in_use,
                cache_hits: stats.cache.hits,
                cache_misses: stats.cache.misses,
                window_hits: windows.hits,
                window_misses: windows.misses,
                registrations: stats.cache.registrations,
                allocations: stats.allocations,
            });
        }
        all
    }

    fn bdevs(&mut self) -> Vec<BdevStatus> {
        let disks = self.daemon.disks.in_order(&self.daemon.config);
        disks
            .map(|disk| {
                let (config, geometry) = (&disk.config, disk.unit.bdev().geometry());
                let path_or_base = config
                    .path
                    .as_ref()
                    .map(ToString::to_string)
                    .or(config.base.as_ref().map(ToString::to_string));
                BdevStatus {
                    name: config.name.clone(),
                    kind: config.kind,
                    source: path_or_base.unwrap_or_else(|| config.urls.join(" ")),
                    bytes: geometry.bytes(),
                    block_size: geometry.block_len,
                    read_only: geometry.read_only,
                    naa: Naa(disk.unit.identity().naa).to_string(),
                    limits: config.limits,
                    activity: self.activity(disk.meter.clone()),
                }
            })
            .collect()
    }

    async fn targets(&self, presence: &mut Presence) -> Vec<TargetStatus> {
        let mut all = Vec::new();
        for running in self.daemon.targets.all() {
            let (config, mut nexuses) = (running.gate.rules().config.clone(), HashSet::new());
            for session in running.target.sessions().await {
                let (caller, port) = (caller(&session.applicant), session.applicant.port);
                let (connections, uses) = presence.entry(caller).or_default();
                *connections += 1;
                let grant = caller.id.and_then(|id| config.grant(caller.address, id));
                let Some(grant) = grant.filter(|_| nexuses.insert((caller, port))) else {
                    continue;
                };
                let luns =
                    grant.luns.iter().map(|(number, lun)| lun.describe(*number, grant.read_only));
                uses.extend(luns.map(|lun| format!("{}/{lun}", config.name)));
            }
            let logins = config.listen.iter().flat_map(|listen| running.logins(listen)).collect();
            all.push(TargetStatus { guid: running.guid, config, logins, sessions: nexuses.len() });
        }
        all
    }

    fn exports(&mut self) -> Vec<ExportStatus> {
        let daemon = self.daemon;
        daemon
            .config
            .nfs
            .export
            .iter()
            .map(|export| {
                let admitted = |read_only| {
                    export
                        .rules()
                        .filter(|(_, it)| it.read_only == read_only)
                        .map(|it| it.0)
                        .collect()
                };
                ExportStatus {
                    path: export.path.clone(),
                    read_write: admitted(false),
                    read_only: admitted(true),
                    mount: daemon.nfs.mount_command(&export.path),
                    limits: export.limits,
                    activity: self.activity(daemon.meters.export(&export.path)),
                }
            })
            .collect()
    }

    fn hosts(&mut self, presence: Presence) -> Vec<HostStatus> {
        let daemon = self.daemon;
        let describe = |(caller, (connections, uses)): (Caller, (_, BTreeSet<_>))| {
            let named = HostConfig::of(&daemon.config.host, caller.address, caller.id);
            let unnamed = || caller.address.map_or("local".into(), |address| address.to_string());
            HostStatus {
                name: named.map_or_else(unnamed, |host| host.name.to_string()),
                protocol: if caller.id.is_some() { Protocol::Srp } else { Protocol::Nfs },
                address: caller.address,
                initiator_id: caller.id,
                connections,
                uses: uses.into_iter().collect(),
                limits: named.map_or_default(|host| host.limits),
                activity: self.activity(daemon.meters.of(caller)),
            }
        };
        let mut hosts: Vec<_> = presence.into_iter().map(describe).collect();
        hosts.sort_by(|one, other| one.name.cmp(&other.name));
        hosts
    }

    fn activity(&mut self, meter: Arc<Meter>) -> Activity {
        // Timed by itself, since the pollers may have been slow to answer.
        let (total, taken, key) = (meter.read(), Instant::now(), Arc::as_ptr(&meter));
        let before = self.earlier.and_then(|earlier| earlier.readings.get(&key));
        let recent =
            before.map_or_else(|| total.clone(), |(.., before)| total.clone().since(before));
        let since = before.map(|(_, then, _)| *then).or(self.earlier.map(|earlier| earlier.taken));
        let seconds = since.map(|since| (taken - since).as_secs_f64());
        let rate = |count: u64| seconds.map_or(0.0, |seconds| count as f64 / seconds);
        let quantile = |per_mille| recent.latencies.quantile_ns(per_mille);
        let percentiles =
            || Some(Percentiles { p50: quantile(500)?, p99: quantile(990)?, p999: quantile(999)? });
        // What is in flight and waits for nothing else is with the disk.
        let elsewhere: u64 =
            Wait::ALL.iter().filter(|&&wait| wait != Wait::Disk).map(|&it| total.waiting(it)).sum();
        let waiting = Wait::ALL.map(|wait| match wait {
            Wait::Disk => (wait.name().into(), total.in_flight.saturating_sub(elsewhere)),
            _ => (wait.name().into(), total.waiting(wait)),
        });
        let activity = Activity {
            iops: rate(recent.sum(|totals| totals.operations)),
            read_bytes_per_sec: rate(recent.of(Kind::Read).bytes),
            write_bytes_per_sec: rate(recent.of(Kind::Write).bytes),
            latency_ns: percentiles(),
            in_flight: total.in_flight,
            waiting: waiting.into_iter().filter(|(_, count)| *count > 0).collect(),
            operations: Kind::ALL
                .map(|kind| (kind.name().into(), total.of(kind).operations))
                .into(),
            read_bytes: total.of(Kind::Read).bytes,
            written_bytes: total.of(Kind::Write).bytes,
            errors: total.sum(|totals| totals.errors),
            stalls: Wait::ALL.map(|wait| (wait.name().into(), total.stalls(wait))).into(),
        };
        self.now.readings.insert(key, (meter, taken, total));
        activity
    }
}
