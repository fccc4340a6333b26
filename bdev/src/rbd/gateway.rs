//! What an image's pollers and its keeper share: whether a request may start, and which have.
//!
//! It is under one lock, which costs nothing beside the several that librbd takes for a request.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::future::Boxed;
use millrace_reactor::{timeout, warn_limited};
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::RbdSettings;
use super::client::Client;
use super::roster::LEASE;
use crate::overdue::Overdue;
use crate::{Geometry, IoError, IoResult};

/// A write that has waited this long for the leases goes back to its host, and is never started:
/// the host may be about to send it elsewhere.
const HOLD_LIMIT: Duration = Duration::from_secs(4);

pub struct Gateway {
    pub settings: RbdSettings,
    pub identity: [u8; 16],
    pub overdue: Overdue,
    pub abort: OnceLock<Box<dyn Fn() -> Boxed<()> + Send + Sync>>,
    /// Fires after each round, and on a lapse.
    pub changed: Event,
    blocks: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// `None` from a lapse until the keeper has a new session.
    pub client: Option<Arc<Client>>,
    pub number: u16,
    pub closed: bool,
    pub lapses: u64,
    pub lapses_settled: u64,
    pub writable_until: Option<Instant>,
    /// When the cluster last answered.
    pub heard: Option<Instant>,
    /// The latest tick of the roster whose demands have been met.
    pub seen: u64,
    pub resets_asked: u64,
    pub resets_done: u64,
    /// How many writes are in flight, by the lapses before them and what had been seen then.
    writes: BTreeMap<(u64, u64), usize>,
    /// When each channel's poller last ran.
    pub pulses: Slab<Instant>,
}

impl State {
    /// The tick up to which this session is drained. Those before it are blocklisted instead.
    pub fn drained(&self) -> u64 {
        self.writes.range((self.lapses, 0)..).next().map_or(self.seen, |((_, tick), _)| *tick)
    }

    pub fn is_writing(&self) -> bool {
        !self.writes.is_empty()
    }

    fn usable_client(&self) -> Option<&Arc<Client>> {
        self.client.as_ref().filter(|_| self.lapses == self.lapses_settled && !self.closed)
    }
}

/// Counts a write as in flight until it is dropped.
pub struct Writing(Arc<Gateway>, (u64, u64));

impl Drop for Writing {
    fn drop(&mut self) {
        let writes = &mut self.0.state.lock().writes;
        match writes.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(writes.remove(&self.1)),
        }
    }
}

impl Gateway {
    pub fn new(settings: RbdSettings, identity: [u8; 16]) -> Self {
        let (overdue, abort, changed, blocks, state) = Default::default();
        Self { settings, identity, overdue, abort, changed, blocks, state }
    }

    pub fn geometry(&self) -> Geometry {
        Geometry {
            block_len: self.settings.block_len,
            physical_block_len: 4096,
            blocks: self.blocks.load(Relaxed),
            read_only: self.settings.read_only,
            write_cache: false,
            can_discard: true,
        }
    }

    pub fn set_size(&self, bytes: u64) {
        self.blocks.store(bytes / u64::from(self.settings.block_len), Relaxed);
    }

    /// Whoever runs first after a stall of a poller, or of the whole process, notices it here.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if !self.settings.read_only && state.pulses.iter().any(|(_, pulse)| now >= *pulse + LEASE) {
            state.pulses.iter_mut().for_each(|(_, pulse)| *pulse = now);
            self.lapse(&mut state, "this gateway has been stalled");
        }
        state
    }

    /// Unless `client` has been given up already.
    pub fn give_up(&self, client: &Arc<Client>, why: &str) {
        let mut state = self.state();
        if state.client.as_ref().is_some_and(|current| Arc::ptr_eq(current, client)) {
            self.lapse(&mut state, why);
        }
    }

    fn lapse(&self, state: &mut State, why: &str) {
        warn_limited!("{}: {why}; disconnecting its hosts, and joining anew", self.settings.spec());
        // The keeper has the session too, so it is not closed here.
        (state.client, state.writable_until) = (None, None);
        state.lapses += 1;
        self.changed.notify(usize::MAX);
    }

    pub fn close(&self) {
        self.state().closed = true;
        self.changed.notify(usize::MAX);
    }

    pub fn is_ready(&self) -> bool {
        let state = self.state();
        let in_touch =
            self.settings.read_only || state.heard.is_some_and(|at| at.elapsed() < HOLD_LIMIT);
        in_touch && state.usable_client().is_some() && !self.overdue.any()
    }

    pub fn admit_read(&self) -> Result<Arc<Client>, IoError> {
        match self.state().usable_client() {
            _ if self.overdue.any() => Err(IoError::Offline),
            client => client.cloned().ok_or(IoError::Interrupted),
        }
    }

    pub async fn admit_write(self: &Arc<Self>) -> Result<(Arc<Client>, Writing), IoError> {
        let (arrived, lapses) = (Instant::now(), self.state().lapses);
        let attempt = || {
            let (mut state, now) = (self.state(), Instant::now());
            let client = state
                .usable_client()
                .filter(|_| state.lapses == lapses && now < arrived + HOLD_LIMIT);
            match client.cloned() {
                _ if self.overdue.any() => Some(Err(IoError::Offline)),
                None => Some(Err(IoError::Interrupted)),
                Some(_) if state.writable_until.is_none_or(|until| until <= now) => None,
                Some(client) => {
                    let stamp = (lapses, state.seen);
                    *state.writes.entry(stamp).or_default() += 1;
                    Some(Ok((client, Writing(self.clone(), stamp))))
                }
            }
        };
        self.until(HOLD_LIMIT, attempt).await.unwrap_or(Err(IoError::Interrupted))
    }

    pub async fn reset_peers(&self) -> IoResult {
        if self.settings.read_only {
            return Ok(());
        }
        let asked = {
            let mut state = self.state();
            state.resets_asked += 1;
            state.resets_asked
        };
        let done = || (self.state().resets_done >= asked).then_some(());
        self.until(self.settings.timeout, done).await.ok_or(IoError::Offline)
    }

    async fn until<T>(&self, limit: Duration, check: impl Fn() -> Option<T>) -> Option<T> {
        let wait = async {
            loop {
                let changed = self.changed.listen();
                match check() {
                    Some(value) => return value,
                    None => changed.await,
                }
            }
        };
        match check() {
            None => timeout(limit, wait).await,
            at_once => at_once,
        }
    }
}
