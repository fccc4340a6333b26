//! Rate limits, and the `[[host]]` tables that name hosts and carry theirs.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ByteSize, Cause, HostPattern, InitiatorId, Key, Name, Problem, is_default};

/// Below this, one large command would outlast a host's patience.
const LEAST_BANDWIDTH: ByteSize = ByteSize(64 << 10);

/// Each is per second, over all pollers together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Reads, writes and discards.
    #[serde(skip_serializing_if = "is_default")]
    pub iops: Option<u64>,
    /// Bytes read and written together.
    #[serde(skip_serializing_if = "is_default")]
    pub bandwidth: Option<ByteSize>,
    #[serde(skip_serializing_if = "is_default")]
    pub read_bandwidth: Option<ByteSize>,
    #[serde(skip_serializing_if = "is_default")]
    pub write_bandwidth: Option<ByteSize>,
}

impl Limits {
    /// Takes on each limit that `change` gives; 0 removes one.
    pub fn update(&mut self, change: Self) {
        fn merge<T: Default + PartialEq>(own: &mut Option<T>, change: Option<T>) {
            *own = change.or(own.take()).filter(|limit| !is_default(limit));
        }
        merge(&mut self.iops, change.iops);
        merge(&mut self.bandwidth, change.bandwidth);
        merge(&mut self.read_bandwidth, change.read_bandwidth);
        merge(&mut self.write_bandwidth, change.write_bandwidth);
    }

    fn bandwidths(&self) -> impl Iterator<Item = (&'static str, ByteSize)> {
        let all = [
            ("bandwidth", self.bandwidth),
            ("read_bandwidth", self.read_bandwidth),
            ("write_bandwidth", self.write_bandwidth),
        ];
        all.into_iter().filter_map(|(field, limit)| Some((field, limit?)))
    }

    /// `table` is the key of the table that has these limits.
    pub(crate) fn check(&self, table: &Key) -> Result<(), Problem> {
        let problem =
            |field, message: String| Err(table.field("limits").field(field).problem(message));
        if self.iops.is_some_and(|iops| iops == 0 || i64::try_from(iops).is_err()) {
            return problem(
                "iops",
                "this is not a usable rate; for no limit, remove the key".into(),
            );
        }
        match self.bandwidths().find(|&(_, limit)| limit < LEAST_BANDWIDTH) {
            Some((field, limit)) => problem(
                field,
                format!(
                    "{limit} bytes a second would stall hosts; add a unit, or give {LEAST_BANDWIDTH} or more"
                ),
            ),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let iops = self.iops.map(|iops| format!("{iops} IOPS"));
        let bandwidths = self.bandwidths().map(|(field, limit)| {
            format!("{}{limit}/s", field.trim_end_matches("bandwidth").replace('_', " "))
        });
        f.write_str(&iops.into_iter().chain(bandwidths).collect::<Vec<_>>().join(", "))
    }
}

/// Gives a host a name in statistics, and limits. It admits nobody.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostConfig {
    pub name: Name,
    /// Its addresses and initiator port IDs.
    #[serde(rename = "match")]
    pub patterns: Vec<HostPattern>,
    /// Shared by all that match, over SRP and NFS together.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
}

impl HostConfig {
    /// The table that names a peer most closely.
    pub fn of(hosts: &[Self], address: Option<IpAddr>, id: Option<InitiatorId>) -> Option<&Self> {
        let rank =
            |host: &Self| host.patterns.iter().filter_map(|it| it.specificity(address, id)).max();
        let matches = hosts.iter().filter_map(|host| Some((rank(host)?, host)));
        matches.max_by_key(|&(rank, _)| rank).map(|(_, host)| host)
    }
}

pub(crate) fn check(hosts: &[HostConfig]) -> Result<(), Problem> {
    let (mut names, mut patterns) = (HashSet::new(), HashSet::new());
    for (index, host) in hosts.iter().enumerate() {
        let key = Key::new("host").index(index);
        host.limits.check(&key)?;
        if !names.insert(&host.name) {
            return Err(key.field("name").twice(&host.name));
        }
        if host.patterns.is_empty() {
            return Err(key
                .field("match")
                .problem("this matches no host; give an address or initiator port ID"));
        }
        if let Some(at) = host.patterns.iter().position(|pattern| !patterns.insert(pattern)) {
            let message =
                format!("{} already belongs to a host; keep it in one", host.patterns[at]);
            return Err(key.field("match").index(at).problem(message).because(Cause::Duplicate));
        }
    }
    Ok(())
}
