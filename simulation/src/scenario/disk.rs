//! The stores behind the server: a disk that reorders, fails, hangs and has a volatile cache; the
//! real RAM disk; and the file that NFS serves.

use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{
    Bdev, Channel, Geometry, IoError, IoResult, Pending, RamBdev, Request, Stability,
};
use millrace_reactor::{Buf, sleep};
use rustix::io::{Errno, pread, pwrite};

use crate::chance::{self, Hazard, Pace};
use crate::fabric::{self, SERVER};
use crate::oracle::{BLOCK_LEN, ledger};
use crate::report;

pub fn disk_delay() -> Duration {
    match chance::strikes(Hazard::DiskHang) {
        true => chance::outage() + Duration::from_millis(chance::pick(&[0, 2100])),
        false => chance::delay(Pace::Disk),
    }
}

/// Nothing that a dead process asks for is done.
fn is_working() -> bool {
    !fabric::is_halted(SERVER) && !chance::strikes(Hazard::DiskError)
}

fn block_at(offset: u64) -> usize {
    offset as usize / BLOCK_LEN
}

pub struct UnsteadyDisk;

impl Bdev for UnsteadyDisk {
    fn geometry(&self) -> Geometry {
        Geometry {
            block_len: BLOCK_LEN as u32,
            physical_block_len: BLOCK_LEN as u32,
            blocks: ledger(|it| it.len()) as u64,
            read_only: false,
            write_cache: true,
            can_discard: false,
        }
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(Self)
    }
}

impl Channel for UnsteadyDisk {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let began = ledger(|it| it.tick());
        Pending::spawn(move || async move {
            match request {
                Request::Read { offset, buf } => {
                    step().await?;
                    let mut bytes = vec![0; buf.len()];
                    ledger(|it| it.load(block_at(offset), &mut bytes));
                    buf.write(0, &bytes);
                }
                Request::Write { offset, buf, stability } => {
                    let (first, start) = (block_at(offset), buf.slice(..BLOCK_LEN).to_vec());
                    ledger(|it| it.note_in_back_end(first, &start, true));
                    let written = write(first, &buf, stability).await;
                    ledger(|it| it.note_in_back_end(first, &start, false));
                    written?;
                }
                Request::Flush => {
                    step().await?;
                    ledger(|it| it.stabilize(began));
                }
                Request::Discard { .. } | Request::WriteZeroes { .. } => {
                    return Err(IoError::Unsupported);
                }
            }
            // It may be done, and yet fail.
            if chance::one_in(4) { step().await } else { Ok(()) }
        })
    }
}

/// At times the end first, and the start later.
async fn write(first: usize, buf: &Buf, stability: Stability) -> IoResult {
    let blocks = buf.len() / BLOCK_LEN;
    let cut = if chance::one_in(4) { chance::below(blocks) } else { 0 };
    for part in [cut..blocks, 0..cut].into_iter().filter(|part| !part.is_empty()) {
        step().await?;
        let bytes = buf.slice(part.start * BLOCK_LEN..part.end * BLOCK_LEN).to_vec();
        ledger(|it| it.land(first + part.start, &bytes, stability == Stability::Stable));
    }
    Ok(())
}

async fn step() -> IoResult {
    sleep(disk_delay()).await;
    is_working().ok_or(IoError::Failed)
}

/// The RAM disk, which is sent from in place. Here it outlives its process and its power.
pub struct WatchedRam(Arc<RamBdev>);

struct WatchedChannel(Rc<dyn Channel>);

impl WatchedRam {
    pub fn new() -> Self {
        let len = ledger(|it| it.len()) * BLOCK_LEN;
        Self(Arc::new(RamBdev::new(len as u64, BLOCK_LEN as u32).expect("a little memory")))
    }
}

impl Bdev for WatchedRam {
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        let (channel, len) = (self.0.clone().open(), self.geometry().bytes());
        let start = channel.view(0, len as usize).expect("it is in one piece").as_ptr() as u64;
        fabric::expect_changes(start..start + len);
        Rc::new(WatchedChannel(channel))
    }
}

impl Channel for WatchedChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        if fabric::is_halted(SERVER) {
            return Pending::done(Err(IoError::Offline));
        } else if let Request::Write { offset, buf, .. } = &request {
            ledger(|it| it.land(block_at(*offset), &buf.to_vec(), true));
        }
        self.0.clone().submit(request)
    }

    fn view(&self, offset: u64, len: usize) -> Option<Buf> {
        self.0.view(offset, len)
    }

    fn store(&self, offset: u64, buf: &Buf) -> bool {
        let is_stored = !fabric::is_halted(SERVER) && self.0.store(offset, buf);
        if is_stored {
            report::count("SRP writes served at once");
            ledger(|it| it.land(block_at(offset), &buf.to_vec(), true));
        }
        is_stored
    }
}

pub fn read_file(fd: BorrowedFd<'_>, bytes: &mut [u8], offset: u64) -> Result<usize, Errno> {
    if is_working() { pread(fd, bytes, offset) } else { Err(Errno::IO) }
}

/// It may be short.
pub fn write_file(fd: BorrowedFd<'_>, bytes: &[u8], offset: u64) -> Result<usize, Errno> {
    if !is_working() {
        return Err(Errno::IO);
    }
    let blocks = bytes.len() / BLOCK_LEN;
    let bytes = if chance::one_in(8) { &bytes[..blocks.div_ceil(2) * BLOCK_LEN] } else { bytes };
    ledger(|it| it.land(block_at(offset), bytes, true));
    pwrite(fd, bytes, offset)
}
