//! NFS over TCP, from a daemon that has no privileges.

mod bad_input;
mod libnfs;
mod recovery;
mod v3;
mod v4;

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use millrace_lab::Daemon;
use millrace_lab::nfs::RpcClient;
use millrace_lab::nfs::v4::{Session, walk};
use tempfile::TempDir;

/// A daemon that exports `export` to 127.0.0.1, beside a file `secret` that it must not serve.
struct Served {
    daemon: Daemon,
    port: u16,
    export: PathBuf,
    folder: TempDir,
}

fn config(port: u16, exports: &str) -> String {
    leased_config(port, 3600, exports)
}

fn leased_config(port: u16, lease: u32, exports: &str) -> String {
    format!(
        "[nfs]\nlisten = ['tcp://127.0.0.1:{port}']\nrpcbind = false\nlease_seconds = {lease}\n{exports}"
    )
}

fn export(path: &std::path::Path, rest: &str) -> String {
    format!("[[nfs.export]]\npath = {path:?}\nsingle_user = true\n{rest}\n")
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

const OPEN: &str = "allow = ['127.0.0.1']\nreserved_port = false";

impl Served {
    fn new() -> Self {
        Self::with(OPEN)
    }

    fn with(terms: &str) -> Self {
        Self::leased(3600, terms)
    }

    fn leased(lease: u32, terms: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let path = folder.path().join("export");
        fs::create_dir(&path).unwrap();
        fs::write(folder.path().join("secret"), "secret").unwrap();
        let mut daemon =
            Daemon::launch_unprivileged(leased_config(port, lease, &export(&path, terms)));
        daemon.wait_until_ready();
        Self { daemon, port, export: path, folder }
    }

    fn client(&self) -> RpcClient {
        RpcClient::connect(1, self.port)
    }

    /// A client, and the handle of the export.
    fn mounted(&self) -> (RpcClient, Vec<u8>) {
        let mut client = self.client();
        let root = client.mount(&self.export).unwrap();
        (client, root)
    }

    /// A version 4 client that has nothing to reclaim.
    fn session(&self, name: &str) -> Session {
        Session::new(self.client(), name)
    }

    /// Makes a file on the server, and gives its handle.
    fn file(&self, session: &mut Session, name: &str) -> Vec<u8> {
        fs::write(self.export.join(name), name).unwrap();
        session.handle(&walk(self.export.join(name))).unwrap()
    }
}
