//! From a completion's ID to its connection, and the list of connections with work to post.

use std::cell::RefCell;
use std::io;
use std::rc::{Rc, Weak};

use millrace_reactor::{Idling, Source, watch};

use super::Shared;
use crate::fabric::Outcome;

/// An ID is: generation (15 bits), queue (1), slot (16), and the request within its queue (32).
const RECEIVE: u64 = 1 << 48;
const GENERATION_SHIFT: u32 = 49;
const SLOT_SHIFT: u32 = 32;
const MAX_SLOTS: usize = 1 << 16;

#[derive(Default)]
struct Table {
    /// Each slot's latest address, and its tenant.
    slots: RefCell<Vec<(Address, Weak<Shared>)>>,
    unposted: RefCell<Vec<Address>>,
}

thread_local! {
    static TABLE: RefCell<Weak<Table>> = const { RefCell::new(Weak::new()) };
}

/// The part of an ID that names a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address(u64);

impl Address {
    #[inline]
    fn slot(self) -> usize {
        (self.0 >> SLOT_SHIFT & 0xffff) as usize
    }

    #[inline]
    pub fn send_id(self, number: u64) -> u64 {
        self.0 | number & 0xffff_ffff
    }

    #[inline]
    pub fn receive_id(self, index: u32) -> u64 {
        self.0 | RECEIVE | u64::from(index)
    }
}

/// A poller's connections. It lives as long as they, or a source of completions, do.
#[derive(Clone)]
pub(crate) struct Switchboard(Rc<Table>);

impl Switchboard {
    pub fn of_this_poller() -> Self {
        Self(TABLE.with_borrow_mut(|known| {
            known.upgrade().unwrap_or_else(|| {
                let table = Rc::new(Table::default());
                watch(&table);
                *known = Rc::downgrade(&table);
                table
            })
        }))
    }

    pub(super) fn add(&self, make: impl FnOnce(Address) -> Shared) -> io::Result<Rc<Shared>> {
        let mut slots = self.0.slots.borrow_mut();
        let free = slots.iter().position(|(_, tenant)| tenant.strong_count() == 0);
        let slot = free.unwrap_or(slots.len());
        if slot == MAX_SLOTS {
            return Err(io::Error::other("the poller has too many connections"));
        } else if slot == slots.len() {
            slots.push((Address((slot as u64) << SLOT_SHIFT), Weak::new()));
            self.0.unposted.borrow_mut().reserve(slots.len());
        }
        let address = Address(slots[slot].0.0.wrapping_add(1 << GENERATION_SHIFT));
        let shared = Rc::new(make(address));
        slots[slot] = (address, Rc::downgrade(&shared));
        Ok(shared)
    }

    #[inline]
    pub(super) fn post_this_turn(&self, address: Address) {
        self.0.unposted.borrow_mut().push(address);
    }

    /// Hands a completion to its connection, unless that is gone.
    #[inline]
    pub fn complete(&self, id: u64, outcome: Outcome) {
        let Some(shared) = self.0.find(Address(id & !(RECEIVE | 0xffff_ffff))) else { return };
        let request = (id & 0xffff_ffff) as u32;
        match id & RECEIVE {
            0 => shared.send_completed(request, outcome),
            _ => shared.receive_completed(request, outcome),
        }
    }
}

impl Table {
    #[inline]
    fn find(&self, address: Address) -> Option<Rc<Shared>> {
        let slots = self.slots.borrow();
        slots.get(address.slot()).filter(|(current, _)| *current == address)?.1.upgrade()
    }
}

impl Source for Table {
    fn poll(&self) -> bool {
        false
    }

    fn flush(&self) {
        while let Some(address) = { self.unposted.borrow_mut().pop() } {
            self.find(address).inspect(|shared| shared.post());
        }
    }

    fn arm(&self) {}

    fn idling(&self) -> Idling {
        Idling::Spin
    }
}
