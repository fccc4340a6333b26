//! `millrace nfs`.

use std::io::{Write, stdout};

use millrace_config::{AbsolutePath, Limits, Network, NfsListen};
use serde_json::json;

use super::{Client, Format, LimitOptions, MEASURING_MS, absolute, tables};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the exports.
    List(Format),
    /// Serve a directory to a host, and print the command that mounts it.
    Export {
        #[arg(value_parser = absolute)]
        path: AbsolutePath,
        /// An address or subnet, or "any".
        #[arg(long, visible_alias = "host", value_name = "HOST")]
        to: Network,
        #[arg(long)]
        read_only: bool,
        /// Let the host's root be root.
        #[arg(long)]
        no_root_squash: bool,
        /// A listener to add: rdma://ADDRESS[:PORT] or tcp://ADDRESS[:PORT]. May be repeated.
        #[arg(long)]
        listen: Vec<NfsListen>,
    },
    /// List the version 4 clients, with their opens and locks.
    Clients(Format),
    /// End a client's lease now, which frees its opens and locks.
    Expire {
        /// As `nfs clients` shows it.
        id: String,
    },
    /// Take a host off an export.
    Revoke {
        #[arg(value_parser = absolute)]
        path: AbsolutePath,
        host: Network,
    },
    /// Stop exporting a directory.
    Unexport {
        #[arg(value_parser = absolute)]
        path: AbsolutePath,
    },
    /// Limit an export, for all hosts together.
    Limit {
        #[arg(value_parser = absolute)]
        path: AbsolutePath,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Replace the listeners.
    Listen {
        #[arg(required = true)]
        listen: Vec<NfsListen>,
    },
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let exports = client.status(MEASURING_MS)?.exports;
                format.print(&exports, || tables::exports(&exports))
            }
            Self::Export { path, to, read_only, no_root_squash, listen } => {
                let params = json!({
                    "path": path, "host": to, "read_only": read_only, "root_squash": !no_root_squash, "listen": listen,
                });
                client.command("nfs_allow_host", params)?;
                let export =
                    client.status(0)?.exports.into_iter().filter(|export| export.path == path);
                Ok(export
                    .flat_map(|export| export.mount)
                    .try_for_each(|line| writeln!(stdout(), "{line}"))?)
            }
            Self::Clients(format) => {
                let clients: Vec<_> = client.call("nfs_get_clients", json!({}))?;
                format.print(&clients, || tables::nfs_clients(&clients))
            }
            Self::Expire { id } => client.command("nfs_expire_client", json!({ "id": id })),
            Self::Revoke { path, host } => {
                client.command("nfs_revoke_host", json!({ "path": path, "host": host }))
            }
            Self::Unexport { path } => client.command("nfs_delete_export", json!({ "path": path })),
            Self::Limit { path, limits } => client
                .command("nfs_set_limits", json!({ "path": path, "limits": Limits::from(limits) })),
            Self::Listen { listen } => {
                client.command("nfs_set_listen", json!({ "listen": listen }))
            }
        }
    }
}
