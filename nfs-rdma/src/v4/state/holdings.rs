//! One client's opens and locks, and the stateids that name them (RFC 8881, sections 8 and 9).

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::files::LockOwner;
use super::{Client, Denied, Range, Share, Sharing, State};
use crate::fs::{File, FileKey, Pin};
use crate::status::{Result, Status};

pub struct Limits {
    each: usize,
    in_all: usize,
    /// What a client may have however much the others have.
    assured: usize,
}

/// Of opens, and of lock owners on a file.
pub const STATEIDS: Limits = Limits { each: 1 << 16, in_all: 1 << 19, assured: 256 };
pub const LOCKS: Limits = Limits { each: 1 << 16, in_all: 1 << 20, assured: 256 };

pub struct Allowance {
    limits: Limits,
    used: AtomicUsize,
}

impl Allowance {
    pub fn new(limits: Limits) -> Self {
        Self { limits, used: AtomicUsize::new(0) }
    }

    fn allows_more_than(&self, held: usize) -> bool {
        let Limits { each, in_all, assured } = self.limits;
        held < assured || (held < each && self.used.load(Relaxed) < in_all)
    }

    fn change(&self, [before, after]: [usize; 2]) {
        self.used.fetch_add(after.wrapping_sub(before), Relaxed);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateId {
    /// Counts changes. In a request, 0 means the latest.
    pub version: u32,
    pub prefix: u32,
    pub serial: u64,
}

impl StateId {
    pub const ANONYMOUS: Self = Self { version: 0, prefix: 0, serial: 0 };
    pub const BYPASS: Self = Self { version: u32::MAX, prefix: u32::MAX, serial: u64::MAX };
    pub const CURRENT: Self = Self { version: 1, ..Self::ANONYMOUS };
    pub const INVALID: Self = Self { version: u32::MAX, ..Self::ANONYMOUS };
    /// Of all that we issue.
    const PREFIX: u32 = 1;
}

/// Who asks for a lock.
pub enum Locker<'a> {
    New { open: StateId, owner: &'a [u8] },
    Known(StateId),
}

enum Role {
    /// `lockers` are the lock stateids that were made through it.
    Open {
        share: Share,
        lockers: HashSet<u64>,
        _pin: Option<Pin>,
    },
    Lock {
        open: u64,
    },
}

struct Held {
    file: FileKey,
    owner: Arc<[u8]>,
    version: u32,
    role: Role,
}

/// Open owners and lock owners are named apart.
#[derive(PartialEq, Eq, Hash)]
enum Owner {
    Open(FileKey, Arc<[u8]>),
    Lock(FileKey, Arc<[u8]>),
}

#[derive(Default)]
pub struct Holdings {
    held: HashMap<u64, Held>,
    by_owner: HashMap<Owner, u64>,
    opens: usize,
    locks: usize,
    /// The client is gone, though a request of its may still be executing.
    released: bool,
}

impl Held {
    fn key(&self) -> Owner {
        match self.role {
            Role::Open { .. } => Owner::Open(self.file, self.owner.clone()),
            Role::Lock { .. } => Owner::Lock(self.file, self.owner.clone()),
        }
    }

    fn lock_owner(&self, client: &Client) -> LockOwner {
        LockOwner { client: client.id, name: self.owner.clone() }
    }
}

impl Holdings {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn opens_and_locks(&self) -> (usize, usize) {
        (self.opens, self.locks)
    }

    /// What `id` names, which must be on `file` if that is given.
    fn find(&self, id: StateId, file: Option<FileKey>) -> Result<&Held> {
        let held = self.held.get(&id.serial).filter(|_| id.prefix == StateId::PREFIX);
        let held = held.filter(|held| file.is_none_or(|file| file == held.file));
        let held = held.ok_or(Status::BadStateId)?;
        match id.version.wrapping_sub(held.version).cast_signed() {
            _ if id.version == 0 => Ok(held),
            0 => Ok(held),
            ..0 => Err(Status::OldStateId),
            1.. => Err(Status::BadStateId),
        }
    }

    /// The share of an open, or of the open that a lock stateid was made through.
    fn share(&self, held: &Held) -> Share {
        match held.role {
            Role::Open { share, .. } => share,
            Role::Lock { open } => self.held.get(&open).map_or_default(|it| self.share(it)),
        }
    }

    fn find_open(&self, id: StateId, file: FileKey) -> Result<Share> {
        match self.find(id, Some(file))?.role {
            Role::Open { share, .. } => Ok(share),
            Role::Lock { .. } => Err(Status::BadStateId),
        }
    }

    fn find_lock(&self, id: StateId, file: Option<FileKey>) -> Result<&Held> {
        Some(self.find(id, file)?)
            .filter(|it| matches!(it.role, Role::Lock { .. }))
            .ok_or(Status::BadStateId)
    }

    fn advance(&mut self, serial: u64) -> Result<StateId> {
        let held = self.held.get_mut(&serial).ok_or(Status::ServerFault)?;
        held.version = held.version.wrapping_add(1).max(1);
        Ok(StateId { version: held.version, prefix: StateId::PREFIX, serial })
    }

    fn lockers(&mut self, open: u64) -> Option<&mut HashSet<u64>> {
        match &mut self.held.get_mut(&open)?.role {
            Role::Open { lockers, .. } => Some(lockers),
            Role::Lock { .. } => None,
        }
    }
}

/// An open that has been granted, and can be taken back if the rest of its OPEN fails.
pub struct Opened {
    pub id: StateId,
    before: Option<Share>,
}

impl State {
    fn holdings<'a>(&self, client: &'a Client) -> Result<MutexGuard<'a, Holdings>> {
        Some(client.holdings.lock()).filter(|holdings| !holdings.released).ok_or(Status::Expired)
    }

