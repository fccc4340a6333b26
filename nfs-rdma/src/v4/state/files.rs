//! Each file's share reservations and locks, across all clients.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ranges::{Range, Ranges, Sharing};
use crate::fs::FileKey;

const SHARDS: usize = 64;

/// What an open does, and what it keeps others from doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Share {
    pub access: u32,
    pub deny: u32,
}

impl Share {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const BOTH: u32 = Self::READ | Self::WRITE;

    pub fn union(self, other: Self) -> Self {
        Self { access: self.access | other.access, deny: self.deny | other.deny }
    }

    fn bits(self) -> [bool; 4] {
        let has = |set: u32, bit| set & bit != 0;
        let Self { access, deny } = self;
        [
            has(access, Self::READ),
            has(access, Self::WRITE),
            has(deny, Self::READ),
            has(deny, Self::WRITE),
        ]
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LockOwner {
    pub client: u64,
    pub name: Arc<[u8]>,
}

/// The lock that is in the way.
pub struct Denied {
    pub range: Range,
    pub sharing: Sharing,
    pub owner: LockOwner,
}

#[derive(Default)]
pub struct FileState {
    /// How many opens have each of [`Share::bits`].
    shares: [usize; 4],
    /// Only owners that hold something.
    locks: HashMap<LockOwner, Ranges>,
}

impl FileState {
    /// Whether `wanted` clashes with any open but the one that has `own`.
    pub fn clashes(&self, wanted: Share, own: Share) -> bool {
        let opposed = Share { access: wanted.deny, deny: wanted.access }.bits();
        (0..4).any(|bit| opposed[bit] && self.shares[bit] > usize::from(own.bits()[bit]))
    }

    pub fn replace_share(&mut self, old: Share, new: Share) {
        for (count, (old, new)) in
            self.shares.iter_mut().zip(old.bits().into_iter().zip(new.bits()))
        {
            *count = *count + usize::from(new) - usize::from(old);
        }
    }

    pub fn conflict(&self, owner: &LockOwner, range: Range, wanted: Sharing) -> Option<Denied> {
        self.locks.iter().filter(|(other, _)| *other != owner).find_map(|(other, held)| {
            let (range, sharing) = held.conflict(range, wanted)?;
            Some(Denied { range, sharing, owner: other.clone() })
        })
    }

    pub fn ranges(&self, owner: &LockOwner) -> Option<&Ranges> {
        self.locks.get(owner)
    }

    /// Locks or unlocks, and returns how many locks the owner had before and has now.
    pub fn set(&mut self, owner: &LockOwner, range: Range, sharing: Option<Sharing>) -> [usize; 2] {
        let ranges = self.locks.entry(owner.clone()).or_default();
        let before = ranges.len();
        ranges.set(range, sharing);
        let after = ranges.len();
        if after == 0 {
            self.locks.remove(owner);
        }
        [before, after]
    }
}

pub struct Files([Mutex<HashMap<FileKey, FileState>>; SHARDS]);

impl Default for Files {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl Files {
    /// A file has an entry only while it is open or locked.
    pub fn with<T>(&self, key: FileKey, work: impl FnOnce(&mut FileState) -> T) -> T {
        let mut shard = self.0[usize::from(key.0.to_le_bytes()[0]) % SHARDS].lock();
        let file = shard.entry(key).or_default();
        let value = work(file);
        if file.shares == [0; 4] && file.locks.is_empty() {
            shard.remove(&key);
        }
        value
    }
}
