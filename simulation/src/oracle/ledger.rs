//! The whole history of a disk, beside what its hosts were told of it.
//!
//! Each write fills its blocks with a version of its own, so the ledger is the disk: it keeps the
//! versions, and not the bytes.

use std::ops::Range;

use zerocopy::IntoBytes;

use crate::kernel::Exclusive;
use crate::{chance, report};

pub const BLOCK_LEN: usize = 512;

/// The number of a write, from 1. A blank block has 0.
pub type Version = usize;
/// A place in the order of all that the ledger sees.
pub type Moment = u64;

/// With the power. No later write makes up for that, since a read may have come between.
const LOST: Option<Moment> = Some(Moment::MAX);
/// Its host expects nothing of it any more.
const WRITTEN_OFF: Option<Moment> = Some(0);

static LEDGER: Exclusive<Ledger> =
    Exclusive::new(Ledger { moment: 0, writes: Vec::new(), blocks: Vec::new() });

#[track_caller]
pub fn ledger<T>(act: impl FnOnce(&mut Ledger) -> T) -> T {
    LEDGER.with(act)
}

pub struct Ledger {
    moment: Moment,
    writes: Vec<Write>,
    blocks: Vec<Block>,
}

struct Write {
    host: usize,
    blocks: Range<usize>,
    issued: Moment,
    ended: Option<Moment>,
    succeeded: bool,
    is_in_back_end: bool,
    /// For each of its blocks, when it last reached the disk; or [`LOST`] or [`WRITTEN_OFF`].
    landed: Vec<Option<Moment>>,
}

#[derive(Clone, Copy, Default)]
struct Content {
    version: Version,
    landed: Moment,
    /// Later than `landed` if a loss of power brought it back.
    since: Moment,
}

#[derive(Clone, Default)]
struct Block {
    /// All that it has held since it was blank.
    history: Vec<Content>,
    /// How much of that is on stable storage.
    stable_len: usize,
}

impl Block {
    fn after(&self, len: usize) -> Content {
        self.history[..len].last().copied().unwrap_or_default()
    }

    fn current(&self) -> Content {
        self.after(self.history.len())
    }
}

pub fn pattern(version: Version, block: usize) -> [u64; BLOCK_LEN / 8] {
    [if version == 0 { 0 } else { (version << 32 | block) as u64 }; _]
}

/// Each block's number, with its version.
fn versions(first: usize, bytes: &[u8]) -> impl Iterator<Item = (usize, Version)> {
    (first..).zip(bytes.chunks(BLOCK_LEN)).map(|(block, bytes)| {
        let version = u64::from_ne_bytes(*bytes.first_chunk().expect("a block")) as usize >> 32;
        let is_whole = bytes == pattern(version, block).as_bytes();
        require!(
            is_whole,
            "data for block {block} is torn, misplaced or rubbish: {:02x?}",
            &bytes[..8]
        );
        (block, version)
    })
}

