//! The strict fabric: libibverbs and librdmacm, for machines whose devices forgive nothing.
//!
//! Objects are numbered and never reused, so any use of one that is gone is seen.

mod cm;
mod cm_calls;
mod completion;
mod device;
mod machine;
mod memory;
mod profile;
mod queue_pair;
mod wire;

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Range};

pub use completion::check_sleeper;
pub use machine::{Fate, Place, SERVER, boot, build, fate, is_halted};
pub use memory::{BAD_KEY, bound_windows, expect_changes};
pub use profile::choose_link;

use crate::chance::{self, Hazard};
use crate::kernel::{Descriptor, Exclusive};

static FABRIC: Exclusive<Fabric> = Exclusive::new(Fabric {
    machines: Vec::new(),
    devices: Vec::new(),
    domains: Vec::new(),
    keys: Vec::new(),
    changing: Vec::new(),
    channels: Vec::new(),
    queues: Vec::new(),
    pairs: Vec::new(),
    ids: Vec::new(),
    events: VecDeque::new(),
    event_channel: None,
});

struct Fabric {
    machines: Vec<machine::Machine>,
    devices: Vec<device::Device>,
    domains: Vec<memory::Domain>,
    keys: Vec<memory::Key>,
    /// Memory that is sent in place while it is being written.
    changing: Vec<Range<u64>>,
    channels: Vec<completion::Channel>,
    queues: Vec<completion::Queue>,
    pairs: Vec<queue_pair::Pair>,
    ids: Vec<cm::Id>,
    events: VecDeque<cm::Event>,
    event_channel: Option<Descriptor>,
}

#[track_caller]
fn with<T>(act: impl FnOnce(&mut Fabric) -> T) -> T {
    FABRIC.with(act)
}

/// One of the libraries' structs, followed by our number for it.
#[repr(C)]
struct Handle<T> {
    public: T,
    index: usize,
}

/// What a call that makes an object returns: null if it failed.
type Made<T> = Option<&'static mut Handle<T>>;

impl<T> Handle<T> {
    /// Only for C structs. It is never freed.
    fn new(index: usize) -> &'static mut Self {
        // SAFETY: all zeroes is a valid value of each of the libraries' structs.
        Box::leak(Box::new(Self { public: unsafe { std::mem::zeroed() }, index }))
    }

    /// The number behind a pointer that the product was given.
    fn index_of(public: *const T) -> usize {
        // SAFETY: it came from `new`, and is the first field.
        unsafe { (*public.cast::<Self>()).index }
    }

    fn as_ptr(&self) -> *mut T {
        (&raw const self.public).cast_mut()
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.public
    }
}

impl<T> DerefMut for Handle<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.public
    }
}

/// For calls that return null and set `errno`.
fn made<T>(outcome: Result<&'static mut Handle<T>, i32>) -> Made<T> {
    outcome.map_err(crate::kernel::fail_with).ok()
}

impl Fabric {
    /// Whether a call that needs something of `device` gets it.
    fn grant(&self, device: usize) -> Result<(), i32> {
        match self.devices[device].is_present {
            false => Err(libc::EIO),
            true if chance::strikes(Hazard::Refusal) => Err(libc::ENOMEM),
            true => Ok(()),
        }
    }
}

/// How many queue pairs `machine` has.
pub fn queue_pairs(machine: usize) -> usize {
    with(|fabric| {
        let pairs = fabric.pairs.iter().filter(|pair| pair.is_alive());
        pairs.filter(|pair| fabric.devices[pair.device].place.machine == machine).count()
    })
}

/// A kind of object that has not all been given back.
pub fn leftovers() -> Option<&'static str> {
    with(|fabric| {
        let kinds = [
            ("a queue pair", fabric.pairs.iter().any(|it| it.is_alive())),
            ("a completion queue", fabric.queues.iter().any(|it| it.is_alive)),
            ("a completion channel", fabric.channels.iter().any(|it| it.descriptor.is_some())),
            ("a memory key", fabric.keys.iter().any(|it| it.is_alive)),
            ("a protection domain", fabric.domains.iter().any(|it| it.is_alive)),
            ("a CM identifier", fabric.ids.iter().any(|it| it.state != cm::State::Destroyed)),
        ];
        kinds.into_iter().find_map(|(kind, is_left)| is_left.then_some(kind))
    })
}
