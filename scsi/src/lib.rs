//! SCSI logical units: a CDB in, data and sense out. Knows no transport.
//!
//! A [`LogicalUnit`] is a disk, shared by all pollers. A [`Nexus`] is one host's login and the
//! units that it may see. Each of its channels is a [`Session`] on one poller, and each command
//! a [`Task`]. [`cdb`] and [`reply`] serve an initiator.

#![forbid(unsafe_code)]

mod at_once;
pub mod cdb;
mod commands;
mod context;
mod journal;
mod lun;
mod nexus;
mod persistence;
mod ports;
mod quiesce;
pub mod reply;
mod reservations;
mod sense;
mod session;
mod state;
mod station;
mod task;
mod transfer;
mod unit;
mod wire;

pub use lun::{Access, Lun, LunMap};
pub use nexus::{Nexus, NexusId};
pub use persistence::{Persistence, Record};
pub use ports::{AccessState, PortGroup};
pub use sense::{Code, Field, Sense, SenseData, SenseKey, Status};
pub use session::{Link, Session, TaskFunction, TaskResponse};
pub use task::{Ending, Outcome, Task, TaskAttribute};
pub use transfer::{Disconnected, Transfer};
pub use unit::{Identity, LogicalUnit, Paused, UnitSettings};
