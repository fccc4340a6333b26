//! An RPC-over-RDMA connection: receive, fetch the Read chunks, execute, push, respond.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future;
use millrace_meter::Wait;
use millrace_reactor::{Buf, Permit, Semaphore, oneshot, spawn, spawn_with, timeout, warn_limited};
use millrace_transport::{Closed, Connection, Incoming, Message, QueueShape};
use millrace_transport::{RemoteSegment, SMALL_MESSAGE_LEN};

use super::chunks::{Chunk, Fault, Greeting, Header, Placement, ReadChunk, Segment};
use super::{DRAIN_LIMIT, HEAP_QUOTA, MAX_IN_FLIGHT};
use crate::fs::Peer;
use crate::hosts::Seat;
use crate::link::{Fabric, Link};
use crate::rpc::{self, Call, Data, MAX_CALL_LEN, Payload, Reply};
use crate::service::Service;
use crate::spare;
use crate::xdr::{self, Decoder, Encoder, padded};

/// We take what the client asks for, within these bounds. Linux asks for the lower one by default.
const LEAST_INLINE_LEN: usize = 4 << 10;
const MOST_INLINE_LEN: usize = 16 << 10;
/// Holds the chunk lists of nearly every call.
const USUAL_HEADER_LEN: usize = 256;

struct Session {
    link: Link,
    connection: Connection,
    credits: u32,
    /// The longest message that the client can receive.
    inline_len: usize,
    remote_invalidation: bool,
    heap: Semaphore,
}

/// Why a call gets no RPC reply.
enum Failure {
    Closed,
    Fault(Fault),
}

impl From<Closed> for Failure {
    fn from(_: Closed) -> Self {
        Self::Closed
    }
}

impl Header {
    fn chunk_error(&self) -> Failure {
        Failure::Fault(Fault::Chunk { xid: self.xid })
    }
}

impl From<Segment> for RemoteSegment {
    fn from(Segment { key, len, address }: Segment) -> Self {
        Self { address, key, len }
    }
}

/// One SEND, ready to go.
struct Response {
    head: Encoder,
    /// Follows `head` without a copy.
    tail: Option<Buf>,
    invalidate: Option<u32>,
}

pub async fn serve(
    service: Arc<Service>,
    incoming: Incoming,
    peer: Peer,
    seat: Seat,
) -> io::Result<()> {
    let client = Greeting::decode(&incoming.private_data);
    let ours = Greeting {
        remote_invalidation: true,
        send_len: client.receive_len.min(MOST_INLINE_LEN),
        receive_len: client.send_len.clamp(LEAST_INLINE_LEN, MOST_INLINE_LEN),
    };
    // Every credit has its receive posted before it is granted.
    let credits = MAX_IN_FLIGHT.min(incoming.path.limits.max_receives);
    let message_len = ours.receive_len.min(incoming.path.limits.max_message_len);
    let shape = QueueShape { receives: credits, message_len, align_at: None };
    let connection = incoming.prepare(shape).await?;
    incoming.accept(&connection, &ours.encode()).await?;
    let session = Rc::new(Session {
        link: Link::new(service, peer, seat, Fabric::Rdma(connection.clone())),
        connection,
        credits: xdr::word(credits),
        inline_len: ours.send_len,
        remote_invalidation: client.remote_invalidation,
        heap: Semaphore::new(HEAP_QUOTA),
    });
    let slots = Semaphore::new(credits);
    // A task of its own, so that a call wakes nothing but the loop that takes it.
    let (keep_taking, stop_taking) = oneshot::channel::<()>();
    let (taker, places) = (session.clone(), slots.clone());
    spawn(
        async move { future::or(taker.take_calls(&places), async { _ = stop_taking.await }).await },
    );
    future::or(async { _ = session.connection.closing().await }, session.link.outstayed()).await;
    drop(keep_taking);
    let drain = async {
        let _all = slots.acquire(credits).await;
        session.connection.settled().await;
    };
    timeout(DRAIN_LIMIT, drain).await;
    session.connection.close("closed by this end");
    Ok(())
}

impl Session {
    async fn take_calls(self: &Rc<Self>, slots: &Semaphore) {
        loop {
            let slot = slots.acquire(1).await;
            let Ok(message) = self.connection.receive().await else { return };
            spawn_with(|| self.clone().answer(message, slot));
        }
    }

