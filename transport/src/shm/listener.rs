//! The listening socket, and the thread that greets those who connect to it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};
use millrace_reactor::warn_limited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, Shutdown, SocketFlags};

use super::{control, handshake};
use crate::Incoming;
use crate::private_socket::{BACKLOG, SocketClaim, listen_privately};

/// A peer that connects and says nothing is dropped after this, or when too many others do.
const HELLO_LIMIT: Duration = Duration::from_secs(5);
const MAX_SILENT: usize = 256;

pub(crate) struct Listener {
    socket: Arc<OwnedFd>,
    arrivals: Receiver<Incoming>,
    _claim: SocketClaim,
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = Arc::new(control::socket()?);
        let claim = listen_privately(&socket, path)?;
        let (sender, arrivals) = async_channel::bounded(BACKLOG.into());
        let greeted = socket.clone();
        let greeter = std::thread::Builder::new().name("shm-listener".into());
        greeter.spawn(move || greet(&greeted, &sender))?;
        Ok(Self { socket, arrivals, _claim: claim })
    }

    pub async fn next(&self) -> io::Result<Incoming> {
        self.arrivals.recv().await.map_err(io::Error::other)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.arrivals.close();
        let _ = net::shutdown(&self.socket, Shutdown::Both);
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
