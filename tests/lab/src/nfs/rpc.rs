//! ONC RPC over TCP, sharing no code with the server.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};

static NEXT_XID: AtomicU32 = AtomicU32::new(1);

fn word(len: usize) -> u32 {
    len.try_into().expect("a length under 4 GiB")
}

/// XDR being written.
#[derive(Clone, Default)]
#[must_use]
pub struct Xdr(pub Vec<u8>);

impl Xdr {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn words(self, words: &[u32]) -> Self {
        words.iter().fold(self, |out, word| out.raw(&word.to_be_bytes()))
    }

    pub fn long(self, value: u64) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn opaque(self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        self.words(&[word(bytes.len())]).raw(bytes).raw(&[0; 3][..bytes.len().wrapping_neg() % 4])
    }
}

/// XDR being read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer(pub Vec<u8>);

impl Answer {
    #[track_caller]
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        self.0.drain(..len).collect()
    }

    #[track_caller]
    pub fn word(&mut self) -> u32 {
        u32::from_be_bytes(self.take(4).try_into().expect("four bytes"))
    }

    #[track_caller]
    pub fn long(&mut self) -> u64 {
        u64::from(self.word()) << 32 | u64::from(self.word())
    }

    #[track_caller]
    pub fn opaque(&mut self) -> Vec<u8> {
        let len = self.word() as usize;
        self.take(len.next_multiple_of(4))[..len].to_vec()
    }

    /// The rest, if the next word is a status of zero.
    pub fn status(mut self) -> Result<Self, u32> {
        match self.word() {
            0 => Ok(self),
            status => Err(status),
        }
    }
}

pub struct RpcClient {
    stream: TcpStream,
    /// The user, the group and then the supplementary groups that calls claim.
    pub ids: Vec<u32>,
}

impl RpcClient {
    /// Calls as root, from an unreserved port of the loopback address 127.0.0.`host`.
    pub fn connect(host: u8, port: u16) -> Self {
        let socket =
            rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).expect("a socket");
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, host], 0))).expect("bind");
        rustix::net::connect(&socket, &SocketAddr::from(([127, 0, 0, 1], port))).expect("connect");
        let stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(Duration::from_secs(90))).expect("set a timeout");
        stream.set_nodelay(true).expect("set TCP_NODELAY");
        Self { stream, ids: vec![0, 0] }
    }

    /// A whole call to `[program, version, procedure]`, with a new XID.
    pub fn message(&self, to: [u32; 3], args: &Xdr) -> Xdr {
        let (own, groups) = self.ids.split_at(2);
        let credential = Xdr::new().words(&[0]).opaque("lab").words(own);
        let credential = credential.words(&[word(groups.len())]).words(groups);
        let header = Xdr::new().words(&[NEXT_XID.fetch_add(1, Relaxed), 0, 2]).words(&to);
        header.words(&[1]).opaque(credential.0).words(&[0, 0]).raw(&args.0)
    }

    /// Sends bytes as they are.
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).expect("send");
    }

    pub fn send(&mut self, message: &Xdr) {
        self.send_raw(&Xdr::new().words(&[1 << 31 | word(message.0.len())]).raw(&message.0).0);
    }

    /// The next reply after its XID and type, or `None` if the server has closed the connection.
    pub fn receive(&mut self) -> Option<Answer> {
        let mut mark = [0; 4];
        if let Err(error) = self.stream.read_exact(&mut mark) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the server is silent");
            return None;
        }
        let mut reply = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        self.stream.read_exact(&mut reply).expect("a whole reply");
        Some(Answer(reply.split_off(8)))
    }

    /// The results of the next reply, or its accept status if that is not success.
    #[track_caller]
    pub fn results(&mut self) -> Result<Answer, u32> {
        let mut reply = self.receive().expect("a reply").status().expect("an accepted call");
        let _verifier = (reply.word(), reply.opaque());
        reply.status()
    }

    #[track_caller]
    pub fn call(&mut self, to: [u32; 3], args: &Xdr) -> Result<Answer, u32> {
        self.send(&self.message(to, args));
        self.results()
    }
}
