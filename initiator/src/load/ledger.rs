//! What a verifying job has written, and the data that it writes.
//!
//! Each sector starts with a mark, its own offset and the write's stamp, from which the rest
//! follows. So a later run can check a sector with no record of it.

use std::collections::{HashMap, HashSet};

use millrace_reactor::Buf;
use zerocopy::IntoBytes;

const SECTOR_LEN: usize = 512;
const MARK: u64 = u64::from_le_bytes(*b"millrac1");

type Sector = [u64; SECTOR_LEN / 8];

fn sector(offset: u64, stamp: u64) -> Sector {
    let mut word = (offset ^ stamp).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut words: Sector = std::array::from_fn(|_| {
        word = word.wrapping_add(stamp | 1);
        word.to_le()
    });
    words[..3].copy_from_slice(&[MARK, offset, stamp].map(u64::to_le));
    words
}

pub fn fill(buf: &Buf, offset: u64, stamp: u64) {
    for at in (0..buf.len()).step_by(SECTOR_LEN) {
        buf.write(at, sector(offset + at as u64, stamp).as_bytes());
    }
}

/// So that a read which delivers nothing cannot pass on what the buffer held.
pub fn spoil(buf: &Buf) {
    for at in (0..buf.len()).step_by(SECTOR_LEN) {
        buf.write(at, [MARK, u64::MAX].map(u64::to_le).as_bytes());
    }
}

/// The number of bytes that could be checked, or the offset of the first wrong sector. Without
/// a `stamp`, sectors that lack the mark are passed over.
pub fn check(buf: &Buf, offset: u64, stamp: Option<u64>) -> Result<u64, u64> {
    let (mut found, mut checked): (Sector, _) = ([0; SECTOR_LEN / 8], 0);
    for at in (0..buf.len()).step_by(SECTOR_LEN) {
        buf.read(at, found.as_mut_bytes());
        let offset = offset + at as u64;
        let claimed = (u64::from_le(found[0]) == MARK).then_some(u64::from_le(found[2]));
        match stamp.or(claimed) {
            Some(stamp) if found != sector(offset, stamp) => return Err(offset),
            Some(_) => checked += SECTOR_LEN as u64,
            None => {}
        }
    }
    Ok(checked)
}

/// By offset.
#[derive(Default)]
pub struct Ledger {
    /// In flight. Two requests on one block would have no order to check.
    pub busy: HashSet<u64>,
    pub stamps: HashMap<u64, u64>,
}
