//! A split virtqueue of block requests (VIRTIO 1.2, sections 2.7 and 5.2), and where it lies.
//!
//! Each slot has three descriptors of its own: header, data and status. The back end can write all
//! of this memory, so nothing that is read from it is trusted.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, fence};

use millrace_reactor::{Buf, Region};

pub const SECTOR_LEN: u64 = 512;
pub const SLOTS: u16 = 256;
pub const SIZE: u16 = 1024;
const CHAIN_LEN: u16 = 3;

// A queue's part of the memory.
pub const DESCRIPTORS: usize = 0;
pub const AVAILABLE: usize = 16 << 10;
pub const USED: usize = 20 << 10;
/// For each slot, a line with its header, a range to discard or zero, and its status.
const NOTES: usize = 32 << 10;
const NOTE_LEN: usize = 64;
const RANGE: usize = 16;
const STATUS: usize = 32;
/// Buffers that only ever wait for the back end, so that a request can always get one in the end.
pub const RESERVE: usize = 64 << 10;
pub const RESERVE_BUFFERS: (usize, usize) = (128 << 10, 15);
/// Buffers that fabrics fill and drain in place, and which a slow host may keep.
pub const LENDING: usize = 2 << 20;
pub const LENDING_BUFFERS: [(usize, usize); 4] =
    [(4 << 10, 256), (16 << 10, 64), (128 << 10, 32), (1 << 20, 16)];
/// Whole huge pages.
pub const QUEUE_LEN: usize = 24 << 20;

const NEXT: u16 = 1;
const DEVICE_WRITES: u16 = 2;
/// In the first word of either ring: its reader wants no signal.
const QUIET: u16 = 1;
const UNANSWERED: u8 = 0xff;

#[derive(Clone, Debug)]
pub enum Command {
    Read { offset: u64, into: Buf },
    Write { offset: u64, from: Buf },
    Flush,
    Identify { into: Buf },
    Discard { offset: u64, len: u64 },
    Zero { offset: u64, len: u64 },
}

pub struct Ring {
    /// The queue's part of the region.
    memory: Buf,
    next_available: u16,
    next_used: u16,
    published: u16,
}

/// The back end knows memory by the address that it has here.
fn address(buf: &Buf) -> u64 {
    buf.as_ptr() as u64
}

impl Ring {
    /// Takes over queue `index` where it stands, with nothing in flight.
    pub fn adopt(region: &Arc<Region>, index: usize) -> Self {
        let memory = Buf::from_region(region.clone()).slice(index * QUEUE_LEN..).slice(..QUEUE_LEN);
        let mut ring = Self { memory, next_available: 0, next_used: 0, published: 0 };
        let position = ring.word::<{ AVAILABLE + 2 }>().load(Relaxed);
        (ring.next_available, ring.next_used, ring.published) = (position, position, position);
        ring.want_signal(false);
        ring
    }

    /// Empties a queue that nobody is using.
    pub fn clear(region: &Arc<Region>, index: usize) {
        Self::adopt(region, index).memory.slice(..RESERVE).fill(0);
    }

    /// Room for a short answer, while no poller has the queue.
    pub fn scratch(&self, len: usize) -> Buf {
        self.memory.slice(NOTES + usize::from(SLOTS) * NOTE_LEN..).slice(..len)
    }

    #[inline]
    fn word<const OFFSET: usize>(&self) -> &AtomicU16 {
        const { assert!(OFFSET.is_multiple_of(2) && OFFSET < QUEUE_LEN) };
        // SAFETY: the word is aligned and lies within `memory`, which outlives the reference.
        unsafe { AtomicU16::from_ptr(self.memory.as_ptr().add(OFFSET).cast()) }
    }

    #[inline]
    fn describe(&self, index: u16, address: u64, len: usize, flags: u16) {
        let len = u32::try_from(len).expect("a buffer is small");
        let tail = u64::from(len) | u64::from(flags) << 32 | u64::from(index + 1) << 48;
        let entry = u128::from(address) | u128::from(tail) << 64;
        self.memory.write(DESCRIPTORS + usize::from(index) * 16, &entry.to_le_bytes());
    }

