//! `millrace srp`.

use std::io::{Write, stdout};

use millrace_config::{AbsolutePath, ByteSize, Guid, HostPattern, Listen, Name};
use serde::Deserialize;
use serde_json::json;

use super::{Client, Format, absolute, tables};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the targets, who gets what, and how to log in.
    List(Format),
    /// Serve a file or device to one host, creating the bdev and the target if need be.
    Export {
        #[arg(value_parser = absolute)]
        path: AbsolutePath,
        /// An address, subnet, GID or initiator port ID, or "any".
        #[arg(long, visible_alias = "host", value_name = "HOST")]
        to: HostPattern,
        /// Creates the file, or grows it.
        #[arg(long)]
        size: Option<ByteSize>,
        #[arg(long)]
        read_only: bool,
        /// By default, the first number that is neither used nor retired.
        #[arg(long)]
        lun: Option<u16>,
        /// The new bdev's name. By default, the file's.
        #[arg(long)]
        name: Option<Name>,
        /// By default the only target, or else a new one named "store".
        #[arg(long)]
        target: Option<Name>,
        /// A listener to add. A new target's default is 0.0.0.0:5555.
        #[arg(long)]
        listen: Vec<Listen>,
    },
    /// Create a target with no LUNs, which admits nobody.
    Create {
        name: Name,
        /// ADDRESS[:PORT], ib:DEVICE/PORT or shm:SOCKET_PATH. May be repeated.
        #[arg(long, required = true)]
        listen: Vec<Listen>,
        #[arg(long)]
        guid: Option<Guid>,
    },
    /// Log a target's hosts out and remove it.
    Delete { name: Name },
    /// Add a LUN, and print its number.
    AddLun {
        target: Name,
        bdev: Name,
        /// By default, the first number that is neither used nor retired.
        #[arg(long)]
        lun: Option<u16>,
        #[arg(long)]
        read_only: bool,
        /// Only for this host. By default, for all that get the target's own LUNs.
        #[arg(long)]
        host: Option<HostPattern>,
    },
    /// Remove a LUN. Its bdev stays.
    RemoveLun {
        target: Name,
        lun: u16,
        /// Only from this host. By default, from all.
        #[arg(long)]
        host: Option<HostPattern>,
    },
    /// Admit a host to a target's own LUNs.
    Allow {
        target: Name,
        host: HostPattern,
        #[arg(long)]
        read_only: bool,
    },
    /// Disconnect a host, and keep it out.
    Revoke { target: Name, host: HostPattern },
    /// Replace a target's listeners.
    Listen {
        target: Name,
        #[arg(required = true)]
        listen: Vec<Listen>,
    },
}

#[derive(Deserialize)]
struct Exported {
    target: Name,
    bdev: Name,
    lun: u16,
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let targets = client.status(0)?.targets;
                format.print(&targets, || {
                    format!("{}\n{}", tables::targets(&targets), tables::grants(&targets))
                })
            }
            Self::Export { path, to, size, read_only, lun, name, target, listen } => {
                let params = json!({
                    "path": path, "host": to, "size": size, "read_only": read_only, "lun": lun,
                    "name": name, "target": target, "listen": listen,
                });
                let Exported { target, bdev, lun } = client.call("srp_export", params)?;
                writeln!(stdout(), "{bdev} is LUN {lun} of target {target} for {to}")?;
                print_logins(client, &target)
            }
            Self::Create { name, listen, guid } => {
                client.command(
                    "srp_create_target",
                    json!({ "name": name, "listen": listen, "guid": guid }),
                )?;
                print_logins(client, &name)
            }
            Self::Delete { name } => client.command("srp_delete_target", json!({ "name": name })),
            Self::AddLun { target, bdev, lun, read_only, host } => {
                let params = json!({ "target": target, "bdev": bdev, "lun": lun, "read_only": read_only, "host": host });
                writeln!(stdout(), "{}", client.call::<u16>("srp_add_lun", params)?)?;
                if host.is_none() {
                    warn_of_own_maps(client, &target)?;
                }
                Ok(())
            }
            Self::RemoveLun { target, lun, host } => client
                .command("srp_remove_lun", json!({ "target": target, "lun": lun, "host": host })),
            Self::Allow { target, host, read_only } => client.command(
                "srp_allow_host",
                json!({ "target": target, "host": host, "read_only": read_only }),
            ),
            Self::Revoke { target, host } => {
                client.command("srp_revoke_host", json!({ "target": target, "host": host }))
            }
            Self::Listen { target, listen } => {
                client.command("srp_set_listen", json!({ "target": target, "listen": listen }))?;
                print_logins(client, &target)
            }
        }
    }
}

fn print_logins(client: &Client, name: &Name) -> anyhow::Result<()> {
    let target = client.status(0)?.targets.into_iter().filter(|target| target.config.name == *name);
    Ok(target.flat_map(|target| target.logins).try_for_each(|line| writeln!(stdout(), "{line}"))?)
}

fn warn_of_own_maps(client: &Client, name: &Name) -> anyhow::Result<()> {
    let target = client.status(0)?.targets.into_iter().filter(|target| target.config.name == *name);
    for access in target.flat_map(|target| target.config.access).filter(|it| it.luns.is_some()) {
        for host in access.allow {
            eprintln!(
                "millrace: {host} has LUNs of its own and does not get this one; add it with --host {host}"
            );
        }
    }
    Ok(())
}
