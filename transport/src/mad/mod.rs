//! Management datagrams: asking a remote port, walking an InfiniBand subnet, and answering.
//!
//! Everything here blocks, so none of it runs on a poller.

mod responder;
mod subnet;
mod umad;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use responder::{Arrival, PortsStamp, Responder, answering_ports};
#[cfg(feature = "fuzzing")]
pub use subnet::records as path_records;
pub use subnet::{SubnetPort, walk_subnets};

use crate::verbs::DatagramPair;
use crate::{Gid, LinkKind, Path, Peer};

pub const MAD_LEN: usize = 256;
pub(crate) const GENERAL_QKEY: u32 = 0x8001_0000;
pub(crate) const TRY_LIMIT: Duration = Duration::from_millis(150);
pub(crate) const TRIES: u8 = 3;

const RESPONSE: u8 = 0x80;

/// One datagram, with the header that all classes share.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct Mad(pub [u8; MAD_LEN]);

impl Mad {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;

    /// With a transaction ID of its own.
    pub fn request(class: u8, version: u8, method: u8, attribute: u16, modifier: u32) -> Self {
        static TRANSACTION: AtomicU32 = AtomicU32::new(1);
        let mut mad = Self([0; MAD_LEN]);
        mad.put(0, &[1, class, version, method]);
        mad.put(12, &TRANSACTION.fetch_add(1, Relaxed).to_be_bytes());
        mad.put(16, &attribute.to_be_bytes());
        mad.put(20, &modifier.to_be_bytes());
        mad
    }

    /// An empty answer to this Get or Set.
    pub fn response(&self, status: u16) -> Self {
        let mut mad = Self([0; MAD_LEN]);
        mad.put(0, &self.0[..24]);
        mad.0[3] = Self::GET | RESPONSE;
        mad.put(4, &status.to_be_bytes());
        mad
    }

    pub fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn field<const LEN: usize>(&self, offset: usize) -> [u8; LEN] {
        *self.0[offset..].first_chunk().expect("a field within the datagram")
    }

    pub fn method(&self) -> u8 {
        self.0[3]
    }

    pub fn status(&self) -> u16 {
        u16::from_be_bytes(self.field(4))
    }

    pub fn attribute(&self) -> u16 {
        u16::from_be_bytes(self.field(16))
    }

    pub fn modifier(&self) -> u32 {
        u32::from_be_bytes(self.field(20))
    }

    /// The kernel takes the upper half of the ID for itself.
    fn transaction(&self) -> [u8; 4] {
        self.field(12)
    }

    pub(crate) fn answers(&self, request: &Self) -> bool {
        self.method() & RESPONSE != 0
            && (self.0[1], self.transaction()) == (request.0[1], request.transaction())
    }

    /// The first datagram's worth of `bytes`.
    fn from_start(bytes: &[u8]) -> Self {
        let mut mad = Self([0; MAD_LEN]);
        mad.put(0, &bytes[..bytes.len().min(MAD_LEN)]);
        mad
    }
}

pub(crate) fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "its port answers no management datagram")
}

/// The way to one remote port's management agents.
pub struct Client(Way);

enum Way {
    InfiniBand(Arc<umad::Agent>, umad::Address),
    /// The kernel drops answers to its own queries over IPv4, so RoCE has a queue pair of ours.
    Roce(DatagramPair),
}

impl Client {
    /// To the far end of `path`. The error says why that cannot be asked.
    pub fn along(path: &Path, class: u8) -> io::Result<Self> {
        match (path.port.link, path.peer) {
            (LinkKind::Roce, Peer::Rdma { gid: Some(gid), .. }) => {
                DatagramPair::open(&path.port, path.local_gid, gid).map(|it| Self(Way::Roce(it)))
            }
            (LinkKind::InfiniBand, Peer::Rdma { gid: Some(gid), .. }) => Self::to_gid(gid, class),
            _ => Err(io::Error::new(io::ErrorKind::Unsupported, "this fabric has no MADs")),
        }
    }

    /// To a port on one of this machine's InfiniBand subnets.
    pub fn to_gid(gid: Gid, class: u8) -> io::Result<Self> {
        subnet::find(gid, class).map(|port| port.client)
    }

    /// Any status counts as an answer.
    pub fn ask(&self, request: &Mad) -> io::Result<Mad> {
        match &self.0 {
            Way::InfiniBand(agent, to) => agent.ask(*to, request).map(|it| Mad::from_start(&it)),
            Way::Roce(pair) => pair.ask(request),
        }
    }
}
