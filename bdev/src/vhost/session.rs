//! One connection to the back end: the handshake, and what it says of its drive.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use millrace_reactor::Region;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::VhostSettings;
use super::ring::{self, Command, Ring, SECTOR_LEN};
use crate::{Geometry, whole_blocks};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
const SERIAL_LEN: usize = 20;

// Feature bits.
const SIZE_MAX: u64 = 1 << 1;
const READ_ONLY: u64 = 1 << 5;
const BLOCK_SIZE: u64 = 1 << 6;
const FLUSH: u64 = 1 << 9;
const TOPOLOGY: u64 = 1 << 10;
const CACHE_SWITCH: u64 = 1 << 11;
const MULTIQUEUE: u64 = 1 << 12;
const DISCARD: u64 = 1 << 13;
const WRITE_ZEROES: u64 = 1 << 14;
const PROTOCOL_FEATURES: u64 = 1 << 30;
const VERSION_1: u64 = 1 << 32;
const WANTED: u64 = SIZE_MAX
    | READ_ONLY
    | BLOCK_SIZE
    | FLUSH
    | TOPOLOGY
    | CACHE_SWITCH
    | MULTIQUEUE
    | DISCARD
    | WRITE_ZEROES
    | PROTOCOL_FEATURES
    | VERSION_1;

const CONFIG_LEN: u32 = 60;
const CACHE_SWITCH_AT: u32 = 32;

/// What a drive is like. Lengths are whole blocks, and 0 means that it lacks the command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drive {
    pub geometry: Geometry,
    pub max_data_len: u64,
    pub max_discard_len: u64,
    pub max_zeroes_len: u64,
}

pub struct Doorbells {
    kick: EventFd,
    call: EventFd,
}

impl Doorbells {
    pub fn kick(&self) {
        // It fails only if the count is full, and the back end then has a kick waiting.
        let _ = self.kick.write(1);
    }

    pub fn call(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.call.as_raw_fd()) }
    }
}

pub struct Session {
    pub socket: UnixStream,
    pub doorbells: Vec<Doorbells>,
    frontend: Frontend,
    features: u64,
}

fn refusal(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn protocol(error: vhost::Error) -> io::Error {
    refusal(format!("it does not answer as a vhost-user-blk back end does ({error})"))
}

/// Does not wait for a listener whose backlog is full.
fn dial(settings: &VhostSettings) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(&settings.socket)?)?;
    rustix::io::ioctl_fionbio(&socket, false)?;
    Ok(socket.into())
}

impl Session {
    /// Starts every queue empty, so no poller may be using one. Gives the drive's serial too.
    pub fn open(
        settings: &VhostSettings,
        memory: &Arc<Region>,
    ) -> io::Result<(Self, Drive, String)> {
        let socket = dial(settings)?;
        let (watched, (done, deadline)) = (socket.try_clone()?, mpsc::channel::<()>());
        // The library tries a read again when it times out, so only closing the socket ends one.
        let watchdog =
            std::thread::Builder::new().name("vhost-deadline".into()).spawn(move || {
                let expired =
                    deadline.recv_timeout(HANDSHAKE_LIMIT) == Err(RecvTimeoutError::Timeout);
                expired && watched.shutdown(Shutdown::Both).is_ok()
            })?;
        let opened = Self::greet(socket, settings.queues).and_then(|mut session| {
            let drive = session.drive(settings)?;
            session.start_queues(memory, settings.queues).map_err(protocol)?;
            let serial = session.identify(memory)?;
            Ok((session, drive, serial))
        });
        drop(done);
        if watchdog.join().unwrap_or(true) {
            let why = "it does not answer; it may be hung, or serving another client";
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
        }
        opened
    }

    fn greet(socket: UnixStream, queues: usize) -> io::Result<Self> {
        let mut frontend = Frontend::from_stream(socket.try_clone()?, 1);
        frontend.set_owner().map_err(protocol)?;
        let features = frontend.get_features().map_err(protocol)? & WANTED;
        let wanted = Protocol::MQ | Protocol::REPLY_ACK | Protocol::CONFIG;
        let agreed = frontend.get_protocol_features().map_err(protocol)? & wanted;
        if features & VERSION_1 == 0 || !agreed.contains(Protocol::CONFIG) {
            return Err(refusal("it is not a VIRTIO 1 block device"));
        }
        frontend.set_protocol_features(agreed).map_err(protocol)?;
        let offered = match agreed.contains(Protocol::MQ) {
            true => frontend.get_queue_num().map_err(protocol)?,
            false => 1,
        };
        if offered < queues as u64 {
            return Err(refusal(format!(
                "it has {offered} queues, and each of {queues} pollers needs one; give it more \
                 (num-queues={queues})"
            )));
        }
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        frontend.set_features(features).map_err(protocol)?;
        // A cache that can be switched lies in the back end's process, and would die with it.
        if features & CACHE_SWITCH != 0 {
            frontend
                .set_config(CACHE_SWITCH_AT, VhostUserConfigFlags::empty(), &[0])
                .map_err(protocol)?;
        }
        Ok(Self { socket, doorbells: Vec::new(), frontend, features })
    }

