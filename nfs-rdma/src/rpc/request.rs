//! One call while it executes: its arguments, its caller and its reply so far.

use std::hash::Hasher;
use std::sync::Arc;

use millrace_meter::{Gauge, Kind, Operation};
use millrace_reactor::Buf;
use siphasher::sip128::Hasher128;

use super::{Data, Payload, Reply, header};
use crate::fs::{Attributes, Export, ExportId, File, FileSystem, Handle, Identity};
use crate::fs::{MAX_TRANSFER, Stability, Written};
use crate::link::Link;
use crate::status::{Result, Status};
use crate::xdr::{self, Decoder, Encoder, Malformed};

/// How much of a WRITE's data tells it from another with the same arguments.
const DIGESTED_DATA_LEN: usize = 256;

pub struct Request<'a> {
    pub link: &'a Link,
    pub identity: Option<Identity>,
    pub args: Decoder<'a>,
    pub reply: Reply,
    inline: &'a [u8],
    payload: Option<Payload>,
    /// Its measurement for the host, and for the first export that it touches.
    metered: [Option<(&'a Gauge, Operation<'a>)>; 2],
    moved: (Kind, u64),
    /// Whether the server let it down, rather than refused it.
    failed: bool,
}

/// A WRITE's data, wherever the framing left it.
pub enum WriteData<'a> {
    Apart(Buf),
    Inline(&'a [u8]),
}

impl WriteData<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Apart(buf) => buf.len(),
            Self::Inline(bytes) => bytes.len(),
        }
    }
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(
        link: &'a Link,
        xid: u32,
        inline: &'a [u8],
        identity: Option<Identity>,
        args: Decoder<'a>,
        payload: Option<Payload>,
    ) -> Self {
        let mut reply = Reply { out: Encoder::recycled(), ..Reply::default() };
        header::encode_success(&mut reply.out, xid);
        let (metered, moved) =
            ([Some((&link.usage.host, link.usage.host.begin())), None], (Kind::Other, 0));
        Self { link, identity, args, reply, inline, payload, metered, moved, failed: false }
    }

    #[inline]
    pub(super) fn finish(&mut self) -> Reply {
        for (_, operation) in self.metered.iter_mut().filter_map(Option::take) {
            operation.end(self.moved.0, self.moved.1, !self.failed);
        }
        std::mem::take(&mut self.reply)
    }

    pub fn fs(&self) -> &'a Arc<FileSystem> {
        &self.link.service.fs
    }

    pub fn out(&mut self) -> &mut Encoder {
        &mut self.reply.out
    }

    /// The length of the call.
    pub fn len(&self) -> usize {
        self.inline.len() + self.payload.as_ref().map_or(0, |it| xdr::padded(it.data.len()))
    }

    /// Tells the meters how it went.
    pub fn note<T>(&mut self, result: &Result<T>) {
        self.failed |= matches!(result, Err(Status::Io | Status::ServerFault));
    }

    pub fn count_moved(&mut self, len: usize) {
        self.moved.1 += len as u64;
    }

    /// Appends a status word, and notes it.
    pub fn status<T>(&mut self, result: &Result<T>) -> &mut Encoder {
        self.note(result);
        self.reply.out.u32(crate::status::code(result))
    }

    #[inline]
    pub async fn open(&mut self, handle: &[u8]) -> Result<File> {
        let (link, claimed) = (self.link, self.identity.as_ref());
        let file = match self.fs().reopen(&Handle::parse(handle)?, claimed, &link.admission) {
            Some(file) => file,
            None => {
                let fs = self.fs();
                let open = async move {
                    fs.open(&Handle::parse(handle)?, link.peer, claimed, &link.admission).await
                };
                Box::pin(open).await?
            }
        };
        self.charge(file.export());
        Ok(file)
    }

    pub async fn open_root(&mut self, export: &Export) -> Result<File> {
        let file = self.fs().open_root(export, self.link.peer, self.identity.as_ref()).await?;
        self.charge(export.id);
        Ok(file)
    }

    fn charge(&mut self, export: ExportId) {
        let (link, service) = (self.link, &self.link.service);
        self.metered[1].get_or_insert_with(|| {
            let meter =
                || service.fs.exports().get(export).map(|it| service.meters.export(it.path()));
            let gauge = link.usage.export(export, || meter().unwrap_or_default());
            (gauge, gauge.begin())
        });
    }

    /// Waits until the limits of the host and the export let it move `len` bytes.
    #[inline]
    pub async fn take_turn(&mut self, kind: Kind, len: u64) {
        self.moved.0 = kind;
        let limited = || self.metered.iter().flatten().filter(|(gauge, _)| gauge.is_limited());
        if limited().next().is_some() {
            let turns = async {
                for (gauge, _) in limited() {
                    gauge.take_turn(kind, len).await;
                }
            };
            Box::pin(turns).await;
        }
    }

    /// Decodes the data of a WRITE.
    pub fn write_data(&mut self) -> xdr::Result<WriteData<'a>> {
        let len = self.args.count(MAX_TRANSFER)?;
        match self.payload.take() {
            None => self.args.bytes(len).map(WriteData::Inline),
            Some(Payload { position, data }) if position == self.args.position() => {
                Ok(WriteData::Apart(data))
            }
            Some(_) => Err(Malformed),
        }
    }

    /// Returns the data, whether it reaches the end of the file, and the file's attributes.
    #[inline]
    pub async fn read(
        &mut self,
        file: &File,
        offset: u64,
        count: usize,
    ) -> Result<(Data, bool, Attributes)> {
        self.reply.unpool();
        self.take_turn(Kind::Read, count.min(MAX_TRANSFER) as u64).await;
        let read = file.read(offset, count, async |len| Ok(self.link.buffer(len).await?)).await?;
        let data = read.data.map_or(Data::Heap(Vec::new()), Data::Pooled);
        self.count_moved(data.len());
        Ok((data, read.at_end, read.attributes))
    }

    #[inline]
    pub async fn write(
        &mut self,
        file: &File,
        offset: u64,
        data: WriteData<'_>,
        stability: Stability,
    ) -> Result<Written> {
        self.take_turn(Kind::Write, data.len() as u64).await;
        let data = match data {
            WriteData::Apart(buf) => Some(buf),
            WriteData::Inline([]) => None,
            WriteData::Inline(bytes) => {
                self.reply.unpool();
                let buf = self.link.buffer(bytes.len()).await?;
                buf.write(0, bytes);
                Some(buf)
            }
        };
        let written = file.write(&self.link.writer, offset, data, stability).await?;
        self.count_moved(written.len);
        Ok(written)
    }

    /// Tells this call from every other of its host, and is the same when it is sent again.
    pub fn digest(&self) -> u128 {
        let mut hasher = self.link.service.hasher;
        hasher.write_u8(self.link.peer.trusted_port.into());
        hasher.write(self.inline);
        if let Some(Payload { data, .. }) = &self.payload {
            let start = &mut [0; DIGESTED_DATA_LEN][..data.len().min(DIGESTED_DATA_LEN)];
            data.read(0, start);
            hasher.write(start);
        }
        hasher.finish128().as_u128()
    }
}
