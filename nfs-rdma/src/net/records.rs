//! RPC record marking on a TCP stream (RFC 5531, section 11), through io_uring.

use std::io;
use std::net::TcpStream;
use std::time::Duration;

use millrace_reactor::{Buf, ring, timeout};

use crate::rpc::{Data, Reply};
use crate::xdr;

pub const LAST_FRAGMENT: u32 = 1 << 31;
/// How long a client may keep one of the poller's buffers waiting without moving a byte.
const STALL_LIMIT: Duration = Duration::from_secs(60);

async fn promptly(transfer: impl Future<Output = io::Result<usize>>) -> io::Result<usize> {
    let stalled = || Err(io::Error::other("it has stalled in the middle of a transfer"));
    timeout(STALL_LIMIT, transfer).await.unwrap_or_else(stalled)
}

fn some(received: usize) -> io::Result<usize> {
    if received == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(received) }
}

pub struct Fragment {
    pub len: usize,
    pub is_last: bool,
}

pub struct Reader<'a> {
    socket: &'a TcpStream,
    staging: Buf,
    /// The part of `staging` that has arrived and not been taken.
    unread: std::ops::Range<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(socket: &'a TcpStream, staging: Buf) -> Self {
        Self { socket, staging, unread: 0..0 }
    }

    /// Takes up to `most` bytes, at least one.
    async fn take(&mut self, most: usize) -> io::Result<Buf> {
        if self.unread.is_empty() {
            self.unread = 0..some(ring::recv(self.socket, &self.staging).await?)?;
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        Ok(self.staging.slice(start..self.unread.start))
    }

    pub async fn fragment(&mut self) -> io::Result<Fragment> {
        let (mut mark, mut have) = ([0; 4], 0);
        while have < mark.len() {
            let piece = self.take(mark.len() - have).await?;
            piece.read(0, &mut mark[have..have + piece.len()]);
            have += piece.len();
        }
        let mark = u32::from_be_bytes(mark);
        Ok(Fragment { len: (mark & !LAST_FRAGMENT) as usize, is_last: mark & LAST_FRAGMENT != 0 })
    }

    /// Appends `len` bytes to `bytes`, which grows only as they arrive.
    pub async fn append(&mut self, bytes: &mut Vec<u8>, len: usize) -> io::Result<()> {
        let end = bytes.len() + len;
        while bytes.len() < end {
            let piece = self.take(end - bytes.len()).await?;
            piece.append_to(bytes, 0..piece.len());
        }
        Ok(())
    }

    /// Fills `buf`; what has not arrived yet goes straight into it.
    pub async fn fill(&mut self, buf: &Buf) -> io::Result<()> {
        let mut done = self.unread.len().min(buf.len());
        if done > 0 {
            buf.copy_from(&self.take(done).await?);
        }
        while done < buf.len() {
            done += some(promptly(ring::recv(self.socket, &buf.slice(done..))).await?)?;
        }
        Ok(())
    }
}

/// Packs small replies together, and sends large data from where it lies.
pub struct Writer<'a> {
    socket: &'a TcpStream,
    staging: Buf,
    packed: usize,
}

impl<'a> Writer<'a> {
    pub fn new(socket: &'a TcpStream, staging: Buf) -> Self {
        Self { socket, staging, packed: 0 }
    }

    pub async fn record(&mut self, reply: Reply) -> io::Result<()> {
        self.bytes(&(LAST_FRAGMENT | xdr::word(reply.len())).to_be_bytes()).await?;
        let mut done = 0;
        for (position, data) in &reply.items {
            self.bytes(&reply.out.as_bytes()[done..*position]).await?;
            done = *position;
            match data {
                Data::Heap(bytes) => self.bytes(bytes).await?,
                Data::Pooled(buf) if buf.len() <= self.staging.len() - self.packed => {
                    self.staging.slice(self.packed..).copy_from(buf);
                    self.packed += buf.len();
                }
                Data::Pooled(buf) => {
                    self.send_packed(libc::MSG_MORE).await?;
                    self.send(buf, 0).await?;
                }
            }
            self.bytes(xdr::padding(data.len())).await?;
        }
        self.bytes(&reply.out.as_bytes()[done..]).await?;
        reply.out.recycle();
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.send_packed(0).await
    }

    async fn bytes(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.packed == self.staging.len() {
                self.send_packed(libc::MSG_MORE).await?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.staging.len() - self.packed));
            self.staging.write(self.packed, now);
            self.packed += now.len();
            bytes = later;
        }
        Ok(())
    }

    async fn send_packed(&mut self, flags: i32) -> io::Result<()> {
        let packed = self.staging.slice(..std::mem::take(&mut self.packed));
        self.send(&packed, flags).await
    }

    async fn send(&self, buf: &Buf, flags: i32) -> io::Result<()> {
        let mut done = 0;
        while done < buf.len() {
            done += promptly(ring::send(self.socket, &buf.slice(done..), flags)).await?;
        }
        Ok(())
    }
}
