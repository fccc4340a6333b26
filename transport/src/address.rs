//! Where connections start and end.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use crate::Limits;

/// A GID is written, and on RoCE is, an IPv6 address.
pub type Gid = Ipv6Addr;

/// What an InfiniBand service ID stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceId {
    /// An RDMA-CM listener on an IP address, with its port.
    Ip(u16),
    /// A native listener in user space, which the kernel confines to this range (`RDMA_PS_IB`).
    Native(u16),
    /// Such as the GUID that Linux's target uses.
    Other(u64),
}

const IP_SERVICES: u64 = 0x0106_0000;
const NATIVE_SERVICES: u64 = 0x013f_0000;

impl From<u64> for ServiceId {
    fn from(id: u64) -> Self {
        let port_in = |range: u64| u16::try_from(id ^ range).ok();
        let known =
            port_in(IP_SERVICES).map(Self::Ip).or(port_in(NATIVE_SERVICES).map(Self::Native));
        known.unwrap_or(Self::Other(id))
    }
}

impl From<ServiceId> for u64 {
    fn from(id: ServiceId) -> Self {
        match id {
            ServiceId::Ip(port) => IP_SERVICES | Self::from(port),
            ServiceId::Native(port) => ib_service_id(port),
            ServiceId::Other(id) => id,
        }
    }
}

/// The native service ID that stands for a port number.
pub fn ib_service_id(port: u16) -> u64 {
    NATIVE_SERVICES | u64::from(port)
}

/// Something to listen on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    /// RDMA-CM, over RoCE, iWARP or IPoIB.
    Ip(SocketAddr),
    /// Native InfiniBand, under the service ID of [`Endpoint::IB_PORT_NUMBER`].
    InfiniBand { device: String, port: u8 },
    /// Shared memory, reached through a Unix socket.
    Shm(PathBuf),
}

impl Endpoint {
    pub const IB_PORT_NUMBER: u16 = 5555;
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(out),
            Self::InfiniBand { device, port } => write!(out, "ib:{device}/{port}"),
            Self::Shm(path) => write!(out, "shm:{}", path.display()),
        }
    }
}

/// Something to connect to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Ip { to: SocketAddr, from: Option<IpAddr> },
    InfiniBand { gid: Gid, pkey: u16, service_id: u64 },
    Shm(PathBuf),
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip { to, .. } => to.fmt(out),
            Self::InfiniBand { gid, .. } => write!(out, "[{gid}]"),
            Self::Shm(path) => write!(out, "shm:{}", path.display()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// On RoCE `address` is the path's GID, where the packets really go, whatever the peer claims.
    /// Native InfiniBand has no address, and iWARP no GID.
    Rdma { gid: Option<Gid>, address: Option<IpAddr> },
    /// A process on this machine, which could open the socket.
    Local { pid: i32, uid: u32 },
}

impl fmt::Display for Peer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rdma { address: Some(address), .. } => address.fmt(out),
            Self::Rdma { gid, .. } => write!(out, "GID {}", gid.unwrap_or(Gid::UNSPECIFIED)),
            Self::Local { pid, uid } => write!(out, "process {pid} of user {uid}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkKind {
    InfiniBand,
    Roce,
    Iwarp,
    SharedMemory,
}

/// The device port on this machine that a connection uses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LocalPort {
    pub device: String,
    pub number: u8,
    pub link: LinkKind,
    /// The low half of the port's first GID.
    pub guid: u64,
    pub numa_node: Option<u32>,
}

/// All that is known of a connection before it is made.
#[derive(Clone, Debug)]
pub struct Path {
    pub peer: Peer,
    pub port: LocalPort,
    /// This end's GID on the path; unspecified where the link has none.
    pub local_gid: Gid,
    pub limits: Limits,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn service_ids_carry_a_port_and_guids_do_not() {
        assert_eq!(ib_service_id(5555), 0x0000_0000_013f_15b3);
        assert_eq!(u64::from(ServiceId::Ip(5555)), 0x0000_0000_0106_15b3);
        for id in
            [ServiceId::Ip(1), ServiceId::Native(5555), ServiceId::Other(0x0002_c903_013f_15b3)]
        {
            assert_eq!(ServiceId::from(u64::from(id)), id);
        }
    }
}
