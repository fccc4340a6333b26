//! Support for whole-product tests and benchmarks; docs/testing.md is the guide.
//!
//! Every helper panics with the cause when it fails, so a test reads as a list of steps.
//! [`sh`], [`Process`], [`Daemon`], [`Fio`] and [`bench`] also work outside the guest.

pub mod bench;
mod cable;
mod ceph;
pub mod crowd;
mod daemon;
pub mod faults;
mod fio;
mod guest;
mod lio;
pub mod load;
mod manage;
pub mod nfs;
mod nuisance;
mod process;
pub mod rig;
mod scsi_host;
mod shell;
mod stock_initiator;
mod storage_daemon;
mod two_guests;

pub use cable::Cable;
pub use ceph::Ceph;
pub use daemon::{Counters, Daemon, millrace_path};
pub use fio::{Fio, FioJob, RunningFio, fio_engine};
pub use guest::{ADDRESS, ADDRESS_V6, Lab, in_guest, node_guid, out_dir, rdma_device};
pub use lio::{Lio, LioStore};
pub use nuisance::Nuisance;
pub use process::Process;
pub use rustix::process::Signal;
pub use scsi_host::{ScsiAnswer, ScsiHost};
pub use shell::{Outcome, read, sh, sh_fails, try_sh, wait_for, wait_until, write};
pub use stock_initiator::{Login, Session};
pub use storage_daemon::StorageDaemon;
pub use two_guests::{FIRST_ADDRESS, SECOND_ADDRESS, SecondGuest, in_two_guests};
