//! Finding targets by device-management MAD. Everything here blocks.

use std::io;
use std::net::ToSocketAddrs;

use futures_lite::future::block_on;
use millrace_srp::protocol::add_target_line;
use millrace_srp::protocol::device_management::{self as dm, Controller, Profile, Service};
use millrace_transport::mad::{Client, walk_subnets};
use millrace_transport::{Destination, Endpoint, Route, ServiceId, ib_service_id};

use crate::{LunUrl, Place};

const DEFAULT_PKEY: u16 = 0xffff;

/// One way to log in to a controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discovered {
    pub profile: Profile,
    pub service: Service,
    pub destination: Destination,
}

impl Discovered {
    /// For Linux's initiator.
    pub fn add_target_line(&self) -> Option<String> {
        let Profile { guid, max_it_iu_size, .. } = self.profile;
        add_target_line(self.service.id_ext, guid, &self.destination, max_it_iu_size)
    }

    pub fn url(&self, lun: u16) -> LunUrl {
        let place = match self.destination {
            Destination::Ip { to, from } => {
                Place::Ip { host: to.ip().to_string(), port: Some(to.port()), source: from }
            }
            Destination::InfiniBand { gid, pkey, service_id } => Place::InfiniBand {
                gid,
                pkey: Some(pkey).filter(|pkey| *pkey != DEFAULT_PKEY),
                service_id: Some(service_id).filter(|id| *id != default_service_id()),
            },
            Destination::Shm(ref path) => Place::Shm(path.clone()),
        };
        let id_ext = Some(self.service.id_ext).filter(|id| *id != self.profile.guid);
        LunUrl { guid: Some(self.profile.guid), id_ext, ..LunUrl::new(place, lun) }
    }
}

fn default_service_id() -> u64 {
    ib_service_id(Endpoint::IB_PORT_NUMBER)
}

/// Where `place` is, with defaults for what it leaves out.
pub(crate) fn locate(place: &Place) -> io::Result<Destination> {
    Ok(match *place {
        Place::Ip { ref host, port, source } => {
            let found = (host.as_str(), port.unwrap_or(Place::DEFAULT_PORT)).to_socket_addrs();
            let suits =
                |to: &std::net::SocketAddr| source.is_none_or(|it| it.is_ipv4() == to.is_ipv4());
            let to = found.ok().and_then(|mut found| found.find(suits)).ok_or_else(|| {
                io::Error::other(format!("the host {host} has no usable address; check its name"))
            })?;
            Destination::Ip { to, from: source }
        }
        Place::InfiniBand { gid, pkey, service_id } => Destination::InfiniBand {
            gid,
            pkey: pkey.unwrap_or(DEFAULT_PKEY),
            service_id: service_id.unwrap_or_else(default_service_id),
        },
        Place::Shm(ref path) => Destination::Shm(path.clone()),
    })
}

/// Each service of `controllers` that can be reached in the way that `asked` was.
fn reachable(controllers: Vec<Controller>, asked: &Destination) -> Vec<Discovered> {
    let destination = |service: &Service| {
        let mut destination = asked.clone();
        match (&mut destination, ServiceId::from(service.id)) {
            (Destination::Ip { to, .. }, ServiceId::Ip(port)) => to.set_port(port),
            // Linux's target does not say which port it listens on.
            (Destination::Ip { .. }, ServiceId::Other(_)) => {}
            (
                Destination::InfiniBand { service_id, .. },
                ServiceId::Native(_) | ServiceId::Other(_),
            ) => {
                *service_id = service.id;
            }
            _ => return None,
        }
        Some(destination)
    };
    let ways = |Controller { profile, services }: Controller| {
        services.into_iter().filter_map(move |service| {
            Some(Discovered {
                profile: profile.clone(),
                service,
                destination: destination(&service)?,
            })
        })
    };
    controllers.into_iter().flat_map(ways).collect()
}

pub(crate) fn ask(client: &Client, asked: &Destination) -> io::Result<Vec<Discovered>> {
    Ok(reachable(dm::enumerate(|request| client.ask(request))?, asked))
}

/// The controllers at `place`; if it has a port, only those that may listen on it.
pub fn discover(place: &Place) -> io::Result<Vec<Discovered>> {
    let asked = locate(place)?;
    let client = match asked {
        Destination::InfiniBand { gid, .. } => Client::to_gid(gid, dm::CLASS),
        _ => {
            let route = block_on(Route::resolve(&asked)).map_err(io::Error::other)?;
            Client::along(&route.path, dm::CLASS)
        }
    };
    let mut found = ask(&client?, &asked)?;
    if matches!(place, Place::Ip { port: Some(_), .. }) {
        found.retain(|it| it.destination == asked);
    }
    Ok(found)
}

/// The controllers on every InfiniBand subnet that this machine has a port on.
pub fn discover_subnets() -> io::Result<Vec<Discovered>> {
    let mut found = Vec::new();
    for port in walk_subnets(dm::probe)? {
        let asked = Destination::InfiniBand { gid: port.gid, pkey: port.pkey, service_id: 0 };
        match ask(&port.client, &asked) {
            Ok(there) => found.extend(there),
            Err(error) => tracing::warn!("left out {}: {error}", port.gid),
        }
    }
    Ok(found)
}
