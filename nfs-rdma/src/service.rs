//! The state that every connection shares, on whichever poller.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use event_listener::Event;
use siphasher::sip128::SipHasher13;

use crate::fs::FileSystem;
use crate::hosts::{Hosts, Seat};
use crate::store;
use crate::usage::Meters;
use crate::v4::State;

pub struct Service {
    pub fs: Arc<FileSystem>,
    pub state: State,
    pub hosts: Hosts,
    pub meters: Arc<dyn Meters>,
    /// Randomly keyed, so that no client can make two calls collide.
    pub hasher: SipHasher13,
    pub stopping: AtomicBool,
    /// Fires when the exports or `stopping` change.
    pub changed: Event,
}

impl Service {
    pub fn new(state_folder: &Path, meters: Arc<dyn Meters>) -> io::Result<Self> {
        Ok(Self {
            fs: FileSystem::new(state_folder)?,
            state: State::new(state_folder)?,
            hosts: Hosts::default(),
            meters,
            hasher: SipHasher13::new_with_key(&store::random()),
            stopping: AtomicBool::new(false),
            changed: Event::new(),
        })
    }

    pub fn seat(&self, address: IpAddr) -> Result<Seat, &'static str> {
        match self.fs.exports().admits(address) {
            true => self.hosts.seat_member(address),
            false => self.hosts.seat_stranger(),
        }
    }

    /// Once a second. Blocks, though not for any export's file system.
    pub fn tidy(&self) {
        self.hosts.tidy();
        self.state.tidy();
        self.fs.tidy();
    }
}
