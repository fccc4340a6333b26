//! Setting a connection up, and passing the connecting side's pools across.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_lite::future::BoxedLocal;
use millrace_reactor::{DomainId, MemoryKey, Region};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::control::{self, Packet};
use super::queue_pair::Pair;
use super::ring::{self, Direction};
use crate::fabric::{Handshake, Queues};
use crate::mkey_cache::{Domain, LocalKeys, MkeyCache};
use crate::{
    DeviceFacts, DialError, Gid, Incoming, Limits, LinkKind, LocalPort, MemoryModel, Path, Peer,
    Route,
};

const RECEIPT_LIMIT: Duration = Duration::from_secs(5);

const FACTS: DeviceFacts = DeviceFacts {
    max_work_requests: ring::MAX_MESSAGES,
    max_completions: usize::MAX,
    max_reads_issued: u8::MAX,
    max_reads_served: u8::MAX,
    has_windows: false,
};

struct Meeting {
    socket: Arc<OwnedFd>,
    rings: Arc<Region>,
    inbound: Direction,
}

fn path(socket: &OwnedFd, limits: Limits) -> io::Result<Path> {
    // A peer in another PID namespace has no number here, which the call reports as an error.
    let (pid, uid) = sockopt::socket_peercred(socket)
        .map_or((0, u32::MAX), |peer| (peer.pid.as_raw_nonzero().get(), peer.uid.as_raw()));
    let link = LinkKind::SharedMemory;
    Ok(Path {
        peer: Peer::Local { pid, uid },
        port: LocalPort { device: "shm".into(), number: 1, link, guid: 0, numa_node: None },
        local_gid: Gid::UNSPECIFIED,
        limits: Limits { max_message_len: ring::MAX_MESSAGE_LEN, ..limits },
    })
}

pub(super) fn incoming(socket: OwnedFd, first: Packet<OwnedFd>) -> io::Result<Incoming> {
    let Packet::Hello { rings, private_data } = first else { return Err(control::out_of_turn()) };
    let rings = Arc::new(Region::from_peer(rings.as_fd(), ring::REGION_LEN)?);
    if rings.len() != ring::REGION_LEN {
        return Err(control::out_of_turn());
    }
    let path = path(&socket, Limits::listening(&FACTS, LinkKind::SharedMemory, u8::MAX))?;
    let meeting = Meeting { socket: Arc::new(socket), rings, inbound: Direction::ToListener };
    Ok(Incoming { path, private_data, handshake: Arc::new(meeting) })
}

pub(crate) fn route_to(socket_path: &std::path::Path) -> Result<Route, DialError> {
    let socket = control::socket()?;
    net::connect(&socket, &crate::private_socket::address(socket_path)?).map_err(|error| {
        match error {
            Errno::NOENT | Errno::CONNREFUSED => DialError::NobodyListens,
            Errno::AGAIN => DialError::Unreachable,
            Errno::ACCESS => io::Error::other("permission denied; run as the target's user").into(),
            Errno::PROTOTYPE => io::Error::other("this socket is not an shm: listener").into(),
            error => io::Error::from(error).into(),
        }
    })?;
    let path = path(&socket, Limits::connecting(&FACTS))?;
    let rings = Arc::new(Region::shareable(ring::REGION_LEN)?);
    let meeting = Meeting { socket: Arc::new(socket), rings, inbound: Direction::ToConnector };
    Ok(Route { path, handshake: Arc::new(meeting) })
}

impl Meeting {
    fn queues(&self, limits: &Limits, receives: usize) -> io::Result<Queues> {
        let cache = match self.inbound {
            Direction::ToListener => MkeyCache::keyless(),
            Direction::ToConnector => {
                let socket = Arc::downgrade(&self.socket);
                let pools = Pools { socket, id: DomainId::unique(), last_key: AtomicU32::new(0) };
                MkeyCache::get(Arc::new(pools), limits.memory, LocalKeys::Unneeded)
            }
        }?;
        let queue_pair = Pair::new(self.socket.clone(), &self.rings, self.inbound, receives);
        Ok(Queues { queue_pair, cache })
    }
}

impl Handshake for Meeting {
    fn open(self: Arc<Self>, limits: Limits, receives: usize) -> BoxedLocal<io::Result<Queues>> {
        Box::pin(async move { self.queues(&limits, receives) })
    }

    fn accept(&self, _: &Limits, private_data: &[u8]) -> io::Result<()> {
        control::send(&self.socket, &Packet::Accept(private_data.to_vec()))
    }

    fn reject(&self, private_data: &[u8]) {
        drop(control::send(&self.socket, &Packet::Reject(private_data.to_vec())));
    }

    fn connect(
        self: Arc<Self>,
        _: Limits,
        private_data: Vec<u8>,
    ) -> BoxedLocal<Result<Vec<u8>, DialError>> {
        Box::pin(async move {
            let rings = self.rings.memfd().expect("this side made the rings");
            control::send(&self.socket, &Packet::Hello { rings, private_data })?;
            match control::next(&self.socket).await? {
                Packet::Accept(reply) => Ok(reply),
                Packet::Reject(reply) => Err(DialError::Rejected(reply)),
                _ => Err(control::out_of_turn().into()),
            }
        })
    }
}

/// The connecting side's domain: registering a pool has the listening side map it.
struct Pools {
    socket: Weak<OwnedFd>,
    id: DomainId,
    last_key: AtomicU32,
}

struct Mapping {
    socket: Weak<OwnedFd>,
    key: u32,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        drop(self.socket.upgrade().map(|it| control::send(it, &Packet::Unmap { key: self.key })));
    }
}

impl Pools {
    /// Whether the peer has mapped the pool.
    fn offer(&self, region: &Region, key: u32) -> io::Result<()> {
        let socket = self.socket.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        let pool = region.memfd().ok_or(io::ErrorKind::Unsupported)?;
        let (mut ours, theirs) = UnixStream::pair()?;
        let address = region.as_ptr() as u64;
        control::send(socket, &Packet::Map { key, address, pool, receipt: theirs.as_fd() })?;
        drop(theirs);
        ours.set_read_timeout(Some(RECEIPT_LIMIT))?;
        ours.read_exact(&mut [0])
    }
}

impl Domain for Pools {
    fn id(&self) -> DomainId {
        self.id
    }

    fn region(&self, len: usize) -> io::Result<Region> {
        Region::shareable(len)
    }

    fn register(&self, region: &Region, _: MemoryModel) -> io::Result<MemoryKey> {
        region.attach(self.id, || {
            let key = self.last_key.fetch_add(1, Relaxed) + 1;
            let mapping = Mapping { socket: self.socket.clone(), key };
            // If the peer is gone or stuck, the memory still serves its user, by way of a copy.
            let remote = self.offer(region, key).ok().map(|()| key);
            Ok((MemoryKey { local: 0, remote, handle: 0 }, Box::new(mapping)))
        })
    }
}
