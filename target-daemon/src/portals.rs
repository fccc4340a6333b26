//! The SRP listeners, each served by a task that outlives its device.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use millrace_config::Listen;
use millrace_srp::target::{Portal, Target};
use millrace_transport::{Destination, Endpoint, LinkKind, Listener, ib_service_id, ports};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

const REBIND_PERIOD: Duration = Duration::from_secs(1);
const DEFAULT_PKEY: u16 = 0xffff;

/// Targets, each with the relative port that the listener is to it.
pub type Offers = Vec<(Arc<Target>, u16)>;

pub struct RunningPortal {
    shared: Arc<Mutex<Shared>>,
    task: JoinHandle<()>,
}

struct Shared {
    /// `None` while the device is away.
    portal: Option<Arc<Portal>>,
    offers: Offers,
}

impl RunningPortal {
    pub fn start(listener: Listener, offers: Offers) -> Self {
        let shared = Arc::new(Mutex::new(Shared { portal: None, offers }));
        let portal = shared.lock().open(listener);
        Self { task: tokio::spawn(serve(portal, shared.clone())), shared }
    }

    pub fn offer(&self, offers: Offers) {
        let mut shared = self.shared.lock();
        shared.portal.iter().for_each(|portal| portal.offer(offers.clone()));
        shared.offers = offers;
    }

    /// The address is free again when this returns.
    pub async fn stop(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

impl Shared {
    fn open(&mut self, listener: Listener) -> Arc<Portal> {
        let portal = Portal::new(listener);
        portal.offer(self.offers.clone());
        self.portal.insert(portal).clone()
    }
}

async fn serve(mut portal: Arc<Portal>, shared: Arc<Mutex<Shared>>) {
    let endpoint = portal.endpoint().clone();
    loop {
        let error = portal.serve().await;
        tracing::warn!("stopped listening on {endpoint}: {error}; waiting for it to return");
        shared.lock().portal = None;
        drop(portal);
        portal = loop {
            tokio::time::sleep(REBIND_PERIOD).await;
            if let Ok(listener) = Listener::bind(&endpoint) {
                break shared.lock().open(listener);
            }
        };
        tracing::info!("listening on {endpoint} again");
    }
}

pub fn endpoint(listen: &Listen) -> Endpoint {
    match listen {
        Listen::Ip(address) => Endpoint::Ip(*address),
        Listen::Shm(path) => Endpoint::Shm(path.to_path_buf()),
        Listen::Ib { device, port } => {
            Endpoint::InfiniBand { device: device.to_string(), port: *port }
        }
    }
}

/// How hosts reach a listener: for a wildcard, by each address of each RoCE port.
pub fn destinations(listen: &Listen) -> Vec<Destination> {
    let ip = |to| Destination::Ip { to, from: None };
    let all_ports = || ports().unwrap_or_default().into_iter();
    match listen {
        Listen::Shm(path) => vec![Destination::Shm(path.to_path_buf())],
        Listen::Ip(wildcard) if wildcard.ip().is_unspecified() => {
            let gids =
                all_ports().filter(|it| it.port.link == LinkKind::Roce).flat_map(|it| it.gids);
            let routable = gids.map(|(_, gid)| gid).filter(|gid| !gid.is_unicast_link_local());
            let mut own: Vec<_> = routable.map(|gid| IpAddr::from(gid).to_canonical()).collect();
            own.retain(|address| address.is_ipv4() == wildcard.is_ipv4());
            own.sort_unstable();
            own.dedup();
            if own.is_empty() {
                own.push(wildcard.ip());
            }
            own.into_iter().map(|address| ip(SocketAddr::new(address, wildcard.port()))).collect()
        }
        Listen::Ip(address) => vec![ip(*address)],
        Listen::Ib { device, port } => {
            let own = all_ports().find(|it| it.port.device == **device && it.port.number == *port);
            let service_id = ib_service_id(Endpoint::IB_PORT_NUMBER);
            let gid = own.and_then(|it| it.gids.first().map(|&(_, gid)| gid));
            gid.map(|gid| Destination::InfiniBand { gid, pkey: DEFAULT_PKEY, service_id })
                .into_iter()
                .collect()
        }
    }
}
