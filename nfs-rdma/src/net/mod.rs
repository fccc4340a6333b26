//! Connections: accepting them, and framing calls and replies on them.

mod chunks;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listener;
mod rdma;
#[cfg(test)]
mod rdma_tests;
mod records;
mod tcp;

use std::time::Duration;

pub use listener::{Listening, Socket};
pub use records::LAST_FRAGMENT;

/// Calls that one connection may have executing: as many as Linux asks for.
const MAX_IN_FLIGHT: usize = 128;
/// The bytes of long calls that one connection may have copied to the heap.
const HEAP_QUOTA: usize = 4 << 20;
/// How long a closing connection waits for its last replies to go out.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