    fn insert(&self, holdings: &mut Holdings, file: FileKey, owner: Arc<[u8]>, role: Role) -> u64 {
        let (serial, held) =
            (self.serial.fetch_add(1, Relaxed), Held { file, owner, version: 0, role });
        match held.role {
            Role::Open { .. } => holdings.opens += 1,
            Role::Lock { open } => drop(holdings.lockers(open).map(|it| it.insert(serial))),
        }
        holdings.by_owner.insert(held.key(), serial);
        holdings.held.insert(serial, held);
        self.stateids.change([0, 1]);
        serial
    }

    /// Ends a stateid with all that it holds.
    fn discard(&self, client: &Client, holdings: &mut Holdings, serial: u64) {
        let Some(held) = holdings.held.remove(&serial) else { return };
        holdings.by_owner.remove(&held.key());
        self.stateids.change([1, 0]);
        match held.role {
            Role::Open { share, lockers, .. } => {
                holdings.opens -= 1;
                self.files.with(held.file, |file| file.replace_share(share, Share::default()));
                lockers.into_iter().for_each(|locker| self.discard(client, holdings, locker));
            }
            Role::Lock { open } => {
                holdings.lockers(open).map(|lockers| lockers.remove(&serial));
                let (owner, all) = (held.lock_owner(client), Range { first: 0, last: u64::MAX });
                self.count_locks(
                    holdings,
                    self.files.with(held.file, |file| file.set(&owner, all, None)),
                );
            }
        }
    }

    fn count_locks(&self, holdings: &mut Holdings, [before, after]: [usize; 2]) {
        holdings.locks = holdings.locks + after - before;
        self.locks.change([before, after]);
    }

    pub(super) fn drop_holdings(&self, client: &Client) {
        let mut holdings = client.holdings.lock();
        holdings.released = true;
        for serial in holdings.held.keys().copied().collect::<Vec<_>>() {
            self.discard(client, &mut holdings, serial);
        }
    }

    /// Whether the client may open one file more.
    pub fn has_room(&self, client: &Client) -> bool {
        self.stateids.allows_more_than(client.holdings.lock().held.len())
    }

    /// A second open of a file by one owner adds to the first.
    pub fn open(
        &self,
        client: &Client,
        owner: &[u8],
        opened: &File,
        wanted: Share,
    ) -> Result<Opened> {
        let key = opened.key();
        let (mut holdings, owner) = (self.holdings(client)?, Arc::<[u8]>::from(owner));
        let known = holdings.by_owner.get(&Owner::Open(key, owner.clone())).copied();
        let before =
            known.and_then(|serial| holdings.held.get(&serial)).map(|it| holdings.share(it));
        if known.is_none() && !self.stateids.allows_more_than(holdings.held.len()) {
            return Err(Status::NoSpace);
        }
        let own = before.unwrap_or_default();
        let share = own.union(wanted);
        self.files.with(key, |file| {
            (!file.clashes(wanted, own))
                .then(|| file.replace_share(own, share))
                .ok_or(Status::ShareDenied)
        })?;
        let role = Role::Open { share, lockers: HashSet::new(), _pin: opened.pin() };
        let serial = known.unwrap_or_else(|| self.insert(&mut holdings, key, owner, role));
        if let Some(Held { role: Role::Open { share: held, .. }, .. }) =
            holdings.held.get_mut(&serial)
        {
            *held = share;
        }
        Ok(Opened { id: holdings.advance(serial)?, before })
    }

    fn narrow(&self, holdings: &mut Holdings, serial: u64, to: Share) {
        if let Some(Held { file, role: Role::Open { share, .. }, .. }) =
            holdings.held.get_mut(&serial)
        {
            self.files.with(*file, |file| file.replace_share(std::mem::replace(share, to), to));
        }
    }

    pub fn undo_open(&self, client: &Client, Opened { id, before }: Opened) {
        let mut holdings = client.holdings.lock();
        // If the owner has opened it again meanwhile, it is no longer this OPEN's alone.
        let Some(held) = holdings.held.get_mut(&id.serial).filter(|it| it.version == id.version)
        else {
            return;
        };
        held.version = id.version.wrapping_sub(1);
        match before {
            Some(share) => self.narrow(&mut holdings, id.serial, share),
            None => self.discard(client, &mut holdings, id.serial),
        }
    }

