//! A Unix socket that only its owner can reach, and only one process listens on.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, fchmod, flock};
use rustix::net::{self, SocketAddrUnix};

pub(crate) const BACKLOG: u16 = 1024;

/// Removes the socket's files when dropped.
pub struct SocketClaim {
    paths: Vec<PathBuf>,
    _lock: File,
}

impl Drop for SocketClaim {
    fn drop(&mut self) {
        self.paths.iter().rev().for_each(|path| drop(fs::remove_file(path)));
    }
}

pub(crate) fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new(path).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, "a socket's path must be under 108 bytes")
    })
}

/// Binds with mode 0600, in place of any socket that a killed process left.
pub fn listen_privately(socket: &OwnedFd, path: &Path) -> io::Result<SocketClaim> {
    let address = address(path)?;
    let mut lock_path = path.as_os_str().to_owned();
    lock_path.push(".lock");
    let lock = File::options().create(true).append(true).mode(0o600).open(&lock_path)?;
    flock(&lock, FlockOperation::NonBlockingLockExclusive)
        .map_err(|_| io::Error::new(io::ErrorKind::AddrInUse, "another process listens there"))?;
    let mut claim = SocketClaim { paths: vec![lock_path.into()], _lock: lock };
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => fs::remove_file(path)?,
        Ok(_) => return Err(io::Error::other("a file that is not a socket is in the way")),
        Err(_) => {}
    }
    // Linux makes the file with the socket's mode, so it is never open to others.
    fchmod(socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(socket, &address)?;
    claim.paths.push(path.into());
    net::listen(socket, BACKLOG.into())?;
    Ok(claim)
}
