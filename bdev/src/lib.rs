//! Block devices behind one submit-and-complete interface.
//!
//! A [`Bdev`] is the shared description of a disk. Each poller that uses it opens a [`Channel`]
//! of its own, so that I/O takes no lock. Making and growing a disk can block.

mod delay;
mod faulty;
mod file;
mod interface;
mod metered;
mod null;
mod overdue;
mod ram;
mod rbd;
mod size;
mod vhost;

pub use self::vhost::{VhostDisk, VhostSettings};
pub use delay::{Delay, DelayDisk};
pub use faulty::{Fault, FaultyDisk};
pub use file::{FileBdev, FileSettings, OpenError, Problem, Store, StoreKind};
pub use interface::{
    Bdev, Channel, Exchange, Extent, Geometry, IoError, IoResult, Pending, Request, Stability,
};
pub use metered::MeteredDisk;
pub use null::NullBdev;
pub use overdue::DEFAULT_TIMEOUT;
pub use ram::RamBdev;
pub use rbd::{Lapse, RbdDisk, RbdSettings};
pub use size::{SizeError, whole_blocks};