    /// Asks the back end, and waits for as long as that takes.
    pub fn drive(&self, settings: &VhostSettings) -> io::Result<Drive> {
        let (flags, blank) = (VhostUserConfigFlags::empty(), [0; CONFIG_LEN as usize]);
        let (_, config) =
            self.frontend.clone().get_config(0, CONFIG_LEN, flags, &blank).map_err(protocol)?;
        let has = |feature| self.features & feature != 0;
        let word = |at: usize| config[at..].first_chunk().copied().map_or(0, u32::from_le_bytes);
        let sectors = u64::from(word(0)) | u64::from(word(4)) << 32;
        let block_len = if has(BLOCK_SIZE) { word(20) } else { 512 };
        let block = u64::from(block_len.max(1));
        let whole = |len: u64| len.min(1 << 30) / block * block;
        let size = sectors.saturating_mul(SECTOR_LEN);
        let blocks =
            whole_blocks(size - size % block, block_len).map_err(|it| refusal(it.to_string()))?;
        let most =
            |feature, at| if has(feature) { whole(u64::from(word(at)) * SECTOR_LEN) } else { 0 };
        let max_data_len = match word(8) {
            len @ 1.. if has(SIZE_MAX) => whole(len.into()),
            _ => whole(u64::MAX),
        };
        if max_data_len == 0 {
            return Err(refusal("it takes less than a block at once"));
        }
        let (max_discard_len, max_zeroes_len) = (most(DISCARD, 36), most(WRITE_ZEROES, 48));
        let geometry = Geometry {
            block_len,
            physical_block_len: block_len << if has(TOPOLOGY) { config[24].min(7) } else { 0 },
            blocks,
            read_only: settings.read_only || has(READ_ONLY),
            write_cache: has(FLUSH)
                && !(has(CACHE_SWITCH) && config[CACHE_SWITCH_AT as usize] == 0),
            can_discard: max_discard_len > 0,
        };
        Ok(Drive { geometry, max_data_len, max_discard_len, max_zeroes_len })
    }

    fn start_queues(&mut self, memory: &Arc<Region>, queues: usize) -> vhost::Result<()> {
        let base = memory.as_ptr() as u64;
        self.frontend.set_mem_table(&[VhostUserMemoryRegionInfo {
            guest_phys_addr: base,
            memory_size: memory.len() as u64,
            userspace_addr: base,
            mmap_offset: 0,
            mmap_handle: memory.memfd().expect("shareable memory").as_raw_fd(),
        }])?;
        for index in 0..queues {
            Ring::clear(memory, index);
            let at = |offset: usize| base + (index * ring::QUEUE_LEN + offset) as u64;
            let bell = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(vhost::Error::IOError);
            let bells = Doorbells { kick: bell()?, call: bell()? };
            let place = VringConfigData {
                queue_max_size: ring::SIZE,
                queue_size: ring::SIZE,
                desc_table_addr: at(ring::DESCRIPTORS),
                used_ring_addr: at(ring::USED),
                avail_ring_addr: at(ring::AVAILABLE),
                ..VringConfigData::default()
            };
            self.frontend.set_vring_num(index, ring::SIZE)?;
            self.frontend.set_vring_base(index, 0)?;
            self.frontend.set_vring_addr(index, &place)?;
            self.frontend.set_vring_call(index, &bells.call)?;
            self.frontend.set_vring_kick(index, &bells.kick)?;
            self.frontend.set_vring_enable(index, true)?;
            self.doorbells.push(bells);
        }
        Ok(())
    }

    /// Empty if the back end has no serial number.
    fn identify(&self, memory: &Arc<Region>) -> io::Result<String> {
        let mut ring = Ring::adopt(memory, 0);
        let (into, deadline) = (ring.scratch(SERIAL_LEN), Instant::now() + HANDSHAKE_LIMIT);
        ring.push(0, &Command::Identify { into: into.clone() });
        ring.publish();
        self.doorbells[0].kick();
        while ring.pop().map_err(refusal)?.is_none() {
            if Instant::now() > deadline {
                return Err(refusal("it does not serve its queue"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let serial = into.to_vec().into_iter().take_while(|byte| *byte != 0).collect::<Vec<_>>();
        Ok(serial.trim_ascii().escape_ascii().to_string())
    }

    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
