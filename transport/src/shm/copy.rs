//! Copies that start the next block on its way from memory meanwhile.

use std::ptr;

use crate::fabric::Span;

const LINE_LEN: usize = 64;
/// Past the start of a block, the processor's own prefetcher has caught on.
const AHEAD_LEN: usize = 4096;

#[inline]
fn prefetch_line(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

#[inline]
pub(super) fn prefetch(block: Span) {
    for offset in (0..AHEAD_LEN.min(block.len as usize)).step_by(LINE_LEN) {
        prefetch_line(block.start.wrapping_add(offset));
    }
}

/// A line is fetched for each line copied: a burst of prefetches would stall.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`]. `next` may be anything.
#[inline]
pub(super) unsafe fn copy_ahead_of(next: Span, from: *const u8, to: *mut u8, len: usize) {
    let in_step = len.min(next.len as usize).min(AHEAD_LEN) / LINE_LEN * LINE_LEN;
    // SAFETY: the lines and the rest make up the caller's range.
    unsafe {
        for offset in (0..in_step).step_by(LINE_LEN) {
            prefetch_line(next.start.wrapping_add(offset));
            ptr::copy_nonoverlapping(from.add(offset), to.add(offset), LINE_LEN);
        }
        ptr::copy_nonoverlapping(from.add(in_step), to.add(in_step), len - in_step);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_copied_exactly() {
        let mut from: Vec<u8> = (0..=250).cycle().take(2 * AHEAD_LEN).collect();
        for len in (0..from.len()).step_by(31) {
            let mut to = vec![255; from.len()];
            let next = Span { start: from.as_mut_ptr(), len: 5000, key: 0 };
            // SAFETY: both vectors are longer than `len`.
            unsafe { copy_ahead_of(next, from.as_ptr(), to.as_mut_ptr(), len) };
            assert_eq!(to[..len], from[..len]);
            assert!(to[len..].iter().all(|&byte| byte == 255));
        }
    }
}
