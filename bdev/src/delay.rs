//! A disk that is slower than the one beneath it, for trying hosts and applications.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millrace_reactor::{BufferCache, sleep};

use crate::interface::shaped_like_base;
use crate::{Bdev, Channel, Pending, Request};

/// What is added to one direction's I/O.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delay {
    pub usual_us: u64,
    /// For one request in a hundred.
    pub rare_us: u64,
}

pub struct DelayDisk {
    base: Arc<dyn Bdev>,
    /// Reads then writes; usual then rare.
    delays_us: [[AtomicU64; 2]; 2],
}

impl DelayDisk {
    pub fn new(base: Arc<dyn Bdev>) -> Self {
        Self { base, delays_us: Default::default() }
    }

    pub fn set(&self, read: Delay, write: Delay) {
        for ([usual, rare], delay) in self.delays_us.iter().zip([read, write]) {
            usual.store(delay.usual_us, Relaxed);
            rare.store(delay.rare_us, Relaxed);
        }
    }
}

impl Bdev for DelayDisk {
    shaped_like_base!();

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(DelayChannel {
            base: self.base.clone().open(),
            disk: self,
            counts: Default::default(),
        })
    }
}

struct DelayChannel {
    base: Rc<dyn Channel>,
    disk: Arc<DelayDisk>,
    counts: [Cell<u64>; 2],
}

impl Channel for DelayChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let direction = match request {
            Request::Read { .. } => 0,
            Request::Write { .. } => 1,
            _ => return self.base.clone().submit(request),
        };
        let count = &self.counts[direction];
        let is_rare = count.replace(count.get() + 1) % 100 == 99;
        let delay_us = self.disk.delays_us[direction][usize::from(is_rare)].load(Relaxed);
        let pending = self.base.clone().submit(request);
        Pending::spawn(move || async move {
            let result = pending.await;
            sleep(Duration::from_micros(delay_us)).await;
            result
        })
    }

    fn buffers(&self) -> Option<Rc<BufferCache>> {
        self.base.buffers()
    }
}
