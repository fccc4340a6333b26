//! The leases of an image's gateways, in one RADOS object. No two machines' clocks are compared.
//!
//! The roster has a clock that counts its changes. Each gateway renews its entry in every round,
//! and says there up to which tick it is *drained*: every write that it began before it read that
//! tick has ended. A gateway that made a tick knows, by its own watch, when that was. It starts
//! writes only while every peer is drained up to a tick that is less than [`LEASE`] old. So a write
//! that is stuck in one gateway holds up all the others within that time, until it ends or they
//! have had its gateway blocklisted.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub const LEASE: Duration = Duration::from_secs(3);
pub const ROUND: Duration = Duration::from_millis(250);
pub const MAX_GATEWAYS: u16 = 63;
/// Peers are judged by our own rounds, so that a pause of the whole cluster evicts nobody.
const SILENT_ROUNDS: u32 = 10;
const STUCK_ROUNDS: u32 = 120;
const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Roster {
    version: u32,
    pub clock: u64,
    /// How many members have been blocklisted.
    pub evictions: u64,
    block_size: u32,
    /// Each gateway's ID, at its number.
    gateways: Vec<u64>,
    /// By the address of the RADOS session.
    members: BTreeMap<String, Member>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Member {
    number: u16,
    renewed: u64,
    drained: u64,
    /// The tick at which it last asked the others to abort their commands.
    reset: u64,
}

impl Roster {
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        if bytes.is_empty() {
            return Ok(Self { version: VERSION, ..Self::default() });
        }
        let roster = serde_json::from_slice::<Self>(bytes).ok().filter(|it| it.version == VERSION);
        roster.ok_or_else(|| {
            io::Error::other("its roster of gateways is damaged, or from a newer millrace")
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers and strings")
    }

    /// Gives the gateway's number, which is the one that it had before if it can be.
    pub fn join(&mut self, address: &str, gateway_id: u64, block_size: u32) -> io::Result<u16> {
        let known =
            (0..).zip(&self.gateways).find(|(_, id)| **id == gateway_id).map(|(number, _)| number);
        let has_peers = self.members.values().any(|member| Some(member.number) != known);
        if has_peers && block_size != self.block_size {
            return Err(io::Error::other(format!(
                "its other gateways have block_size = {}",
                self.block_size
            )));
        }
        let unused =
            || (0..MAX_GATEWAYS).find(|number| usize::from(*number) == self.gateways.len());
        let vacant = || {
            (0..MAX_GATEWAYS).find(|number| self.members.values().all(|it| it.number != *number))
        };
        let number = known.or_else(unused).or_else(vacant);
        let number = number
            .ok_or_else(|| io::Error::other(format!("it has {MAX_GATEWAYS} gateways already")))?;
        self.gateways.resize(self.gateways.len().max(usize::from(number) + 1), 0);
        (self.gateways[usize::from(number)], self.block_size) = (gateway_id, block_size);
        self.members.insert(address.into(), Member { number, ..Member::default() });
        Ok(number)
    }

    pub fn has(&self, address: &str) -> bool {
        self.members.contains_key(address)
    }

    /// For one that has no write in flight.
    pub fn leave(&mut self, address: &str) {
        self.members.remove(address);
    }

    /// For one that has been blocklisted.
    pub fn evict(&mut self, address: &str) {
        self.leave(address);
        self.evictions += 1;
    }

    /// Makes the next tick.
    pub fn renew(&mut self, address: &str, drained: u64, asks_for_reset: bool) {
        self.clock += 1;
        if let Some(member) = self.members.get_mut(address) {
            let reset = if asks_for_reset { self.clock } else { member.reset };
            *member = Member { renewed: self.clock, drained, reset, ..*member };
        }
    }

    fn peers(&self, own: &str) -> impl Iterator<Item = (&String, &Member)> {
        self.members.iter().filter(move |(address, _)| *address != own)
    }

    pub fn has_reset_after(&self, own: &str, tick: u64) -> bool {
        self.peers(own).any(|(_, peer)| peer.reset > tick)
    }

    /// Whether every peer has done what `own` last asked.
    pub fn has_obeyed(&self, own: &str) -> bool {
        let asked = self.members.get(own).map_or(u64::MAX, |member| member.reset);
        self.peers(own).all(|(_, peer)| peer.drained >= asked)
    }
}

/// What one gateway has seen of the others.
#[derive(Default)]
pub struct Watch {
    /// Our recent ticks, each with a time before it was made.
    ticks: VecDeque<(u64, Instant)>,
    /// Each peer as it last was, and for how many rounds it has neither renewed nor drained.
    peers: BTreeMap<String, (Member, u32, u32)>,
}

impl Watch {
    /// Takes the roster that we have just written, in a round that began at `began`. Gives the time
    /// until which writes may start.
    pub fn note(&mut self, roster: &Roster, own: &str, began: Instant) -> Option<Instant> {
        self.ticks.retain(|(_, time)| *time + LEASE > began);
        self.ticks.push_back((roster.clock, began));
        let compare = |(address, now): (&String, &Member)| {
            let (silent, stuck) =
                self.peers.get(address).map_or((0, 0), |(before, silent, stuck)| {
                    let count = |same: bool, rounds: &u32| if same { rounds + 1 } else { 0 };
                    (
                        count(before.renewed == now.renewed, silent),
                        count(before.drained == now.drained, stuck),
                    )
                });
            (address.clone(), (*now, silent, stuck))
        };
        self.peers = roster.peers(own).map(compare).collect();
        let drained = roster.peers(own).map(|(_, peer)| peer.drained).min().unwrap_or(u64::MAX);
        self.ticks.iter().rfind(|(tick, _)| *tick <= drained).map(|(_, time)| *time + LEASE)
    }

    /// The peers that have lost their leases.
    pub fn expired(&self) -> Vec<String> {
        let lost = self
            .peers
            .iter()
            .filter(|(_, (_, silent, stuck))| *silent >= SILENT_ROUNDS || *stuck >= STUCK_ROUNDS);
        lost.map(|(address, _)| address.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two members, and what `a` makes of each round.
    struct Pair {
        roster: Roster,
        watch: Watch,
        now: Instant,
    }

    impl Pair {
        fn new() -> Self {
            let mut roster = Roster::decode(&[]).unwrap();
            assert_eq!(
                [roster.join("b", 7, 512).unwrap(), roster.join("a", 8, 512).unwrap()],
                [0, 1]
            );
            Self { roster, watch: Watch::default(), now: Instant::now() }
        }

        /// `b` renews first, if it has a tick to report. True if `a` may then write.
        fn round(&mut self, b_drained: Option<u64>) -> bool {
            self.now += ROUND;
            b_drained.into_iter().for_each(|tick| self.roster.renew("b", tick, false));
            self.roster.renew("a", self.roster.clock, false);
            self.watch.note(&self.roster, "a", self.now).is_some_and(|until| until > self.now)
        }
    }

    #[test]
    fn a_newcomer_writes_only_once_it_has_been_seen() {
        let mut pair = Pair::new();
        assert!(!pair.round(Some(0)));
        assert!(pair.round(Some(pair.roster.clock)));
    }

    #[test]
    fn a_silent_or_stuck_peer_holds_up_writes_until_it_is_evicted() {
        for (renews, rounds) in [(false, SILENT_ROUNDS), (true, STUCK_ROUNDS)] {
            let mut pair = Pair::new();
            pair.round(None);
            let (tick, stall) = (pair.roster.clock, pair.now);
            assert!(pair.round(Some(tick)));
            for round in 1..=rounds + 5 {
                let may_write = pair.round(renews.then_some(tick));
                assert_eq!(may_write, pair.now < stall + LEASE);
                assert_eq!(pair.watch.expired() == ["b"], round >= rounds);
            }
            pair.roster.evict("b");
            assert!(pair.round(None));
        }
    }

    #[test]
    fn a_gateway_keeps_its_number_and_must_share_the_block_size() {
        let mut roster = Roster::decode(&Pair::new().roster.encode()).unwrap();
        roster.evict("b");
        assert_eq!([roster.join("c", 9, 512).unwrap(), roster.join("b2", 7, 512).unwrap()], [2, 0]);
        assert!(roster.join("d", 10, 4096).unwrap_err().to_string().contains("block_size = 512"));
        assert!(Roster::decode(br#"{"version":2}"#).is_err());
    }
}
