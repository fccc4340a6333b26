//! NFS against Linux's client, over RDMA.

mod faults;
mod rules;
mod suites;
mod v3;
mod v4;

use millrace_lab::{Daemon, sh};

/// Exported without squashing, and on tmpfs.
const DATA: &str = "/run/data";
const TRUSTED: &str = "allow = ['192.0.2.1', '2001:db8::1', '127.0.0.1']\nroot_squash = false";

/// Two pollers on the standard ports. The bare client finds it on loopback.
fn config(exports: &[(&str, &str)]) -> String {
    let start = "[daemon]\ncores = [0, 1]\n[nfs]\n\
                 listen = ['rdma://192.0.2.1', 'tcp://192.0.2.1', 'tcp://127.0.0.1']\n";
    let tables =
        exports.iter().map(|(path, terms)| format!("[[nfs.export]]\npath = '{path}'\n{terms}\n"));
    [start.into()].into_iter().chain(tables).collect()
}

fn mount_tmpfs(path: &str, size: &str) {
    sh(format!("mkdir -p {path}; mount -t tmpfs -o size={size} tmpfs {path}"));
}

fn serve_data() -> Daemon {
    mount_tmpfs(DATA, "1g");
    Daemon::start(config(&[(DATA, TRUSTED)]))
}
