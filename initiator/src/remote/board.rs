//! What the control thread and the pollers of one disk share. While nothing changes, a poller
//! reads only [`Board::version`].

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use event_listener::Event;
use millrace_scsi::Code;
use parking_lot::Mutex;

use super::dial::Ticket;
use super::error::PathError;
use super::probe::{DiskLimits, Facts, different_disk};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathStatus {
    pub url: String,
    pub is_up: bool,
    /// Of the latest login.
    pub max_it_iu_size: u32,
    pub logins: u64,
    /// Why it last went down, or cannot come up.
    pub trouble: Option<String>,
}

/// One login on one path, with all the channels that have joined it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Life {
    pub path: usize,
    pub login: u64,
}

pub(super) struct PathState {
    pub status: PathStatus,
    /// Present while it is up.
    pub ticket: Option<Arc<Ticket>>,
    /// Commands were lost on it that the target may yet carry out. Numbered, so that a reset
    /// settles only what was known before it was sent.
    pub doubt: Option<u64>,
}

pub(super) struct State {
    pub paths: Vec<PathState>,
    facts: Option<Facts>,
    pub closed: bool,
    /// Counts the events after which the disk must be surveyed again.
    pub attentions: u64,
    doubts: u64,
    /// Flushes in flight that cover cached writes.
    flushing: usize,
    power_losses: u64,
    losses_reported: u64,
}

impl State {
    pub fn ticket(&self, life: Life) -> Option<&Arc<Ticket>> {
        let path = &self.paths[life.path];
        path.ticket.as_ref().filter(|_| path.status.logins == life.login && !self.closed)
    }

    pub fn life(&self, path: usize) -> Life {
        Life { path, login: self.paths[path].status.logins }
    }

    /// Nothing may be sent while an old command could still land.
    pub fn in_doubt(&self) -> bool {
        self.paths.iter().any(|path| path.doubt.is_some())
    }

    pub fn limits(&self) -> DiskLimits {
        self.facts.as_ref().expect("known since the first login").limits
    }
}

pub(super) struct Board {
    pub no_path_timeout: Duration,
    pub lun_of: Vec<u16>,
    state: Mutex<State>,
    version: AtomicU64,
    changed: Event,
    unflushed: AtomicBool,
    /// Counts the reports of a loss of power.
    power_ons: AtomicU64,
}

/// Lasts until the target next reports a loss of power.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Era(u64);

/// A flush in flight.
pub(super) struct Flush {
    covers_writes: bool,
    losses_reported: u64,
}

