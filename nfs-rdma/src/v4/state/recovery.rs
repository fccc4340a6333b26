//! Which clients may reclaim their opens and locks after a restart (RFC 8881, section 8.4.2).
//!
//! A client has a record from its RECLAIM_COMPLETE until before its state is freed. So whoever
//! has a record at start-up still had all that it believes it has, and nobody else did.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fs, io};

use millrace_config::NfsConfig;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher24;

use super::{Client, Principal};
use crate::status::{Result, Status};
use crate::store::Record;

/// How long a client that is reclaiming may pause without grace ending under it.
const RECLAIM_PAUSE: Duration = Duration::from_secs(5);

/// A record's file name: a digest of the client's name and principal, so also a checksum of them.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RecordName(String);

#[derive(Serialize, Deserialize)]
struct Stored {
    owner: Box<[u8]>,
    principal: Principal,
    lease_seconds: u64,
}

impl RecordName {
    fn new(owner: &[u8], principal: Principal) -> Self {
        let uid = principal.uid.map_or(u64::MAX, u64::from).to_be_bytes();
        let bytes = [&uid[..], &[principal.trusted_port.into()], owner].concat();
        Self(format!("{:032x}.json", SipHasher24::new().hash(&bytes).as_u128()))
    }

    fn of(client: &Client) -> Self {
        Self::new(&client.owner, client.principal)
    }
}

pub struct Recovery {
    folder: PathBuf,
    /// Held while records are written or removed. Each has the birth of the instance that it is
    /// for, or `None` if it is from before the restart.
    records: Mutex<HashMap<RecordName, Option<Instant>>>,
    /// Those from before the restart that have yet to say that they have finished reclaiming.
    awaited: Mutex<HashSet<RecordName>>,
    in_grace: AtomicBool,
    grace_ends: Mutex<Instant>,
    /// Reclaims that keep coming put the end off, but not past this.
    grace_limit: Instant,
}

/// The lease that a valid record's client had.
fn read(folder: &Path, name: &RecordName) -> io::Result<u64> {
    let stored: Stored = Record::new(folder, &name.0).load()?.ok_or(io::ErrorKind::NotFound)?;
    let sound = RecordName::new(&stored.owner, stored.principal) == *name
        && NfsConfig::LEASE_RANGE.contains(&stored.lease_seconds);
    let damaged = || io::Error::other(format!("{:?} is damaged", folder.join(&name.0)));
    sound.then_some(stored.lease_seconds).ok_or_else(damaged)
}

impl Recovery {
    pub fn load(folder: &Path) -> io::Result<Self> {
        let (mut awaited, mut lease_seconds) = (HashSet::new(), 0);
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other?),
        };
        for entry in entries.into_iter().flatten() {
            let name = RecordName(entry?.file_name().to_string_lossy().into_owned());
            match read(folder, &name) {
                Ok(lease) => {
                    lease_seconds = lease.max(lease_seconds);
                    awaited.insert(name);
                }
                Err(error) => {
                    tracing::warn!("NFS: a client record grants no reclaim: {error}");
                    Record::new(folder, &name.0).remove()?;
                }
            }
        }
        if !awaited.is_empty() {
            let clients = awaited.len();
            tracing::info!("NFS: grace, for {clients} clients to reclaim, is {lease_seconds} s");
        }
        Ok(Self {
            folder: folder.into(),
            records: Mutex::new(awaited.iter().map(|name| (name.clone(), None)).collect()),
            in_grace: AtomicBool::new(!awaited.is_empty()),
            awaited: Mutex::new(awaited),
            grace_ends: Mutex::new(Instant::now() + Duration::from_secs(lease_seconds)),
            grace_limit: Instant::now() + Duration::from_secs(2 * lease_seconds),
        })
    }

    pub fn in_grace(&self) -> bool {
        self.in_grace.load(SeqCst)
    }

    pub fn require_no_grace(&self) -> Result<()> {
        if self.in_grace() { Err(Status::Grace) } else { Ok(()) }
    }

    /// Whether the client may take new state or, if `reclaim` is set, its old state.
    pub fn permit(&self, client: &Client, reclaim: bool) -> Result<()> {
        match (reclaim, client.reclaimed.load(SeqCst)) {
            (false, true) => self.require_no_grace(),
            (false, false) => Err(Status::Grace),
            (true, false) if self.awaited.lock().contains(&RecordName::of(client)) => {
                let mut ends = self.grace_ends.lock();
                *ends = (Instant::now() + RECLAIM_PAUSE).clamp(*ends, self.grace_limit);
                Ok(())
            }
            (true, _) => Err(Status::NoGrace),
        }
    }

    /// RECLAIM_COMPLETE.
    pub fn complete(&self, client: &Client) -> Result<()> {
        if client.reclaimed.swap(true, SeqCst) {
            return Err(Status::CompleteAlready);
        }
        self.stop_awaiting(&RecordName::of(client));
        Ok(())
    }

    fn stop_awaiting(&self, name: &RecordName) {
        let mut awaited = self.awaited.lock();
        if awaited.remove(name) && awaited.is_empty() && self.in_grace.swap(false, SeqCst) {
            tracing::info!("NFS: grace is over: every client is back");
        }
    }

    /// Makes sure that a client has a record. Blocks.
    pub fn record(&self, client: &Client) -> Result<()> {
        let (name, mut records) = (RecordName::of(client), self.records.lock());
        if !client.recorded.load(SeqCst) {
            let (owner, principal) = (client.owner.clone(), client.principal);
            let stored = Stored { owner, principal, lease_seconds: client.lease.as_secs() };
            Record::new(&self.folder, &name.0).save(&stored).map_err(|error| {
                millrace_reactor::warn_limited!("NFS: {client} can open nothing: {error}");
                Status::Io
            })?;
            records.insert(name, Some(client.born));
            client.recorded.store(true, SeqCst);
        }
        Ok(())
    }

    fn remove(&self, name: &RecordName) {
        if let Err(error) = Record::new(&self.folder, &name.0).remove() {
            tracing::error!("NFS: {error}; remove it before the next start");
        }
    }

    /// Removes a client's record, unless a later instance of the client has taken it over. Blocks.
    pub(super) fn erase(&self, client: &Client) {
        let (name, mut records) = (RecordName::of(client), self.records.lock());
        if records.get(&name).is_some_and(|born| born.is_none_or(|born| born <= client.born)) {
            self.remove(&name);
            records.remove(&name);
            self.stop_awaiting(&name);
        }
    }

    /// Those that have not come back lose their records before anybody gets what they had. Blocks.
    pub(super) fn end_grace_if_due(&self) {
        if self.in_grace() && Instant::now() >= *self.grace_ends.lock() {
            let mut records = self.records.lock();
            let late = std::mem::take(&mut *self.awaited.lock());
            for name in &late {
                self.remove(name);
                records.remove(name);
            }
            self.in_grace.store(false, SeqCst);
            tracing::warn!("NFS: grace is over, and {} clients did not return in time", late.len());
        }
    }
}
