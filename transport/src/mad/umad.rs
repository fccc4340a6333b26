//! The little of libibumad that we use.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint};
use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{io, mem, ptr, slice};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{GENERAL_QKEY, MAD_LEN, Mad, TRIES, TRY_LIMIT, no_answer};
use crate::Gid;

const NAME_LEN: usize = 20;
const MAX_DEVICES: u8 = 64;
const MAX_PORTS: usize = 10;
const PORT_ACTIVE: c_uint = 4;
/// The node type of an iWARP device, which has no MADs.
const NODE_RNIC: c_uint = 4;
/// Requests in flight at once when many ports are asked.
const WINDOW: usize = 64;
/// The path records of a full subnet take 3 MiB.
const MAX_ANSWER_LEN: usize = 16 << 20;

#[repr(C)]
struct RawPort {
    device: [c_char; NAME_LEN],
    number: c_int,
    base_lid: c_uint,
    lmc: c_uint,
    sm_lid: c_uint,
    sm_sl: c_uint,
    state: c_uint,
    physical_state: c_uint,
    rate: c_uint,
    capabilities: u32,
    gid_prefix: u64,
    guid: u64,
    pkey_count: c_uint,
    pkeys: *mut u16,
    link_layer: [c_char; NAME_LEN],
}

#[repr(C)]
struct RawDevice {
    name: [c_char; NAME_LEN],
    node_type: c_uint,
    port_count: c_int,
    versions: [c_char; 80],
    guids: [u64; 2],
    ports: [*mut RawPort; MAX_PORTS],
}

#[link(name = "ibumad")]
unsafe extern "C" {
    fn umad_init() -> c_int;
    fn umad_size() -> usize;
    fn umad_get_cas_names(names: *mut [c_char; NAME_LEN], most: c_int) -> c_int;
    fn umad_get_ca(name: *const c_char, device: *mut RawDevice) -> c_int;
    fn umad_release_ca(device: *mut RawDevice) -> c_int;
    fn umad_open_port(name: *const c_char, number: c_int) -> c_int;
    fn umad_close_port(port: c_int) -> c_int;
    fn umad_register(
        port: c_int,
        class: c_int,
        version: c_int,
        rmpp: u8,
        methods: *mut c_long,
    ) -> c_int;
    fn umad_send(
        port: c_int,
        agent: c_int,
        packet: *mut u8,
        len: c_int,
        ms: c_int,
        retries: c_int,
    ) -> c_int;
    fn umad_recv(port: c_int, packet: *mut u8, len: *mut c_int, ms: c_int) -> c_int;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Address {
    queue_pair: U32,
    qkey: U32,
    lid: U16,
    service_level: u8,
    path_bits: u8,
    pub has_route_header: u8,
    pub gid_index: u8,
    _route: [u8; 22],
    pkey_index: u16,
    _reserved: [u8; 6],
}

impl Address {
    pub fn of_lid(lid: u16, service_level: u8, pkey_index: u16) -> Self {
        let (queue_pair, lid) = (1.into(), lid.into());
        Self { queue_pair, lid, service_level, pkey_index, ..Self::new_zeroed() }
    }
}

/// `struct ib_user_mad`, less its data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    _agent: u32,
    /// Not zero for a request of ours that comes back unanswered.
    status: u32,
    _timeout_retries_and_len: [u32; 3],
    address: Address,
}

pub(super) struct Port {
    pub device: String,
    pub number: u8,
    pub is_infiniband: bool,
    pub active: bool,
    pub gid: Gid,
    pub subnet_manager: (u16, u8),
    pub pkeys: Vec<u16>,
}

/// Every port that has MADs.
pub(super) fn ports() -> Vec<Port> {
    let mut names = [[0; NAME_LEN]; MAX_DEVICES as usize];
    // SAFETY: `names` has room for that many.
    let count = unsafe {
        umad_init();
        umad_get_cas_names(names.as_mut_ptr(), MAX_DEVICES.into())
    };
    let mut ports = Vec::new();
    for name in &names[..usize::try_from(count).unwrap_or(0)] {
        // SAFETY: all zeroes is a valid value of the struct. The library fills it with names that
        // end in a zero and pointers that are null or valid until it is released.
        unsafe {
            let mut device: RawDevice = mem::zeroed();
            if umad_get_ca(name.as_ptr(), &raw mut device) < 0 {
                continue;
            }
            let found = device.ports.iter().filter_map(|port| port.as_ref());
            ports.extend(found.filter(|_| device.node_type != NODE_RNIC).filter_map(|raw| {
                let text = |name: &[c_char]| CStr::from_ptr(name.as_ptr()).to_string_lossy();
                let pkeys = (!raw.pkeys.is_null())
                    .then(|| slice::from_raw_parts(raw.pkeys, raw.pkey_count as _));
                let [prefix, guid] = [raw.gid_prefix, raw.guid].map(u64::from_be).map(u128::from);
                Some(Port {
                    device: text(&raw.device).into_owned(),
                    number: raw.number.try_into().ok()?,
                    is_infiniband: text(&raw.link_layer) != "Ethernet",
                    active: raw.state == PORT_ACTIVE,
                    gid: Gid::from_bits(prefix << 64 | guid),
                    subnet_manager: (raw.sm_lid.try_into().ok()?, raw.sm_sl.try_into().ok()?),
                    pkeys: pkeys.unwrap_or_default().to_vec(),
                })
            }));
            umad_release_ca(&raw mut device);
        }
    }
    ports
}