/// The disk's side.
impl Ledger {
    pub fn format(&mut self, blocks: usize) {
        self.blocks = vec![Block::default(); blocks];
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn tick(&mut self) -> Moment {
        self.moment += 1;
        self.moment
    }

    pub fn load(&self, first: usize, bytes: &mut [u8]) {
        for (block, bytes) in (first..).zip(bytes.chunks_mut(BLOCK_LEN)) {
            bytes.copy_from_slice(pattern(self.blocks[block].current().version, block).as_bytes());
        }
    }

    /// The disk starts on, or is done with, the write that `bytes` are of. If it had two copies at
    /// once, only luck would keep the first from landing late.
    pub fn note_in_back_end(&mut self, first: usize, bytes: &[u8], is_in: bool) {
        let (_, version) = versions(first, bytes).next().expect("a block");
        let Some(write) = self.writes.get_mut(version.wrapping_sub(1)) else { return };
        let was_in = std::mem::replace(&mut write.is_in_back_end, is_in);
        require!(!(was_in && is_in), "write {version} is sent again before it is fenced");
    }

    /// Data reaches the disk.
    pub fn land(&mut self, first: usize, bytes: &[u8], is_stable: bool) {
        let now = self.tick();
        for (number, version) in versions(first, bytes) {
            let Some(write) = self.writes.get(version.wrapping_sub(1)) else {
                violation!("block {number} is given data that no host wrote")
            };
            if number == first {
                trace!("write {version} lands on {} blocks from {first}", bytes.len() / BLOCK_LEN);
            }
            require!(!write.succeeded, "write {version} lands after it was reported done");
            // One that failed may land late, but never over its own host's next.
            let block = &mut self.blocks[number];
            let mut earlier =
                block.history.iter().map(|it| (it.version, it.version.checked_sub(1)));
            let newer = write.ended.and_then(|ended| {
                let is_newer = |it: &Write| it.host == write.host && it.issued > ended;
                earlier.find(|(_, at)| at.is_some_and(|at| is_newer(&self.writes[at])))
            });
            if let Some((newer, _)) = newer {
                violation!("old write {version} lands on block {number} after write {newer}");
            }
            block.history.push(Content { version, landed: now, since: now });
            if is_stable {
                block.stable_len = block.history.len();
            }
            let write = &mut self.writes[version - 1];
            write.landed[number - write.blocks.start] = Some(now);
        }
    }

    /// What landed before `moment` is now on stable storage.
    pub fn stabilize(&mut self, moment: Moment) {
        for block in &mut self.blocks {
            let len = block.history.partition_point(|content| content.since < moment);
            block.stable_len = block.stable_len.max(len);
        }
    }

    /// Each block is left with any version from its last stable one on.
    pub fn lose_power(&mut self) {
        let now = self.tick();
        for (number, block) in self.blocks.iter_mut().enumerate() {
            let kept = block.stable_len + chance::below(block.history.len() - block.stable_len + 1);
            if kept < block.history.len() {
                report::count("blocks that lost unflushed writes");
                let survivor = block.after(kept);
                for lost in block.history[kept..].iter().filter(|it| it.version != survivor.version)
                {
                    let write = &mut self.writes[lost.version - 1];
                    let landed = &mut write.landed[number - write.blocks.start];
                    *landed = if *landed == WRITTEN_OFF { WRITTEN_OFF } else { LOST };
                }
                block.history.push(Content { since: now, ..survivor });
            }
            block.stable_len = block.history.len();
        }
    }
}

/// The hosts' side.
impl Ledger {
    pub fn issue(&mut self, host: usize, blocks: Range<usize>) -> Version {
        let (issued, landed) = (self.tick(), vec![None; blocks.len()]);
        self.writes.push(Write {
            host,
            blocks,
            issued,
            ended: None,
            succeeded: false,
            is_in_back_end: false,
            landed,
        });
        self.writes.len()
    }

    pub fn end_write(&mut self, version: Version, succeeded: bool, is_stable: bool) {
        let now = self.tick();
        let write = &mut self.writes[version - 1];
        (write.ended, write.succeeded) = (Some(now), succeeded);
        if succeeded {
            let has_landed = write.landed.iter().all(Option::is_some);
            require!(has_landed, "write {version} is reported done before it reached the disk");
            if is_stable {
                self.check_stable(version);
            }
        }
    }

    /// It must be a version that the block held at some time during the read.
    pub fn end_read(&self, issued: Moment, first: usize, bytes: &[u8]) {
        for (number, version) in versions(first, bytes) {
            let block = &self.blocks[number];
            let before = block.history.partition_point(|content| content.since < issued);
            let is_legal =
                (before..=block.history.len()).any(|len| block.after(len).version == version);
            require!(is_legal, "a read of block {number} gives version {version}, which is stale");
        }
    }

    pub fn end_flush(&mut self, host: usize, issued: Moment, succeeded: bool) {
        if !succeeded {
            return self.admit_losses(host);
        }
        for (version, write) in (1..).zip(&self.writes) {
            if write.host == host && write.succeeded && write.ended < Some(issued) {
                self.check_stable(version);
            }
        }
    }

    /// The host has been told that what was lost so far is lost.
    fn admit_losses(&mut self, host: usize) {
        let writes = self.writes.iter_mut().filter(|write| write.host == host);
        let blocks = writes.flat_map(|write| &mut write.landed);
        blocks.filter(|landed| **landed == LOST).for_each(|landed| *landed = WRITTEN_OFF);
    }

    /// The host's process has ended, and the next knows nothing of its writes.
    pub fn forget(&mut self, host: usize) {
        let writes = self.writes.iter_mut().filter(|write| write.host == host);
        writes.for_each(|write| write.landed.fill(WRITTEN_OFF));
    }

    /// The write, or a later one, must be on stable storage.
    fn check_stable(&self, version: Version) {
        let write = &self.writes[version - 1];
        for (number, landed) in write.blocks.clone().zip(&write.landed) {
            let stable = self.blocks[number].after(self.blocks[number].stable_len);
            require!(*landed != LOST, "write {version} was lost, and yet a flush succeeds");
            let is_safe = stable.version == version || Some(stable.landed) >= *landed;
            require!(is_safe, "write {version} is reported stable, but block {number} is not");
        }
    }
}
