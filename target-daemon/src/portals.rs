//! The SRP listeners, each served by a task.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use millrace_config::{DaemonConfig, Listen};
use millrace_srp::target::{Portal, Target};
use millrace_transport::{
    Destination, Endpoint, LinkKind, Listener, WhenAbsent, ib_service_id, ports,
};
use tokio::task::JoinHandle;

const DEFAULT_PKEY: u16 = 0xffff;

/// Targets, each with the relative port that the listener is to it.
pub type Offers = Vec<(Arc<Target>, u16)>;

pub struct RunningPortal {
    portal: Arc<Portal>,
    task: JoinHandle<()>,
}

impl RunningPortal {
    pub fn start(listener: Listener, offers: Offers) -> Self {
        let portal = Portal::new(listener);
        portal.offer(offers);
        let served = portal.clone();
        let task = tokio::spawn(async move {
            let error = served.serve().await;
            tracing::error!("stopped listening on {}: {error}", served.endpoint());
        });
        Self { portal, task }
    }

    pub fn offer(&self, offers: Offers) {
        self.portal.offer(offers);
    }

    /// The address is free again when this returns.
    pub async fn stop(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

pub fn when_absent(settings: &DaemonConfig) -> WhenAbsent {
    if settings.wait_for_devices == Some(true) { WhenAbsent::Wait } else { WhenAbsent::Refuse }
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
