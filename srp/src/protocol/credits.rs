//! A target's account of one channel's request limit.

use std::cell::Cell;

pub struct Credits {
    /// What the initiator may still spend.
    balance: Cell<u32>,
    /// Spent on requests that have ended, and not yet given back.
    owed: Cell<u32>,
}

impl Credits {
    pub fn new(granted: u32) -> Self {
        Self { balance: Cell::new(granted), owed: Cell::new(0) }
    }

    /// False if the initiator had none to spend.
    #[inline]
    pub fn spend(&self) -> bool {
        self.balance.get().checked_sub(1).map(|left| self.balance.set(left)).is_some()
    }

    /// A request has ended, whether or not it gets a response.
    #[inline]
    pub fn release(&self) {
        self.owed.set(self.owed.get() + 1);
    }

    /// The delta for the next response.
    #[inline]
    pub fn grant(&self) -> u32 {
        let delta = self.owed.take();
        self.balance.set(self.balance.get() + delta);
        delta
    }
}
