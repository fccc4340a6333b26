//! Commands to /dev/ublk-control, in the layouts of the kernel's `ublk_cmd.h`.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::ioctl::opcode::{read, read_write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ANY_NUMBER: u32 = u32::MAX;

pub const RECOVERY: u64 = 1 << 3 | 1 << 4;
/// Data moves by `pread` and `pwrite`, so a request has a buffer only while it needs one.
pub const USER_COPY: u64 = 1 << 7;
pub const UPDATE_SIZE: u64 = 1 << 10;

pub const STATE_DEAD: u16 = 0;
pub const STATE_LIVE: u16 = 1;
pub const STATE_QUIESCED: u16 = 2;

pub const READ_ONLY: u32 = 1;
pub const VOLATILE_CACHE_AND_FUA: u32 = 1 << 2 | 1 << 3;

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Info {
    pub queues: u16,
    pub depth: u16,
    pub state: u16,
    pub _pad0: u16,
    pub max_io_len: u32,
    pub number: u32,
    pub server_pid: i32,
    pub _pad1: u32,
    pub flags: u64,
    /// The kernel keeps this for the server, and never looks at it.
    pub label: u64,
    pub _rest: [u64; 3],
}

/// The basic and discard parameters.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Parameters {
    pub len: u32,
    pub types: u32,
    pub attributes: u32,
    pub logical_shift: u8,
    pub physical_shift: u8,
    pub optimal_shift: u8,
    pub minimum_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_zeroing_sectors: u32,
    pub max_discard_segments: u16,
    pub _pad: [u16; 3],
}

#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
struct Header {
    number: u32,
    queue: u16,
    len: u16,
    address: u64,
    value: u64,
    _rest: u64,
}

/// The commands that take no structure.
#[derive(Clone, Copy)]
pub enum Verb {
    Delete = 0x05,
    Start = 0x06,
    Stop = 0x07,
    BeginRecovery = 0x10,
    EndRecovery = 0x11,
    Resize = 0x15,
}

pub struct Control {
    device: File,
    /// Apart from the pollers' rings, since these commands need entries of 128 bytes.
    ring: IoUring<squeue::Entry128, cqueue::Entry>,
    serial: u64,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let device = OpenOptions::new().read(true).write(true).open("/dev/ublk-control")?;
        Ok(Self { device, ring: IoUring::builder().build(4)?, serial: 0 })
    }

    /// Fills in the number, and clears the flags that the kernel lacks.
    pub fn add(&mut self, info: Info) -> io::Result<Info> {
        self.exchange(read_write::<Header>(b'u', 0x04), info.number, info)
    }

    pub fn info(&mut self, number: u32) -> io::Result<Info> {
        self.exchange(read::<Header>(b'u', 0x02), number, Info::default())
    }

    pub fn set_parameters(&mut self, number: u32, parameters: Parameters) -> io::Result<()> {
        let parameters = Parameters { types: 0b11, len: PARAMETERS_LEN, ..parameters };
        self.exchange(read_write::<Header>(b'u', 0x08), number, parameters).map(drop)
    }

    pub fn parameters(&mut self, number: u32) -> io::Result<Parameters> {
        let blank = Parameters { len: PARAMETERS_LEN, ..Parameters::default() };
        self.exchange(read::<Header>(b'u', 0x09), number, blank)
    }

    /// If `patience` runs out, the command goes on until this is dropped.
    pub fn tell(
        &mut self,
        verb: Verb,
        number: u32,
        value: u64,
        patience: Option<Duration>,
    ) -> io::Result<()> {
        let header = Header { number, value, ..Header::default() };
        self.run(read_write::<Header>(b'u', verb as u8), header, patience)
    }

    fn exchange<T: FromBytes + IntoBytes>(
        &mut self,
        code: u32,
        number: u32,
        value: T,
    ) -> io::Result<T> {
        let mut value = Box::new(value);
        let bytes = value.as_mut_bytes();
        let len = bytes.len().try_into().expect("the structures are small");
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        match self.run(code, Header { number, len, address, ..Header::default() }, None) {
            Ok(()) => Ok(*value),
            Err(error) => {
                if !self.ring.submission().is_empty() {
                    std::mem::forget(value);
                }
                Err(error)
            }
        }
    }

    fn run(&mut self, code: u32, header: Header, patience: Option<Duration>) -> io::Result<()> {
        let (mut payload, header) = ([0; 80], Header { queue: u16::MAX, ..header });
        payload[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        self.serial += 1;
        let command = opcode::UringCmd80::new(Fd(self.device.as_raw_fd()), code).cmd(payload);
        // SAFETY: only `exchange` passes an address. It waits for the end, and leaks the memory
        // if the entry could not be submitted.
        unsafe { self.ring.submission().push(&command.build().user_data(self.serial)) }
            .map_err(io::Error::other)?;
        self.ring.submit()?;
        let deadline = patience.map(|patience| Instant::now() + patience);
        loop {
            if let Some(done) = self.ring.completion().find(|it| it.user_data() == self.serial) {
                return match done.result() {
                    0.. => Ok(()),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let step = Timespec::from(Duration::from_millis(200));
            let _ = self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&step));
        }
    }
}

const PARAMETERS_LEN: u32 = 64;
const _: () = assert!(size_of::<Parameters>() == PARAMETERS_LEN as usize);
const _: () = assert!(size_of::<Info>() == 64 && size_of::<Header>() == 32);
