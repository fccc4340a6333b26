//! Telling clients our TCP port (RFC 1833): through the machine's rpcbind, or in its place.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::net::LAST_FRAGMENT;
use crate::rpc::{MOUNT, NFS, NLM, PORTMAP, Refusal, Request, header};
use crate::xdr::{self, Decoder, Encoder};

pub const PORT: u16 = 111;
const SOCKET: &str = "/run/rpcbind.sock";
const PATIENCE: Duration = Duration::from_secs(2);
/// rpcbind may start after us, restart, or have our places cleared by the kernel.
const RENEWAL_PERIOD: Duration = Duration::from_secs(5);
const MAX_REPLY_LEN: u64 = 1 << 20;

const SET: u32 = 1;
const UNSET: u32 = 2;
/// GETPORT in version 2, GETADDR after it.
const GET: u32 = 3;
const DUMP: u32 = 4;
const IPPROTO_TCP: u32 = 6;

const PROGRAMS: [(u32, u32); 4] = [(NFS, 3), (NFS, 4), (MOUNT, 3), (NLM, 4)];

fn universal(address: SocketAddr) -> String {
    let [high, low] = address.port().to_be_bytes();
    format!("{}.{high}.{low}", address.ip())
}

/// Answers the one question that clients ask of rpcbind.
pub fn serve(request: &mut Request, version: u32, procedure: u32) -> Result<(), Refusal> {
    if procedure != GET {
        return Err(Refusal::Procedure);
    }
    let (program, _version) = (request.args.u32()?, request.args.u32()?);
    let served = PROGRAMS.iter().any(|&(ours, _)| ours == program);
    let address = request.link.tcp_service().filter(|_| served);
    if version == 2 {
        let over_tcp = request.args.u32()? == IPPROTO_TCP;
        request.out().u32(address.filter(|_| over_tcp).map_or(0, |it| it.port().into()));
    } else {
        request.out().opaque(address.map(universal).unwrap_or_default().as_bytes());
    }
    Ok(())
}

/// One line of rpcbind's table.
#[derive(PartialEq, Eq)]
struct Mapping {
    program: u32,
    version: u32,
    network: Vec<u8>,
    address: Vec<u8>,
}

impl Mapping {
    /// rpcbind holds one address for each family.
    fn all(listening: &[SocketAddr]) -> impl Iterator<Item = Self> {
        let first = |ipv4| listening.iter().find(|address| address.is_ipv4() == ipv4);
        [("tcp", first(true)), ("tcp6", first(false))].into_iter().flat_map(|(network, address)| {
            address.into_iter().flat_map(move |&address| {
                PROGRAMS.map(|(program, version)| {
                    let (network, address) = (network.into(), universal(address).into());
                    Self { program, version, network, address }
                })
            })
        })
    }

    fn decode(input: &mut Decoder) -> xdr::Result<Self> {
        let (program, version) = (input.u32()?, input.u32()?);
        let (network, address, _owner) = (input.opaque()?, input.opaque()?, input.opaque()?);
        Ok(Self { program, version, network: network.into(), address: address.into() })
    }
}

/// A connection to the machine's rpcbind. Its calls block.
struct Rpcbind(UnixStream);

impl Rpcbind {
    /// `None` if none is running.
    fn connect() -> Option<Self> {
        let stream = UnixStream::connect(SOCKET).ok()?;
        stream
            .set_read_timeout(Some(PATIENCE))
            .and(stream.set_write_timeout(Some(PATIENCE)))
            .ok()?;
        Some(Self(stream))
    }

    fn call<T>(
        &mut self,
        procedure: u32,
        mapping: Option<&Mapping>,
        result: impl FnOnce(&mut Decoder) -> xdr::Result<T>,
    ) -> io::Result<T> {
        let (mut call, xid) = (Encoder::default(), 1);
        header::encode_call(call.u32(0), xid, PORTMAP, 3, procedure);
        if let Some(Mapping { program, version, network, address }) = mapping {
            call.u32(*program).u32(*version).opaque(network).opaque(address).opaque(b"millrace");
        }
        call.patch(0, LAST_FRAGMENT | xdr::word(call.position() - 4));
        self.0.write_all(call.as_bytes())?;
        let (mut reply, mut mark) = (Vec::new(), 0);
        let mut stream = (&self.0).take(MAX_REPLY_LEN);
        while mark & LAST_FRAGMENT == 0 {
            let mut word = [0; 4];
            stream.read_exact(&mut word)?;
            mark = u32::from_be_bytes(word);
            (&mut stream).take((mark & !LAST_FRAGMENT).into()).read_to_end(&mut reply)?;
        }
        let mut input = Decoder::new(&reply);
        let decoded = header::decode_success(&mut input, xid).and_then(|()| result(&mut input));
        decoded.map_err(|_| io::Error::other("rpcbind's answer is not understood"))
    }

    /// Takes the places that are free, never another server's.
    fn register(&mut self, listening: &[SocketAddr]) -> io::Result<()> {
        Mapping::all(listening).try_for_each(|mapping| self.call(SET, Some(&mapping), |_| Ok(())))
    }

    /// Gives up the places that are still ours.
    fn unregister(&mut self, listening: &[SocketAddr]) -> io::Result<()> {
        let table: Vec<Mapping> = self.call(DUMP, None, |input| {
            std::iter::from_fn(|| input.optional(Mapping::decode).transpose()).collect()
        })?;
        let mut ours = Mapping::all(listening).filter(|mapping| table.contains(mapping));
        ours.try_for_each(|mapping| self.call(UNSET, Some(&mapping), |_| Ok(())))
    }
}

pub fn rpcbind_runs() -> bool {
    Rpcbind::connect().is_some()
}

/// Keeps our TCP listeners in rpcbind's table, whenever there is an rpcbind. Its calls block.
#[derive(Default)]
pub struct Registration(Mutex<Announced>);

#[derive(Default)]
struct Announced {
    listening: Vec<SocketAddr>,
    renewed: Option<Instant>,
}

impl Registration {
    pub fn announce(&self, listening: Vec<SocketAddr>) {
        let mut announced = self.0.lock();
        if announced.listening != listening {
            let before = std::mem::replace(&mut *announced, Announced { listening, renewed: None });
            if let Some(mut rpcbind) = before.renewed.and_then(|_| Rpcbind::connect()) {
                // What is left behind only points at a closed port.
                let _ = rpcbind.unregister(&before.listening);
            }
        }
        drop(announced);
        self.renew();
    }

    pub fn renew(&self) {
        let mut announced = self.0.lock();
        let due = announced.renewed.is_none_or(|at| at.elapsed() >= RENEWAL_PERIOD);
        if due && !announced.listening.is_empty() {
            // If it fails, it is tried again.
            let _ = Rpcbind::connect().map(|mut it| it.register(&announced.listening));
            announced.renewed = Some(Instant::now());
        }
    }
}
