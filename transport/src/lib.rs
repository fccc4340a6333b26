//! A verbs-shaped fabric interface, with RDMA and shared memory behind it.
//!
//! A [`Listener`] yields [`Incoming`] connections and [`Route::resolve`] starts outgoing ones;
//! both work on any executor. Moved to a poller, they become a [`Connection`], which batches work
//! requests, keeps lent buffers until their completion, and tears itself down in a safe order.

mod address;
mod census;
mod connection;
mod establish;
mod fabric;
mod limits;
pub mod mad;
mod mkey_cache;
mod private_socket;
mod shm;
mod verbs;

pub use address::{
    Destination, Endpoint, Gid, LinkKind, LocalPort, Path, Peer, ServiceId, ib_service_id,
};
pub use census::{Census, census};
pub use connection::{Closed, Connection, Exposure, Message, SMALL_MESSAGE_LEN, Ticket, Traffic};
pub use establish::{DialError, Incoming, Listener, Redundancy, Route, WhenAbsent};
pub use fabric::{Access, RemoteSegment};
pub use limits::{DeviceFacts, Limits, MemoryModel, QueueShape};
pub use mkey_cache::{WindowStats, window_stats};
pub use private_socket::{SocketClaim, listen_privately};
#[cfg(feature = "fuzzing")]
pub use shm::fuzzing;
pub use verbs::{PortInfo, ports};
