//! The change attribute.
//!
//! A change time can stay the same for a whole clock tick, so a count of our own changes is added
//! to it. The counts are in a table of fixed size; a file that loses its place there seems to
//! change once more, which costs its clients a reread and nothing else.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Time;
use super::attributes::Device;

const PLACE_BITS: u32 = 16;
const COUNT: u64 = 0xffff_ffff;

/// Each has a file's tag above its count.
static COUNTS: [AtomicU64; 1 << PLACE_BITS] = [const { AtomicU64::new(0) }; 1 << PLACE_BITS];

fn place((major, minor): Device, inode: u64) -> (&'static AtomicU64, u64) {
    let file = inode ^ rustix::fs::makedev(major, minor).rotate_left(40);
    // Fibonacci hashing, which keeps neighbouring inode numbers apart.
    let hash = file.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (&COUNTS[(hash >> (u64::BITS - PLACE_BITS)) as usize], hash << PLACE_BITS & !COUNT)
}

/// Call it after the change.
pub fn note_change(device: Device, inode: u64) {
    let (place, tag) = place(device, inode);
    let next =
        |old: u64| Some(tag | if old & !COUNT == tag { old.wrapping_add(1) & COUNT } else { 1 });
    let _always_succeeds = place.try_update(SeqCst, SeqCst, next);
}

pub fn version(device: Device, inode: u64, changed: Time) -> u64 {
    let (place, tag) = place(device, inode);
    let entry = place.load(SeqCst);
    changed.in_nanoseconds().wrapping_add(if entry & !COUNT == tag { entry & COUNT } else { 0 })
}
