//! A poller's completion queues, shared by its connections on one device.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::{io, mem};

use futures_lite::FutureExt;
use millrace_reactor::{HOUSEKEEPING, Idling, Semaphore, Source, oneshot, ring, spawn, watch};
use rdma_sys::*;

use super::device::{Device, Driver};
use super::presence::Lease;
use super::{context, made};
use crate::census::{self, Counted};
use crate::connection::Switchboard;
use crate::fabric::{Arrival, Fault};

/// Room for a dozen connections of the usual size.
const ENTRIES: usize = 8191;
/// Less than a deep queue, so that the first answers leave while the rest are being served.
const BATCH: u8 = 16;

thread_local! {
    static QUEUES: RefCell<Vec<Weak<CompletionQueue>>> = const { RefCell::new(Vec::new()) };
    /// Logins that come together share a new queue, and do not each make one.
    static MAKING: Semaphore = Semaphore::new(1);
}

/// A completion queue and its event channel. Making and dropping it can block.
pub(super) struct RawQueue {
    queue: NonNull<ibv_cq>,
    channel: Channel,
    /// After the channel, which must be destroyed first.
    _lease: Arc<Lease>,
    _counted: Counted,
}

struct Channel(NonNull<ibv_comp_channel>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for RawQueue {}
// SAFETY: as above.
unsafe impl Sync for RawQueue {}

impl RawQueue {
    pub fn new(device: &'static Device, entries: usize, core: usize) -> io::Result<Self> {
        let _lease = device.presence.lease()?;
        let number = |value: usize| i32::try_from(value).map_err(io::Error::other);
        let (entries, vector) = (number(entries)?, number(core % device.completion_vectors)?);
        // SAFETY: the context is open.
        let channel = Channel(made(unsafe { ibv_create_comp_channel(device.context()) })?);
        rustix::io::ioctl_fionbio(&channel, true)?;
        let events = channel.0.as_ptr();
        // SAFETY: the context and the channel are open.
        let queue =
            unsafe { ibv_create_cq(device.context(), entries, ptr::null_mut(), events, vector) };
        let queue = made(queue).map_err(context("make a completion queue"))?;
        Ok(Self { queue, channel, _lease, _counted: Counted::new(&census::COMPLETION_QUEUES) })
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.queue.as_ptr()
    }

    #[inline]
    pub fn poll(&self, mut each: impl FnMut(&ibv_wc)) -> bool {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH as usize];
        // SAFETY: the queue is alive, and `batch` has room for that many completions.
        let found = unsafe { ibv_poll_cq(self.as_ptr(), BATCH.into(), batch.as_mut_ptr().cast()) };
        let found = usize::try_from(found).unwrap_or(0);
        // SAFETY: the library filled in that many.
        batch[..found].iter().for_each(|completion| each(unsafe { completion.assume_init_ref() }));
        found > 0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open while it lives.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for RawQueue {
    fn drop(&mut self) {
        // SAFETY: queue pairs keep their queue alive, and every event read was acknowledged.
        unsafe { ibv_destroy_cq(self.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its only queue is destroyed first.
        unsafe { ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

struct CompletionQueue {
    raw: Arc<RawQueue>,
    device: &'static Device,
    switchboard: Switchboard,
    unreserved: Cell<usize>,
    _stops_alarm: oneshot::Sender<()>,
}

/// Room for every request that one connection can have posted, so that no queue can overflow.
pub(super) struct Reservation {
    queue: Rc<CompletionQueue>,
    entries: usize,
}

impl Reservation {
    pub async fn new(device: &'static Device, entries: usize) -> io::Result<Self> {
        let _turn = MAKING.with(Clone::clone).acquire(1).await;
        let suits = |queue: &Rc<CompletionQueue>| {
            ptr::eq(queue.device, device) && queue.unreserved.get() >= entries
        };
        let known = QUEUES.with_borrow_mut(|queues| {
            queues.retain(|queue| queue.strong_count() > 0);
            queues.iter().filter_map(Weak::upgrade).find(suits)
        });
        let queue = match known {
            Some(queue) => queue,
            None => CompletionQueue::new(device, entries).await?,
        };
        queue.unreserved.set(queue.unreserved.get() - entries);
        Ok(Self { queue, entries })
    }

    pub fn queue(&self) -> Arc<RawQueue> {
        self.queue.raw.clone()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.unreserved.set(self.queue.unreserved.get() + self.entries);
    }
}

impl CompletionQueue {
    async fn new(device: &'static Device, at_least: usize) -> io::Result<Rc<Self>> {
        let entries = ENTRIES.min(device.facts.max_completions).max(at_least);
        // SAFETY: takes no argument. Unlike rustix's, this call works under valgrind.
        let core = usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0);
        let raw = Arc::new(HOUSEKEEPING.run(move || RawQueue::new(device, entries, core)).await?);
        let (_stops_alarm, stop) = oneshot::channel();
        let queue = Rc::new(Self {
            raw: raw.clone(),
            device,
            switchboard: Switchboard::of_this_poller(),
            unreserved: Cell::new(entries),
            _stops_alarm,
        });
        spawn(async move {
            let alarm = async {
                let error = ring::alarm(&raw.channel).await;
                tracing::error!("cannot wait for completions: {error}");
                None
            };
            stop.or(alarm).await;
            HOUSEKEEPING.detach(move || drop(raw));
        });
        watch(&queue);
        QUEUES.with_borrow_mut(|queues| queues.push(Rc::downgrade(&queue)));
        Ok(queue)
    }
}

#[inline]
fn arrival(completion: &ibv_wc, driver: Driver) -> Arrival {
    // Soft-RoCE passes on the kernel's number for the flag, which here stands for another.
    let flags = match driver {
        Driver::Hardware | Driver::SoftIwarp => ibv_wc_flags::IBV_WC_WITH_INV,
        Driver::SoftRoce => ibv_wc_flags::IBV_WC_WITH_INV | ibv_wc_flags::IBV_WC_IP_CSUM_OK,
    };
    let has_key = completion.wc_flags & flags.0 != 0;
    // SAFETY: the union's fields are all one integer, and the flag says that it has been set.
    let key = || unsafe { completion.imm_data_invalidated_rkey_union.invalidated_rkey };
    Arrival { len: completion.byte_len, revoked: has_key.then(key) }
}

fn fault(status: ibv_wc_status::Type) -> Fault {
    use ibv_wc_status::*;
    Fault::Failed(match status {
        IBV_WC_WR_FLUSH_ERR => return Fault::Flushed,
        IBV_WC_LOC_LEN_ERR => "the peer sent a message longer than was agreed",
        IBV_WC_REM_ACCESS_ERR => "the peer refused access to its memory: a bad key or range",
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => "the peer's device refused a request",
        IBV_WC_RETRY_EXC_ERR => "the peer does not answer",
        IBV_WC_RNR_RETRY_EXC_ERR => "the peer has no receive posted",
        IBV_WC_MW_BIND_ERR => "a memory window could not be bound",
        _ => "the device failed a request",
    })
}

impl Source for CompletionQueue {
    fn poll(&self) -> bool {
        self.raw.poll(|completion| {
            let outcome = match completion.status {
                ibv_wc_status::IBV_WC_SUCCESS => Ok(arrival(completion, self.device.driver)),
                status => Err(fault(status)),
            };
            self.switchboard.complete(completion.wr_id, outcome);
        })
    }

    fn arm(&self) {
        // SAFETY: the queue is alive. A failure means that the device is gone, which ends its
        // connections anyway.
        unsafe { ibv_req_notify_cq(self.raw.as_ptr(), 0) };
    }

    /// Each arming makes one event at most, so taking one here keeps up.
    fn disarm(&self) {
        // SAFETY: the channel is open and does not block, and null pointers are valid zeroes.
        unsafe {
            let (mut queue, mut context) = mem::zeroed();
            if ibv_get_cq_event(self.raw.channel.0.as_ptr(), &raw mut queue, &raw mut context) == 0
            {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }

    fn idling(&self) -> Idling {
        if self.device.driver == Driver::Hardware { Idling::Spin } else { Idling::Yield }
    }
}
