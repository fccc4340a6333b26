//! Making a connection, watching over it, and tearing it down.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use millrace_reactor::{
    HOUSEKEEPING, Semaphore, WaitList, ending, sleep, spawn, spawn_lasting, timeout, warn_limited,
};
use slab::Slab;

use super::{Closed, Connection, Phase, QUOTA_BYTES, SendQueue, Shared, Switchboard, len32};
use crate::fabric::{Fault, Handshake, Queues};
use crate::limits::MemoryModel;
use crate::{Path, QueueShape};

/// A peer that completes nothing for this long is dropped, since others may be waiting for its
/// requests. The fabric's own timeouts are the peer's to choose, and can be endless.
const STALL_LIMIT: Duration = Duration::from_secs(10);
/// Some devices never flush what is queued, so the wait for that is bounded.
const REAP_LIMIT: Duration = Duration::from_millis(250);

impl Connection {
    pub(crate) async fn open(
        handshake: Arc<dyn Handshake>,
        path: Path,
        shape: QueueShape,
    ) -> io::Result<Self> {
        let limits = path.limits;
        let layout = shape.layout(&limits)?;
        let Queues { queue_pair, cache } = handshake.open(limits, shape.receives).await?;
        let memory = cache.queue_memory(layout.len).await?;
        if cache.model == MemoryModel::Windows {
            cache.stock_windows(shape.receives).await?;
        }
        let switchboard = Switchboard::of_this_poller();
        let shared = switchboard.add(|address| Shared {
            queue_pair,
            switchboard: switchboard.clone(),
            address,
            path,
            quota: Semaphore::new(QUOTA_BYTES),
            handles: Cell::new(1),
            phase: Cell::new(Phase::Prepared),
            phase_changed: WaitList::default(),
            reason: OnceCell::new(),
            traffic: RefCell::default(),
            will_post: Cell::new(false),
            memory_key: cache.local_key(&memory).expect("queue memory has a key"),
            memory,
            cache,
            layout,
            message_len: len32(shape.message_len),
            sends: RefCell::new(SendQueue::new(limits.send_depth)),
            room: WaitList::default(),
            exposed: RefCell::new(Slab::with_capacity(shape.receives)),
            reposts: RefCell::new(Vec::with_capacity(shape.receives)),
            receives_posted: Cell::new(0),
            arrived: RefCell::new(VecDeque::with_capacity(shape.receives)),
            arrival: WaitList::default(),
        })?;
        spawn_lasting(shared.clone().supervise());
        let connection = Self(shared);
        (0..len32(shape.receives)).for_each(|index| connection.0.queue_receive(index));
        connection.0.post_receives()?;
        Ok(connection)
    }

    pub(crate) fn establish(&self) {
        self.0.enter(Phase::Established);
    }

    /// The send queue has no room until a message has come.
    pub(crate) fn let_peer_send_first(&self) {
        let shared = self.0.clone();
        shared.sends.borrow_mut().set_depth(0);
        spawn(async move {
            let is_heard =
                || shared.traffic.borrow().completions > 0 || shared.check_open().is_err();
            shared.arrival.until(|| is_heard().then_some(())).await;
            shared.sends.borrow_mut().set_depth(shared.path.limits.send_depth);
            shared.room.wake_all();
        });
    }

    /// Starts the teardown; what has not been sent is lost. The first reason given is kept.
    pub fn close(&self, reason: impl Display) {
        self.0.fail(reason);
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.0.check_open().is_ok()
    }

    /// Waits until the connection starts to close, and says why it did.
    pub async fn closing(&self) -> &str {
        self.0.reach(Phase::Closing).await;
        self.0.reason.get().map_or("", String::as_str)
    }

    /// Waits until the teardown is done: neither NIC nor peer can touch local memory any more.
    pub async fn ended(&self) {
        self.0.reach(Phase::Ended).await;
    }
}

impl Shared {
    fn enter(&self, phase: Phase) {
        self.phase.set(self.phase.get().max(phase));
        for waiters in [&self.phase_changed, &self.arrival, &self.room] {
            waiters.wake_all();
        }
    }

    async fn reach(&self, phase: Phase) {
        self.phase_changed.until(|| (self.phase.get() >= phase).then_some(())).await;
    }

    #[cold]
    pub(super) fn fail(&self, reason: impl Display) -> Closed {
        self.reason.get_or_init(|| reason.to_string());
        self.enter(Phase::Closing);
        Closed
    }

    #[cold]
    pub(super) fn note_fault(&self, fault: Fault) {
        self.fail(match fault {
            Fault::Flushed => "the connection broke",
            Fault::Failed(why) => why,
        });
    }

    async fn supervise(self: Rc<Self>) {
        let attend = async {
            self.reach(Phase::Established).await;
            self.fail(self.queue_pair.clone().attend().await);
        };
        let outlived = async {
            ending().await;
            self.fail("its poller has stopped");
        };
        self.reach(Phase::Closing).or(outlived).or(attend).or(self.watch_for_stall()).await;
        self.tear_down().await;
    }

    async fn watch_for_stall(&self) {
        loop {
            let (reaped, awaited) = {
                let sends = self.sends.borrow();
                (sends.reaped, sends.signalled > sends.reaped)
            };
            sleep(STALL_LIMIT).await;
            let sends = self.sends.borrow();
            if sends.reaped > reaped {
                continue;
            } else if awaited {
                self.fail("the peer has stopped taking data");
                return;
            }
            // Unsignalled requests on a quiet connection would keep a removed RAM disk for ever.
            let release = sends.holds_buffers() && sends.has_room();
            drop(sends);
            if release {
                let _ = self.mark();
            }
        }
    }

    /// Queue pair to error, reap until a deadline, destroy, and only then free.
    async fn tear_down(&self) {
        if self.queue_pair.clone().disconnect().await {
            let flushed = || {
                let sends = self.sends.borrow();
                let sends_ended = sends.reaped >= sends.signalled.min(sends.posted);
                (sends_ended && self.receives_posted.get() == 0).then_some(())
            };
            timeout(REAP_LIMIT, self.phase_changed.until(flushed)).await;
        }
        // A queue pair cannot be destroyed while windows are bound to it.
        let windows: Vec<_> =
            self.exposed.borrow_mut().iter_mut().filter_map(|(_, it)| it.window.take()).collect();
        if !windows.is_empty() {
            HOUSEKEEPING.run(move || drop(windows)).await;
        }
        let destroyed = self.queue_pair.clone().destroy().await;
        self.exposed.borrow().iter().for_each(|(_, open)| self.queue_pair.reclaim(&open.buf));
        self.enter(Phase::Ended);
        let lent = (self.sends.borrow_mut().end(), self.exposed.take(), self.memory.clone());
        if let Err(error) = destroyed {
            warn_limited!("cannot destroy a queue pair, so its buffers stay with it: {error}");
            std::mem::forget(lent);
        }
    }
}
