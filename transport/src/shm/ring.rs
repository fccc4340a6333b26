//! A one-way ring of messages in memory that the peer can scribble on.
//!
//! A record is an 8-byte header (the length plus one; zero while there is no record yet) and the
//! message, padded to 8 bytes. The writer clears the next header before it publishes this one, so
//! the reader needs no index, and one cache line brings both the news and the message. Each side
//! keeps its own position: nothing read from the ring is trusted.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use millrace_reactor::{PAGE_LEN, Region};

use crate::fabric::Span;

pub(super) const MAX_MESSAGE_LEN: usize = 512;
/// As many of the longest messages as always fit, with the reader's position told late.
pub(super) const MAX_MESSAGES: usize =
    (RECORDS_LEN - TELL_EVERY) / (HEADER_LEN + MAX_MESSAGE_LEN) - 1;
pub(super) const REGION_LEN: usize = 2 * RING_LEN;

const HEADER_LEN: usize = 8;
const RECORDS_LEN: usize = 128 << 10;
/// The reader tells its position this seldom, to keep the line from bouncing between cores.
const TELL_EVERY: usize = 8 << 10;
/// A page of control words, the records, and a page into which the last record may run over.
const RING_LEN: usize = PAGE_LEN + RECORDS_LEN + PAGE_LEN;
const READ_SO_FAR: usize = 0;
const READER_ASLEEP: usize = 128;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToListener = 0,
    ToConnector = 1,
}

/// One end of a ring: a writer or a reader, never both.
pub(super) struct Ring {
    _region: Arc<Region>,
    base: *mut u8,
    position: usize,
    /// The reader's position as last told or heard.
    read_so_far: usize,
}

impl Ring {
    pub fn new(region: Arc<Region>, direction: Direction) -> Self {
        assert_eq!(region.len(), REGION_LEN);
        let base = region.as_ptr().wrapping_add(direction as usize * RING_LEN);
        Self { _region: region, base, position: 0, read_so_far: 0 }
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every caller's offset is aligned and within the ring, which the region keeps.
        unsafe { AtomicU64::from_ptr(self.base.add(offset).cast()) }
    }

    #[inline]
    fn record_at(position: usize) -> usize {
        PAGE_LEN + position % RECORDS_LEN
    }

    #[inline]
    fn after(&self, len: usize) -> usize {
        self.position + HEADER_LEN + len.next_multiple_of(HEADER_LEN)
    }

