//! Answers device-management MADs for the targets that listen on each RDMA port.

use std::collections::HashMap;
use std::sync::Arc;

use millrace_transport::mad::{Arrival, PortsStamp, Responder, answering_ports};
use millrace_transport::{Endpoint, ServiceId};
use parking_lot::Mutex;

use super::Target;
use crate::protocol::device_management::{self as dm, Controller, Profile, Service};
use crate::protocol::{CREDITS, MAX_TRANSFER_LEN};

/// What Linux's initiator allows, and so the most that can be promised.
const READ_DEPTH: u8 = 4;

#[derive(Default)]
struct Listing {
    listeners: Vec<(Endpoint, Arc<Target>)>,
    change_id: u16,
}

/// A process needs one.
#[derive(Default)]
pub struct Advertiser {
    listing: Arc<Mutex<Listing>>,
    /// `None` for a port whose failure has been logged.
    responders: HashMap<(String, u8), Option<Responder>>,
    /// As of when every port was last seen to.
    ports: PortsStamp,
}

impl Advertiser {
    /// Replaces what is advertised. A port on which MADs cannot be answered is logged, and tried
    /// again next time. Blocks briefly.
    pub fn publish(&mut self, mut listeners: Vec<(Endpoint, Arc<Target>)>) {
        listeners.retain(|(endpoint, _)| !matches!(endpoint, Endpoint::Shm(_)));
        listeners.sort_by_cached_key(|(_, target)| target.settings().name);
        let mut listing = self.listing.lock();
        *listing = Listing { listeners, change_id: listing.change_id.wrapping_add(1) };
        drop(listing);
        self.start_responders();
    }

    /// Starts to answer on the ports that have come since it was last called.
    pub fn follow_devices(&mut self) {
        let has_ended = |it: &Responder| !it.is_running();
        if self.ports != PortsStamp::now() || self.responders.values().flatten().any(has_ended) {
            self.start_responders();
        }
    }

    fn start_responders(&mut self) {
        self.ports = PortsStamp::now();
        self.responders.retain(|_, known| known.as_ref().is_none_or(Responder::is_running));
        if self.listing.lock().listeners.is_empty() {
            return;
        }
        for port in answering_ports() {
            let known = self.responders.get(&port);
            if known.is_some_and(Option::is_some) {
                continue;
            }
            let listing = self.listing.clone();
            let started = Responder::start(&port, dm::CLASS, move |request, arrival| {
                let listing = listing.lock();
                dm::answer(request, &listing.controllers(arrival), listing.change_id)
            });
            if let (Err(error), None) = (&started, known) {
                tracing::warn!(
                    "cannot answer MADs on {} port {}: {error}; hosts can log in, but \
                     `millrace discover` will not list this daemon",
                    port.0,
                    port.1
                );
            }
            self.responders.insert(port, started.ok());
        }
    }
}

/// The service ID of `endpoint`, if a host that asked at `arrival` can reach it there.
fn service_at(endpoint: &Endpoint, arrival: &Arrival) -> Option<ServiceId> {
    match endpoint {
        Endpoint::Ip(address) => {
            let listens = |asked: std::net::IpAddr| {
                asked == address.ip()
                    || address.ip().is_unspecified() && asked.is_ipv4() == address.is_ipv4()
            };
            let asked = arrival.gid.map(|gid| gid.to_canonical());
            asked.is_none_or(listens).then_some(ServiceId::Ip(address.port()))
        }
        Endpoint::InfiniBand { device, port } => ((device, *port)
            == (&arrival.device, arrival.port))
            .then_some(ServiceId::Native(Endpoint::IB_PORT_NUMBER)),
        Endpoint::Shm(_) => None,
    }
}

impl Listing {
    fn controllers(&self, arrival: &Arrival) -> Vec<Controller> {
        let mut controllers: Vec<Controller> = Vec::new();
        for (endpoint, target) in &self.listeners {
            let Some(id) = service_at(endpoint, arrival) else { continue };
            let settings = target.settings();
            let service = Service { id_ext: settings.guid, id: id.into() };
            match controllers.iter_mut().find(|known| known.profile.guid == settings.guid) {
                Some(known) if known.services.contains(&service) => {}
                Some(known) => known.services.push(service),
                None => controllers.push(Controller {
                    profile: Profile {
                        guid: settings.guid,
                        name: format!("Millrace {}", settings.name),
                        send_queue_depth: CREDITS,
                        rdma_read_depth: READ_DEPTH,
                        max_it_iu_size: settings.max_it_iu_size,
                        max_rdma_size: MAX_TRANSFER_LEN,
                        ..Profile::default()
                    },
                    services: vec![service],
                }),
            }
        }
        controllers
    }
}
