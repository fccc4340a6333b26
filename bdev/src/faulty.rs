//! A disk that fails on request, for trying hosts and applications.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use millrace_meter::Kind;
use millrace_reactor::{Buf, BufferCache, buffer, sleep};
use parking_lot::Mutex;

use crate::interface::shaped_like_base;
use crate::{Bdev, Channel, IoError, IoResult, Pending, Request};

const RESUME_CHECK_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Fail,
    /// The request waits for [`FaultyDisk::resume`].
    Hold,
    /// One byte of the data is XORed with `mask`.
    Corrupt {
        offset: usize,
        mask: u8,
    },
}

pub struct FaultyDisk {
    base: Arc<dyn Bdev>,
    /// Spares requests the lock while there is nothing to inject.
    armed: AtomicBool,
    /// By kind of request: a fault, and how many more requests meet it.
    faults: Mutex<[Option<(Fault, u64)>; 4]>,
    resumptions: AtomicU64,
}

impl FaultyDisk {
    pub fn new(base: Arc<dyn Bdev>) -> Self {
        let (armed, faults, resumptions) = Default::default();
        Self { base, armed, faults, resumptions }
    }

    /// The next `count` requests of `kind` meet `fault`. Flushes are [`Kind::Other`].
    pub fn inject(&self, kind: Kind, fault: Fault, count: u64) {
        let mut faults = self.faults.lock();
        faults[kind as usize] = (count > 0).then_some((fault, count));
        self.armed.store(true, Release);
    }

    /// Lets the requests that are being held go on.
    pub fn resume(&self) {
        self.resumptions.fetch_add(1, Release);
    }

    /// Ends all faults, so that whatever is in flight can finish.
    pub fn heal(&self) {
        *self.faults.lock() = Default::default();
        self.resume();
    }

    /// With the count of resumptions so far.
    fn next_fault(&self, kind: Kind) -> Option<(Fault, u64)> {
        if !self.armed.load(Acquire) {
            return None;
        }
        let mut faults = self.faults.lock();
        self.armed.store(faults.iter().any(Option::is_some), Release);
        let (fault, count) = faults[kind as usize].take()?;
        faults[kind as usize] = (count > 1).then_some((fault, count - 1));
        Some((fault, self.resumptions.load(Acquire)))
    }
}

impl Bdev for FaultyDisk {
    shaped_like_base!();

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(FaultyChannel { base: self.base.clone().open(), disk: self })
    }
}

struct FaultyChannel {
    base: Rc<dyn Channel>,
    disk: Arc<FaultyDisk>,
}

impl Channel for FaultyChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let base = self.base.clone();
        match self.disk.next_fault(request.kind_and_len().0) {
            None => base.submit(request),
            Some((Fault::Fail, _)) => Pending::done(Err(IoError::Failed)),
            Some((Fault::Hold, resumptions)) => Pending::spawn(move || async move {
                while self.disk.resumptions.load(Acquire) == resumptions {
                    sleep(RESUME_CHECK_PERIOD).await;
                }
                base.submit(request).await
            }),
            Some((Fault::Corrupt { offset, mask }, _)) => {
                Pending::spawn(move || corrupt(base, request, offset, mask))
            }
        }
    }

    fn buffers(&self) -> Option<Rc<BufferCache>> {
        self.base.buffers()
    }
}

async fn corrupt(base: Rc<dyn Channel>, request: Request, at: usize, mask: u8) -> IoResult {
    let damage = |buf: &Buf| {
        if at < buf.len() {
            let mut byte = [0];
            buf.read(at, &mut byte);
            buf.write(at, &[byte[0] ^ mask]);
        }
    };
    match request.clone() {
        Request::Read { buf, .. } => base.submit(request).await.map(|()| damage(&buf)),
        Request::Write { offset, buf, stability } => {
            // The caller's buffer may be used again, or be a host's own memory.
            let copy = buffer(buf.len()).await.map_err(|_| IoError::Failed)?;
            copy.copy_from(&buf);
            damage(&copy);
            base.submit(Request::Write { offset, buf: copy, stability }).await
        }
        _ => base.submit(request).await,
    }
}