    /// # Safety
    /// Both spans must be readable.
    #[inline]
    pub unsafe fn write(&mut self, head: Span, body: Span) -> Result<(), &'static str> {
        let len = head.len as usize + body.len as usize;
        if len > MAX_MESSAGE_LEN {
            return Err("a message is too long for shared memory");
        }
        let next = self.after(len);
        if next + HEADER_LEN - self.read_so_far > RECORDS_LEN {
            let told = usize::try_from(self.word(READ_SO_FAR).load(Acquire)).unwrap_or(0);
            self.read_so_far = told.min(self.position);
            if next + HEADER_LEN - self.read_so_far > RECORDS_LEN {
                return Err("the peer has stopped reading its ring");
            }
        }
        let record = Self::record_at(self.position);
        let mut to = self.base.wrapping_add(record + HEADER_LEN);
        for span in [head, body].into_iter().filter(|span| span.len > 0) {
            // SAFETY: the record, at its longest, ends within the spare page.
            unsafe { ptr::copy_nonoverlapping(span.start, to, span.len as usize) };
            to = to.wrapping_add(span.len as usize);
        }
        self.word(Self::record_at(next)).store(0, Relaxed);
        self.word(record).store(len as u64 + 1, Release);
        self.position = next;
        Ok(())
    }

    /// For the writer, after a batch: true once for each time that the reader fell asleep.
    #[inline]
    pub fn must_wake_reader(&self) -> bool {
        // Pairs with `set_asleep`: the reader sees the records, or we see its flag.
        fence(SeqCst);
        self.word(READER_ASLEEP).load(Relaxed) != 0
            && self.word(READER_ASLEEP).swap(0, Relaxed) != 0
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.word(READER_ASLEEP).store(asleep.into(), Relaxed);
        fence(SeqCst);
    }

    /// Copies the next message, if there is one, and gives its length.
    ///
    /// # Safety
    /// `into` must be writable.
    #[inline]
    pub unsafe fn read(&mut self, into: Span) -> Result<Option<u32>, &'static str> {
        let record = Self::record_at(self.position);
        let Some(len) = self.word(record).load(Acquire).checked_sub(1) else { return Ok(None) };
        let len = match u32::try_from(len) {
            Ok(len) if len as usize > MAX_MESSAGE_LEN => return Err("the peer corrupted its ring"),
            Ok(len) if len <= into.len => len,
            Ok(_) => return Err("the peer sent a message longer than was agreed"),
            Err(_) => return Err("the peer corrupted its ring"),
        };
        // SAFETY: the length fits both `into` and, with the spare page, the ring.
        unsafe {
            ptr::copy_nonoverlapping(self.base.add(record + HEADER_LEN), into.start, len as usize);
        }
        self.position = self.after(len as usize);
        if self.position - self.read_so_far >= TELL_EVERY {
            self.read_so_far = self.position;
            self.word(READ_SO_FAR).store(self.position as u64, Release);
        }
        Ok(Some(len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> (Ring, Ring) {
        let region = Arc::new(Region::shareable(REGION_LEN).unwrap());
        (
            Ring::new(region.clone(), Direction::ToConnector),
            Ring::new(region, Direction::ToConnector),
        )
    }

    fn span(bytes: &mut [u8]) -> Span {
        Span { start: bytes.as_mut_ptr(), len: bytes.len().try_into().unwrap(), key: 0 }
    }

    fn put(ring: &mut Ring, mut message: Vec<u8>) -> Result<(), &'static str> {
        // SAFETY: the span is a live vector.
        unsafe { ring.write(span(&mut message), Span::EMPTY) }
    }

    fn take(ring: &mut Ring) -> Result<Option<Vec<u8>>, &'static str> {
        let mut bytes = [0; MAX_MESSAGE_LEN];
        // SAFETY: the span is a live array.
        let len = unsafe { ring.read(span(&mut bytes)) }?;
        Ok(len.map(|len| bytes[..len as usize].to_vec()))
    }

    #[test]
    fn messages_of_every_length_survive_many_wraps_of_a_full_ring() {
        let (mut writer, mut reader) = ends();
        let message = |n: usize| vec![n.to_le_bytes()[0]; MAX_MESSAGE_LEN - n * 7 % 513 * (n % 2)];
        for n in 0..20_000 {
            put(&mut writer, message(n)).unwrap();
            if let Some(oldest) = (n + 1).checked_sub(MAX_MESSAGES) {
                assert_eq!(take(&mut reader), Ok(Some(message(oldest))));
            }
        }
    }

    #[test]
    fn a_reader_that_stops_is_reported_and_never_overwritten() {
        let (mut writer, mut reader) = ends();
        let fitted = (0..).take_while(|_| put(&mut writer, vec![7; 500]).is_ok()).count();
        assert!(fitted >= MAX_MESSAGES);
        (0..fitted).for_each(|_| assert_eq!(take(&mut reader), Ok(Some(vec![7; 500]))));
        assert_eq!(take(&mut reader), Ok(None));
    }

    #[test]
    fn scribbles_are_errors() {
        for header in [514, 1 << 32 | 9, u64::MAX] {
            let (writer, mut reader) = ends();
            writer.word(Ring::record_at(0)).store(header, Relaxed);
            assert_eq!(take(&mut reader), Err("the peer corrupted its ring"));
        }
    }
}
