//! The RDMA fabric: libibverbs and librdmacm.

mod cm;
mod completion_queue;
mod datagram;
mod device;
mod domain;
mod handshake;
mod listener;
mod presence;
mod queue_pair;
mod sockaddr;

use std::io;
use std::ptr::NonNull;

pub(crate) use datagram::DatagramPair;
pub use device::{PortInfo, ports};
pub(crate) use handshake::{route_to_gid, route_to_ip};
pub(crate) use listener::Listener;

/// For calls that return null and set `errno`.
fn made<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// For calls that return an error number, or -1 and set `errno`.
fn checked(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Says what failed. Running out of memory here nearly always means the memlock limit.
fn context(what: &'static str) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let mend = match error.raw_os_error() {
            Some(libc::ENOMEM | libc::EPERM) => {
                "; raise the memlock limit (ulimit -l unlimited, or LimitMEMLOCK=infinity)"
            }
            _ => "",
        };
        io::Error::new(error.kind(), format!("cannot {what}: {error}{mend}"))
    }
}
