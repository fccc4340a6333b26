//! Telling clients our TCP port (RFC 1833): through the machine's rpcbind, or in its place.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;

use crate::net::LAST_FRAGMENT;
use crate::rpc::{MOUNT, NFS, NLM, PORTMAP, Refusal, Request, header};
use crate::xdr::{self, Decoder, Encoder};

pub const PORT: u16 = 111;
const SOCKET: &str = "/run/rpcbind.sock";
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REPLY_LEN: u64 = 1 << 20;

const SET: u32 = 1;
const UNSET: u32 = 2;
/// GETPORT in version 2, GETADDR after it.
const GET: u32 = 3;
const DUMP: u32 = 4;
const IPPROTO_TCP: u32 = 6;

/// NLM comes right after MOUNT, on whose place it depends.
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
        request.out().opaque(address.map_or_default(universal).as_bytes());
    }
    Ok(())
}

/// One line of rpcbind's table.
#[derive(Clone, PartialEq, Eq)]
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

    fn has_place_of(&self, other: &Self) -> bool {
        (self.program, self.version, &self.network)
            == (other.program, other.version, &other.network)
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

    fn table(&mut self) -> io::Result<Vec<Mapping>> {
        self.call(DUMP, None, |input| {
            std::iter::from_fn(|| input.optional(Mapping::decode).transpose()).collect()
        })
    }

    fn edit(&mut self, procedure: u32, mapping: &Mapping) -> io::Result<bool> {
        self.call(procedure, Some(mapping), |input| input.bool())
    }

    /// Takes the places that are free, never another NFS server's.
    ///
    /// If this machine is an NFS client too, its kernel has the lock manager's place, and would
    /// never answer our clients. So whoever has MOUNT takes that one as well.
    fn register(&mut self, announced: &mut Announced) -> io::Result<()> {
        let (table, mut has_mount) = (self.table()?, false);
        for mapping in Mapping::all(&announced.listening) {
            let holder = table.iter().find(|other| other.has_place_of(&mapping));
            let is_ours = match holder {
                Some(holder) if *holder == mapping => true,
                _ if mapping.program == NLM && !has_mount => false,
                Some(holder) if mapping.program == NLM => {
                    announced.displaced.retain(|other| !other.has_place_of(holder));
                    announced.displaced.push(holder.clone());
                    self.edit(UNSET, holder)? && self.edit(SET, &mapping)?
                }
                Some(_) => false,
                None => self.edit(SET, &mapping)?,
            };
            has_mount = is_ours && mapping.program == MOUNT;
        }
        Ok(())
    }

    /// Gives up the places that are still ours, and gives back those that we took.
    fn unregister(&mut self, announced: &Announced) -> io::Result<()> {
        let table = self.table()?;
        for ours in Mapping::all(&announced.listening).filter(|mapping| table.contains(mapping)) {
            self.edit(UNSET, &ours)?;
        }
        announced.displaced.iter().try_for_each(|theirs| self.edit(SET, theirs).map(drop))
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
    displaced: Vec<Mapping>,
}

impl Announced {
    fn rpcbind(&self) -> Option<Rpcbind> {
        if self.listening.is_empty() { None } else { Rpcbind::connect() }
    }
}

impl Registration {
    pub fn announce(&self, listening: Vec<SocketAddr>) {
        let mut announced = self.0.lock();
        if announced.listening != listening {
            let before =
                std::mem::replace(&mut *announced, Announced { listening, displaced: Vec::new() });
            // What is left behind only points at a closed port.
            let _ = before.rpcbind().map(|mut rpcbind| rpcbind.unregister(&before));
        }
        drop(announced);
        self.renew();
    }

    /// Once a second: rpcbind may start after us, restart, or have our places taken by the kernel.
    pub fn renew(&self) {
        let mut announced = self.0.lock();
        let _ = announced.rpcbind().map(|mut rpcbind| rpcbind.register(&mut announced));
    }
}
