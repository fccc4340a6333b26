//! The executor: tasks in recycled slots, and wakers that are only a number.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::ptr::{self, NonNull};
use std::task::{Context, RawWaker, RawWakerVTable, Waker};

use crate::remote::{self, ReactorId};
use crate::{core, recycle};

/// Stands for the future that [`crate::Reactor::block_on`] holds on its own stack.
pub(crate) const ROOT: u32 = 0;
/// Polls in one turn, after which completions and timers get theirs.
const POLLS_PER_TURN: usize = 1024;
const SLOTS_AHEAD: usize = 1024;

struct Task(NonNull<dyn Future<Output = ()>>);

impl Drop for Task {
    fn drop(&mut self) {
        // SAFETY: made by `recycle::store` in `spawn`, and owned by this value alone.
        unsafe { recycle::release(self.0) };
    }
}

#[derive(Default)]
struct Slot {
    task: Option<Task>,
    queued: bool,
}

struct Table {
    slots: Vec<Slot>,
    free: Vec<u32>,
    ready: VecDeque<u32>,
}

impl Table {
    #[inline]
    fn schedule(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        if !slot.queued {
            slot.queued = true;
            if index != ROOT {
                self.ready.push_back(index);
            }
        }
    }
}

pub(crate) struct Tasks(RefCell<Table>);

impl Tasks {
    pub fn new() -> Self {
        let mut slots = Vec::with_capacity(SLOTS_AHEAD);
        slots.push(Slot::default());
        let free = Vec::with_capacity(SLOTS_AHEAD);
        Self(RefCell::new(Table { slots, free, ready: VecDeque::with_capacity(SLOTS_AHEAD) }))
    }

    #[inline]
    pub fn schedule(&self, index: u32) {
        self.0.borrow_mut().schedule(index);
    }

    #[inline]
    fn insert(&self, task: Task) {
        let table = &mut *self.0.borrow_mut();
        let index = table.free.pop().unwrap_or_else(|| {
            table.slots.push(Slot::default());
            u32::try_from(table.slots.len() - 1).expect("fewer than 2^32 tasks")
        });
        table.slots[index as usize].task = Some(task);
        table.schedule(index);
    }

    pub fn take_root_wake(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().slots[ROOT as usize].queued)
    }

    pub fn any_ready(&self) -> bool {
        let table = self.0.borrow();
        !table.ready.is_empty() || table.slots[ROOT as usize].queued
    }

    /// Polls the tasks that are ready; true if there were any.
    pub fn run(&self, reactor: ReactorId) -> bool {
        for polled in 0..POLLS_PER_TURN {
            let mut table = self.0.borrow_mut();
            let Some(index) = table.ready.pop_front() else { return polled > 0 };
            let slot = &mut table.slots[index as usize];
            slot.queued = false;
            let Some(mut task) = slot.task.take() else { continue };
            drop(table);
            // SAFETY: the future is ours alone, and never moves out of its block.
            let future = unsafe { Pin::new_unchecked(task.0.as_mut()) };
            if future.poll(&mut Context::from_waker(&waker(reactor, index))).is_ready() {
                drop(task);
                self.0.borrow_mut().free.push(index);
            } else {
                self.0.borrow_mut().slots[index as usize].task = Some(task);
            }
        }
        true
    }

    /// Drops every task, and those that their destructors spawn.
    pub fn clear(&self) {
        loop {
            let tasks: Vec<Task> =
                self.0.borrow_mut().slots.iter_mut().filter_map(|slot| slot.task.take()).collect();
            if tasks.is_empty() {
                return;
            }
        }
    }
}

/// A waker whose data is the reactor and slot. One that outlives its task wakes the slot's next
/// tenant, which futures must bear anyway; in return it needs no reference count.
#[inline]
pub(crate) fn waker(reactor: ReactorId, index: u32) -> Waker {
    let data = ptr::without_provenance((reactor as usize) << 32 | index as usize);
    // SAFETY: the functions of the table never dereference `data`, and work on any thread.
    unsafe { Waker::new(data, &VTABLE) }
}

static VTABLE: RawWakerVTable =
    RawWakerVTable::new(|data| RawWaker::new(data, &VTABLE), wake, wake, |_| ());

#[expect(clippy::cast_possible_truncation, reason = "unpacks two halves")]
fn wake(data: *const ()) {
    let (reactor, index) = ((data.addr() >> 32) as ReactorId, data.addr() as u32);
    let local = core::try_with(|core| {
        let here = core.inbox.id == reactor;
        if here {
            core.tasks.schedule(index);
        }
        here
    });
    if local != Some(true) {
        remote::wake(reactor, index);
    }
}

/// Runs `future` on this thread's reactor. Futures up to 16 KiB go into recycled memory.
#[inline]
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    spawn_with(|| future);
}

/// Like [`spawn`], but makes the future in its place, which spares copying a large one.
#[inline]
pub fn spawn_with<F: Future<Output = ()> + 'static>(make: impl FnOnce() -> F) {
    let task = Task(recycle::store(make));
    core::with(|core| core.tasks.insert(task));
}

/// Lets the reactor take a whole turn, completions included, before this task goes on.
pub async fn yield_now() {
    crate::timer::next_turn().await;
}
