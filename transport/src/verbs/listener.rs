//! Listening through RDMA-CM, on a device that may go and come.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_reactor::{unblock, warn_limited};
use parking_lot::Mutex;
use rdma_sys::rdma_port_space::{RDMA_PS_IB, RDMA_PS_TCP};
use rdma_sys::*;

use super::checked;
use super::cm::{BACKLOG, Event, Id};
use super::device::Device;
use super::sockaddr::Sockaddr;
use crate::{Endpoint, Incoming, Limits, LinkKind, WhenAbsent, ib_service_id};

const OPTION_ONLY_THIS_FAMILY: i32 = 2;
const DEFAULT_PKEY: u16 = 0xffff;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Listener {
    endpoint: Endpoint,
    /// `None` while the device is away.
    id: Mutex<Option<Arc<Id>>>,
}

impl Listener {
    pub fn bind(endpoint: &Endpoint, when_absent: WhenAbsent) -> io::Result<Self> {
        let id = match listen(endpoint) {
            Ok(id) => Some(Arc::new(id)),
            Err(why)
                if why.kind() == io::ErrorKind::NotFound && when_absent == WhenAbsent::Wait =>
            {
                tracing::warn!("waiting for a device to listen on {endpoint}: {why}");
                None
            }
            Err(error) => return Err(error),
        };
        Ok(Self { endpoint: endpoint.clone(), id: Mutex::new(id) })
    }

    pub async fn next(&self) -> Incoming {
        loop {
            let known = self.id.lock().clone();
            let listening = match known {
                Some(id) => id,
                None => self.bind_again().await,
            };
            match listening.next_event().await {
                Event::Request { id, private_data, peer_serves } => {
                    let limits =
                        |device: &Device, link| Limits::listening(&device.facts, link, peer_serves);
                    match id.path(limits) {
                        Ok(path) => {
                            return Incoming { path, private_data, handshake: Arc::new(id) };
                        }
                        Err(error) => warn_limited!("refused a connection: {error}"),
                    }
                }
                Event::Ended(why) => {
                    tracing::warn!("waiting for a device to listen on {}: {why}", self.endpoint);
                    self.id.lock().take();
                }
                _ => {}
            }
        }
    }

    async fn bind_again(&self) -> Arc<Id> {
        loop {
            // A listener works on any executor, so it has no timer.
            unblock(|| std::thread::sleep(RETRY_PAUSE)).await;
            match listen(&self.endpoint) {
                Ok(id) => {
                    tracing::info!("listening on {} now", self.endpoint);
                    return self.id.lock().insert(Arc::new(id)).clone();
                }
                Err(absent) if absent.kind() == io::ErrorKind::NotFound => {}
                Err(error) => warn_limited!("cannot listen on {}: {error}", self.endpoint),
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.id.get_mut().take().and_then(Arc::into_inner).into_iter().for_each(Id::destroy_now);
    }
}

/// The error's kind is `NotFound` if there is no such device.
fn listen(endpoint: &Endpoint) -> io::Result<Id> {
    let (id, mut address) = match endpoint {
        Endpoint::Ip(address) => for_ip(*address)?,
        Endpoint::InfiniBand { device, port } => for_infiniband(device, *port)?,
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    // SAFETY: the identifier is alive, and the address is as long as its family needs.
    checked(unsafe { rdma_bind_addr(id.as_ptr(), address.as_ptr()) })
        // SAFETY: the identifier is alive.
        .and_then(|()| checked(unsafe { rdma_listen(id.as_ptr(), BACKLOG.into()) }))
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENOENT) => io::Error::new(
                io::ErrorKind::NotFound,
                "no RDMA device has this address; compare `rdma link` with `ip address`",
            ),
            Some(libc::EADDRINUSE) => io::Error::new(
                error.kind(),
                "the port is in use; `rdma resource show cm_id` says by whom",
            ),
            _ => error,
        })?;
    // The kernel itself moves a wildcard from device to device.
    if id.has_device() {
        id.device()?;
    }
    Ok(id)
}

fn for_ip(address: SocketAddr) -> io::Result<(Id, Sockaddr)> {
    let id = Id::new(RDMA_PS_TCP)?;
    if address.is_ipv6() {
        id.set_option(OPTION_ONLY_THIS_FAMILY, 1)?;
    }
    Ok((id, Sockaddr::ip(address)))
}

fn for_infiniband(device: &str, port: u8) -> io::Result<(Id, Sockaddr)> {
    let device = Device::named(device)?;
    if device.port(port)?.link != LinkKind::InfiniBand {
        let why = "the port is not InfiniBand; listen on its IP address and a port instead";
        return Err(io::Error::new(io::ErrorKind::Unsupported, why));
    }
    let gid = device.gid(port, 0).ok_or_else(|| io::Error::other("the port has no GID"))?;
    let service_id = ib_service_id(Endpoint::IB_PORT_NUMBER);
    Ok((Id::new(RDMA_PS_IB)?, Sockaddr::infiniband(gid, DEFAULT_PKEY, service_id)))
}