pub(super) enum Role {
    /// Long answers are reassembled if `segmented`.
    Asks {
        segmented: bool,
    },
    Answers,
}

/// One class's agent on one port.
pub(super) struct Agent {
    port: c_int,
    id: c_int,
}

fn millis(time: Duration) -> c_int {
    time.as_millis().try_into().unwrap_or(c_int::MAX)
}

impl Agent {
    pub fn open(port: &Port, class: u8, version: u8, role: Role) -> io::Result<Self> {
        let name = CString::new(port.device.as_str())?;
        // SAFETY: the name ends in a zero.
        let handle = unsafe { umad_open_port(name.as_ptr(), port.number.into()) };
        if handle < 0 {
            let why = "its MAD device cannot be opened; run `modprobe ib_umad`, and be root";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        let mut agent = Self { port: handle, id: -1 };
        let mut methods: [c_long; 2] = [1 << Mad::GET | 1 << Mad::SET, 0];
        let (segmented, methods) = match role {
            Role::Asks { segmented } => (segmented, ptr::null_mut()),
            Role::Answers => (false, methods.as_mut_ptr()),
        };
        // SAFETY: the port is open, and the mask is null or 128 bits long.
        let header_len = unsafe {
            agent.id =
                umad_register(handle, class.into(), version.into(), segmented.into(), methods);
            umad_size()
        };
        if agent.id < 0 {
            let why = "ib_srpt or another daemon already answers there";
            return Err(io::Error::new(io::ErrorKind::AddrInUse, why));
        } else if header_len != size_of::<Header>() {
            return Err(io::Error::other("this libibumad has an unknown packet header"));
        }
        Ok(agent)
    }

    pub fn has_lost_its_device(&self) -> bool {
        // SAFETY: a port is a descriptor, which is open until the agent is dropped.
        let port = unsafe { BorrowedFd::borrow_raw(self.port) };
        let mut watched = [PollFd::new(&port, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|failed| failed > 0)
    }

    /// With a `limit`, the kernel retries and then hands the request back.
    pub fn send(&self, to: Address, mad: &Mad, limit: Duration) -> io::Result<()> {
        let address = Address { qkey: GENERAL_QKEY.into(), ..to };
        let mut packet =
            [Header { address, ..FromZeros::new_zeroed() }.as_bytes(), &mad.0].concat();
        let (len, retries) = (MAD_LEN.try_into().expect("small"), c_int::from(TRIES - 1));
        // SAFETY: the packet is a header and `len` bytes.
        match unsafe {
            umad_send(self.port, self.id, packet.as_mut_ptr(), len, millis(limit), retries)
        } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The sender, whether it arrived from there (and is not our own, unanswered), and the data.
    pub fn receive(&self, limit: Duration) -> io::Result<(Address, bool, Vec<u8>)> {
        let mut room = MAD_LEN;
        loop {
            let mut packet = vec![0; size_of::<Header>() + room];
            let mut len = c_int::try_from(room).expect("limited");
            // SAFETY: the packet has room for a header and `len` bytes.
            let code =
                unsafe { umad_recv(self.port, packet.as_mut_ptr(), &raw mut len, millis(limit)) };
            match (-code, usize::try_from(len).unwrap_or(0)) {
                (..=0, len) => {
                    let (header, data) = Header::read_from_prefix(&packet).expect("it has room");
                    return Ok((
                        header.address,
                        header.status == 0,
                        data[..len.min(room)].to_vec(),
                    ));
                }
                (libc::ENOSPC, needed) if (room + 1..=MAX_ANSWER_LEN).contains(&needed) => {
                    room = needed;
                }
                (errno, _) => return Err(io::Error::from_raw_os_error(errno)),
            }
        }
    }

    /// Each request's answer, if one came within three times `limit`.
    pub fn ask_all(&self, requests: &[(Address, Mad)], limit: Duration) -> Vec<Option<Vec<u8>>> {
        let mut answers = vec![None; requests.len()];
        let (mut unsent, mut open) = (0..requests.len(), Vec::new());
        loop {
            while open.len() < WINDOW
                && let Some(at) = unsent.next()
            {
                open.extend(self.send(requests[at].0, &requests[at].1, limit).ok().map(|()| at));
            }
            if open.is_empty() {
                return answers;
            }
            let Ok((_, arrived, bytes)) = self.receive(limit * (u32::from(TRIES) + 1)) else {
                open.clear();
                continue;
            };
            let mad = Mad::from_start(&bytes);
            let is_it = |at: &mut usize| requests[*at].1.transaction() == mad.transaction();
            if let Some(at) = open.extract_if(.., is_it).next() {
                answers[at] = (arrived && mad.answers(&requests[at].1)).then_some(bytes);
            }
        }
    }

    pub fn ask_within(&self, to: Address, request: &Mad, limit: Duration) -> io::Result<Vec<u8>> {
        self.ask_all(&[(to, request.clone())], limit).pop().flatten().ok_or_else(no_answer)
    }

    pub fn ask(&self, to: Address, request: &Mad) -> io::Result<Vec<u8>> {
        self.ask_within(to, request, TRY_LIMIT)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: the port is ours; closing it unregisters the agent.
        unsafe { umad_close_port(self.port) };
    }
}
