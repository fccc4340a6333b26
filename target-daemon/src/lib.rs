//! The control plane: turns a configuration into running pollers, and keeps them matching it.
//!
//! A start and a live change are the same step, `Daemon::apply`. Each part first prepares a plan,
//! which may fail and which hosts cannot see; dropping a plan undoes it. Only when all plans are
//! ready are they committed, which cannot fail.

#![forbid(unsafe_code)]

mod admission;
mod counters;
mod daemon;
mod disks;
pub mod doctor;
mod durable;
mod fingerprint;
mod host_devices;
mod identities;
mod logging;
mod memlock;
mod meters;
mod port_groups;
mod portals;

mod prometheus;
mod rpc;
mod serve;
mod state_dir;
mod status;
mod targets;
mod unit_records;

pub use disks::parse_urls;
#[cfg(feature = "fuzzing")]
pub use rpc::fuzzing;
pub use serve::{ServeError, serve};
