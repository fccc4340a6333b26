//! The real NFS server, with one file that its hosts use as a disk.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use millrace_config::NfsConfig;
use millrace_nfs_rdma::Server;
use millrace_transport::WhenAbsent;

use super::server::{self, Service};
use super::{Patience, nfs_client};
use crate::chance;
use crate::fabric::{self, Place, SERVER};
use crate::oracle::{BLOCK_LEN, ledger};
use crate::report;

pub const PORT: u16 = 20049;
pub const FILE_NAME: &str = "disk";

impl Service for Server {
    fn stop(&mut self) {
        Server::stop(self);
    }
}

pub fn play(folder: &Path) {
    report::count("seeds of NFS");
    let export = folder.join("export");
    let len = (ledger(|it| it.len()) * BLOCK_LEN) as u64;
    fs::create_dir_all(&export)
        .and_then(|()| File::create(export.join(FILE_NAME))?.set_len(len))
        .expect("a blank file");
    let address = Place { machine: SERVER, network: 0 }.address();
    let config: NfsConfig = toml_edit::de::from_str(&format!(
        "listen = ['rdma://{address}:{PORT}']
         export = [{{ path = {export:?}, single_user = true, allow = ['any'] }}]"
    ))
    .expect("a valid configuration");

    let link = fabric::choose_link();
    fabric::build(link, 1, true);
    // NFS has no way to fence the writes of a host that has died, so these never do.
    let host = |_| nfs_client::host(fabric::build(link, 1, false), export.clone());
    let hosts = (0..=chance::below(2)).map(host).collect();
    chance::brew(&[]);
    server::serve(hosts, |pollers, _| {
        let (mut server, mut patience) =
            (Server::new(pollers.clone(), folder, Arc::new(())), Patience::new());
        while !fabric::is_halted(SERVER) {
            match server.prepare(&config, WhenAbsent::Wait) {
                Ok(plan) => {
                    server.commit(plan);
                    break;
                }
                Err(problem) => thread::sleep(patience.pause(problem)),
            }
        }
        server
    });
}
