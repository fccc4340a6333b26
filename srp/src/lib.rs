//! The SCSI RDMA Protocol and its target.
//!
//! [`protocol`] is pure, and shared with the initiator. [`target`] serves logins on any fabric.

#![forbid(unsafe_code)]

pub mod protocol;
pub mod target;
