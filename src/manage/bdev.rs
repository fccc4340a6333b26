//! `millrace bdev`.

use millrace_config::{AbsolutePath, BdevKind, ByteSize, Limits, Name, RbdImage};
use serde_json::json;

use super::{Client, Format, LimitOptions, MEASURING_MS, absolute, tables};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the disks.
    List(Format),
    /// Add a disk. No host sees it until it is a LUN.
    Create {
        name: Name,
        /// The file or block device; for vhost-user, the socket.
        #[arg(value_parser = absolute)]
        path: Option<AbsolutePath>,
        /// file, ram, null, error, delay, srp, vhost-user or rbd.
        #[arg(long, default_value = "file")]
        kind: BdevKind,
        /// Creates the file, or grows it.
        #[arg(long)]
        size: Option<ByteSize>,
        /// 512 or 4096.
        #[arg(long, value_name = "SIZE")]
        block_size: Option<ByteSize>,
        #[arg(long)]
        read_only: bool,
        /// For error and delay, the bdev beneath.
        #[arg(long)]
        base: Option<Name>,
        /// For srp, a path to the remote LUN. May be repeated.
        #[arg(long = "url", value_name = "URL")]
        urls: Vec<String>,
        /// For rbd, POOL/IMAGE or POOL/NAMESPACE/IMAGE.
        #[arg(long)]
        image: Option<RbdImage>,
        /// For rbd. By default admin.
        #[arg(long, value_name = "USER")]
        ceph_user: Option<Name>,
        /// For rbd. By default /etc/ceph/ceph.conf.
        #[arg(long, value_name = "FILE", value_parser = absolute)]
        ceph_conf: Option<AbsolutePath>,
    },
    /// Grow a disk, and tell its hosts.
    #[command(visible_alias = "grow")]
    Resize {
        name: Name,
        /// Left out, it takes up a file or device that has already grown.
        size: Option<ByteSize>,
    },
    /// Limit a disk, for all hosts together.
    Limit {
        name: Name,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Remove a disk. Its file stays.
    Delete {
        name: Name,
        /// Also remove the LUNs, devices and bdevs that use it.
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let bdevs = client.status(MEASURING_MS)?.bdevs;
                format.print(&bdevs, || tables::bdevs(&bdevs))
            }
            Self::Create { name, path, kind, size, block_size, read_only, base, urls, image, ceph_user, ceph_conf } => client.command(
                "bdev_create",
                json!({
                    "name": name, "kind": kind, "path": path, "size": size, "block_size": block_size,
                    "read_only": read_only, "base": base, "urls": urls,
                    "image": image, "ceph_user": ceph_user, "ceph_conf": ceph_conf,
                }),
            ),
            Self::Resize { name, size: None } => client.command("bdev_aio_rescan", json!({ "name": name })),
            Self::Resize { name, size } => client.command("bdev_resize", json!({ "name": name, "size": size })),
            Self::Limit { name, limits } => {
                client.command("bdev_set_limits", json!({ "name": name, "limits": Limits::from(limits) }))
            }
            Self::Delete { name, force } => client.command("bdev_delete", json!({ "name": name, "force": force })),
        }
    }
}
