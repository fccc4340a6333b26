//! The poller's io_uring and its table of operations in flight.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use slab::Slab;

use crate::fixed::FixedTable;
use crate::{Buf, core};

const SUBMISSIONS: u32 = 512;
/// The kernel keeps what overflows, so this bounds nothing.
const COMPLETIONS: u32 = 4096;
const IGNORED: u64 = u64::MAX;
const DOORBELL: u64 = u64::MAX - 1;
const TEARDOWN_LIMIT: Duration = Duration::from_secs(2);

/// What the kernel may use until an operation completes, whatever becomes of its future.
#[derive(Default)]
pub(super) struct Lent {
    pub _buf: Option<Buf>,
    pub _fd: Option<Arc<OwnedFd>>,
}

enum Progress {
    Running(Option<Waker>),
    Done(i32),
    Abandoned,
}

struct Entry {
    progress: Progress,
    generation: u32,
    lent: Lent,
}

pub(crate) struct Driver {
    ring: Arc<IoUring>,
    fixed: Arc<FixedTable>,
    entries: RefCell<Slab<Entry>>,
    generation: Cell<u32>,
    unsubmitted: Cell<bool>,
    doorbell_watched: Cell<bool>,
}

impl Driver {
    pub fn new() -> io::Result<Self> {
        // Not single-issuer, since other threads register the fixed buffers.
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETIONS)
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .build(SUBMISSIONS)
            .map_err(|error| {
                let mend = "it needs Linux 5.19, sysctl kernel.io_uring_disabled=0, and in a \
                            container a seccomp profile that allows it";
                io::Error::new(error.kind(), format!("cannot set up io_uring: {error}; {mend}"))
            })?;
        let ring = Arc::new(ring);
        Ok(Self {
            fixed: FixedTable::new(ring.clone()),
            ring,
            entries: RefCell::new(Slab::with_capacity(SUBMISSIONS as usize)),
            generation: Cell::new(0),
            unsubmitted: Cell::new(false),
            doorbell_watched: Cell::new(false),
        })
    }

    pub fn shared(&self) -> Arc<IoUring> {
        self.ring.clone()
    }

    pub fn fixed(&self) -> Arc<FixedTable> {
        self.fixed.clone()
    }

    /// # Safety
    /// All that `entry` points to must stay valid until it completes.
    unsafe fn push(&self, entry: &squeue::Entry) {
        // SAFETY: only this thread touches the queues, one at a time; the rest is the caller's.
        while unsafe { self.ring.submission_shared().push(entry) }.is_err() {
            self.enter();
        }
        self.unsubmitted.set(true);
    }

    fn enter(&self) {
        // A failure is passing (EINTR, EAGAIN, EBUSY): what is left goes with the next call.
        let _ = self.ring.submit();
        self.note_submitted();
    }

    fn note_submitted(&self) {
        // SAFETY: only this thread touches the queues, one at a time.
        self.unsubmitted.set(!unsafe { self.ring.submission_shared() }.is_empty());
    }

    #[inline]
    pub fn submit(&self) {
        if self.unsubmitted.get() {
            self.enter();
        }
    }

    /// Submits now, unless fewer than `least` operations wait.
    #[inline]
    pub(super) fn submit_if_queued(&self, least: usize) {
        // SAFETY: only this thread touches the queues, one at a time.
        if unsafe { self.ring.submission_shared() }.len() >= least {
            self.enter();
        }
    }

    /// Hands out the completions; true if there were any.
    #[inline]
    pub fn reap(&self) -> bool {
        // SAFETY: only this thread touches the queues, one at a time.
        let queue = unsafe { self.ring.submission_shared() };
        let kernel_holds_some = queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if kernel_holds_some {
            // SAFETY: submits nothing and passes no argument.
            let _ =
                unsafe { self.ring.submitter().enter::<libc::sigset_t>(0, 0, GET_EVENTS, None) };
        }
        let mut any = false;
        // SAFETY: only this thread touches the queues, one at a time.
        for completion in unsafe { self.ring.completion_shared() } {
            any = true;
            match completion.user_data() {
                IGNORED => {}
                DOORBELL => self.doorbell_watched.set(io_uring::cqueue::more(completion.flags())),
                _ if io_uring::cqueue::more(completion.flags()) => {}
                data => self.complete(slot_of(data), completion.result()),
            }
        }
        any
    }

    fn complete(&self, slot: usize, result: i32) {
        let mut entries = self.entries.borrow_mut();
        let entry = &mut entries[slot];
        let _returned = std::mem::take(&mut entry.lent);
        match std::mem::replace(&mut entry.progress, Progress::Done(result)) {
            Progress::Running(waker) => waker.into_iter().for_each(Waker::wake),
            Progress::Done(_) | Progress::Abandoned => drop(entries.remove(slot)),
        }
    }

    /// Sleeps until a completion, a ring of `doorbell` or the end of `limit`.
    pub fn wait(&self, doorbell: BorrowedFd<'_>, limit: Option<Duration>) {
        if !self.doorbell_watched.replace(true) {
            // A multishot poll fires on every write, so the counter need never be read.
            let poll = opcode::PollAdd::new(Fd(doorbell.as_raw_fd()), libc::POLLIN as u32);
            // SAFETY: a poll points to no memory.
            unsafe { self.push(&poll.multi(true).build().user_data(DOORBELL)) };
        }
        self.wait_for_completion(limit);
    }

    fn wait_for_completion(&self, limit: Option<Duration>) {
        let _ = match limit.map(Timespec::from) {
            Some(limit) => {
                self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&limit))
            }
            None => self.ring.submit_and_wait(1),
        };
        self.note_submitted();
    }

    /// Cancels what is in flight. Memory that the kernel still has afterwards is never freed.
    pub fn cancel_all(&self) {
        let cancel = opcode::AsyncCancel2::new(CancelBuilder::any()).build().user_data(IGNORED);
        // SAFETY: a cancellation points to no memory.
        unsafe { self.push(&cancel) };
        let deadline = std::time::Instant::now() + TEARDOWN_LIMIT;
        let in_flight = || {
            let entries = self.entries.borrow();
            entries.iter().any(|(_, entry)| !matches!(entry.progress, Progress::Done(_)))
        };
        self.enter();
        while in_flight() {
            let Some(left) = deadline.checked_duration_since(std::time::Instant::now()) else {
                return std::mem::forget(self.entries.take());
            };
            self.wait_for_completion(Some(left));
            self.reap();
        }
    }
}

