//! Listening and connecting through RDMA-CM, by IP address or natively on InfiniBand.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::{io, ptr};

use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;
use millrace_reactor::{HOUSEKEEPING, warn_limited};
use rdma_sys::rdma_port_space::{RDMA_PS_IB, RDMA_PS_TCP};
use rdma_sys::*;

use super::checked;
use super::cm::{BACKLOG, Event, Id};
use super::device::Device;
use super::sockaddr::Sockaddr;
use crate::fabric::{Handshake, Queues};
use crate::{DialError, Endpoint, Gid, Incoming, Limits, LinkKind, Route, ib_service_id};

const OPTION_ONLY_THIS_FAMILY: i32 = 2;
const OPTION_ACK_TIMEOUT: i32 = 3;
/// 4.096 µs × 2^14 is 67 ms: with the retries, a dead path is noticed in about half a second.
const ACK_TIMEOUT: u8 = 14;
/// Not the largest value, seven, which Soft-RoCE takes to mean without end.
const RETRIES: u8 = 6;
/// Seven means without end; a stalled peer is dropped by the connection's own limit.
const RECEIVER_NOT_READY_RETRIES: u8 = 7;
const RESOLVE_TIMEOUT_MS: i32 = 2000;
const DEFAULT_PKEY: u16 = 0xffff;
/// Reasons in an InfiniBand CM reject.
const REJECT_INVALID_SERVICE_ID: i32 = 8;
const REJECT_BY_CONSUMER: i32 = 28;

/// `None` only while being dropped.
pub(crate) struct Listener(Option<Id>);

impl Listener {
    pub fn on_ip(address: SocketAddr) -> io::Result<Self> {
        let id = Id::new(RDMA_PS_TCP)?;
        if address.is_ipv6() {
            id.set_option(OPTION_ONLY_THIS_FAMILY, 1)?;
        }
        Self::listen(id, Sockaddr::ip(address))
    }

