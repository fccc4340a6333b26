//! The SRP initiator, host block devices and the load generator.
//!
//! [`RemoteDisk`] makes a remote LUN a [`millrace_bdev::Bdev`], over RDMA or shared memory, with
//! reconnection and failover; [`discover`] finds targets. [`host`] makes any `Bdev` a block device
//! of this machine, and [`load`] drives one for benchmarks.
//!
//! ```no_run
#![doc = include_str!("../examples/read_block.rs")]
//! ```

mod discovery;
pub mod host;
pub mod load;
mod remote;
pub mod split;
mod url;

pub use discovery::{Discovered, discover, discover_subnets};
pub use remote::{ConnectError, ConnectSettings, PathError, PathStatus, RemoteDisk};
pub use url::{LunUrl, Place, TargetUrl, UrlError};
