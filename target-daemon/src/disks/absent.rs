//! Bdevs whose back ends were not there at the start, and the attempts to reach them since.

use std::sync::Arc;

use millrace_config::{BdevConfig, Key, Printable, Problem};
use parking_lot::Mutex;

use super::Device;
use super::file::Undo;
use crate::identities::Identities;

#[derive(Clone)]
pub struct Absent {
    pub config: BdevConfig,
    state: Arc<Mutex<State>>,
}

struct State {
    why: String,
    attempt: Attempt,
}

enum Attempt {
    Due,
    Running,
    Opened(Device),
    /// Only a change to the configuration can help.
    Futile,
}

impl Absent {
    pub(super) fn new(config: &BdevConfig, why: String) -> Self {
        let state = State { why: String::new(), attempt: Attempt::Due };
        let absent = Self { config: config.clone(), state: Arc::new(Mutex::new(state)) };
        absent.explain(why);
        absent
    }

    pub fn why(&self) -> String {
        self.state.lock().why.clone()
    }

    /// Each new reason is logged once.
    pub(super) fn explain(&self, why: String) {
        let mut state = self.state.lock();
        if state.why != why {
            tracing::error!("bdev {} is not served yet: {}", self.config.name, Printable(&why));
            state.why = why;
        }
    }

    pub(super) fn give_up(&self) {
        self.state.lock().attempt = Attempt::Futile;
    }

    /// Tries again on another thread, since a back end can hang. True if an attempt has succeeded.
    pub(super) fn retry(&self, identities: &Identities, pollers: usize) -> bool {
        let mut state = self.state.lock();
        if self.config.base.is_none() && matches!(state.attempt, Attempt::Due) {
            state.attempt = Attempt::Running;
            let (absent, mut identities) = (self.clone(), identities.clone());
            drop(millrace_reactor::unblock(move || {
                let (key, undo) = (Key::default(), &mut Undo::default());
                let opened =
                    Device::open(&absent.config, None, &key, &mut identities, pollers, undo);
                absent.conclude(opened);
            }));
        }
        matches!(state.attempt, Attempt::Opened(_))
    }

    fn conclude(&self, opened: Result<Device, Problem>) {
        let opened = opened.map_err(|problem| self.explain(problem.message));
        self.state.lock().attempt = opened.map_or(Attempt::Due, Attempt::Opened);
    }

    pub(super) fn take_device(&self) -> Option<Device> {
        let attempt = &mut self.state.lock().attempt;
        let Attempt::Opened(device) = attempt else { return None };
        let device = device.clone();
        *attempt = Attempt::Due;
        Some(device)
    }
}