    pub fn on_infiniband(device: &str, port: u8) -> io::Result<Self> {
        let device = Device::named(device)?;
        if device.port(port)?.link != LinkKind::InfiniBand {
            let why = "the port is not InfiniBand; listen on its IP address and a port instead";
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        let gid = device.gid(port, 0).ok_or_else(|| io::Error::other("the port has no GID"))?;
        let service_id = ib_service_id(Endpoint::IB_PORT_NUMBER);
        Self::listen(Id::new(RDMA_PS_IB)?, Sockaddr::infiniband(gid, DEFAULT_PKEY, service_id))
    }

    fn listen(id: Id, mut address: Sockaddr) -> io::Result<Self> {
        // SAFETY: the identifier is alive, and the address is as long as its family needs.
        checked(unsafe { rdma_bind_addr(id.as_ptr(), address.as_ptr()) })
            // SAFETY: the identifier is alive.
            .and_then(|()| checked(unsafe { rdma_listen(id.as_ptr(), BACKLOG.into()) }))
            .map_err(|error| {
                let why = match error.raw_os_error() {
                    Some(libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENOENT) => {
                        "no RDMA device has this address; compare `rdma link` with `ip address`"
                    }
                    Some(libc::EADDRINUSE) => {
                        "the port is in use; `rdma resource show cm_id` says by whom"
                    }
                    _ => return error,
                };
                io::Error::new(error.kind(), why)
            })?;
        Ok(Self(Some(id)))
    }

    pub async fn next(&self) -> io::Result<Incoming> {
        let listening = self.0.as_ref().expect("present until dropped");
        loop {
            match listening.next_event().await {
                Event::Request { id, private_data, peer_serves } => {
                    let limits =
                        |device: &Device, link| Limits::listening(&device.facts, link, peer_serves);
                    match id.path(limits) {
                        Ok(path) => {
                            return Ok(Incoming { path, private_data, handshake: Arc::new(id) });
                        }
                        Err(error) => warn_limited!("refused a connection: {error}"),
                    }
                }
                Event::Ended(why) => return Err(io::Error::other(why)),
                _ => {}
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Id::destroy_now);
    }
}

pub(crate) async fn route_to_ip(to: SocketAddr, from: Option<IpAddr>) -> Result<Route, DialError> {
    let from = from.map(|from| Sockaddr::ip(SocketAddr::new(from, 0)));
    resolve(RDMA_PS_TCP, from, Sockaddr::ip(to)).await
}

pub(crate) async fn route_to_gid(gid: Gid, pkey: u16, service_id: u64) -> Result<Route, DialError> {
    resolve(RDMA_PS_IB, None, Sockaddr::infiniband(gid, pkey, service_id)).await
}

async fn resolve(
    space: rdma_port_space::Type,
    mut from: Option<Sockaddr>,
    mut to: Sockaddr,
) -> Result<Route, DialError> {
    let start = move || {
        let id = Id::new(space)?;
        id.set_option(OPTION_ACK_TIMEOUT, ACK_TIMEOUT)?;
        let from = from.as_mut().map_or(ptr::null_mut(), Sockaddr::as_ptr);
        // SAFETY: the identifier is alive, and the addresses are as long as their family needs.
        checked(unsafe { rdma_resolve_addr(id.as_ptr(), from, to.as_ptr(), RESOLVE_TIMEOUT_MS) })
            .map_err(|error| no_route(error.raw_os_error().unwrap_or(0)))?;
        Ok::<_, DialError>(Arc::new(id))
    };
    let id = HOUSEKEEPING.run(start).await?;
    resolved(&id).await?;
    let job = id.clone();
    // SAFETY: the identifier is alive.
    let find = move || checked(unsafe { rdma_resolve_route(job.as_ptr(), RESOLVE_TIMEOUT_MS) });
    HOUSEKEEPING.run(find).await?;
    resolved(&id).await?;
    let job = id.clone();
    let path = HOUSEKEEPING.run(move || job.path(|device, _| Limits::connecting(&device.facts)));
    Ok(Route { path: path.await?, handshake: id })
}

fn no_route(errno: i32) -> DialError {
    match errno {
        libc::ETIMEDOUT | libc::EHOSTUNREACH => DialError::Unreachable,
        _ => io::Error::other("no RDMA device leads there; compare `rdma link` with `ip route`")
            .into(),
    }
}

async fn resolved(id: &Id) -> Result<(), DialError> {
    match id.next_event().await {
        Event::Resolved => Ok(()),
        Event::Unreachable { status } => Err(no_route(-status)),
        _ => Err(DialError::Unreachable),
    }
}

fn parameters(limits: &Limits, private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len().try_into().expect("private data is short"),
        responder_resources: limits.reads_served,
        initiator_depth: limits.reads_issued,
        flow_control: 1,
        retry_count: RETRIES,
        rnr_retry_count: RECEIVER_NOT_READY_RETRIES,
        srq: 0,
        qp_num: 0,
    }
}

impl Handshake for Id {
    fn open(self: Arc<Self>, limits: Limits, receives: usize) -> BoxedLocal<io::Result<Queues>> {
        super::queue_pair::open(self, limits, receives).boxed_local()
    }

    fn accept(&self, limits: &Limits, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: the identifier is alive, and the parameters outlive the call.
        checked(unsafe { rdma_accept(self.as_ptr(), &mut parameters(limits, private_data)) })
    }

    fn reject(&self, private_data: &[u8]) {
        let len = private_data.len().try_into().expect("private data is short");
        // SAFETY: the identifier is alive. On failure the peer has already gone.
        unsafe { rdma_reject(self.as_ptr(), private_data.as_ptr().cast(), len) };
    }

    fn connect(
        self: Arc<Self>,
        limits: Limits,
        private_data: Vec<u8>,
    ) -> BoxedLocal<Result<Vec<u8>, DialError>> {
        let id = self.clone();
        let start = move || {
            // SAFETY: the identifier is alive, and the parameters outlive the call.
            checked(unsafe { rdma_connect(id.as_ptr(), &mut parameters(&limits, &private_data)) })
        };
        Box::pin(async move {
            HOUSEKEEPING.run(start).await.map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => DialError::NobodyListens,
                _ => error.into(),
            })?;
            Err(match self.next_event().await {
                Event::Established(reply) => return Ok(reply),
                // iWARP gives an error number in place of a reason.
                Event::Rejected { status: REJECT_BY_CONSUMER | ..0, private_data }
                    if !private_data.is_empty() =>
                {
                    DialError::Rejected(private_data)
                }
                Event::Rejected { status: REJECT_INVALID_SERVICE_ID | ..0, .. } => {
                    DialError::NobodyListens
                }
                Event::Rejected { status, .. } => {
                    io::Error::other(format!("its RDMA-CM refused, with reason {status}")).into()
                }
                Event::Ended(why) => io::Error::other(why).into(),
                _ => DialError::Unreachable,
            })
        })
    }
}
