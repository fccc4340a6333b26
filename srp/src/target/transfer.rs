//! A command's data: from its descriptors to RDMA READs and WRITEs.

use std::rc::Rc;

use millrace_meter::Wait;
use millrace_reactor::{Arena, Buf};
use millrace_scsi::{Disconnected, Transfer};
use millrace_transport::{Closed, Message, RemoteSegment};

use super::channel::Channel;
use crate::protocol::{Command, DESCRIPTOR_LEN, Descriptor, Malformed, Residual, segment_at};

/// Twice the most that Linux can be told to use.
const MAX_TABLE_ENTRIES: usize = 4096;
/// Tables are made at least this long, so that few ever have to grow.
const TABLE_ENTRIES_AHEAD: usize = 256;

/// One direction's buffer at the host, used from the front.
struct Cursor {
    len: usize,
    moved: usize,
    segment: RemoteSegment,
    /// The segments after it, last first.
    later: Vec<RemoteSegment>,
}

impl Cursor {
    #[inline]
    fn new(descriptor: &Descriptor) -> Self {
        let len = descriptor.data_len() as usize;
        Self { len, moved: 0, segment: RemoteSegment::default(), later: Vec::new() }
    }

    /// The next piece, of `most` bytes at most.
    #[inline]
    fn advance(&mut self, most: usize) -> RemoteSegment {
        while self.segment.len == 0 {
            self.segment = self.later.pop().expect("transfers stay within the host's buffer");
        }
        let len = self.segment.len.min(most.try_into().unwrap_or(u32::MAX));
        let piece = RemoteSegment { len, ..self.segment };
        self.segment.address = self.segment.address.wrapping_add(len.into());
        self.segment.len -= len;
        self.moved += len as usize;
        piece
    }

    #[inline]
    fn residual(&self, overflow: usize) -> Residual {
        let count = |bytes: usize| bytes.try_into().unwrap_or(u32::MAX);
        match (overflow, self.len - self.moved) {
            (0, 0) => Residual::None,
            (0, unused) => Residual::Under(count(unused)),
            _ => Residual::Over(count(overflow)),
        }
    }
}

pub(super) struct Data<'a> {
    channel: &'a Channel,
    message: Option<Message>,
    /// Where data-out lies in the message, if it does.
    immediate: Option<usize>,
    from_host: Cursor,
    to_host: Cursor,
    arena: Option<Rc<Arena>>,
}

impl<'a> Data<'a> {
    #[inline]
    pub fn new(channel: &'a Channel, command: &Command, message: Option<Message>) -> Self {
        let (from_host, to_host) = (Cursor::new(&command.data_out), Cursor::new(&command.data_in));
        Self { channel, message, immediate: None, from_host, to_host, arena: None }
    }

    /// A buffer in the disk's own memory, which then needs no copy.
    #[inline]
    fn lent(&self, len: usize) -> Option<Buf> {
        self.arena.as_ref()?.try_take(len).filter(|buf| self.channel.connection.can_use(buf))
    }

    /// Finds the host's buffers. On failure the connection is closed.
    #[inline]
    pub async fn locate(&mut self, command: &Command) -> Result<(), Closed> {
        let (channel, message) = (self.channel, self.message.as_ref());
        channel.counters.borrow_mut().commands += 1;
        let sides =
            [(&command.data_out, &mut self.from_host), (&command.data_in, &mut self.to_host)];
        for (descriptor, cursor) in sides {
            channel.counters.borrow_mut().count_form(descriptor);
            match *descriptor {
                Descriptor::None => {}
                Descriptor::Direct(segment) => {
                    cursor.segment = segment;
                }
                Descriptor::Immediate { .. } => {
                    let iu_len = message.map_or(0, Message::len);
                    self.immediate = channel.terms.immediate_offset_in(iu_len, cursor.len);
                    if self.immediate.is_none() {
                        return Err(expel(channel, "its immediate data is missing or not agreed"));
                    }
                }
                Descriptor::Listed { offset, count, .. } => {
                    let iu = message.expect("kept for its table").payload();
                    let table =
                        iu.slice(offset as usize..).slice(..count as usize * DESCRIPTOR_LEN);
                    load_table(channel, &table, cursor)?;
                }
                Descriptor::External { table, .. } => {
                    load_table(channel, &fetch_table(channel, table).await?, cursor)?;
                }
            }
        }
        Ok(())
    }

