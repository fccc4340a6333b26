//! An RPC connection over TCP: calls execute side by side, and replies leave as they are ready.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;
use millrace_reactor::{Buf, BufferCache, HOUSEKEEPING, Permit, Region, Semaphore, WaitList};
use millrace_reactor::{sleep, spawn_with};
use rustix::net::sockopt;

use super::records::{Reader, Writer};
use super::{DRAIN_LIMIT, HEAP_QUOTA, MAX_IN_FLIGHT};
use crate::fs::Peer;
use crate::hosts::Seat;
use crate::link::{Fabric, Link};
use crate::rpc::{self, Call, HEAD_LEN, MAX_CALL_LEN, Payload, Reply};
use crate::service::Service;
use crate::spare;
use crate::xdr::padded;

/// For each direction.
const STAGING_LEN: usize = 32 << 10;
const POOL_QUOTA: usize = 8 << 20;
/// Enough for a host that no export allows to ask for a mount, and be told no.
const STRANGER_CALL_LEN: usize = 2 << 10;
const STRANGER_LIFETIME: Duration = Duration::from_secs(10);
/// A client that vanished without a word is noticed after this much silence, and a few probes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(120);

struct Session {
    link: Link,
    slots: Semaphore,
    heap: Semaphore,
    /// A reply keeps its call's slot until it is sent. `None` after the connection has failed.
    outbox: RefCell<Option<VecDeque<(Reply, Permit)>>>,
    reading: Cell<bool>,
    progress: WaitList,
}

pub async fn serve(
    service: Arc<Service>,
    socket: TcpStream,
    peer: Peer,
    seat: Seat,
    nfs_port: u16,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    let address = SocketAddr::new(socket.local_addr()?.ip(), nfs_port);
    let (quota, buffers) = (Semaphore::new(POOL_QUOTA), BufferCache::plain()?);
    let fabric = Fabric::Tcp { quota, buffers, service: address };
    // Not from the pool, which idle connections would otherwise drain.
    let region = HOUSEKEEPING.run(|| Region::private(2 * STAGING_LEN)).await?;
    let staging = Buf::from_region(Arc::new(region));
    let session = Rc::new(Session {
        link: Link::new(service, peer, seat, fabric),
        slots: Semaphore::new(MAX_IN_FLIGHT),
        heap: Semaphore::new(HEAP_QUOTA),
        outbox: RefCell::new(Some(VecDeque::new())),
        reading: Cell::new(true),
        progress: WaitList::default(),
    });
    let read = async {
        let reader = Reader::new(&socket, staging.slice(..STAGING_LEN));
        let outcome = future::or(session.read(reader), session.outstayed()).await;
        session.reading.set(false);
        session.progress.wake_all();
        if outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::UnexpectedEof) {
            return outcome;
        }
        sleep(DRAIN_LIMIT).await;
        Ok(())
    };
    let write = session.write(Writer::new(&socket, staging.slice(STAGING_LEN..)));
    let outcome = future::or(read, write).await;
    // Unsent replies hold buffers that calls still executing may be waiting for.
    session.outbox.take();
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    outcome.or_else(|error| matches!(error.kind(), BrokenPipe | ConnectionReset).ok_or(error))
}

impl Session {
    async fn outstayed(&self) -> io::Result<()> {
        match self.link.host() {
            Some(_) => self.link.outstayed().await,
            None => drop(millrace_reactor::timeout(STRANGER_LIFETIME, self.link.outstayed()).await),
        }
        Ok(())
    }

    async fn read(self: &Rc<Self>, mut reader: Reader<'_>) -> io::Result<()> {
        loop {
            let slot = self.slots.acquire(1).await;
            let call = self.read_call(&mut reader).await?;
            let heap = self.heap.acquire(call.inline.len()).await;
            spawn_with(|| self.clone().answer(call, slot, heap));
        }
    }

    async fn read_call(&self, reader: &mut Reader<'_>) -> io::Result<Call> {
        let limit = if self.link.host().is_some() { MAX_CALL_LEN } else { STRANGER_CALL_LEN };
        let mut call = Call { inline: spare::take(), payload: None };
        loop {
            let fragment = reader.fragment().await?;
            let mut left = fragment.len;
            if call.inline.len() + left > limit {
                return Err(io::Error::other(format!("a call is longer than {limit} bytes")));
            }
            if fragment.is_last && call.inline.is_empty() {
                left -= self.read_head_and_payload(reader, &mut call, left).await?;
            }
            reader.append(&mut call.inline, left).await?;
            if fragment.is_last {
                return Ok(call);
            }
        }
    }

    /// Reads the start of a call of `len` bytes and, if it is a WRITE, its data into a buffer.
    /// Returns how much it has read.
    async fn read_head_and_payload(
        &self,
        reader: &mut Reader<'_>,
        call: &mut Call,
        len: usize,
    ) -> io::Result<usize> {
        let head_len = len.min(HEAD_LEN);
        reader.append(&mut call.inline, head_len).await?;
        let located = rpc::locate_payload(&call.inline);
        let Some((position, count)) = located.filter(|&(at, count)| at + padded(count) <= len)
        else {
            return Ok(head_len);
        };
        let (buf, end) = (self.link.buffer(padded(count)).await?, position + padded(count));
        let early = position..end.min(head_len);
        buf.write(0, &call.inline[early.clone()]);
        reader.fill(&buf.slice(early.len()..)).await?;
        call.inline.drain(early);
        call.payload = Some(Payload { position, data: buf.slice(..count) });
        Ok(end.max(head_len))
    }

    async fn answer(self: Rc<Self>, call: Call, slot: Permit, _heap: Permit) {
        let reply = rpc::serve(&self.link, call).await;
        if let (Some(reply), Some(outbox)) = (reply, &mut *self.outbox.borrow_mut()) {
            outbox.push_back((reply, slot));
        }
        self.progress.wake_all();
    }

    /// Ends when reading has, and every call has been answered.
    async fn write(&self, mut writer: Writer<'_>) -> io::Result<()> {
        let next = || self.outbox.borrow_mut().as_mut()?.pop_front();
        let finished = || !self.reading.get() && self.slots.available() == MAX_IN_FLIGHT;
        loop {
            while let Some((reply, _slot)) = next() {
                writer.record(reply).await?;
            }
            writer.flush().await?;
            match self.progress.until(|| next().map(Some).or(finished().then_some(None))).await {
                Some((reply, _slot)) => writer.record(reply).await?,
                None => return Ok(()),
            }
        }
    }
}
