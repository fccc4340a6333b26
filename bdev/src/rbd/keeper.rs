//! The thread that renews an image's lease, evicts peers that have lost theirs, and joins anew
//! after a lapse.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_lite::future::{self, Boxed};
use millrace_reactor::{info_limited, unblock, warn_limited};

use super::RbdSettings;
use super::client::{BLOCKLISTED, Client};
use super::gateway::Gateway;
use super::roster::{MAX_GATEWAYS, ROUND, Roster, Watch};
use crate::whole_blocks;

const REJOIN_PAUSE: Duration = Duration::from_secs(1);

/// One session's time in the roster.
struct Membership {
    gateway: Arc<Gateway>,
    client: Arc<Client>,
    watch: Watch,
    /// Blocklisted, and still to be taken off the roster.
    evicted: Vec<String>,
    /// The roster's count when we last fetched the blocklist.
    evictions: Option<u64>,
    /// A peer's reset that is being carried out, and the tick at which it was read.
    obeying: Option<(u64, Boxed<()>)>,
    /// How many of our own resets the roster shows.
    resets_shown: u64,
}

/// Blocks. The receiver is disconnected when the keeper has ended.
pub fn start(settings: RbdSettings) -> io::Result<(Arc<Gateway>, mpsc::Receiver<()>)> {
    let client = Client::open(&settings)?;
    let (size, block_len) = (client.size()?, settings.block_len);
    whole_blocks(size - size % u64::from(block_len.max(1)), block_len).map_err(io::Error::other)?;
    let gateway = Arc::new(Gateway::new(settings, client.identity));
    let (membership, (running, ended)) =
        (Membership::join(&gateway, client, None)?, mpsc::channel());
    std::thread::Builder::new().name("rbd-lease".into()).spawn(move || {
        let mut membership = Some(membership);
        while let Some(present) = membership {
            membership = present.keep();
        }
        drop(running);
    })?;
    Ok((gateway, ended))
}

/// Reads, changes and writes the roster, again if somebody else was quicker. Gives what was written,
/// and a time before it was read.
fn update(
    client: &Client,
    mut change: impl FnMut(&mut Roster) -> io::Result<()>,
) -> io::Result<(Roster, Instant)> {
    loop {
        let (began, (bytes, revision)) = (Instant::now(), client.read_roster()?);
        let mut roster = Roster::decode(&bytes)?;
        change(&mut roster)?;
        if client.write_roster(&roster.encode(), revision)? {
            return Ok((roster, began));
        }
    }
}

impl Membership {
    /// `former` is the address of the session that this one replaces.
    fn join(gateway: &Arc<Gateway>, client: Client, former: Option<&str>) -> io::Result<Self> {
        let RbdSettings { gateway_id, block_len, read_only, .. } = gateway.settings;
        if client.identity != gateway.identity {
            return Err(io::Error::other("another image now has its name"));
        }
        gateway.set_size(client.size()?);
        // A gateway that cannot write needs no lease. It takes the number that no other has.
        let (mut number, mut seen) = (MAX_GATEWAYS, 0);
        if !read_only {
            former.map(|address| client.blocklist(address)).transpose()?;
            update(&client, |roster| {
                former.into_iter().for_each(|address| roster.evict(address));
                (number, seen) =
                    (roster.join(&client.address, gateway_id, block_len)?, roster.clock);
                roster.renew(&client.address, seen, false);
                Ok(())
            })?;
        }
        let (client, mut state) = (Arc::new(client), gateway.state());
        (state.client, state.number, state.seen) = (Some(client.clone()), number, seen);
        state.heard = Some(Instant::now());
        let (resets_shown, (watch, evicted, evictions, obeying)) =
            (state.resets_done, Default::default());
        Ok(Self {
            gateway: gateway.clone(),
            client,
            watch,
            evicted,
            evictions,
            obeying,
            resets_shown,
        })
    }

    fn is_current(&self, client: Option<&Arc<Client>>) -> bool {
        client.is_some_and(|client| Arc::ptr_eq(client, &self.client))
    }

