//! An NFSv3 client that frames each call in any way that RFC 8166 allows, and some in ways that it
//! does not.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use millrace_bdev::{Channel, IoError, IoResult, Pending, Request, Stability};
use millrace_lab::nfs::v3::{MOUNT, NFS, place};
use millrace_lab::nfs::{Answer, Xdr};
use millrace_reactor::{Buf, Semaphore};
use millrace_transport::{Access, Closed, MemoryModel, RemoteSegment};

use super::caller::{Caller, Dialect, Line, Offer};
use super::host::{Attachment, Habits, Host};
use super::nfs::{FILE_NAME, PORT};
use crate::chance::{self, Hazard};
use crate::fabric::BAD_KEY;
use crate::oracle::BLOCK_LEN;
use crate::report;

const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_ERROR: u32 = 4;
const MAX_TRANSFER: usize = 1 << 20;
const MAX_SEGMENTS: usize = 5;
/// Holds the chunk lists of any of our calls, or all of a reply but its data.
const HEADER_ROOM: usize = 512;
const ATTRIBUTES_LEN: usize = 84;

static NEXT_XID: AtomicU32 = AtomicU32::new(1);

pub fn host(machine: usize, export: PathBuf) -> Host {
    let (pollers, longest_blocks) = (1 + chance::below(2), MAX_TRANSFER / BLOCK_LEN);
    let habits =
        Habits { machine, pollers, longest_blocks, mix: Habits::USUAL_MIX, is_patient: true };
    let mount = Arc::new(Mount { machine, export });
    Host { habits, attach: Box::new(move || Some(mount.clone())) }
}

struct Mount {
    machine: usize,
    export: PathBuf,
}

fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(*bytes[at..].first_chunk().expect("a whole header"))
}

impl Attachment for Mount {
    fn open(&self) -> Rc<dyn Channel> {
        let inline_len = chance::pick(&[1 << 10, 4 << 10, 16 << 10]);
        let size = (inline_len / 1024 - 1) as u8;
        let dialect = Dialect {
            port: PORT,
            reply_len: inline_len,
            greet: Box::new(move |path| {
                let takes_invalidation = path.limits.memory == MemoryModel::Windows;
                vec![0xf6, 0xab, 0x0e, 0x18, 1, takes_invalidation.into(), size, size]
            }),
            credits: |_, reply| reply.map_or(1, |reply| word_at(reply, 8) as usize),
            tag: |reply| word_at(reply, 0).into(),
        };
        let (caller, export) = (Caller::new(self.machine, dialect), self.export.clone());
        Rc::new(Client {
            caller,
            inline_len,
            export,
            file: OnceCell::new(),
            mounting: Semaphore::new(1),
        })
    }
}

struct Client {
    caller: Caller,
    inline_len: usize,
    export: PathBuf,
    file: OnceCell<Vec<u8>>,
    mounting: Semaphore,
}

/// A call that is sent again, under the same XID, until it is answered.
#[derive(Default)]
struct Call {
    xid: u32,
    /// All of it but `data`.
    head: Vec<u8>,
    data: Vec<u8>,
    /// The length of the data in its reply.
    result_len: usize,
}

impl Call {
    fn new([program, procedure]: [u32; 2], args: Xdr) -> Self {
        let xid = NEXT_XID.fetch_add(1, Relaxed);
        let head = Xdr::new().words(&[xid, 0, 2, program, 3, procedure, 0, 0, 0, 0]).raw(&args.0);
        Self { xid, head: head.0, ..Self::default() }
    }
}

fn segment(out: Xdr, it: &RemoteSegment) -> Xdr {
    out.words(&[it.key, it.len]).long(it.address)
}

fn read_list(out: Xdr, position: usize, offer: Option<&Offer>) -> Xdr {
    let segments = offer.iter().flat_map(|offer| &offer.segments);
    segments.fold(out, |out, it| {
        let key = if chance::strikes(Hazard::BadKey) { BAD_KEY } else { it.key };
        segment(out.words(&[1, position as u32]), &RemoteSegment { key, ..*it })
    })
}

fn chunk(out: Xdr, offer: &Offer) -> Xdr {
    offer.segments.iter().fold(out.words(&[1, offer.segments.len() as u32]), segment)
}

