//! A session's slots, which make each request execute exactly once (RFC 8881, section 2.10.6).

use std::sync::Arc;

use parking_lot::Mutex;

use super::Client;
use crate::status::{Result, Status};

/// Random, so that knowing one is proof of having been told it.
pub type SessionId = [u8; 16];

/// The limits of one direction of a session. Lengths include the RPC header.
#[derive(Debug, Clone, Copy)]
pub struct Channel {
    pub request_len: usize,
    pub reply_len: usize,
    pub cached_len: usize,
    pub operations: usize,
    pub slots: usize,
}

/// What must be the same when a request is sent again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    pub uid: Option<u32>,
    pub operations: usize,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Phase {
    #[default]
    Unused,
    Executing,
    Cached,
    Uncached,
}

#[derive(Default)]
struct Slot {
    sequence: u32,
    phase: Phase,
    fingerprint: Fingerprint,
    reply: Vec<u8>,
}

pub struct Session {
    pub id: SessionId,
    pub client: Arc<Client>,
    pub fore: Channel,
    slots: Box<[Mutex<Slot>]>,
}

/// The use of a slot by one request.
pub struct Turn {
    pub session: Arc<Session>,
    slot: usize,
    outcome: Phase,
}

pub enum Begun {
    New(Turn),
    /// It has been executed, and this was the COMPOUND's result.
    Again(Vec<u8>),
    /// It has been executed, and the client did not ask for the result to be kept.
    AgainUncached,
}

impl Session {
    pub(super) fn new(id: SessionId, client: Arc<Client>, fore: Channel) -> Self {
        Self { id, client, fore, slots: (0..fore.slots).map(|_| Mutex::default()).collect() }
    }

    /// An error leaves the slot as it was.
    pub fn begin(
        self: Arc<Self>,
        index: usize,
        sequence: u32,
        fingerprint: Fingerprint,
    ) -> Result<Begun> {
        let mut slot = self.slots.get(index).ok_or(Status::BadSlot)?.lock();
        if sequence == slot.sequence {
            return match slot.phase {
                Phase::Unused => Err(Status::Misordered),
                Phase::Executing => Err(Status::Delay),
                _ if fingerprint != slot.fingerprint => Err(Status::FalseRetry),
                Phase::Cached => Ok(Begun::Again(slot.reply.clone())),
                Phase::Uncached => Ok(Begun::AgainUncached),
            };
        }
        if sequence != slot.sequence.wrapping_add(1) || slot.phase == Phase::Executing {
            return Err(Status::Misordered);
        }
        (slot.sequence, slot.phase, slot.fingerprint) = (sequence, Phase::Executing, fingerprint);
        drop(slot);
        self.client.renew();
        Ok(Begun::New(Turn { session: self, slot: index, outcome: Phase::Uncached }))
    }
}

impl Turn {
    pub fn keep(mut self, reply: &[u8]) {
        reply.clone_into(&mut self.session.slots[self.slot].lock().reply);
        self.outcome = Phase::Cached;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.session.slots[self.slot].lock().phase = self.outcome;
    }
}
