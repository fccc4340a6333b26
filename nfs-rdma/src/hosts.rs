//! What all the connections of one host share, and the limits on how many there are.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::rpc::Replays;

const MAX_CONNECTIONS: usize = 4096;
/// `nconnect` makes up to 16 for each version and transport, and mounting makes a few more.
const MAX_CONNECTIONS_PER_HOST: usize = 128;
/// Of all the hosts that no export names, which are served only so as to be told no.
const MAX_STRANGERS: usize = 32;
const MAX_HOSTS: usize = 2 * MAX_CONNECTIONS;
const REPLAYS_IN_ALL: usize = 1 << 17;
const MAX_REPLAYS_PER_HOST: usize = 1 << 13;

#[derive(Default)]
pub struct Host {
    pub replays: Replays,
}

#[derive(Default)]
pub struct Hosts {
    known: Mutex<HashMap<IpAddr, Arc<Host>>>,
    count: AtomicUsize,
    /// Each connection holds a clone of one of these.
    members: Arc<()>,
    strangers: Arc<()>,
}

/// A connection's place within the limits.
pub struct Seat {
    /// `None` for a stranger.
    pub host: Option<Arc<Host>>,
    _counted: Arc<()>,
}

fn holders<T>(shared: &Arc<T>) -> usize {
    Arc::strong_count(shared) - 1
}

impl Hosts {
    pub fn seat_member(&self, address: IpAddr) -> Result<Seat, &'static str> {
        let mut known = self.known.lock();
        if known.len() >= MAX_HOSTS {
            known.retain(|_, host| holders(host) > 0);
        }
        let host = known.entry(address).or_default();
        if holders(host) >= MAX_CONNECTIONS_PER_HOST {
            return Err("it has too many connections");
        }
        if holders(&self.members) >= MAX_CONNECTIONS {
            return Err("the server has too many connections");
        }
        let seat = Seat { host: Some(host.clone()), _counted: self.members.clone() };
        self.count.store(known.len(), Relaxed);
        Ok(seat)
    }

    pub fn seat_stranger(&self) -> Result<Seat, &'static str> {
        let seat = Seat { host: None, _counted: self.strangers.clone() };
        if holders(&self.strangers) > MAX_STRANGERS { Err("no export allows it") } else { Ok(seat) }
    }

    pub fn connections(&self) -> usize {
        holders(&self.members)
    }

    /// Each host's share of the duplicate request cache, so that none can flush another's.
    pub fn replays_each(&self) -> usize {
        (REPLAYS_IN_ALL / self.count.load(Relaxed).max(1)).min(MAX_REPLAYS_PER_HOST)
    }

    /// Forgets old replies, and hosts that have gone and left none.
    pub fn tidy(&self) {
        let mut known = self.known.lock();
        known.retain(|_, host| !host.replays.expire(self.replays_each()) || holders(host) > 0);
        self.count.store(known.len(), Relaxed);
    }
}