/// How many bytes the next chunk of a reply's header says that it holds, if there is one.
fn filled_len(header: &mut Answer) -> Option<usize> {
    let segments = (header.word() == 1).then(|| header.word())?;
    Some((0..segments).map(|_| word_at(&header.take(16), 4) as usize).sum())
}

fn skip_optional(reply: &mut Answer, len: usize) {
    if reply.word() == 1 {
        reply.take(len);
    }
}

impl Client {
    /// Gives the RPC reply, with its data in place.
    async fn exchange(&self, line: &Line, call: &Call) -> Result<Answer, Closed> {
        let fits = |len| HEADER_ROOM + len <= self.inline_len;
        let data_apart = !call.data.is_empty() && chance::one_in(2);
        let body =
            if data_apart { call.head.clone() } else { [&call.head[..], &call.data].concat() };
        let is_long = !fits(body.len()) || chance::one_in(6);
        let result_apart = call.result_len > 0 && chance::one_in(2);
        let reply_len = if result_apart { 0 } else { call.result_len };

        let lens =
            self.inline_len + call.head.len() + call.data.len() + call.result_len + HEADER_ROOM;
        let room = line.connection.buffer(lens).await?;
        let mut used = self.inline_len;
        let mut offer = async |wanted: bool, name, len, access| {
            if !wanted {
                return Ok(None);
            }
            report::count(name);
            used += len;
            Offer::new(line, room.slice(used - len..used), access, (1, MAX_SEGMENTS))
                .await
                .map(Some)
        };
        let long = offer(is_long, "NFS position-zero chunks", body.len(), Access::Read).await?;
        let long = long.map(|offer| offer.holding(&body));
        let data = offer(data_apart, "NFS Read chunks", call.data.len(), Access::Read).await?;
        let data = data.map(|offer| offer.holding(&call.data));
        let result =
            offer(result_apart, "NFS Write chunks", call.result_len, Access::Write).await?;
        let wants_chunk = !fits(reply_len) || chance::one_in(8);
        let whole =
            offer(wants_chunk, "NFS Reply chunks", HEADER_ROOM + reply_len, Access::Write).await?;

        let out = Xdr::new().words(&[call.xid, 1, 16, if is_long { RDMA_NOMSG } else { RDMA_MSG }]);
        let out = read_list(read_list(out, 0, long.as_ref()), call.head.len(), data.as_ref());
        let out = result.iter().fold(out.words(&[0]), chunk).words(&[0]);
        let out = match &whole {
            Some(offer) => chunk(out, offer),
            None => out.words(&[0]),
        };
        let message = out.raw(if is_long { &[] } else { &body });
        let mut reply = Answer(line.call(call.xid.into(), &room, &message.0).await?);

        let mut contents = Vec::new();
        for offer in [long, data, result, whole] {
            contents.push(match offer {
                Some(offer) => offer.withdraw(line).await,
                None => Vec::new(),
            });
        }
        let procedure = word_at(&reply.take(16), 12);
        require!(procedure != RDMA_ERROR && reply.word() == 0, "a sound call is refused");
        let result_len = filled_len(&mut reply).inspect(|_| _ = reply.word());
        let whole_len = filled_len(&mut reply);
        require!(whole_len.is_some() == (procedure == RDMA_NOMSG), "a reply is in two places");
        reply.0.extend(&contents[3][..whole_len.unwrap_or(0)]);
        reply.0.extend(&contents[2][..result_len.unwrap_or(0)]);
        Ok(reply)
    }

    async fn call(&self, call: Call) -> Result<Answer, IoError> {
        let mut reply = self.caller.persist(async |line| self.exchange(line, &call).await).await;
        let accepted = Xdr::new().words(&[call.xid, 1, 0, 0, 0, 0]).0;
        require!(reply.take(accepted.len()) == accepted, "a sound call is not executed");
        reply.status().map_err(|_| IoError::Failed)
    }

    /// The start of the arguments of a call on the file.
    async fn file(&self) -> Result<Xdr, IoError> {
        let _turn = self.mounting.acquire(1).await;
        if self.file.get().is_none() {
            let path = Xdr::new().opaque(self.export.as_os_str().as_encoded_bytes());
            let root = self.call(Call::new([MOUNT, 1], path)).await?.opaque();
            let found = self.call(Call::new([NFS, 3], place(&root, FILE_NAME))).await?.opaque();
            self.file.get_or_init(|| found);
        }
        Ok(Xdr::new().opaque(self.file.get().expect("it has been looked up")))
    }

