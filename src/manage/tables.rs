//! The daemon's status as rows of text, for `status`, `top` and the lists.

use std::fmt::{self, Display};
use std::time::Duration;

use indicatif::HumanBytes;
use millrace_config::rpc::{
    AbsentBdev, Activity, BdevStatus, ExportStatus, HostStatus, NfsClientStatus, PollerStatus,
    Status, TargetStatus,
};
use millrace_config::{HostPattern, Limits, Luns, Printable};

/// The first row is the header.
pub struct Table(pub Vec<Vec<String>>);

impl Table {
    /// `header` has a `|` between its columns.
    pub fn new(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let cell =
            |text: String| if text.is_empty() { "-".into() } else { Printable(text).to_string() };
        let rows = rows.into_iter().map(|row| row.into_iter().map(cell).collect());
        Self([header.split('|').map(String::from).collect()].into_iter().chain(rows).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    pub fn widths(&self) -> Vec<usize> {
        let width =
            |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        (0..self.0[0].len()).map(width).collect()
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths = self.widths();
        self.0.iter().try_for_each(|row| {
            let line: String =
                row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            writeln!(f, "{}", line.trim_end())
        })
    }
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" ")
}

const ACTIVITY: &str = "IOPS|READ/s|WRITE/s|P50|P99|P99.9|WAITING|LIMIT";

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "rates are small and positive"
)]
fn activity(activity: &Activity, limits: &Limits) -> Vec<String> {
    let rate = |bytes: f64| {
        if bytes == 0.0 { String::new() } else { HumanBytes(bytes as u64).to_string() }
    };
    let latencies = activity
        .latency_ns
        .map(|it| [it.p50, it.p99, it.p999].map(|ns| format!("{:.1?}", Duration::from_nanos(ns))));
    let waiting = list(activity.waiting.iter().map(|(cause, count)| format!("{cause}:{count}")));
    let rates = [
        format!("{:.0}", activity.iops),
        rate(activity.read_bytes_per_sec),
        rate(activity.write_bytes_per_sec),
    ];
    rates
        .into_iter()
        .chain(latencies.unwrap_or_default())
        .chain([waiting, limits.to_string()])
        .collect()
}

pub fn pollers(pollers: &[PollerStatus]) -> Table {
    Table::new(
        "CORE|BUSY|CONNECTIONS|PINNED|CACHE HITS|MISSES",
        pollers.iter().map(|poller| {
            vec![
                poller.core.to_string(),
                format!("{:.0}%", poller.busy_ratio * 100.0),
                poller.connections.to_string(),
                HumanBytes(poller.pinned_bytes as u64).to_string(),
                (poller.cache_hits + poller.window_hits).to_string(),
                (poller.cache_misses + poller.window_misses).to_string(),
            ]
        }),
    )
}

pub fn hosts(hosts: &[HostStatus]) -> Table {
    Table::new(
        &format!("HOST|VIA|{ACTIVITY}|USES|FROM"),
        hosts.iter().map(|host| {
            let from = list(
                host.address
                    .iter()
                    .map(ToString::to_string)
                    .chain(host.initiator_id.map(|id| id.to_string())),
            );
            let who =
                vec![host.name.clone(), format!("{}×{}", host.protocol.name(), host.connections)];
            [who, activity(&host.activity, &host.limits), vec![list(&host.uses), from]].concat()
        }),
    )
}

pub fn bdevs(bdevs: &[BdevStatus]) -> Table {
    Table::new(
        &format!("BDEV|KIND|SIZE|{ACTIVITY}|SOURCE"),
        bdevs.iter().map(|bdev| {
            let kind = format!("{}{}", bdev.kind, if bdev.read_only { "(ro)" } else { "" });
            let what = vec![bdev.name.to_string(), kind, HumanBytes(bdev.bytes).to_string()];
            [what, activity(&bdev.activity, &bdev.limits), vec![bdev.source.clone()]].concat()
        }),
    )
}

fn absent_bdevs(bdevs: &[AbsentBdev]) -> Table {
    Table::new("NOT SERVED|WHY", bdevs.iter().map(|it| vec![it.name.to_string(), it.why.clone()]))
}

pub fn exports(exports: &[ExportStatus]) -> Table {
    Table::new(
        &format!("EXPORT|{ACTIVITY}|ALLOW"),
        exports.iter().map(|export| {
            let readers = export.read_only.iter().map(|hosts| format!("{hosts}(ro)"));
            let allow = list(export.read_write.iter().map(ToString::to_string).chain(readers));
            [vec![export.path.to_string()], activity(&export.activity, &export.limits), vec![allow]]
                .concat()
        }),
    )
}

pub fn nfs_clients(clients: &[NfsClientStatus]) -> Table {
    Table::new(
        "NFS CLIENT|FROM|OPENS|LOCKS|LEASE|NAME",
        clients.iter().map(|client| {
            vec![
                client.id.clone(),
                client.address.to_string(),
                client.opens.to_string(),
                client.locks.to_string(),
                format!("{}s", client.lease_left_seconds),
                client.name.clone(),
            ]
        }),
    )
}

pub fn targets(targets: &[TargetStatus]) -> Table {
    Table::new(
        "TARGET|GUID|SESSIONS|LOGIN",
        targets.iter().flat_map(|target| {
            let row = |login: &String| {
                vec![
                    target.config.name.to_string(),
                    target.guid.to_string(),
                    target.sessions.to_string(),
                    login.clone(),
                ]
            };
            target.logins.iter().map(row).collect::<Vec<_>>()
        }),
    )
}

/// Who gets which LUNs.
pub fn grants(targets: &[TargetStatus]) -> Table {
    let mut rows = Vec::new();
    for TargetStatus { config, .. } in targets {
        let describe = |luns: &Luns, read_only| {
            list(luns.iter().map(|(number, lun)| lun.describe(*number, read_only)))
        };
        let mut add = |hosts: &[HostPattern], luns| {
            rows.push(vec![config.name.to_string(), list(hosts), luns])
        };
        if !config.luns.is_empty() || !config.allow.is_empty() {
            add(&config.allow, describe(&config.luns, false));
        }
        for access in &config.access {
            add(
                &access.allow,
                describe(access.luns.as_ref().unwrap_or(&config.luns), access.read_only),
            );
        }
        if !config.deny.is_empty() {
            add(&config.deny, "denied".into());
        }
    }
    Table::new("TARGET|HOSTS|LUNS", rows)
}

pub fn overview(status: &Status) -> String {
    let all = [
        pollers(&status.pollers),
        hosts(&status.hosts),
        bdevs(&status.bdevs),
        absent_bdevs(&status.absent_bdevs),
        targets(&status.targets),
        grants(&status.targets),
        exports(&status.exports),
        nfs_clients(&status.nfs_clients),
    ];
    let filled: String =
        all.iter().filter(|table| !table.is_empty()).map(|table| format!("\n{table}")).collect();
    format!("{}\n{filled}", headline(status))
}

pub fn headline(status: &Status) -> String {
    let iops = status.hosts.iter().fold(0.0, |sum, host| sum + host.activity.iops);
    let grace = if status.nfs_grace { "; NFS is in grace" } else { "" };
    format!(
        "millrace {}, process {}; hosts: {}; IOPS: {iops:.0}{grace}",
        status.version,
        status.pid,
        status.hosts.len()
    )
}
