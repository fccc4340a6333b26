//! Each poller's allowance of pinned memory.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use crate::core;

pub const DEFAULT_PINNED_BYTES: usize = 256 << 20;

pub(crate) struct Budget {
    limit: usize,
    used: Cell<usize>,
    growth: Cell<usize>,
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self { limit, used: Cell::new(0), growth: Cell::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }
}

/// A share of the poller's budget, given back when dropped.
pub struct Pinned {
    budget: Rc<Budget>,
    bytes: usize,
    growth: usize,
}

impl Pinned {
    /// Memory that its holder cannot work without, such as a connection's receive buffers.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        let budget = core::with(|core| core.budget.clone());
        if bytes > budget.limit - budget.used.get() {
            let why = format!(
                "the poller's pinned_memory of {} MiB is used up; raise it",
                budget.limit >> 20
            );
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
        }
        budget.used.set(budget.used.get() + bytes);
        Ok(Self { budget, bytes, growth: 0 })
    }

    /// Memory that only makes a cache faster. It gets half of the budget at most, so that load
    /// does not keep new connections out.
    pub(crate) fn for_growth(bytes: usize) -> Option<Self> {
        let budget = core::with(|core| core.budget.clone());
        let (used, growth) = (budget.used.get() + bytes, budget.growth.get() + bytes);
        (used <= budget.limit && growth <= budget.limit / 2).then(|| {
            budget.used.set(used);
            budget.growth.set(growth);
            Self { budget, bytes, growth: bytes }
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.budget.used.set(self.budget.used.get() - self.bytes);
        self.budget.growth.set(self.budget.growth.get() - self.growth);
    }
}
