//! A Ceph RBD image, which several gateways may serve at once.
//!
//! Nothing is cached, so a write that has completed is stable and every gateway reads it. What is
//! left is to keep a gateway's old writes from landing after its hosts have moved on: see `roster`.

mod channel;
mod client;
mod gateway;
mod keeper;
mod library;
mod roster;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_lite::future::Boxed;
use parking_lot::Mutex;

use self::gateway::Gateway;
use crate::{Bdev, Channel, Geometry, Pending};

/// How long opening and growing wait for the cluster.
const CALL_LIMIT: Duration = Duration::from_secs(15);
const CLOSE_LIMIT: Duration = Duration::from_secs(3);
/// librbd ignores smaller discards.
const GRANULE_LEN: u32 = 64 << 10;

#[derive(Clone, Debug)]
pub struct RbdSettings {
    pub pool: String,
    /// Empty for the pool's default one.
    pub namespace: String,
    pub image: String,
    /// Without `client.`.
    pub user: String,
    /// By default, Ceph's own search.
    pub conf: Option<PathBuf>,
    pub options: BTreeMap<String, String>,
    pub block_len: u32,
    pub read_only: bool,
    /// Tells this gateway from the others, and is the same after a restart.
    pub gateway_id: u64,
    /// How long a request waits for the cluster.
    pub timeout: Duration,
}

impl RbdSettings {
    fn spec(&self) -> String {
        let parts = [&self.pool, &self.namespace, &self.image].map(String::as_str);
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }
}

/// A spell in which this gateway was out of touch, so that its hosts may have failed over.
#[derive(Clone, Copy, Debug)]
pub struct Lapse(u64);

pub struct RbdDisk {
    gateway: Arc<Gateway>,
    /// Disconnected once the keeper has ended.
    kept: Mutex<mpsc::Receiver<()>>,
}

/// librados waits for a cluster without end, so `call` gets a thread that can be left behind.
fn within_limit<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::Builder::new().name("rbd-call".into()).spawn(move || drop(sender.send(call())))?;
    let silent =
        io::Error::new(io::ErrorKind::TimedOut, "the cluster does not answer; see `ceph status`");
    answer.recv_timeout(CALL_LIMIT).unwrap_or(Err(silent))
}

impl RbdDisk {
    /// Blocks. Writes wait until the image's other gateways have seen this one.
    pub fn connect(settings: RbdSettings) -> io::Result<Self> {
        let spec = settings.spec();
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot open the RBD image {spec}: {error}"))
        };
        let start = move || {
            keeper::start(settings).map(|(gateway, kept)| Self { gateway, kept: kept.into() })
        };
        within_limit(start).map_err(named)
    }

    /// The same on every gateway, and for no other image of any cluster.
    pub fn identity(&self) -> [u8; 16] {
        self.gateway.identity
    }

    /// Blocks. Never shrinks the image.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        let gateway = self.gateway.clone();
        within_limit(move || {
            let client = gateway.state().client.clone().ok_or(io::ErrorKind::NotConnected)?;
            if client.size()? < size {
                client.grow(size)?;
            }
            client.size().map(|size| gateway.set_size(size))
        })
    }

    /// Says what to do when another gateway's host resets the disk. The future must end only when
    /// no command that this gateway has begun can reach the disk any more.
    pub fn on_peer_reset(&self, abort: impl Fn() -> Boxed<()> + Send + Sync + 'static) {
        self.gateway.abort.get_or_init(|| Box::new(abort));
    }

    /// After a lapse, what hosts sent before it may still be unread, and is stale. The disk takes
    /// no request until they have been disconnected and [`Self::resume`] has been called.
    pub fn lapse(&self) -> Option<Lapse> {
        let state = self.gateway.state();
        (state.lapses > state.lapses_settled).then_some(Lapse(state.lapses))
    }

    pub fn resume(&self, settled: Lapse) {
        let mut state = self.gateway.state();
        state.lapses_settled = state.lapses_settled.max(settled.0);
    }

    /// Gives up the lease, so that the others need not wait for it to run out. Blocks briefly.
    pub fn close(&self) {
        self.gateway.close();
        let _ = self.kept.lock().recv_timeout(CLOSE_LIMIT);
    }
}

impl Drop for RbdDisk {
    fn drop(&mut self) {
        self.gateway.close();
    }
}

impl Bdev for RbdDisk {
    fn geometry(&self) -> Geometry {
        self.gateway.geometry()
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        channel::RbdChannel::open(self)
    }

    fn granule_len(&self) -> u32 {
        GRANULE_LEN
    }

    fn is_ready(&self) -> bool {
        self.gateway.is_ready()
    }

    fn gateway(&self) -> Option<u16> {
        Some(self.gateway.state().number)
    }

    fn stop_other_gateways(&self) -> Pending {
        let gateway = self.gateway.clone();
        Pending::spawn(move || async move { gateway.reset_peers().await })
    }
}
