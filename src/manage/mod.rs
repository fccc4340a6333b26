//! The commands that manage a running daemon, over its JSON-RPC socket.

mod bdev;
mod client;
mod host;
mod nfs;
mod srp;
mod tables;
mod top;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use millrace_config::rpc::reference_page;
use millrace_config::{AbsolutePath, ByteSize, Limits};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::client::Client;
pub use self::tables::Table;

/// Long enough for a steady rate, and short enough not to be waited for.
const MEASURING_MS: u16 = 250;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the pollers, disks, targets, exports and hosts.
    Status(Format),
    /// Watch the pollers, hosts and disks. q quits.
    Top {
        /// Milliseconds between updates.
        #[arg(long, short, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(50..))]
        interval: u16,
    },
    /// Create, grow, limit and remove disks.
    #[command(subcommand)]
    Bdev(bdev::Command),
    /// Serve disks to hosts over SRP.
    #[command(subcommand)]
    Srp(srp::Command),
    /// Serve directories to hosts over NFS.
    #[command(subcommand)]
    Nfs(nfs::Command),
    /// Name and limit hosts.
    #[command(subcommand)]
    Host(host::Command),
    /// Call a JSON-RPC method and print its result.
    Rpc {
        #[arg(required_unless_present = "reference")]
        method: Option<String>,
        /// A JSON object.
        params: Option<String>,
        /// Print every method and its parameters, as Markdown.
        #[arg(long, conflicts_with = "method")]
        reference: bool,
    },
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Status(format) => {
                let status = client.status(MEASURING_MS)?;
                format.print(&status, || tables::overview(&status))
            }
            Self::Top { interval } => top::run(client, interval),
            Self::Bdev(command) => command.run(client),
            Self::Srp(command) => command.run(client),
            Self::Nfs(command) => command.run(client),
            Self::Host(command) => command.run(client),
            Self::Rpc { method: None, .. } => Ok(write!(stdout(), "{}", reference_page())?),
            Self::Rpc { method: Some(method), params, .. } => {
                let params = serde_json::from_str(params.as_deref().unwrap_or("{}"));
                let params = params
                    .context(r#"the parameters are not JSON, such as '{"name": "disk0"}'"#)?;
                Ok(writeln!(stdout(), "{:#}", client.call::<Value>(&method, params)?)?)
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON in place of a table.
    #[arg(long)]
    json: bool,
}

impl Format {
    pub fn print<T: std::fmt::Display>(
        &self,
        data: &impl Serialize,
        text: impl FnOnce() -> T,
    ) -> anyhow::Result<()> {
        match self.json {
            true => Ok(writeln!(stdout(), "{:#}", json!(data))?),
            false => Ok(write!(stdout(), "{}", text())?),
        }
    }
}

/// Each is per second. 0 removes a limit, and one that is left out stays.
#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct LimitOptions {
    /// Reads, writes and discards a second; 0 for no limit.
    #[arg(long)]
    iops: Option<u64>,
    /// Bytes read and written a second, such as 100MiB; 0 for no limit.
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<ByteSize>,
    /// The same, for reads alone.
    #[arg(long, value_name = "SIZE")]
    read_bandwidth: Option<ByteSize>,
    /// The same, for writes alone.
    #[arg(long, value_name = "SIZE")]
    write_bandwidth: Option<ByteSize>,
}

impl From<LimitOptions> for Limits {
    fn from(
        LimitOptions { iops, bandwidth, read_bandwidth, write_bandwidth }: LimitOptions,
    ) -> Self {
        Self { iops, bandwidth, read_bandwidth, write_bandwidth }
    }
}

/// The daemon has another working directory.
fn absolute(text: &str) -> Result<AbsolutePath, String> {
    let path: PathBuf =
        std::path::absolute(text).map_err(|error| error.to_string())?.components().collect();
    path.to_string_lossy().parse()
}