impl Board {
    pub fn new(urls: &[crate::LunUrl], no_path_timeout: Duration) -> Self {
        let path = |url: &crate::LunUrl| {
            let url = url.to_string();
            let status =
                PathStatus { url, is_up: false, max_it_iu_size: 0, logins: 0, trouble: None };
            PathState { status, ticket: None, doubt: None }
        };
        let state = State {
            paths: urls.iter().map(path).collect(),
            facts: None,
            closed: false,
            attentions: 0,
            doubts: 0,
            flushing: 0,
            power_losses: 0,
            losses_reported: 0,
        };
        Self {
            no_path_timeout,
            lun_of: urls.iter().map(|url| url.lun).collect(),
            state: Mutex::new(state),
            version: AtomicU64::new(0),
            changed: Event::new(),
            unflushed: AtomicBool::new(false),
            power_ons: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    fn change<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = act(&mut state);
        self.version.fetch_add(1, Release);
        drop(state);
        self.changed.notify(usize::MAX);
        result
    }

    pub async fn until<T>(&self, mut look: impl FnMut(&State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.listen();
            match self.read(&mut look) {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    pub fn facts(&self) -> Facts {
        self.state.lock().facts.clone().expect("known since the first login")
    }

    pub fn limits(&self) -> DiskLimits {
        self.state.lock().limits()
    }

    pub fn statuses(&self) -> Vec<PathStatus> {
        self.read(|state| state.paths.iter().map(|path| path.status.clone()).collect())
    }

    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    /// Takes the results of a survey, unless they are of another disk.
    pub fn learn(&self, found: Facts) -> Result<(), PathError> {
        let mut state = self.state.lock();
        let known = state.facts.get_or_insert_with(|| found.clone());
        let (old, new) = (known.limits.geometry, found.limits.geometry);
        if known.identity != found.identity {
            return Err(different_disk(&known.identity, &found.identity));
        } else if old.block_len != new.block_len {
            let [expected, found] = [old, new].map(|it| format!("{}-byte blocks", it.block_len));
            return Err(PathError::DifferentDisk { expected, found });
        } else if old.blocks != new.blocks {
            tracing::info!("the disk now has {} bytes, not {}", new.bytes(), old.bytes());
        }
        let has_changed = std::mem::replace(&mut known.limits, found.limits) != found.limits;
        drop(state);
        if has_changed {
            self.change(|_| ());
        }
        self.learn_power_cuts(found.power_cuts);
        Ok(())
    }

    /// Unlike a unit attention, the count is not lost with a connection or a restart of the target.
    pub fn learn_power_cuts(&self, count: Option<u64>) {
        let mut state = self.state.lock();
        let known = &mut state.facts.as_mut().expect("known since the first login").power_cuts;
        if count.is_some_and(|count| known.replace(count).is_some_and(|old| old != count)) {
            self.note_power_on(&mut state);
        }
    }

    /// The login has replaced the path's earlier ones, whose commands have therefore ended.
    pub fn path_up(&self, index: usize, ticket: Ticket) -> Life {
        self.change(|state| {
            let path = &mut state.paths[index];
            path.status.logins += 1;
            path.status.is_up = true;
            path.status.max_it_iu_size = ticket.request.it_iu_len;
            (path.ticket, path.doubt) = (Some(Arc::new(ticket)), None);
            state.life(index)
        })
    }

    /// Logs `why`, unless that is old news.
    pub fn path_down(&self, life: Life, why: &PathError) {
        let why = why.to_string();
        let is_news = |state: &State| {
            let status = &state.paths[life.path].status;
            !state.closed && status.logins == life.login && status.is_up
        };
        if self.read(is_news) {
            self.change(|state| {
                if is_news(state) {
                    let path = &mut state.paths[life.path];
                    millrace_reactor::warn_limited!("{} is down: {why}", path.status.url);
                    (path.ticket, path.status.is_up, path.status.trouble) =
                        (None, false, Some(why));
                }
            });
        }
    }

    /// For a path that is down. Logs `why` if it is new.
    pub fn note_trouble(&self, index: usize, why: &PathError) {
        let (status, why) = (&mut self.state.lock().paths[index].status, why.to_string());
        if status.trouble.as_ref() != Some(&why) {
            millrace_reactor::warn_limited!("{} stays down: {why}", status.url);
            status.trouble = Some(why);
        }
    }

    /// A command was lost in `life`. All I/O waits until that is fenced.
    pub fn doubt(&self, life: Life) {
        self.change(|state| {
            if state.life(life.path) == life {
                state.doubts += 1;
                state.paths[life.path].doubt = Some(state.doubts);
            }
        });
    }

    /// The newest doubt, for [`Self::settle_doubts`].
    pub fn doubts(&self) -> u64 {
        self.state.lock().doubts
    }

    pub fn settle_doubts(&self, newest: u64) {
        self.change(|state| {
            for path in &mut state.paths {
                path.doubt.take_if(|doubt| *doubt <= newest);
            }
        });
    }

    pub fn note_attention(&self, code: Code) {
        self.change(|state| {
            state.attentions += 1;
            if code == Code::POWER_ON {
                self.note_power_on(state);
            }
        });
    }

    fn note_power_on(&self, state: &mut State) {
        // Pairs with `note_cached_write`: one side always sees the other's store.
        self.power_ons.fetch_add(1, SeqCst);
        if self.unflushed.load(SeqCst) || state.flushing > 0 {
            if state.power_losses == state.losses_reported {
                tracing::error!("the target lost power, and with it writes that were not flushed");
            }
            state.power_losses += 1;
        }
    }

    /// An earlier process may have left writes in the target's cache.
    pub fn inherit_cached_writes(&self) {
        if !self.note_cached_write(Era(0)) {
            self.note_power_on(&mut self.state.lock());
        }
    }

    #[inline]
    pub fn era(&self) -> Era {
        Era(self.power_ons.load(SeqCst))
    }

    /// Before a cached write is reported done. False if the era in which it began is over: the
    /// target may then have lost it before anyone knew that it was unflushed, so it must be redone.
    #[inline]
    #[must_use]
    pub fn note_cached_write(&self, began: Era) -> bool {
        // Read first, so that the line stays shared between pollers.
        if !self.unflushed.load(SeqCst) {
            self.unflushed.store(true, SeqCst);
        }
        self.era() == began
    }

    pub fn begin_flush(&self) -> Flush {
        let mut state = self.state.lock();
        let covers_writes = self.unflushed.swap(false, Acquire);
        state.flushing += usize::from(covers_writes);
        Flush { covers_writes, losses_reported: state.losses_reported }
    }

    /// False if writes that it should have covered were lost with the target's power.
    pub fn end_flush(&self, flush: &Flush, succeeded: bool) -> bool {
        let mut state = self.state.lock();
        state.flushing -= usize::from(flush.covers_writes);
        if flush.covers_writes && !succeeded {
            self.unflushed.store(true, Release);
        }
        state.losses_reported = state.power_losses;
        state.power_losses == flush.losses_reported
    }
}