    /// Gives the membership that follows this one, unless the disk has been closed.
    fn keep(mut self) -> Option<Self> {
        let gateway = self.gateway.clone();
        while self.is_current(gateway.state().client.as_ref()) {
            if gateway.state().closed {
                self.leave();
                return None;
            }
            let round = if gateway.settings.read_only { Ok(()) } else { self.round() };
            match round.and_then(|()| self.client.size()) {
                Ok(size) => gateway.set_size(size),
                Err(error) if error.raw_os_error() == Some(BLOCKLISTED) => {
                    gateway.give_up(&self.client, "this gateway has lost its lease");
                }
                Err(error) => {
                    warn_limited!("{}: writes are held: {error}", gateway.settings.spec())
                }
            }
            sleep(ROUND);
        }
        self.rejoin()
    }

    fn round(&mut self) -> io::Result<()> {
        let (gateway, client) = (self.gateway.clone(), self.client.clone());
        let (own, mut resets) = (&client.address, self.resets_shown);
        let (roster, began) = update(&client, |roster| {
            let seen = self.obey(roster);
            let mut state = gateway.state();
            if !roster.has(own) || !self.is_current(state.client.as_ref()) {
                return Err(io::Error::from_raw_os_error(BLOCKLISTED));
            }
            state.seen = seen;
            // One at a time, so that a stream of resets cannot keep the first from ending.
            if state.resets_done == self.resets_shown {
                resets = state.resets_asked;
            }
            self.evicted.iter().for_each(|address| roster.evict(address));
            roster.renew(own, state.drained(), resets > self.resets_shown);
            Ok(())
        })?;
        self.resets_shown = resets;
        self.evicted.clear();
        if self.evictions != Some(roster.evictions) {
            client.catch_up()?;
            self.evictions = Some(roster.evictions);
        }
        let writable_until = self.watch.note(&roster, own, began);
        let mut state = gateway.state();
        if self.is_current(state.client.as_ref()) {
            (state.writable_until, state.heard) = (writable_until, Some(began));
            if roster.has_obeyed(own) {
                state.resets_done = resets;
            }
        }
        drop(state);
        gateway.changed.notify(usize::MAX);
        for address in self.watch.expired() {
            client.blocklist(&address)?;
            warn_limited!(
                "{}: blocklisted {address}, whose lease has run out",
                gateway.settings.spec()
            );
            self.evicted.push(address);
        }
        Ok(())
    }

    /// Carries out the resets that peers have asked for. Gives the tick up to which that is done.
    fn obey(&mut self, roster: &Roster) -> u64 {
        let mut seen = self.gateway.state().seen;
        if self.obeying.is_none() && roster.has_reset_after(&self.client.address, seen) {
            self.obeying = self.gateway.abort.get().map(|abort| (roster.clock, abort()));
        }
        let Some((tick, work)) = &mut self.obeying else { return roster.clock };
        if future::block_on(future::poll_once(work)).is_some() {
            (seen, self.obeying) = (*tick, None);
        }
        seen
    }

    /// With writes in flight, the entry stays, and peers blocklist the session.
    fn leave(self) {
        let is_writing = {
            let mut state = self.gateway.state();
            state.client = None;
            state.is_writing()
        };
        if !is_writing && !self.gateway.settings.read_only {
            drop(update(&self.client, |roster| {
                roster.leave(&self.client.address);
                Ok(())
            }));
        }
    }

    fn rejoin(self) -> Option<Self> {
        let Self { gateway, client, .. } = self;
        let (former, spec) = (client.address.clone(), gateway.settings.spec());
        // Closing the old session waits for its requests, which end only once it is blocklisted.
        drop(unblock(move || drop(client)));
        while !gateway.state().closed {
            match Client::open(&gateway.settings)
                .and_then(|client| Self::join(&gateway, client, Some(&former)))
            {
                Ok(next) => {
                    info_limited!("{spec}: this gateway has joined anew");
                    return Some(next);
                }
                Err(error) => warn_limited!("{spec}: cannot join anew: {error}"),
            }
            sleep(REJOIN_PAUSE);
        }
        None
    }
}
