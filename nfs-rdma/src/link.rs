//! One connection, as its requests see it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use millrace_meter::Wait;
use millrace_reactor::{Buf, BufferCache, Semaphore};
use millrace_transport::Connection;

use crate::fs::{LastAdmission, Peer, Writer};
use crate::hosts::{Host, Seat};
use crate::service::Service;
use crate::usage::Usage;
use crate::v4::SessionId;

const MAX_SESSIONS: usize = 64;

pub enum Fabric {
    Rdma(Connection),
    Tcp {
        /// The pooled bytes that it may hold, so that a stalled client starves no other.
        quota: Semaphore,
        buffers: Rc<BufferCache>,
        /// Where NFS listens, at the address that this client called.
        service: SocketAddr,
    },
}

pub struct Link {
    pub service: Arc<Service>,
    pub peer: Peer,
    pub usage: Rc<Usage>,
    pub writer: Writer,
    pub admission: LastAdmission,
    /// The version 4 sessions that have used it, latest first.
    sessions: RefCell<VecDeque<SessionId>>,
    seat: Seat,
    fabric: Fabric,
}

impl Link {
    pub fn new(service: Arc<Service>, peer: Peer, seat: Seat, fabric: Fabric) -> Self {
        let usage = match seat.host {
            Some(_) => Usage::of(peer.address, &*service.meters),
            None => Usage::new(&Arc::default()),
        };
        Self {
            service,
            peer,
            usage,
            writer: Writer::default(),
            admission: LastAdmission::default(),
            sessions: RefCell::default(),
            seat,
            fabric,
        }
    }

    /// `None` if no export allowed the peer when it connected.
    pub fn host(&self) -> Option<&Host> {
        self.seat.host.as_deref()
    }

    pub fn is_bound(&self, session: &SessionId) -> bool {
        self.sessions.borrow().contains(session)
    }

    pub fn bind(&self, session: SessionId) {
        if !self.is_bound(&session) {
            let mut sessions = self.sessions.borrow_mut();
            sessions.push_front(session);
            sessions.truncate(MAX_SESSIONS);
        }
    }

    pub fn tcp_service(&self) -> Option<SocketAddr> {
        match self.fabric {
            Fabric::Tcp { service, .. } => Some(service),
            Fabric::Rdma(_) => None,
        }
    }

    /// A buffer that this connection can send without a copy. Wait for one only while holding none.
    #[inline]
    pub async fn buffer(&self, len: usize) -> io::Result<Buf> {
        match self.try_buffer(len) {
            Some(buf) => Ok(buf),
            None => {
                Box::pin(self.usage.host.waiting_for(Wait::Buffer, self.take_buffer(len))).await
            }
        }
    }

    #[inline]
    fn try_buffer(&self, len: usize) -> Option<Buf> {
        match &self.fabric {
            Fabric::Rdma(connection) => connection.try_buffer(len),
            Fabric::Tcp { quota, buffers, .. } => {
                let permit = quota.try_acquire(BufferCache::footprint(len))?;
                buffers.try_take(len).inspect(|buf| buf.charge(permit))
            }
        }
    }

    async fn take_buffer(&self, len: usize) -> io::Result<Buf> {
        match &self.fabric {
            Fabric::Rdma(connection) => connection.buffer(len).await.map_err(io::Error::other),
            Fabric::Tcp { quota, buffers, .. } => {
                let permit = quota.acquire(BufferCache::footprint(len)).await;
                buffers.take(len).await.inspect(|buf| buf.charge(permit))
            }
        }
    }

    /// Ends when the server stops, or when the peer's standing is no longer what it was.
    pub async fn outstayed(&self) {
        loop {
            let changed = self.service.changed.listen();
            if self.service.stopping.load(SeqCst) {
                return;
            }
            let admitted = self.service.fs.exports().admits(self.peer.address);
            if admitted != self.host().is_some() {
                if !admitted {
                    tracing::info!("NFS: disconnecting {}: no export allows it", self.peer.address);
                }
                return;
            }
            changed.await;
        }
    }
}