    /// The residuals of data-out and data-in. The receive buffer goes back, ahead of its credit.
    #[inline]
    pub fn finish(self, overflow: usize) -> (Residual, Residual) {
        let mut counters = self.channel.counters.borrow_mut();
        counters.bytes_out += self.from_host.moved as u64;
        counters.bytes_in += self.to_host.moved as u64;
        let (out, into) = if self.from_host.len > 0 { (overflow, 0) } else { (0, overflow) };
        (self.from_host.residual(out), self.to_host.residual(into))
    }
}

#[cold]
fn expel(channel: &Channel, why: &'static str) -> Closed {
    channel.expel(Malformed(why));
    Closed
}

async fn fetch_table(channel: &Channel, table: RemoteSegment) -> Result<Buf, Closed> {
    if table.len as usize > MAX_TABLE_ENTRIES * DESCRIPTOR_LEN {
        return Err(expel(channel, "its table has more than 4096 entries"));
    }
    let connection = &channel.connection;
    let buf = connection.buffer(table.len as usize).await?;
    connection.completed(connection.read(buf.clone(), table).await?).await?;
    Ok(buf)
}

/// Copies the entries out, since a command may not wait for a buffer while it holds one.
fn load_table(channel: &Channel, table: &Buf, cursor: &mut Cursor) -> Result<(), Closed> {
    let spare = channel.spare_tables.borrow_mut().pop();
    cursor.later = spare.unwrap_or_else(|| Vec::with_capacity(TABLE_ENTRIES_AHEAD));
    cursor.later.extend((0..table.len() / DESCRIPTOR_LEN).rev().map(|index| {
        let mut entry = [0; DESCRIPTOR_LEN];
        table.read(index * DESCRIPTOR_LEN, &mut entry);
        segment_at(entry)
    }));
    if cursor.later.iter().map(|segment| segment.len as usize).sum::<usize>() != cursor.len {
        return Err(expel(channel, "its table's entries do not add up to its length"));
    }
    Ok(())
}

impl Drop for Data<'_> {
    #[inline]
    fn drop(&mut self) {
        for cursor in [&mut self.from_host, &mut self.to_host] {
            if cursor.later.capacity() > 0 {
                cursor.later.clear();
                self.channel.spare_tables.borrow_mut().push(std::mem::take(&mut cursor.later));
            }
        }
    }
}

fn gone(_: Closed) -> Disconnected {
    Disconnected
}

impl Transfer for Data<'_> {
    #[inline]
    fn data_in_len(&self) -> usize {
        self.to_host.len
    }

    #[inline]
    fn data_out_len(&self) -> usize {
        self.from_host.len
    }

    fn prefer(&mut self, arena: &Rc<Arena>) {
        self.arena = Some(arena.clone());
    }

    #[inline]
    async fn buffer(&mut self, len: usize) -> Result<Buf, Disconnected> {
        if let Some(buf) = self.lent(len) {
            return Ok(buf);
        }
        let Channel { connection, gauge, .. } = self.channel;
        gauge.waiting_for(Wait::Buffer, connection.buffer(len)).await.map_err(gone)
    }

    #[inline]
    async fn fetch(&mut self, len: usize) -> Result<Buf, Disconnected> {
        let cursor = &mut self.from_host;
        if let Some((offset, message)) = self.immediate.zip(self.message.as_ref()) {
            let start = offset + cursor.moved;
            cursor.moved += len;
            return Ok(message.payload().slice(start..start + len));
        }
        let Channel { connection, gauge, .. } = self.channel;
        let (buf, cursor) = (self.buffer(len).await?, &mut self.from_host);
        let mut filled = 0;
        loop {
            let from = cursor.advance(len - filled);
            let piece = buf.slice(filled..filled + from.len as usize);
            filled += piece.len();
            let ticket = connection.read(piece, from).await.map_err(gone)?;
            if filled == len {
                let fetched = gauge.waiting_for(Wait::Fabric, connection.completed(ticket));
                return fetched.await.map(|()| buf).map_err(gone);
            }
        }
    }

    #[inline]
    async fn push(&mut self, mut buf: Buf) -> Result<(), Disconnected> {
        let Channel { connection, gauge, .. } = self.channel;
        loop {
            let to = self.to_host.advance(buf.len());
            let len = to.len as usize;
            if len == buf.len() {
                let Err(buf) = connection.try_write(buf, to) else { return Ok(()) };
                let written = gauge.waiting_for(Wait::Fabric, connection.write(buf, to));
                return written.await.map_err(gone);
            }
            connection.write(buf.slice(..len), to).await.map_err(gone)?;
            buf = buf.slice(len..);
        }
    }
}
