//! `millrace host`.

use millrace_config::{HostPattern, Limits, Name};
use serde_json::json;

use super::{Client, Format, LimitOptions, MEASURING_MS, tables};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the hosts that are connected.
    List(Format),
    /// Give a host a name, for statistics and limits. This admits nobody.
    Name {
        name: Name,
        /// Its addresses and initiator port IDs.
        #[arg(required = true, value_name = "HOST")]
        patterns: Vec<HostPattern>,
    },
    /// Limit a host, over SRP and NFS together.
    Limit {
        /// Its name or, if it has none, its address or initiator port ID.
        host: Name,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Forget a host's name and limits.
    Forget { name: Name },
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let hosts = client.status(MEASURING_MS)?.hosts;
                format.print(&hosts, || tables::hosts(&hosts))
            }
            Self::Name { name, patterns } => {
                client.command("host_set", json!({ "name": name, "match": patterns }))
            }
            Self::Limit { host, limits } => {
                client.command("host_set", json!({ "name": host, "limits": Limits::from(limits) }))
            }
            Self::Forget { name } => client.command("host_delete", json!({ "name": name })),
        }
    }
}
