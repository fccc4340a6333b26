//! The commands that an initiator sends. [`crate::reply`] reads the answers.

use millrace_bdev::Stability;

use crate::wire::{flag, put};

/// Padded with zeroes.
pub type Cdb = [u8; 16];

#[inline]
fn starting(head: &[u8]) -> Cdb {
    crate::commands::pad(head)
}

#[inline]
fn on_blocks(opcode: u8, flags: u8, lba: u64, blocks: u32) -> Cdb {
    let mut cdb = starting(&[opcode, flags]);
    put::<8>(&mut cdb, 2, lba);
    put::<4>(&mut cdb, 10, blocks);
    cdb
}

#[inline]
pub fn read(lba: u64, blocks: u32) -> Cdb {
    on_blocks(0x88, 0, lba, blocks)
}

#[inline]
pub fn write(lba: u64, blocks: u32, stability: Stability) -> Cdb {
    on_blocks(0x8a, flag(stability == Stability::Stable, 0x08), lba, blocks)
}

/// Its data-out is one block.
pub fn write_same(lba: u64, blocks: u32, may_unmap: bool) -> Cdb {
    on_blocks(0x93, flag(may_unmap, 0x08), lba, blocks)
}

/// For the whole disk.
pub fn synchronize_cache() -> Cdb {
    starting(&[0x35])
}

/// The command and its data-out.
pub fn unmap(lba: u64, blocks: u32) -> (Cdb, [u8; 24]) {
    let mut list = [0; 24];
    list[..4].copy_from_slice(&[0, 22, 0, 16]);
    put::<8>(&mut list, 8, lba);
    put::<4>(&mut list, 16, blocks);
    (starting(&[0x42, 0, 0, 0, 0, 0, 0, 0, 24]), list)
}

pub fn test_unit_ready() -> Cdb {
    starting(&[])
}

/// A page of vital product data or, with `None`, the standard data.
pub fn inquiry(page: Option<u8>, len: u16) -> Cdb {
    let [high, low] = len.to_be_bytes();
    starting(&[0x12, page.is_some().into(), page.unwrap_or(0), high, low])
}

/// Its data-in is 32 bytes.
pub fn read_capacity() -> Cdb {
    on_blocks(0x9e, 0x10, 0, 32)
}

/// The caching page, with no block descriptor.
pub fn mode_sense_caching(len: u8) -> Cdb {
    starting(&[0x1a, 0x08, 0x08, 0, len])
}

pub fn report_luns(len: u32) -> Cdb {
    let mut cdb = starting(&[0xa0]);
    put::<4>(&mut cdb, 6, len);
    cdb
}