const GET_EVENTS: u32 = io_uring::EnterFlags::GETEVENTS.bits();

fn slot_of(user_data: u64) -> usize {
    (user_data & 0xffff_ffff) as usize
}

/// An operation that has been queued; yields the kernel's result. Dropping it asks the kernel to
/// cancel it.
#[must_use = "dropping an operation cancels it"]
pub struct Operation {
    user_data: Option<u64>,
    _this_thread: std::marker::PhantomData<Buf>,
}

impl Operation {
    /// # Safety
    /// All that `entry` points to must be kept valid by `lent`, or otherwise until it completes.
    pub(super) unsafe fn start(entry: squeue::Entry, lent: Lent) -> Self {
        core::with(|core| {
            let driver = &core.ring;
            let generation = driver.generation.replace((driver.generation.get() + 1) % (1 << 31));
            let running = Entry { progress: Progress::Running(None), generation, lent };
            let slot = driver.entries.borrow_mut().insert(running);
            let user_data = u64::from(generation) << 32 | slot as u64;
            // SAFETY: the caller's contract.
            unsafe { driver.push(&entry.user_data(user_data)) };
            Self { user_data: Some(user_data), _this_thread: std::marker::PhantomData }
        })
    }
}

impl Future for Operation {
    type Output = io::Result<usize>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let slot = slot_of(self.user_data.expect("polled after its end"));
        core::with(|core| {
            let mut entries = core.ring.entries.borrow_mut();
            let Progress::Done(result) = entries[slot].progress else {
                entries[slot].progress = Progress::Running(Some(context.waker().clone()));
                return Poll::Pending;
            };
            entries.remove(slot);
            self.user_data = None;
            Poll::Ready(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)))
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let Some(user_data) = self.user_data else { return };
        core::try_with(|core| {
            let (driver, slot) = (&core.ring, slot_of(user_data));
            let mut entries = driver.entries.borrow_mut();
            let is_ours = |entry: &&mut Entry| u64::from(entry.generation) == user_data >> 32;
            let entry = entries.get_mut(slot).filter(is_ours)?;
            if matches!(entry.progress, Progress::Done(_)) {
                return entries.try_remove(slot);
            }
            entry.progress = Progress::Abandoned;
            drop(entries);
            // SAFETY: a cancellation points to no memory.
            unsafe { driver.push(&opcode::AsyncCancel::new(user_data).build().user_data(IGNORED)) };
            // The kernel must look the descriptor up before its owner can close it.
            driver.enter();
            None
        });
    }
}
