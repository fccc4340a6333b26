//! One instance of a client, from its EXCHANGE_ID until it leaves or its lease ends.

use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use millrace_config::Printable;
use millrace_config::rpc::NfsClientStatus;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::holdings::Holdings;

/// Who registered a client, as far as AUTH_SYS can tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Principal {
    pub uid: Option<u32>,
    pub trusted_port: bool,
}

pub struct Client {
    /// Random, so that no other host can guess it.
    pub id: u64,
    /// What it calls itself, the same across its reboots.
    pub owner: Box<[u8]>,
    /// Differs after each of its reboots.
    pub verifier: [u8; 8],
    pub principal: Principal,
    pub address: IpAddr,
    pub lease: Duration,
    pub born: Instant,
    pub(super) renewed: Mutex<Instant>,
    /// Whether it has sent RECLAIM_COMPLETE.
    pub reclaimed: AtomicBool,
    /// Whether its record is known to be on stable storage.
    pub recorded: AtomicBool,
    pub(super) holdings: Mutex<Holdings>,
}

impl Client {
    pub fn renew(&self) {
        *self.renewed.lock() = millrace_reactor::now();
    }

    pub(super) fn lease_left(&self) -> Duration {
        self.lease.saturating_sub(self.renewed.lock().elapsed())
    }

    pub(super) fn holds_state(&self) -> bool {
        !self.holdings.lock().is_empty()
    }

    fn name(&self) -> String {
        Printable(String::from_utf8_lossy(&self.owner)).to_string()
    }

    pub(super) fn report(&self, sessions: usize) -> NfsClientStatus {
        let (opens, locks) = self.holdings.lock().opens_and_locks();
        let (id, name, address) = (format!("{:016x}", self.id), self.name(), self.address);
        let lease_left_seconds = self.lease_left().as_secs();
        NfsClientStatus { id, name, address, sessions, opens, locks, lease_left_seconds }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "client \"{}\" at {}", self.name(), self.address)
    }
}
