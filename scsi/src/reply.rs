//! What an initiator learns from a target's answers. Any bytes may be passed: what is short or
//! senseless gives `None`.

use crate::Lun;
use crate::wire::{be16, be32, be64};

pub const PAGE_SERIAL: u8 = 0x80;
pub const PAGE_IDENTIFICATION: u8 = 0x83;
pub const PAGE_BLOCK_LIMITS: u8 = 0xb0;
/// Our own. Other makers use the number too, so it starts with [`POWER_CUTS_MARK`].
pub const PAGE_POWER_CUTS: u8 = 0xc0;
pub(crate) const POWER_CUTS_MARK: &[u8] = b"MILLRACE";

/// How often the disk has lost unflushed writes with its machine's power, if it says.
pub fn power_cuts(page: &[u8]) -> Option<u64> {
    let count = page.get(4..)?.strip_prefix(POWER_CUTS_MARK)?;
    count.first_chunk().copied().map(u64::from_be_bytes)
}

/// Whether standard INQUIRY data is that of a disk which is there.
pub fn is_disk(inquiry: &[u8]) -> bool {
    inquiry.first() == Some(&0)
}

/// From READ CAPACITY (16).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub blocks: u64,
    pub block_len: u32,
    pub physical_block_len: u32,
    pub can_unmap: bool,
    pub unmap_zeroes: bool,
}

impl Capacity {
    pub fn parse(data: &[u8]) -> Option<Self> {
        let data = data.get(..16)?;
        let (blocks, block_len) = (be64(data, 0).checked_add(1)?, be32(data, 8));
        let sensible = block_len.is_power_of_two()
            && (512..=65536).contains(&block_len)
            && blocks.checked_mul(block_len.into()).is_some();
        sensible.then(|| Self {
            blocks,
            block_len,
            physical_block_len: block_len << (data[13] & 0x0f),
            can_unmap: data[14] & 0x80 != 0,
            unmap_zeroes: data[14] & 0x40 != 0,
        })
    }
}

/// In blocks. Zero means no stated limit, except that for UNMAP it means no support.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockLimits {
    pub max_transfer: u32,
    pub max_unmap: u32,
    pub max_write_same: u64,
}

impl BlockLimits {
    pub fn parse(page: &[u8]) -> Option<Self> {
        let body = body(page, PAGE_BLOCK_LIMITS).filter(|body| body.len() >= 8)?;
        let long = body.len() >= 40;
        Some(Self {
            max_transfer: be32(body, 4),
            max_unmap: if long { be32(body, 16) } else { 0 },
            max_write_same: if long { be64(body, 32) } else { 0 },
        })
    }
}

/// From MODE SENSE (6) for the caching page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caching {
    pub write_protected: bool,
    pub write_cache: bool,
    /// Without it, a stable write is a write and then a flush.
    pub has_fua: bool,
}

impl Caching {
    pub fn parse(data: &[u8]) -> Option<Self> {
        let page = data.get(4 + usize::from(*data.get(3)?)..)?.get(..3)?;
        (page[0] & 0x3f == 0x08).then(|| Self {
            write_protected: data[2] & 0x80 != 0,
            write_cache: page[2] & 0x04 != 0,
            has_fua: data[2] & 0x10 != 0,
        })
    }
}

fn body(page: &[u8], code: u8) -> Option<&[u8]> {
    let (header, rest) = page.split_at_checked(4).filter(|(header, _)| header[1] == code)?;
    Some(&rest[..rest.len().min(be16(header, 2).into())])
}

/// The unit's best designator in the identification page: NAA, else EUI-64, name or T10 vendor ID.
pub fn unit_designator(page: &[u8]) -> Option<&[u8]> {
    let mut rest = body(page, PAGE_IDENTIFICATION)?;
    let designators = std::iter::from_fn(|| {
        let designator;
        (designator, rest) = rest.split_at_checked(4 + usize::from(*rest.get(3)?))?;
        // The type, if it is associated with the unit.
        let rank = [1, 8, 2, 3].iter().position(|kind| *kind == designator[1] & 0x3f);
        Some((rank, &designator[4..]))
    });
    let usable = designators.filter(|(rank, value)| rank.is_some() && !value.is_empty());
    usable.max_by_key(|(rank, value)| (*rank, value.len())).map(|(_, value)| value)
}

/// From REPORT LUNS.
pub fn luns(data: &[u8]) -> Option<Vec<Lun>> {
    let listed = data.get(8..)?.as_chunks::<8>().0.iter().take(be32(data, 0) as usize / 8);
    Some(listed.map(|&lun| Lun::from_wire(lun)).collect())
}
