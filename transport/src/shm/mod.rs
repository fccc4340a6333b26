//! The shared-memory fabric, between two processes on one machine.
//!
//! Messages cross in two rings, and are copied out before anyone reads them. The connecting side
//! passes its pools over a Unix socket, and the listening side copies to and from them in place of
//! RDMA; its own memory is never passed. The socket also carries wake-ups, and its closing is the
//! end of the connection. While both sides are busy, an I/O takes no system call.

mod control;
mod copy;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handshake;
mod listener;
mod queue_pair;
mod ring;

pub(crate) use handshake::route_to;
pub(crate) use listener::Listener;