    /// Queues `command`, whose buffer must lie in the region. [`Self::publish`] shows it.
    #[inline]
    pub fn push(&mut self, slot: u16, command: &Command) {
        let (head, at) = (slot * CHAIN_LEN, NOTES + usize::from(slot) * NOTE_LEN);
        let note = address(&self.memory) + at as u64;
        let range = |offset: u64, len: u64| {
            let range = u128::from(offset / SECTOR_LEN) | u128::from(len / SECTOR_LEN) << 64;
            self.memory.write(at + RANGE, &range.to_le_bytes());
            Some((note + RANGE as u64, 16, 0))
        };
        let (kind, offset, data): (u32, _, _) = match command {
            Command::Read { offset, into } => {
                (0, *offset, Some((address(into), into.len(), DEVICE_WRITES)))
            }
            Command::Write { offset, from } => (1, *offset, Some((address(from), from.len(), 0))),
            Command::Flush => (4, 0, None),
            Command::Identify { into } => (8, 0, Some((address(into), into.len(), DEVICE_WRITES))),
            Command::Discard { offset, len } => (11, 0, range(*offset, *len)),
            Command::Zero { offset, len } => (13, 0, range(*offset, *len)),
        };
        let header = u128::from(kind) | u128::from(offset / SECTOR_LEN) << 64;
        self.memory.write(at, &header.to_le_bytes());
        self.memory.write(at + STATUS, &[UNANSWERED]);
        self.describe(head, note, 16, NEXT);
        if let Some((address, len, flags)) = data {
            self.describe(head + 1, address, len, flags | NEXT);
        }
        self.describe(head + 1 + u16::from(data.is_some()), note + STATUS as u64, 1, DEVICE_WRITES);
        let place = AVAILABLE + 4 + usize::from(self.next_available % SIZE) * 2;
        self.memory.write(place, &head.to_le_bytes());
        self.next_available = self.next_available.wrapping_add(1);
    }

    /// True if the back end must be kicked.
    #[inline]
    pub fn publish(&mut self) -> bool {
        if std::mem::replace(&mut self.published, self.next_available) == self.next_available {
            return false;
        }
        self.word::<{ AVAILABLE + 2 }>().store(self.next_available.to_le(), Release);
        // The back end sees the requests, or we see that it has gone to sleep.
        fence(SeqCst);
        u16::from_le(self.word::<USED>().load(Relaxed)) & QUIET == 0
    }

    pub fn want_signal(&self, wanted: bool) {
        self.word::<AVAILABLE>().store((if wanted { 0 } else { QUIET }).to_le(), Relaxed);
        fence(SeqCst);
    }

    /// The slot and status of the next request that has ended.
    #[inline]
    pub fn pop(&mut self) -> Result<Option<(u16, u8)>, &'static str> {
        let ended =
            u16::from_le(self.word::<{ USED + 2 }>().load(Acquire)).wrapping_sub(self.next_used);
        if ended == 0 {
            return Ok(None);
        } else if ended > self.published.wrapping_sub(self.next_used) {
            return Err("it has answered more requests than it was sent");
        }
        let (mut head, mut status) = ([0; 4], [0]);
        self.memory.read(USED + 4 + usize::from(self.next_used % SIZE) * 8, &mut head);
        self.next_used = self.next_used.wrapping_add(1);
        let head = u16::try_from(u32::from_le_bytes(head)).ok();
        let head = head.filter(|head| head.is_multiple_of(CHAIN_LEN) && head / CHAIN_LEN < SLOTS);
        let slot = head.ok_or("it has answered a request that does not exist")? / CHAIN_LEN;
        self.memory.read(NOTES + usize::from(slot) * NOTE_LEN + STATUS, &mut status);
        Ok(Some((slot, status[0])))
    }
}