    async fn read(&self, offset: u64, buf: Buf) -> IoResult {
        let args = self.file().await?.long(offset).words(&[buf.len() as u32]);
        let mut reply =
            self.call(Call { result_len: buf.len(), ..Call::new([NFS, 6], args) }).await?;
        skip_optional(&mut reply, ATTRIBUTES_LEN);
        let (count, _at_end, len) = (reply.word(), reply.word(), reply.word());
        let is_whole = [count as usize, len as usize, reply.0.len()] == [buf.len(); 3];
        require!(is_whole, "a READ within the file gives other than it was asked for");
        buf.write(0, &reply.0);
        Ok(())
    }

    async fn write(&self, offset: u64, buf: Buf, stability: Stability) -> IoResult {
        let (len, stable) = (buf.len() as u32, 2 * u32::from(stability == Stability::Stable));
        let args = self.file().await?.long(offset).words(&[len, stable, len]);
        let mut reply = self.call(Call { data: buf.to_vec(), ..Call::new([NFS, 7], args) }).await?;
        skip_optional(&mut reply, 24);
        skip_optional(&mut reply, ATTRIBUTES_LEN);
        if reply.word() == len { Ok(()) } else { Err(IoError::Failed) }
    }

    async fn commit(&self) -> IoResult {
        let call = Call::new([NFS, 21], self.file().await?.long(0).words(&[0]));
        self.send_malformed(&call).await;
        self.call(call).await.map(drop)
    }

    /// It must be refused, with no use of the key in it and no harm to the connection.
    async fn send_malformed(&self, call: &Call) {
        const KEY: u32 = BAD_KEY + 1;
        let lists: &[u32] = chance::pick(&[
            // A position that is unaligned, past the call, or inside the chunk before.
            &[RDMA_MSG, 1, 42, KEY, 8, 0, 0, 0, 0, 0][..],
            &[RDMA_MSG, 1, 4000, KEY, 8, 0, 0, 0, 0, 0],
            &[RDMA_MSG, 1, 40, KEY, 8, 0, 0, 1, 44, KEY, 8, 0, 0, 0, 0, 0],
            // A segment that is too long, or wraps around.
            &[RDMA_MSG, 1, 40, KEY, u32::MAX, 0, 0, 0, 0, 0],
            &[RDMA_NOMSG, 1, 0, KEY, u32::MAX, 0, 0, 0, 0, 0],
            &[RDMA_MSG, 1, 40, KEY, 8, u32::MAX, u32::MAX, 0, 0, 0],
            // Two calls in one, or none.
            &[RDMA_MSG, 1, 0, KEY, 8, 0, 0, 0, 0, 0],
            &[RDMA_NOMSG, 0, 0, 0],
            // Chunks with more segments than are there, and a procedure that is obsolete.
            &[RDMA_MSG, 0, 1, u32::MAX, 0, 0],
            &[RDMA_MSG, 0, 0, 1, 200],
            &[2, 0, 0, 0],
        ]);
        let message = Xdr::new().words(&[call.xid, 1, 16]).words(lists).raw(&call.head).0;
        let exchange = async |line: &Line| {
            let room = line.connection.buffer(message.len()).await?;
            line.call(call.xid.into(), &room, &message).await
        };
        let reply = self.caller.persist(exchange).await;
        report::count("NFS malformed chunk lists");
        let err_chunk = Xdr::new().words(&[RDMA_ERROR, 2]).0;
        require!(reply[12..] == err_chunk, "the chunk lists {lists:x?} are not refused");
    }
}

impl Channel for Client {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        Pending::spawn(move || async move {
            match request {
                Request::Read { offset, buf } => self.read(offset, buf).await,
                Request::Write { offset, buf, stability } => {
                    self.write(offset, buf, stability).await
                }
                Request::Flush => self.commit().await,
                Request::Discard { .. } | Request::WriteZeroes { .. } => Err(IoError::Unsupported),
            }
        })
    }
}