    async fn answer(self: Rc<Self>, message: Message, _slot: Permit) {
        let outcome = self.execute(&message).await;
        // The response returns the credit, so the receive must be posted first.
        drop(message);
        let response = match outcome {
            Ok(response) => response,
            Err(Failure::Closed) => return,
            Err(Failure::Fault(fault)) => {
                warn_limited!("NFS: refused a message from {}: {fault}", self.link.peer.address);
                let Some(head) = fault.encode(self.credits) else { return };
                Response { head, tail: None, invalidate: None }
            }
        };
        match &response {
            Response { head, tail: None, invalidate }
                if head.position() <= SMALL_MESSAGE_LEN && self.connection.has_room_for(1) =>
            {
                self.connection.send_at_once(head.as_bytes(), *invalidate);
            }
            // If the connection has closed, the client sends the call again on a new one.
            _ => {
                _ = Box::pin(self.link.usage.host.waiting_for(Wait::Fabric, self.send(&response)))
                    .await
            }
        }
        response.head.recycle();
    }

    #[inline]
    async fn execute(&self, message: &Message) -> Result<Response, Failure> {
        let mut header = Header::default();
        let inline = parse(message, &mut header).map_err(Failure::Fault)?;
        let (call, _heap) = match (&header.long_call, &header.reads[..]) {
            (None, []) => (Call::from_buf(&inline), None),
            _ => self.gather(&header, &inline).await?,
        };
        if !call.inline.starts_with(&header.xid.to_be_bytes()) {
            return Err(header.chunk_error());
        }
        let reply = rpc::serve(&self.link, call).await.ok_or(Failure::Fault(Fault::Ignore))?;
        self.push(&mut header, reply).await
    }

    /// Puts the call together from its message and its Read chunks.
    #[inline]
    async fn gather(
        &self,
        header: &Header,
        inline: &Buf,
    ) -> Result<(Call, Option<Permit>), Failure> {
        let len = inline.len() + header.read_len();
        if len > MAX_CALL_LEN {
            return Err(header.chunk_error());
        }
        let mut heap = None;
        let mut bytes = match &header.long_call {
            None => {
                let mut bytes = spare::take();
                inline.append_to(&mut bytes, 0..inline.len());
                bytes
            }
            Some(chunk) => {
                heap = Some(self.heap.acquire(len).await);
                let whole = self.fetch(chunk, chunk.capacity()).await?;
                if header.reads.is_empty() {
                    return Ok((Call::from_buf(&whole), heap));
                }
                whole.to_vec()
            }
        };
        if let [ReadChunk { position, chunk }] = &header.reads[..]
            && let Some((at, len)) = rpc::locate_payload(&bytes)
            && at == *position
            && (len..=padded(len)).contains(&chunk.capacity())
        {
            let payload = Payload { position: at, data: self.fetch(chunk, len).await? };
            return Ok((Call { inline: bytes, payload: Some(payload) }, heap));
        }
        if heap.is_none() {
            heap = Some(self.heap.acquire(len).await);
        }
        for ReadChunk { position, chunk } in &header.reads {
            let after = bytes.get(*position..).ok_or(header.chunk_error())?.to_vec();
            bytes.truncate(*position);
            bytes.extend(self.fetch(chunk, chunk.capacity()).await?.to_vec());
            bytes.extend([xdr::padding(chunk.capacity()), &after].concat());
        }
        Ok((Call { inline: bytes, payload: None }, heap))
    }

    /// The first `len` bytes of a chunk.
    #[inline]
    async fn fetch(&self, chunk: &Chunk, len: usize) -> Result<Buf, Closed> {
        let buf = self.link.buffer(len).await.map_err(|_| Closed)?;
        let mut last = None;
        for (range, segment) in chunk.pieces(len) {
            last = Some(self.connection.read(buf.slice(range), segment.into()).await?);
        }
        if let Some(ticket) = last {
            let arrival = self.connection.completed(ticket);
            self.link.usage.host.waiting_for(Wait::Fabric, arrival).await?;
        }
        Ok(buf)
    }

