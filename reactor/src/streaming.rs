//! Copies that go past the CPU's caches.

use crate::Buf;

impl Buf {
    /// [`Self::copy_from`], for a destination that is unlikely to be cached or to be read soon.
    /// Its old contents are then not fetched, which halves the traffic to memory.
    #[inline]
    #[track_caller]
    pub fn stream_from(&self, source: &Buf) {
        #[cfg(target_arch = "x86_64")]
        if x86::suits(self, source) {
            // SAFETY: that is what `suits` checks.
            return unsafe { x86::stream(source.as_ptr(), self.as_ptr(), source.len()) };
        }
        self.copy_from(source);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    use crate::{Buf, PAGE_LEN};

    type Line = [__m128i; 4];
    const LINE_LEN: usize = size_of::<Line>();

    #[inline]
    pub fn suits(to: &Buf, from: &Buf) -> bool {
        let (start, len) = (to.as_ptr().addr(), from.len());
        // Below a page, the fence costs as much as is saved.
        (PAGE_LEN..=to.len()).contains(&len)
            && (start | len).is_multiple_of(LINE_LEN)
            && start.abs_diff(from.as_ptr().addr()) >= len
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], and the destination must be whole cache lines.
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's contract. Such stores are unordered, so the fence comes before any
        // other access, and before anyone is told of them.
        unsafe {
            for offset in (0..len).step_by(LINE_LEN) {
                let line = from.add(offset).cast::<Line>().read_unaligned();
                for (index, part) in line.into_iter().enumerate() {
                    _mm_stream_si128(to.add(offset).cast::<__m128i>().add(index), part);
                }
            }
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Buf, PAGE_LEN, Region};

    #[test]
    fn every_alignment_length_and_overlap_is_copied_exactly() {
        let before: Vec<u8> = (0..=250).cycle().take(8 * PAGE_LEN).collect();
        let memory = Buf::from_region(Region::private(before.len()).unwrap().into());
        let places = [0, 1, 16, 64, PAGE_LEN, 4 * PAGE_LEN, 4 * PAGE_LEN + 3, 5 * PAGE_LEN + 64];
        for len in [0, 512, PAGE_LEN, PAGE_LEN + 16, PAGE_LEN + 512, 2 * PAGE_LEN] {
            for (from, to) in places.into_iter().flat_map(|from| places.map(|to| (from, to))) {
                memory.write(0, &before);
                memory.slice(to..).stream_from(&memory.slice(from..from + len));
                let mut wanted = before.clone();
                wanted.copy_within(from..from + len, to);
                assert!(memory.to_vec() == wanted, "{len} bytes from {from} to {to}");
            }
        }
    }
}
