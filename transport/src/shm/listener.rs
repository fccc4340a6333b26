//! The listening socket, and the thread that greets those who connect to it.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};
use millrace_reactor::warn_limited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, Mode, fchmod, flock};
use rustix::net::{self, Shutdown, SocketAddrUnix, SocketFlags};

use super::{control, handshake};
use crate::Incoming;

const BACKLOG: u16 = 1024;
/// A peer that connects and says nothing is dropped after this, or when too many others do.
const HELLO_LIMIT: Duration = Duration::from_secs(5);
const MAX_SILENT: usize = 256;

pub(crate) struct Listener {
    socket: Arc<OwnedFd>,
    path: PathBuf,
    arrivals: Receiver<Incoming>,
    _lock: File,
}

pub(super) fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new(path).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, "a socket's path must be under 108 bytes")
    })
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let address = address(path)?;
        // Tells a socket that a killed daemon left from one that is in use.
        let mut lock_path = path.as_os_str().to_owned();
        lock_path.push(".lock");
        let lock = File::options().create(true).append(true).mode(0o600).open(lock_path)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|_| {
            io::Error::new(io::ErrorKind::AddrInUse, "another process listens there")
        })?;
        match fs::symlink_metadata(path) {
            Ok(found) if found.file_type().is_socket() => fs::remove_file(path)?,
            Ok(_) => return Err(io::Error::other("a file that is not a socket is in the way")),
            Err(_) => {}
        }
        let socket = Arc::new(control::socket()?);
        // Linux makes the file with the socket's mode, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG.into())?;
        let (sender, arrivals) = async_channel::bounded(BACKLOG.into());
        let greeted = socket.clone();
        let greeter = std::thread::Builder::new().name("shm-listener".into());
        greeter.spawn(move || greet(&greeted, &sender))?;
        Ok(Self { socket, path: path.into(), arrivals, _lock: lock })
    }

    pub async fn next(&self) -> io::Result<Incoming> {
        self.arrivals.recv().await.map_err(io::Error::other)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.arrivals.close();
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        drop(fs::remove_file(&self.path));
    }
}

fn greet(listening: &OwnedFd, arrivals: &Sender<Incoming>) {
    let mut silent: Vec<(OwnedFd, Instant)> = Vec::new();
    while !arrivals.is_closed() {
        let sockets = silent.iter().map(|(socket, _)| socket).chain([listening]);
        let mut watched: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let limit = (!silent.is_empty()).then_some(Timespec { tv_sec: 1, tv_nsec: 0 });
        let _ = poll(&mut watched, limit.as_ref());
        match net::accept_with(listening, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => silent.push((socket, Instant::now())),
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INVAL) => {}
            Err(error) => {
                warn_limited!("cannot accept a connection over shared memory: {error}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        let excess = silent.len().saturating_sub(MAX_SILENT);
        for (socket, since) in std::mem::take(&mut silent).into_iter().skip(excess) {
            let incoming = match control::receive(&socket).transpose() {
                Some(packet) => packet.and_then(|packet| handshake::incoming(socket, packet)),
                None if since.elapsed() < HELLO_LIMIT => {
                    silent.push((socket, since));
                    continue;
                }
                None => Err(io::Error::other("the peer said nothing")),
            };
            match incoming {
                Ok(incoming) => drop(arrivals.try_send(incoming)),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                Err(error) => warn_limited!("refused a connection over shared memory: {error}"),
            }
        }
    }
}
