//! An NFS server over RDMA and TCP.
//!
//! [`Server`] is the whole control interface. Below it, `net` frames calls and replies, `rpc`
//! routes them, and each protocol is a thin layer over the one file-system layer in `fs`.

#![deny(unsafe_code)]

mod error;
mod fs;
mod hosts;
mod instructions;
mod link;
mod mount;
mod net;
mod nlm;
mod portmap;
mod rpc;
mod server;
mod service;
mod spare;
mod status;
mod store;
mod usage;
mod v3;
mod v4;
mod xdr;

#[cfg(feature = "fuzzing")]
pub use net::fuzzing;
pub use server::{Plan, Server};
pub use usage::{HostReport, Meters};
