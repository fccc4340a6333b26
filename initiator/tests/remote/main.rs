//! A remote disk over shared memory: against our target in this process, and against one that lies.

mod impostor;
mod paths;
mod requests;

use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::{Channel, IoError, IoResult, Request, Stability};
use millrace_initiator::{ConnectError, ConnectSettings, LunUrl, RemoteDisk};
use millrace_lab::rig::Rig;
use millrace_reactor::{DEFAULT_PINNED_BYTES, buffer};
use millrace_scsi::UnitSettings;
use millrace_transport::Endpoint;
use tempfile::TempDir;

#[global_allocator]
static ALLOCATOR: millrace_reactor::CountingAllocator = millrace_reactor::CountingAllocator;

/// A folder for sockets and state.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn endpoint(&self, name: &str) -> Endpoint {
        Endpoint::Shm(self.0.path().join(name))
    }

    fn rig_with(&self, names: &[&str], unit: UnitSettings) -> Rig {
        let endpoints: Vec<_> = names.iter().map(|name| self.endpoint(name)).collect();
        Rig::start(&endpoints, DEFAULT_PINNED_BYTES, unit)
    }

    fn rig(&self, names: &[&str]) -> Rig {
        self.rig_with(names, UnitSettings::default())
    }

    /// Each path is a socket's name, with any options.
    fn connect(&self, paths: &[&str]) -> Result<Arc<RemoteDisk>, ConnectError> {
        let url = |path: &&str| self.endpoint(path).to_string().parse().unwrap();
        let settings = ConnectSettings { state_dir: self.0.path().into(), ..Default::default() };
        RemoteDisk::connect(&paths.iter().map(url).collect::<Vec<LunUrl>>(), settings)
    }
}

/// Fills one block.
async fn write(channel: &Rc<dyn Channel>, block: u64, byte: u8) -> IoResult {
    let buf = buffer(512).await.unwrap();
    buf.fill(byte);
    channel
        .clone()
        .submit(Request::Write { offset: block * 512, buf, stability: Stability::Cached })
        .await
}

/// The byte that fills one block.
async fn read(channel: &Rc<dyn Channel>, block: u64) -> Result<u8, IoError> {
    let buf = buffer(512).await.unwrap();
    buf.fill(0xee);
    channel.clone().submit(Request::Read { offset: block * 512, buf: buf.clone() }).await?;
    let bytes = buf.to_vec();
    assert_eq!(bytes, [bytes[0]; 512]);
    Ok(bytes[0])
}
