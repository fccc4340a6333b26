//! Listening, accepting and connecting, on any fabric.

use std::io;
use std::sync::Arc;

use millrace_reactor::HOUSEKEEPING;

use crate::fabric::Handshake;
use crate::{Connection, Destination, Endpoint, LinkKind, Path, QueueShape, shm, verbs};

/// Accepts connections until dropped. Works on any executor.
pub struct Listener {
    endpoint: Endpoint,
    socket: Socket,
}

enum Socket {
    Verbs(verbs::Listener),
    Shm(shm::Listener),
}

/// What to do about something that is not there yet, such as the device with a listener's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenAbsent {
    Refuse,
    Wait,
}

impl Listener {
    /// The error names the endpoint, the cause and the mend.
    pub fn bind(endpoint: &Endpoint) -> io::Result<Self> {
        Self::bind_or(endpoint, WhenAbsent::Refuse)
    }

    pub fn bind_or(endpoint: &Endpoint, when_absent: WhenAbsent) -> io::Result<Self> {
        let socket = match endpoint {
            Endpoint::Ip(_) | Endpoint::InfiniBand { .. } => {
                verbs::Listener::bind(endpoint, when_absent).map(Socket::Verbs)
            }
            Endpoint::Shm(path) => shm::Listener::bind(path).map(Socket::Shm),
        };
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot listen on {endpoint}: {error}"))
        };
        Ok(Self { endpoint: endpoint.clone(), socket: socket.map_err(explain)? })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// An error is final. A device that is removed is none: it is waited for.
    pub async fn next(&self) -> io::Result<Incoming> {
        match &self.socket {
            Socket::Verbs(listener) => Ok(listener.next().await),
            Socket::Shm(listener) => listener.next().await,
        }
    }
}

/// A peer that asks to connect. Dropping it refuses the peer.
pub struct Incoming {
    pub path: Path,
    /// As it arrived, which may be padded with zeroes.
    pub private_data: Vec<u8>,
    pub(crate) handshake: Arc<dyn Handshake>,
}

impl Incoming {
    pub fn reject(self, private_data: &[u8]) {
        self.handshake.reject(private_data);
    }

    /// Makes the queues on the calling poller and posts the receives. The peer can still be
    /// rejected afterwards; nothing may be sent until it is accepted.
    pub async fn prepare(&self, shape: QueueShape) -> io::Result<Connection> {
        Connection::open(self.handshake.clone(), self.path.clone(), shape).await
    }

    /// `connection` is the one from [`Self::prepare`].
    pub async fn accept(self, connection: &Connection, private_data: &[u8]) -> io::Result<()> {
        if self.path.port.link == LinkKind::Iwarp {
            connection.let_peer_send_first();
        }
        let (handshake, limits, reply) = (self.handshake, self.path.limits, private_data.to_vec());
        HOUSEKEEPING.run(move || handshake.accept(&limits, &reply)).await?;
        connection.establish();
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The peer's protocol refused, with this private data.
    #[error("the connection was rejected")]
    Rejected(Vec<u8>),
    #[error("nothing listens there; check the port, and that the target is running")]
    NobodyListens,
    #[error("no answer; check the address, and that the link is up")]
    Unreachable,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether traffic has anywhere else to go if a route falls silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redundancy {
    OnlyPath,
    OneOfSeveral,
}

/// The way to a destination. Works on any executor; one route makes one connection.
pub struct Route {
    pub path: Path,
    pub(crate) handshake: Arc<dyn Handshake>,
}

impl Route {
    pub async fn resolve(destination: &Destination) -> Result<Self, DialError> {
        Self::resolve_as(Redundancy::OnlyPath, destination).await
    }

    pub async fn resolve_as(
        redundancy: Redundancy,
        destination: &Destination,
    ) -> Result<Self, DialError> {
        match destination {
            Destination::Ip { to, from } => verbs::route_to_ip(*to, *from, redundancy).await,
            Destination::InfiniBand { gid, pkey, service_id } => {
                verbs::route_to_gid(*gid, *pkey, *service_id, redundancy).await
            }
            Destination::Shm(path) => shm::route_to(path),
        }
    }

    /// Connects from the calling poller, and gives the private data of the acceptance. It waits
    /// as long as the fabric does, so give it a timeout.
    pub async fn connect(
        self,
        shape: QueueShape,
        private_data: &[u8],
    ) -> Result<(Connection, Vec<u8>), DialError> {
        let limits = self.path.limits;
        let connection = Connection::open(self.handshake.clone(), self.path, shape).await?;
        let reply = self.handshake.connect(limits, private_data.to_vec()).await?;
        connection.establish();
        Ok((connection, reply))
    }
}
