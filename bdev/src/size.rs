//! The sizes that a disk may have.

use crate::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("a block size of {0} is not supported; use 512 or 4096")]
    BlockLen(u32),
    #[error("a size of {size} bytes is not a whole, positive number of {block_len}-byte blocks")]
    NotWholeBlocks { size: u64, block_len: u32 },
    #[error("a size of {0} bytes is too large; the limit is 8 EiB")]
    TooLarge(u64),
    #[error("the disk has {present} bytes and is never shrunk; {wanted} is less")]
    Shrink { present: u64, wanted: u64 },
    #[error("there is not enough free memory for {0} more bytes of RAM disk")]
    NoMemory(u64),
}

/// The number of blocks in a disk of `size` bytes, if there can be such a disk.
pub fn whole_blocks(size: u64, block_len: u32) -> Result<u64, SizeError> {
    if !matches!(block_len, 512 | 4096) {
        return Err(SizeError::BlockLen(block_len));
    }
    if size == 0 || !size.is_multiple_of(block_len.into()) {
        return Err(SizeError::NotWholeBlocks { size, block_len });
    }
    i64::try_from(size).map_err(|_| SizeError::TooLarge(size))?;
    Ok(size / u64::from(block_len))
}

/// The number of blocks that a disk will have once it has grown to `size` bytes.
pub(crate) fn grown(geometry: &Geometry, size: u64) -> Result<u64, SizeError> {
    if size < geometry.bytes() {
        return Err(SizeError::Shrink { present: geometry.bytes(), wanted: size });
    }
    whole_blocks(size, geometry.block_len)
}

/// The shape of a disk that keeps nothing on stable storage.
pub(crate) fn volatile(block_len: u32, blocks: u64) -> Geometry {
    Geometry {
        block_len,
        physical_block_len: block_len,
        blocks,
        read_only: false,
        write_cache: false,
        can_discard: true,
    }
}
