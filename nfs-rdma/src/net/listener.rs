//! Accepts connections, off the pollers, and hands each to the poller that has the fewest.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use async_io::{Async, Timer};
use futures_lite::future;
use millrace_config::NfsListen;
use millrace_reactor::{Pollers, warn_limited};
use millrace_transport::{Endpoint, Incoming, Listener, WhenAbsent};

use super::{rdma, tcp};
use crate::fs::Peer;
use crate::service::Service;

const FIRST_UNRESERVED_PORT: u16 = 1024;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Bound, but not yet accepting.
pub enum Socket {
    Rdma(Listener),
    Tcp { listener: Async<TcpListener>, nfs_port: u16 },
}

/// Accepts until dropped. Its connections outlive it.
pub struct Listening {
    stop: async_channel::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Socket {
    pub fn bind(listen: NfsListen, when_absent: WhenAbsent) -> io::Result<Self> {
        match listen {
            NfsListen::Rdma(address) => {
                Listener::bind_or(&Endpoint::Ip(address), when_absent).map(Self::Rdma)
            }
            NfsListen::Tcp(address) => Self::bind_tcp(address, address.port(), when_absent),
        }
    }

    /// `nfs_port` is what a client that asks for NFS's port is told.
    pub fn bind_tcp(
        address: SocketAddr,
        nfs_port: u16,
        when_absent: WhenAbsent,
    ) -> io::Result<Self> {
        let bind = || {
            use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let socket =
                rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            // An absent device takes its addresses with it. This option serves IPv6 too.
            sockopt::set_ip_freebind(&socket, when_absent == WhenAbsent::Wait)?;
            if address.is_ipv6() {
                // So that `[::]` and `0.0.0.0` can both be listed.
                sockopt::set_ipv6_v6only(&socket, true)?;
            }
            rustix::net::bind(&socket, &address)?;
            rustix::net::listen(&socket, libc::SOMAXCONN)?;
            Async::new(TcpListener::from(socket))
        };
        bind().map(|listener| Self::Tcp { listener, nfs_port }).map_err(|error| {
            let mend = match error.kind() {
                io::ErrorKind::AddrInUse => "; stop the other NFS server, or choose another port",
                io::ErrorKind::AddrNotAvailable => "; give one of this machine's addresses",
                _ => "",
            };
            io::Error::new(error.kind(), format!("cannot listen on tcp://{address}: {error}{mend}"))
        })
    }

    pub fn start(self, service: Arc<Service>, pollers: Pollers) -> io::Result<Listening> {
        let (stop, stopped) = async_channel::bounded(1);
        let acceptor = Acceptor { service, pollers };
        let thread = std::thread::Builder::new().name("nfs-listener".into()).spawn(move || {
            let accept = async {
                match self {
                    Self::Rdma(listener) => acceptor.accept_rdma(listener).await,
                    Self::Tcp { listener, nfs_port } => {
                        acceptor.accept_tcp(listener, nfs_port).await
                    }
                }
            };
            future::block_on(future::or(async { stopped.recv().await.unwrap_or(()) }, accept));
        })?;
        Ok(Listening { stop, thread: Some(thread) })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.stop.close();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Acceptor {
    service: Arc<Service>,
    pollers: Pollers,
}

fn refuse(who: impl std::fmt::Display, why: &str) {
    warn_limited!("NFS: refused a connection from {who}: {why}");
}

impl Acceptor {
    async fn place<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        address: IpAddr,
        numa_node: Option<u32>,
        serve: impl FnOnce(Arc<Service>) -> F + Send + 'static,
    ) {
        let (placement, service) = (self.pollers.place(numa_node), self.service.clone());
        let poller = (*placement).clone();
        let task = move || async move {
            if let Err(error) = serve(service).await {
                warn_limited!("NFS: closed a connection from {address}: {error}");
            }
            drop(placement);
        };
        // If the poller has stopped, so has the server.
        let _ = poller.spawn(task).await;
    }

    async fn accept_tcp(&self, listener: Async<TcpListener>, nfs_port: u16) {
        loop {
            let (stream, from) = match listener.read_with(TcpListener::accept).await {
                Ok(accepted) => accepted,
                Err(error) => {
                    warn_limited!("NFS: cannot accept a connection: {error}");
                    Timer::after(RETRY_PAUSE).await;
                    continue;
                }
            };
            let address = from.ip().to_canonical();
            let peer = Peer { address, trusted_port: from.port() < FIRST_UNRESERVED_PORT };
            match self.service.seat(address) {
                Ok(seat) => {
                    let serve = move |service| tcp::serve(service, stream, peer, seat, nfs_port);
                    self.place(address, None, serve).await;
                }
                Err(why) => refuse(address, why),
            }
        }
    }

    async fn accept_rdma(&self, listener: Listener) {
        while let Ok(incoming) = listener.next().await {
            self.admit_rdma(incoming).await;
        }
    }

    async fn admit_rdma(&self, incoming: Incoming) {
        let who = incoming.path.peer;
        let millrace_transport::Peer::Rdma { address: Some(address), .. } = who else {
            return refuse(who, "it has no IP address");
        };
        let peer = Peer { address: address.to_canonical(), trusted_port: true };
        match self.service.seat(peer.address) {
            // Its queues would pin memory.
            Ok(seat) if seat.host.is_none() => refuse(who, "no export allows it"),
            Ok(seat) => {
                let numa_node = incoming.path.port.numa_node;
                let serve = move |service| rdma::serve(service, incoming, peer, seat);
                self.place(peer.address, numa_node, serve).await;
            }
            Err(why) => refuse(who, why),
        }
    }
}
