//! Accepting and connecting through RDMA-CM, by IP address or natively on InfiniBand.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::{io, ptr};

use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;
use millrace_reactor::HOUSEKEEPING;
use rdma_sys::rdma_port_space::{RDMA_PS_IB, RDMA_PS_TCP};
use rdma_sys::*;

use super::checked;
use super::cm::{Event, Id};
use super::device::Driver;
use super::sockaddr::Sockaddr;
use crate::fabric::{Handshake, Queues};
use crate::{DialError, Gid, Limits, Redundancy, Route};

const OPTION_ACK_TIMEOUT: i32 = 3;
/// 4.096 µs × 2^14 is 67 ms: with the retries, a dead path is noticed in about half a second.
const ACK_TIMEOUT: u8 = 14;
/// 537 ms, for Soft-RoCE with no other path: busy CPUs alone can make its answers late, and it
/// fails a connection on which it repeats a window's binding.
const LENIENT_ACK_TIMEOUT: u8 = 17;
/// Not the largest value, seven, which Soft-RoCE takes to mean without end.
const RETRIES: u8 = 6;
/// Seven means without end; a stalled peer is dropped by the connection's own limit.
const RECEIVER_NOT_READY_RETRIES: u8 = 7;
const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// Reasons in an InfiniBand CM reject.
const REJECT_INVALID_SERVICE_ID: i32 = 8;
const REJECT_BY_CONSUMER: i32 = 28;

pub(crate) async fn route_to_ip(
    to: SocketAddr,
    from: Option<IpAddr>,
    redundancy: Redundancy,
) -> Result<Route, DialError> {
    let from = from.map(|from| Sockaddr::ip(SocketAddr::new(from, 0)));
    resolve(RDMA_PS_TCP, from, Sockaddr::ip(to), redundancy).await
}

pub(crate) async fn route_to_gid(
    gid: Gid,
    pkey: u16,
    service_id: u64,
    redundancy: Redundancy,
) -> Result<Route, DialError> {
    resolve(RDMA_PS_IB, None, Sockaddr::infiniband(gid, pkey, service_id), redundancy).await
}

async fn resolve(
    space: rdma_port_space::Type,
    mut from: Option<Sockaddr>,
    mut to: Sockaddr,
    redundancy: Redundancy,
) -> Result<Route, DialError> {
    let start = move || {
        let id = Id::new(space)?;
        let from = from.as_mut().map_or(ptr::null_mut(), Sockaddr::as_ptr);
        // SAFETY: the identifier is alive, and the addresses are as long as their family needs.
        checked(unsafe { rdma_resolve_addr(id.as_ptr(), from, to.as_ptr(), RESOLVE_TIMEOUT_MS) })
            .map_err(|error| no_route(error.raw_os_error().unwrap_or(0)))?;
        Ok::<_, DialError>(Arc::new(id))
    };
    let id = HOUSEKEEPING.run(start).await?;
    resolved(&id).await?;
    let job = id.clone();
    let find = move || {
        let timeout = match (job.device()?.driver, redundancy) {
            (Driver::SoftRoce, Redundancy::OnlyPath) => LENIENT_ACK_TIMEOUT,
            _ => ACK_TIMEOUT,
        };
        // Before the route is resolved, so that the peer is told it too.
        job.set_option(OPTION_ACK_TIMEOUT, timeout)?;
        // SAFETY: the identifier is alive.
        checked(unsafe { rdma_resolve_route(job.as_ptr(), RESOLVE_TIMEOUT_MS) })
    };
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