    pub fn downgrade(
        &self,
        client: &Client,
        id: StateId,
        key: FileKey,
        to: Share,
    ) -> Result<StateId> {
        let mut holdings = self.holdings(client)?;
        let share = holdings.find_open(id, key)?;
        if share.union(to) != share {
            return Err(Status::Invalid);
        }
        self.narrow(&mut holdings, id.serial, to);
        holdings.advance(id.serial)
    }

    /// Also frees the locks that were taken through this open.
    pub fn close(&self, client: &Client, id: StateId, key: FileKey) -> Result<()> {
        let mut holdings = self.holdings(client)?;
        holdings.find_open(id, key)?;
        self.discard(client, &mut holdings, id.serial);
        Ok(())
    }

    /// Whether `id` lets the client read or write, as `access` says.
    pub fn check_io(&self, client: &Client, id: StateId, key: FileKey, access: u32) -> Result<()> {
        let own = if id == StateId::ANONYMOUS || id == StateId::BYPASS {
            // An open that would deny this may be yet to be reclaimed.
            self.recovery.require_no_grace()?;
            Share::default()
        } else {
            let holdings = self.holdings(client)?;
            holdings.share(holdings.find(id, Some(key))?)
        };
        match access {
            _ if own.access & access != 0 => Ok(()),
            Share::WRITE if own.access != 0 => Err(Status::OpenMode),
            // A client that writes part of a page must read the rest, even under a write-only open.
            _ => match self.files.with(key, |file| file.clashes(Share { access, deny: 0 }, own)) {
                true => Err(Status::Locked),
                false => Ok(()),
            },
        }
    }

    pub fn lock(
        &self,
        client: &Client,
        locker: Locker,
        key: FileKey,
        (range, sharing): (Range, Sharing),
    ) -> Result<std::result::Result<StateId, Denied>> {
        let mut holdings = self.holdings(client)?;
        let (share, name, through) = match locker {
            Locker::New { open, owner } => {
                (holdings.find_open(open, key)?, owner.into(), open.serial)
            }
            Locker::Known(id) => {
                let held = holdings.find_lock(id, Some(key))?;
                (holdings.share(held), held.owner.clone(), id.serial)
            }
        };
        let owner = LockOwner { client: client.id, name };
        let known = holdings.by_owner.get(&Owner::Lock(key, owner.name.clone())).copied();
        let needed = if sharing == Sharing::Exclusive { Share::WRITE } else { Share::READ };
        if share.access & needed == 0 {
            return Err(Status::OpenMode);
        }
        let stateid_fits = known.is_some() || self.stateids.allows_more_than(holdings.held.len());
        if !stateid_fits || !self.locks.allows_more_than(holdings.locks) {
            millrace_reactor::warn_limited!("NFS: {client} has too many locks");
            return Err(Status::Delay);
        }
        let outcome = self.files.with(key, |file| match file.conflict(&owner, range, sharing) {
            Some(denied) => Err(denied),
            None => Ok(file.set(&owner, range, Some(sharing))),
        });
        match outcome {
            Err(denied) => return Ok(Err(denied)),
            Ok(counts) => self.count_locks(&mut holdings, counts),
        }
        let role = Role::Lock { open: through };
        let serial = known.unwrap_or_else(|| self.insert(&mut holdings, key, owner.name, role));
        holdings.advance(serial).map(Ok)
    }

    pub fn test_lock(
        &self,
        client: &Client,
        owner: &[u8],
        key: FileKey,
        (range, sharing): (Range, Sharing),
    ) -> Option<Denied> {
        let owner = LockOwner { client: client.id, name: owner.into() };
        self.files.with(key, |file| file.conflict(&owner, range, sharing))
    }

    pub fn unlock(
        &self,
        client: &Client,
        id: StateId,
        key: FileKey,
        range: Range,
    ) -> Result<StateId> {
        let mut holdings = self.holdings(client)?;
        let owner = holdings.find_lock(id, Some(key))?.lock_owner(client);
        let may_split = self.locks.allows_more_than(holdings.locks);
        let counts = self.files.with(key, |file| match file.ranges(&owner) {
            Some(ranges) if !may_split && ranges.would_split(range) => Err(Status::Delay),
            _ => Ok(file.set(&owner, range, None)),
        })?;
        self.count_locks(&mut holdings, counts);
        holdings.advance(id.serial)
    }

    pub fn test_stateid(&self, client: &Client, id: StateId) -> Result<()> {
        self.holdings(client)?.find(id, None).map(drop)
    }

    /// Only a lock stateid that holds no locks can be freed.
    pub fn free_stateid(&self, client: &Client, id: StateId) -> Result<()> {
        let mut holdings = self.holdings(client)?;
        let held = holdings.find(id, None)?;
        let locks =
            || self.files.with(held.file, |file| file.ranges(&held.lock_owner(client)).is_some());
        if matches!(held.role, Role::Open { .. }) || locks() {
            return Err(Status::LocksHeld);
        }
        self.discard(client, &mut holdings, id.serial);
        Ok(())
    }
}
