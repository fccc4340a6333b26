//! Wake-ups that come from other threads.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::{Mutex, RwLock};
use rustix::event::{EventfdFlags, eventfd};

/// Never reused, so a waker that outlives its reactor wakes nobody.
pub(crate) type ReactorId = u32;

static NEXT_ID: AtomicU32 = AtomicU32::new(0);
static REACTORS: RwLock<BTreeMap<ReactorId, Arc<Shared>>> = RwLock::new(BTreeMap::new());

struct Shared {
    woken: Mutex<Vec<u32>>,
    pending: AtomicBool,
    asleep: AtomicBool,
    doorbell: OwnedFd,
}

pub(crate) fn wake(reactor: ReactorId, task: u32) {
    let Some(shared) = REACTORS.read().get(&reactor).cloned() else { return };
    shared.woken.lock().push(task);
    // Pairs with `fall_asleep`: one side always sees the other's store.
    shared.pending.store(true, SeqCst);
    if shared.asleep.swap(false, SeqCst) {
        // Fails only if the counter is full, which is a wake-up too.
        let _ = rustix::io::write(&shared.doorbell, &1u64.to_ne_bytes());
    }
}

pub(crate) struct Inbox {
    pub id: ReactorId,
    shared: Arc<Shared>,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let shared = Arc::new(Shared {
            woken: Mutex::new(Vec::with_capacity(256)),
            pending: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let id = NEXT_ID.fetch_add(1, Relaxed);
        REACTORS.write().insert(id, shared.clone());
        Ok(Self { id, shared })
    }

    /// True if there were any wake-ups.
    #[inline]
    pub fn drain(&self, wake: impl FnMut(u32)) -> bool {
        let any = self.shared.pending.load(Relaxed) && self.shared.pending.swap(false, SeqCst);
        if any {
            self.shared.woken.lock().drain(..).for_each(wake);
        }
        any
    }

    /// Asks for the doorbell to be rung from now on. False if a wake-up is already waiting.
    pub fn fall_asleep(&self) -> bool {
        self.shared.asleep.store(true, SeqCst);
        !self.shared.pending.load(SeqCst)
    }

    pub fn wake_up(&self) {
        self.shared.asleep.store(false, SeqCst);
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.shared.doorbell.as_fd()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        REACTORS.write().remove(&self.id);
    }
}
