//! What version 4 remembers: clients, their sessions, opens and locks.
//!
//! Every poller shares it, since one client's connections are spread over them. No lock is held
//! across an await, and they are taken in this order: registry, a client's holdings, a file shard.

mod client;
mod files;
mod holdings;
mod ranges;
mod recovery;
mod registry;
mod session;

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use client::{Client, Principal};
pub use files::{Denied, Share};
pub use holdings::{Locker, StateId};
use parking_lot::{Mutex, RwLock};
pub use ranges::{Range, Sharing};
pub use registry::{Exchange, SessionTerms};
pub use session::{Begun, Channel, Fingerprint, Session, SessionId, Turn};

use self::files::Files;
use self::holdings::Allowance;
use self::recovery::Recovery;
use self::registry::Registry;

pub struct State {
    registry: Mutex<Registry>,
    sessions: RwLock<HashMap<SessionId, Arc<Session>>>,
    files: Files,
    pub recovery: Recovery,
    /// For clients that register from now on.
    pub lease_seconds: AtomicU64,
    /// Numbers stateids. It starts at random, so that one from before a restart means nothing.
    serial: AtomicU64,
    stateids: Allowance,
    locks: Allowance,
}

impl State {
    pub fn new(state_folder: &Path) -> io::Result<Self> {
        Ok(Self {
            registry: Mutex::default(),
            sessions: RwLock::default(),
            files: Files::default(),
            recovery: Recovery::load(&state_folder.join("clients"))?,
            lease_seconds: AtomicU64::new(millrace_config::NfsConfig::LEASE_SECONDS),
            serial: AtomicU64::new(u64::from_ne_bytes(crate::store::random()) >> 1),
            stateids: Allowance::new(holdings::STATEIDS),
            locks: Allowance::new(holdings::LOCKS),
        })
    }

    /// Once a second: ends leases and grace when their time is up. Blocks.
    pub fn tidy(&self) {
        for client in self.take_lapsed() {
            tracing::info!("NFS: the lease of {client} has ended");
            self.release(&client);
        }
        self.recovery.end_grace_if_due();
    }

    /// Frees all that a client holds, once it is out of the registry. Blocks.
    ///
    /// Its record goes first: it must not reclaim, after a crash, what another has had since.
    pub fn release(&self, client: &Client) {
        self.recovery.erase(client);
        self.drop_holdings(client);
    }
}
