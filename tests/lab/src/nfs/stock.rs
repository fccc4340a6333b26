//! Linux's own NFS client and server.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::guest::require_guest;
use crate::{ADDRESS, sh, try_sh};

/// A program that `./dev` has built from crates.io.
pub fn tool(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.cache/tools/bin").join(name);
    assert!(path.exists(), "{name} is missing; `./dev test` builds it");
    path.display().to_string()
}

/// A mounted export. It prints as its mount point.
pub struct Mount(PathBuf);

impl Mount {
    /// Version 3 over RDMA, from a daemon on the standard ports.
    pub const V3: &str = "vers=3,proto=rdma,port=20049";

    #[track_caller]
    pub fn new(export: &str, options: &str) -> Self {
        Self::by(&format!("mount -t nfs -o {options} {ADDRESS}:{export}"))
    }

    /// Runs a mount command that lacks only its mount point.
    #[track_caller]
    pub fn by(command: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        require_guest();
        let point = format!("/run/nfs{}", COUNT.fetch_add(1, Relaxed));
        sh(format!(
            "modprobe -a nfsv3 nfsv4 rpcrdma; mkdir {point}; timeout -k 5 45 {command} {point}"
        ));
        Self(point.into())
    }

    /// Starts rpcbind and rpc.statd, without which a version 3 mount needs `nolock`.
    pub fn start_helpers() {
        require_guest();
        sh("rpcbind; rpc.statd --no-notify");
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Its part of /proc/self/mountstats.
    pub fn statistics(&self) -> String {
        let all = crate::read("/proc/self/mountstats");
        let own = all.split("device ").find(|it| it.contains(&format!("mounted on {self} ")));
        own.expect("its statistics").into()
    }

    /// A figure on the transport's line of the statistics, for each connection.
    pub fn transport_figures(&self, column: usize) -> Vec<u64> {
        let statistics = self.statistics();
        let lines = statistics.lines().filter_map(|it| it.trim().strip_prefix("xprt:"));
        lines.filter_map(|line| line.split_whitespace().nth(column)?.parse().ok()).collect()
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(out)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            try_sh(format!("timeout -k 5 30 umount {self}"));
        }
    }
}

/// The kernel's server, on ports of its own.
pub struct Knfsd;

impl Knfsd {
    /// What a mount needs besides its version.
    pub const OPTIONS: &str = "proto=rdma,port=20050";

    /// Needs [`Mount::start_helpers`]. The first export is version 4's root.
    pub fn start(exports: &[&str]) {
        require_guest();
        sh("modprobe -a nfsd rpcrdma; mount -t nfsd nfsd /proc/fs/nfsd");
        for (fsid, path) in exports.iter().enumerate() {
            sh(format!("exportfs -o rw,no_root_squash,no_subtree_check,fsid={fsid} '*:{path}'"));
        }
        sh("rpc.mountd; rpc.nfsd --grace-time 10 --port 2050 --rdma=20050 8");
    }
}
