//! Counts the I/O of a disk, an export or a host, and holds it to limits.
//!
//! A [`Meter`] is shared. Each poller opens a [`Gauge`] on it, whose counters only that poller
//! writes, so the control plane reads them without a message and the poller takes no lock.

#![forbid(unsafe_code)]

mod gauge;
mod histogram;
mod reading;
mod throttle;

pub use gauge::{Gauge, Meter, Operation};
pub use histogram::Histogram;
pub use reading::{Kind, Reading, Totals, Wait};
pub use throttle::{Rates, Throttle};
