//! A device of the kernel's NBD driver, served over a socket pair.
//!
//! There is one connection, because with more the driver gives up on one whose request is slow
//! and sends the request again, so that an old write could land after a newer one.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_lite::future;
use millrace_bdev::{Bdev, Geometry, Request};
use millrace_reactor::{Buf, HOUSEKEEPING, PAGE_LEN, Pollers, Region, Semaphore, ring, spawn};
use rustix::io::Errno;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::disk::Disk;
use super::{Driver, HostError, Serving, Started, WhenBusy, cannot, seize, thread_name};

/// The thread that the kernel names as a device's owner. It also marks the device as ours.
const OWNER: &str = "millrace-nbd";
const PATIENCE: Duration = Duration::from_secs(30);
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const REPLY_LEN: usize = 16;
/// The most that the driver can be set to read or write at once.
const MAX_DATA_LEN: u32 = 32 << 20;

#[derive(Clone, Copy)]
enum Control {
    SetSocket = 0xab00,
    SetBlockLen = 0xab01,
    SetSize = 0xab02,
    Run = 0xab03,
    ClearSocket = 0xab04,
    Disconnect = 0xab08,
    SetTimeout = 0xab09,
    SetFlags = 0xab0a,
}

fn control(device: &File, request: Control, value: u64) -> io::Result<()> {
    // SAFETY: all of these requests take a number, and none an address.
    match unsafe { libc::ioctl(device.as_raw_fd(), request as libc::Ioctl, value) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn open(number: u32) -> Result<File, HostError> {
    let path = Driver::Nbd.path(number);
    OpenOptions::new().read(true).open(&path).map_err(cannot(format!("open {}", path.display())))
}

fn owner(number: u32) -> Option<i32> {
    fs::read_to_string(Driver::Nbd.sysfs(number, "pid")).ok()?.trim().parse().ok()
}

pub fn check() -> Result<(), HostError> {
    match fs::exists("/sys/module/nbd") {
        Ok(true) if rustix::process::geteuid().is_root() => Ok(()),
        Ok(true) => Err(HostError::NotRoot),
        _ => Err(HostError::NoNbd),
    }
}

/// Gives the socket to a device. The driver takes it only if no other thread has given it one.
fn claim(wanted: Option<u32>, socket: &UnixStream) -> Result<(u32, File), HostError> {
    let present = (0..).take_while(|number| Driver::Nbd.sysfs(*number, "").exists());
    let numbers: Vec<u32> = wanted.map_or_else(|| present.collect(), |number| vec![number]);
    for number in numbers.into_iter().filter(|number| owner(*number).is_none()) {
        let device = open(number)?;
        match control(&device, Control::SetSocket, socket.as_raw_fd().cast_unsigned().into()) {
            Ok(()) => return Ok((number, device)),
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            Err(error) => return Err(cannot("set up an NBD device")(error)),
        }
    }
    Err(wanted.map_or(HostError::NoFreeNbd, |number| HostError::Taken(Driver::Nbd.path(number))))
}

fn describe(device: &File, geometry: &Geometry) -> io::Result<()> {
    let (has_flags, read_only, flush_and_fua, discard, zeroing) = (1, 2, 4 | 8, 32, 64);
    let flags = match geometry {
        Geometry { read_only: true, .. } => read_only,
        Geometry { can_discard: true, .. } => flush_and_fua | zeroing | discard,
        _ => flush_and_fua | zeroing,
    };
    control(device, Control::SetFlags, has_flags | flags)?;
    // An earlier user's timeout would otherwise still apply.
    control(device, Control::SetTimeout, 0)?;
    control(device, Control::SetBlockLen, geometry.block_len.into())?;
    control(device, Control::SetSize, geometry.bytes())
}

pub fn start(
    bdev: &Arc<dyn Bdev>,
    pollers: &Pollers,
    wanted: Option<u32>,
    serving: Serving,
) -> Result<Started, HostError> {
    check()?;
    let failed = || cannot("set up an NBD device");
    let (ours, kernels) = UnixStream::pair().map_err(failed())?;
    let (geometry, placement) = (bdev.geometry(), pollers.place(None));
    let (poller, bdev, for_server) = (placement.clone(), bdev.clone(), serving.clone());
    let held = Box::new((placement, for_server));
    future::block_on(poller.call(move || serve(ours, bdev, held)))?.map_err(failed())?;

    let (number, device) = claim(wanted, &kernels)?;
    describe(&device, &geometry).map_err(failed())?;
    let (report, ended) = mpsc::channel();
    let run = move || {
        let _ = report.send(control(&device, Control::Run, 0));
        let _ = control(&device, Control::ClearSocket, 0);
        drop((device, kernels, serving));
    };
    std::thread::Builder::new().name(OWNER.into()).spawn(run).map_err(failed())?;
    let size = || fs::read_to_string(Driver::Nbd.sysfs(number, "size")).unwrap_or_default();
    while owner(number).is_none() || size().trim() == "0" {
        if let Ok(outcome) = ended.recv_timeout(Duration::from_millis(2)) {
            return Err(failed()(outcome.err().unwrap_or(io::ErrorKind::BrokenPipe.into())));
        }
    }
    let resize =
        move |bytes| control(&open(number).map_err(io::Error::other)?, Control::SetSize, bytes);
    Ok(Started { number, recovered: false, bytes: geometry.bytes(), resize: Box::new(resize) })
}

pub fn remove(number: u32, busy: WhenBusy) -> Result<(), HostError> {
    let path = Driver::Nbd.path(number);
    let thread = owner(number).ok_or_else(|| HostError::NotOurs(path.clone()))?;
    let name = thread_name(thread);
    if name.as_ref().is_some_and(|name| name != OWNER) {
        return Err(HostError::NotOurs(path));
    }
    let device = seize(&path, busy, name.is_some())?.map_or_else(|| open(number), Ok)?;
    let request = if name.is_some() { Control::Disconnect } else { Control::ClearSocket };
    control(&device, request, 0).map_err(cannot(format!("detach {}", path.display())))?;
    drop(device);
    let since = Instant::now();
    while thread_name(thread).is_some() && since.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes)]
struct Header {
    magic: U32,
    flags: U16,
    command: U16,
    cookie: [u8; 8],
    offset: U64,
    len: U32,
}

/// Starts to answer the requests on `socket`, on the calling poller. Keeps `held` until it ends.
pub async fn serve(socket: UnixStream, bdev: Arc<dyn Bdev>, held: Box<dyn Send>) -> io::Result<()> {
    let disk = Disk::open(bdev).await?;
    let headers = Buf::from_region(Arc::new(HOUSEKEEPING.run(|| Region::private(PAGE_LEN)).await?));
    let server = Server {
        socket,
        disk,
        request: headers.slice(..size_of::<Header>()),
        reply: headers.slice(PAGE_LEN - REPLY_LEN..),
        sending: Semaphore::new(1),
        _held: held,
    };
    spawn(async move { drop(Rc::new(server).serve().await) });
    Ok(())
}

struct Server {
    socket: UnixStream,
    disk: Disk,
    request: Buf,
    reply: Buf,
    /// Held from a reply's header to the end of its data.
    sending: Semaphore,
    _held: Box<dyn Send>,
}

impl Server {
    /// The socket closes once this has ended and every request has been answered.
    async fn serve(self: Rc<Self>) -> io::Result<()> {
        loop {
            self.receive(self.request.clone()).await?;
            let mut header = Header::new_zeroed();
            self.request.read(0, header.as_mut_bytes());
            let data = match (header.magic.get(), header.command.get()) {
                (_, 0 | 1) if header.len.get() > MAX_DATA_LEN => return Ok(()),
                (REQUEST_MAGIC, 1) => Some(self.receive_data(header.len.get() as usize).await?),
                (REQUEST_MAGIC, 0 | 3..) => None,
                _ => return Ok(()),
            };
            let server = self.clone();
            spawn(async move {
                let result = server.carry_out(header, data).await;
                if server.answer(header.cookie, result).await.is_err() {
                    let _ = server.socket.shutdown(std::net::Shutdown::Both);
                }
            });
        }
    }

    async fn receive_data(&self, len: usize) -> io::Result<Buf> {
        let buf = self.disk.buffer(len).await?;
        self.receive(buf.clone()).await.map(|()| buf)
    }

    async fn receive(&self, mut rest: Buf) -> io::Result<()> {
        while !rest.is_empty() {
            match ring::recv(&self.socket, &rest).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => rest = rest.slice(count..),
            }
        }
        Ok(())
    }

    async fn carry_out(&self, header: Header, data: Option<Buf>) -> Result<Option<Buf>, Errno> {
        let (offset, len, force) =
            (header.offset.get(), header.len.get(), header.flags.get() & 1 != 0);
        match (header.command.get(), data) {
            (0, _) => return self.disk.read(offset, len as usize).await.map(Some),
            (1, Some(buf)) => self.disk.write(offset, buf, force).await?,
            (3, _) => self.disk.run(Request::Flush).await?,
            (4, _) => self.disk.run(Request::Discard { offset, len: len.into() }).await?,
            (6, _) => self.disk.zero(offset, len.into(), force).await?,
            _ => return Err(Errno::INVAL),
        }
        Ok(None)
    }

    async fn answer(&self, cookie: [u8; 8], result: Result<Option<Buf>, Errno>) -> io::Result<()> {
        let _turn = self.sending.acquire(1).await;
        let error = result.as_ref().map_or_else(|errno| errno.raw_os_error(), |_| 0);
        self.reply.write(0, &REPLY_MAGIC.to_be_bytes());
        self.reply.write(4, &error.to_be_bytes());
        self.reply.write(8, &cookie);
        for mut rest in [Some(self.reply.clone()), result.ok().flatten()].into_iter().flatten() {
            while !rest.is_empty() {
                rest = rest.slice(ring::send(&self.socket, &rest, 0).await?..);
            }
        }
        Ok(())
    }
}