    /// Writes `data` into a chunk, and trims the chunk to say so.
    #[inline]
    async fn fill(&self, chunk: &mut Chunk, data: Data) -> Result<(), Closed> {
        chunk.trim(data.len());
        let buf = match data {
            Data::Pooled(buf) => buf,
            Data::Heap(bytes) if bytes.is_empty() => return Ok(()),
            Data::Heap(bytes) => Box::pin(self.stage(&bytes)).await?,
        };
        for (range, segment) in chunk.pieces(buf.len()) {
            if let Err(piece) = self.connection.try_write(buf.slice(range), segment.into()) {
                Box::pin(self.connection.write(piece, segment.into())).await?;
            }
        }
        Ok(())
    }

    async fn stage(&self, bytes: &[u8]) -> Result<Buf, Closed> {
        self.connection.buffer(bytes.len()).await.inspect(|buf| buf.write(0, bytes))
    }

    /// Writes what goes into the client's chunks, and returns the message that follows it.
    #[inline]
    async fn push(&self, header: &mut Header, mut reply: Reply) -> Result<Response, Failure> {
        let invalidate = header.sole_key().filter(|_| self.remote_invalidation);
        let tail = self.take_tail(header, &mut reply);
        // A chunk with no segments asks for its result inline.
        reply.inline_from(header.writes.iter().take_while(|chunk| !chunk.0.is_empty()).count());
        let inline_len = header.inline_reply_len() + reply.out.position();
        let placement =
            if inline_len <= self.inline_len { Placement::Inline } else { Placement::ReplyChunk };
        let holds = |chunk: &Chunk, len| chunk.capacity() >= len;
        let items_fit = header
            .writes
            .iter()
            .zip(&reply.items)
            .all(|(chunk, (_, data))| holds(chunk, data.len()));
        let reply_fits = placement == Placement::Inline
            || header.reply.as_ref().is_some_and(|chunk| holds(chunk, reply.out.position()));
        if !items_fit || !reply_fits {
            return Err(header.chunk_error());
        }
        if reply.items.len() > 1 {
            reply.unpool();
        }
        reply.items.reverse();
        for chunk in &mut header.writes {
            match reply.items.pop() {
                Some((_, data)) => self.fill(chunk, data).await?,
                None => chunk.trim(0),
            }
        }
        let mut head = Encoder::recycled();
        match (placement, &mut header.reply) {
            (Placement::ReplyChunk, Some(chunk)) => {
                self.fill(chunk, Data::Heap(reply.out.into_bytes())).await?;
                header.encode_reply(&mut head, self.credits, placement);
            }
            _ => {
                header.encode_reply(&mut head, self.credits, placement);
                head.raw(reply.out.as_bytes());
                reply.out.recycle();
            }
        }
        if head.position() > self.inline_len {
            return Err(header.chunk_error());
        }
        Ok(Response { head, tail, invalidate })
    }

    /// The data of a small READ, if it can be sent inline from where it lies.
    fn take_tail(&self, header: &Header, reply: &mut Reply) -> Option<Buf> {
        let [(position, Data::Pooled(buf))] = &reply.items[..] else { return None };
        let head_len = header.inline_reply_len() + position;
        let is_last = *position == reply.out.position() && buf.len() == padded(buf.len());
        let fits = head_len <= SMALL_MESSAGE_LEN && head_len + buf.len() <= self.inline_len;
        let tail = (header.writes.is_empty() && is_last && fits).then(|| buf.clone())?;
        reply.items.clear();
        Some(tail)
    }

    async fn send(&self, Response { head, tail, invalidate }: &Response) -> Result<(), Closed> {
        let (small, body) = match head.as_bytes() {
            small if small.len() <= SMALL_MESSAGE_LEN => (small, tail.clone()),
            large => (&[][..], Some(self.stage(large).await?)),
        };
        self.connection.send_with(small, body, *invalidate).await
    }
}

/// Decodes a message's header, and returns what follows it.
#[inline]
fn parse(message: &Message, header: &mut Header) -> Result<Buf, Fault> {
    let start = &mut [0; USUAL_HEADER_LEN];
    let mut input = Decoder::new(message.copy_start(start));
    let whole;
    if header.decode(&mut input).is_err() {
        (*header, whole) = (Header::default(), message.payload().to_vec());
        input = Decoder::new(&whole);
        header.decode(&mut input)?;
    }
    Ok(message.payload().slice(input.position()..))
}
