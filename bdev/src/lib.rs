//! Block devices behind one submit-and-complete interface.
//!
//! A [`Bdev`] is the shared description of a disk. Each poller that uses it opens a [`Channel`]
//! of its own, so that I/O takes no lock.

mod interface;

pub use interface::{Bdev, Channel, Geometry, IoError, IoResult, Pending, Request, Stability};
