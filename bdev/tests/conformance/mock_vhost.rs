//! A vhost-user-blk back end with limits like SPDK's, only smaller, that can be made to lie. It
//! shares no code with the front end, and reaches the shared memory through its file.

use std::fs::File;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tempfile::TempDir;

const SIZE_MAX: usize = 8192;
const MAX_DISCARD_SECTORS: u32 = 64;
pub const FLUSH: u32 = 4;
pub const WRITE: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Manner {
    #[default]
    Honest,
    NoStatus,
    UnknownRequest,
    IdleRequest,
    TooManyAnswers,
}

#[derive(Default)]
pub struct Drive {
    pub data: Vec<u8>,
    pub serial: &'static str,
    /// For the next request only.
    pub manner: Manner,
    /// The type of each request so far.
    pub history: Vec<u32>,
}

pub struct Mock {
    pub drive: Arc<Mutex<Drive>>,
    folder: TempDir,
}

#[derive(Default)]
struct Queue {
    memory: Option<File>,
    call: Option<File>,
    base: u64,
    /// Descriptors, used ring and available ring.
    places: [u64; 3],
    next: u16,
    enabled: bool,
}

fn long(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

impl Mock {
    pub fn start(size: u64) -> Self {
        let drive = Drive {
            data: vec![0; size.try_into().unwrap()],
            serial: "Malloc0",
            ..Drive::default()
        };
        let mock = Self { drive: Arc::new(drive.into()), folder: TempDir::new().unwrap() };
        let (listener, drive) = (UnixListener::bind(mock.socket()).unwrap(), mock.drive.clone());
        thread::spawn(move || {
            listener.incoming().for_each(|stream| _ = serve(stream.unwrap(), &drive))
        });
        mock
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }
}

fn serve(mut stream: UnixStream, drive: &Mutex<Drive>) -> Option<()> {
    let mut queue = Queue::default();
    loop {
        let (mut header, mut space) =
            ([0; 12], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let Ok(received) =
            recvmsg(&stream, &mut [IoSliceMut::new(&mut header)], &mut extras, RecvFlags::DONTWAIT)
        else {
            if !(queue.enabled && queue.serve_one(&mut drive.lock())) {
                thread::sleep(Duration::from_micros(200));
            }
            continue;
        };
        (received.bytes == header.len()).then_some(())?;
        let file = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(File::from),
            _ => None,
        });
        let mut body = vec![0; header[8].into()];
        stream.read_exact(&mut body).ok()?;
        let number = |value: u64| Some(value.to_le_bytes().to_vec());
        let mut reply = None;
        match header[0] {
            // SIZE_MAX, FLUSH, DISCARD, protocol features and version 1.
            1 => reply = number(1 << 1 | 1 << 9 | 1 << 13 | 1 << 30 | 1 << 32),
            5 => (queue.memory, queue.base) = (file, long(&body, 8)),
            9 => queue.places = [8, 16, 24].map(|at| long(&body, at)),
            13 => queue.call = file,
            15 => reply = number(1 << 9),
            18 => queue.enabled = true,
            24 => {
                body[12..20].copy_from_slice(&(drive.lock().data.len() as u64 / 512).to_le_bytes());
                body[20..24].copy_from_slice(&u32::try_from(SIZE_MAX).unwrap().to_le_bytes());
                body[48..52].copy_from_slice(&MAX_DISCARD_SECTORS.to_le_bytes());
                reply = Some(body);
            }
            _ => {}
        }
        if let Some(reply) = reply {
            let header =
                [header[0].into(), 5, u32::try_from(reply.len()).unwrap()].map(u32::to_le_bytes);
            stream.write_all(&[header.as_flattened(), &reply].concat()).ok()?;
        }
    }
}

impl Queue {
    fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.as_ref().unwrap().read_exact_at(&mut bytes, address - self.base).unwrap();
        bytes
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.as_ref().unwrap().write_all_at(bytes, address - self.base).unwrap();
    }

    fn short(&self, address: u64) -> u16 {
        u16::from_le_bytes(*self.get(address, 2).first_chunk().unwrap())
    }

    /// The address and length of each descriptor.
    fn chain(&self, head: u16) -> Vec<(u64, usize)> {
        let at = |index: u16| self.places[0] + u64::from(index) * 16;
        let next = |index: &u16| {
            (self.short(at(*index) + 12) & 1 != 0).then(|| self.short(at(*index) + 14))
        };
        let entries = std::iter::successors(Some(head), next).map(|index| self.get(at(index), 16));
        entries
            .map(|entry| (long(&entry, 0), (long(&entry, 8) & 0xffff_ffff).try_into().unwrap()))
            .collect()
    }

    fn serve_one(&mut self, drive: &mut Drive) -> bool {
        let ([_, used, available], place) = (self.places, u64::from(self.next % 1024));
        if self.short(available + 2) == self.next {
            return false;
        }
        let head = self.short(available + 4 + place * 2);
        let (chain, manner) = (self.chain(head), std::mem::take(&mut drive.manner));
        let (header, (data, len)) = (self.get(chain[0].0, 16), chain[1]);
        let (kind, start) = (header[0].into(), usize::try_from(long(&header, 8) * 512).unwrap());
        assert!(len <= SIZE_MAX);
        match kind {
            0 => self.put(data, &drive.data[start..][..len]),
            WRITE => drive.data[start..][..len].copy_from_slice(&self.get(data, len)),
            FLUSH => assert_eq!((start, chain.len()), (0, 2)),
            8 => self.put(data, format!("{:20}", drive.serial).as_bytes()),
            11 => assert!(long(&self.get(data, 16), 8) <= MAX_DISCARD_SECTORS.into()),
            _ => panic!("request type {kind} was not offered"),
        }
        drive.history.push(kind);
        if manner != Manner::NoStatus {
            self.put(chain[chain.len() - 1].0, &[0]);
        }
        let id = match manner {
            Manner::UnknownRequest => 70_000,
            Manner::IdleRequest => u64::from(head) + 300,
            _ => head.into(),
        };
        self.put(used + 4 + place * 8, &id.to_le_bytes());
        self.next = self.next.wrapping_add(if manner == Manner::TooManyAnswers { 9 } else { 1 });
        self.enabled = matches!(manner, Manner::Honest | Manner::NoStatus);
        self.put(used + 2, &self.next.to_le_bytes());
        self.call.as_ref().unwrap().write_all(&1_u64.to_ne_bytes()).unwrap();
        true
    }
}
