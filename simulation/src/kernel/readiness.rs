//! Which descriptors have something to read: the fabric's by its word, and real ones, such as a
//! poller's doorbell, by epoll.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};

use super::scheduler::{self, Topic};
use super::{Exclusive, ring};

static READABLE: Exclusive<Vec<i32>> = Exclusive::new(Vec::new());
static EPOLL: LazyLock<OwnedFd> =
    LazyLock::new(|| epoll::create(epoll::CreateFlags::empty()).expect("an epoll"));

/// A descriptor that only holds a number.
pub struct Descriptor(OwnedFd);

impl Descriptor {
    pub fn new() -> Self {
        Self(eventfd(0, EventfdFlags::empty()).expect("a descriptor"))
    }

    pub fn number(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn give_away(self) -> i32 {
        std::mem::ManuallyDrop::new(self).number()
    }
}

pub fn set_readable(fd: i32, readable: bool) {
    READABLE.with(|all| {
        all.retain(|known| *known != fd);
        all.extend(readable.then_some(fd));
    });
    if readable {
        scheduler::wake(Topic::Readable(fd));
        ring::fire(fd);
    }
}

pub(super) fn is_readable(fd: i32) -> bool {
    READABLE.with(|all| all.contains(&fd))
}

pub(super) fn watch(number: i32) {
    // SAFETY: it is used at once, and the worst that a wrong number does is fail.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    let (data, flags) =
        (epoll::EventData::new_u64(number as u64), epoll::EventFlags::IN | epoll::EventFlags::ET);
    epoll::add(&*EPOLL, fd, data, flags)
        .or_else(|_| epoll::modify(&*EPOLL, fd, data, flags))
        .expect("an open descriptor");
}

/// Takes in what the thread that last ran has written.
pub(super) fn collect() {
    let mut room = [MaybeUninit::uninit(); 32];
    let (events, _) = epoll::wait(&*EPOLL, &mut room, Some(&Timespec::default())).expect("events");
    events.iter().for_each(|event| ring::fire({ event.data }.u64() as i32));
}
