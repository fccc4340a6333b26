//! Verified I/O on a file or device that knows what each fault may and may not cost.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use crate::wait_until;

const SECTOR_LEN: usize = 512;
const BLOCK_LEN: usize = 4096;
const WORKERS: usize = 3;
/// Few, so that blocks are often overwritten, which is when a late write shows.
const BLOCKS_EACH: usize = 64;
const LONGEST_IO_BLOCKS: usize = 16;
const WRITES_PER_FLUSH: u8 = 6;
/// A request that takes this long has met a fault, so all is read back before more is written.
const STALL: Duration = Duration::from_millis(400);

/// When a write has to survive a power cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stable {
    /// As soon as it returns: direct I/O over NFS.
    AtOnce,
    /// After a flush. The first flush after a cut may fail instead.
    WhenFlushed,
    /// After a flush that no cut came before. Linux's disk driver hides cuts.
    WhenFlushedBeforeACut,
}

/// Threads that each write, flush and read their own part of a file, which starts as zeroes.
pub struct Witness {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    name: &'static str,
    file: File,
    stable: Stable,
    /// Tells its data from another witness's.
    salt: u64,
    stopping: AtomicBool,
    errors_are_expected: AtomicBool,
    last_error: Mutex<Option<io::Error>>,
    cuts: AtomicU64,
    /// Held during a flush, since only one flush hears of a loss.
    flushing: Mutex<()>,
    failed_flushes: AtomicU64,
    writes: [AtomicU64; WORKERS],
    unflushed_sectors_lost: AtomicU64,
}

/// The versions that a block may hold.
#[derive(Clone, Copy, Debug, Default)]
struct Block {
    /// Later than `written` if a write has failed since.
    tried: u64,
    written: u64,
    stable: u64,
    /// The counts when `written` was sent.
    cuts: u64,
    era: u64,
}

impl Witness {
    pub const LEN: u64 = (WORKERS * BLOCKS_EACH * BLOCK_LEN) as u64;

    #[track_caller]
    pub fn new(name: &'static str, path: &str, stable: Stable) -> Self {
        let salt = fastrand::u64(..);
        let shared = Arc::new(Shared {
            name,
            file: open(path),
            stable,
            salt,
            stopping: false.into(),
            errors_are_expected: false.into(),
            last_error: Mutex::default(),
            cuts: 0.into(),
            flushing: Mutex::default(),
            failed_flushes: 0.into(),
            writes: Default::default(),
            unflushed_sectors_lost: 0.into(),
        });
        Self { shared, workers: Vec::new() }
    }

    pub fn start(&mut self) {
        let start = |index| {
            let worker = Worker::new(self.shared.clone(), index);
            thread::Builder::new().name(self.name().into()).spawn(|| worker.run())
        };
        self.workers = (0..WORKERS).map(start).collect::<Result<_, _>>().expect("start threads");
    }

    pub fn name(&self) -> &'static str {
        self.shared.name
    }

    /// For each thread.
    pub fn writes(&self) -> [u64; WORKERS] {
        self.shared.writes.each_ref().map(|count| count.load(SeqCst))
    }

    /// Whether every thread has made `more` writes than it had at `before`.
    #[track_caller]
    pub fn has_written(&self, before: [u64; WORKERS], more: u64) -> bool {
        self.check();
        self.writes().iter().zip(before).all(|(now, before)| *now >= before + more)
    }

    #[track_caller]
    fn check(&self) {
        assert!(!self.workers.iter().any(JoinHandle::is_finished), "{} has failed", self.name());
    }

    /// Otherwise, any error fails the test.
    pub fn expect_errors(&self, expected: bool) {
        self.shared.errors_are_expected.store(expected, SeqCst);
    }

    #[track_caller]
    pub fn take_error(&self) -> Option<io::Error> {
        self.check();
        self.shared.last_error.lock().unwrap().take()
    }

    /// Call it after the target's power has gone, and before it serves again.
    pub fn note_power_cut(&self) {
        self.shared.cuts.fetch_add(1, SeqCst);
    }

    /// Sends one more read, since a host notices a silent peer only by sending to it.
    pub fn prod(&self) {
        let shared = self.shared.clone();
        thread::spawn(move || shared.file.read_at(Aligned::new().blocks(1), 0));
    }

    pub fn unflushed_sectors_lost(&self) -> u64 {
        self.shared.unflushed_sectors_lost.load(SeqCst)
    }

    /// Reads everything back once more.
    #[track_caller]
    pub fn finish(self) {
        self.shared.stopping.store(true, SeqCst);
        wait_until(self.name(), || self.workers.iter().all(JoinHandle::is_finished));
        let failures = self.workers.into_iter().filter_map(|worker| worker.join().err()).count();
        assert!(failures == 0, "{} has failed", self.shared.name);
    }
}

#[track_caller]
fn open(path: &str) -> File {
    let direct = OFlags::DIRECT.bits().cast_signed();
    let opened = File::options().read(true).write(true).custom_flags(direct).open(path);
    opened.unwrap_or_else(|error| panic!("open {path}: {error}"))
}

struct Aligned(Vec<u8>);

impl Aligned {
    fn new() -> Self {
        Self(vec![0; (LONGEST_IO_BLOCKS + 1) * BLOCK_LEN])
    }

    fn blocks(&mut self, count: usize) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(BLOCK_LEN);
        &mut self.0[start..][..count * BLOCK_LEN]
    }
}

impl Shared {
    /// A flush covers the writes of its own era.
    fn era(&self) -> u64 {
        let hides_cuts = self.stable == Stable::WhenFlushedBeforeACut;
        self.failed_flushes.load(SeqCst) + if hides_cuts { self.cuts.load(SeqCst) } else { 0 }
    }

    /// Version 0 is zeroes. Any other starts with its number, from which the rest follows.
    fn sector(&self, offset: u64, version: u64) -> [u8; SECTOR_LEN] {
        let mut sector = [0; SECTOR_LEN];
        if version > 0 {
            fastrand::Rng::with_seed(self.salt ^ offset << 32 ^ version).fill(&mut sector);
            sector[..8].copy_from_slice(&version.to_le_bytes());
        }
        sector
    }

    fn put_up_with(&self, what: &str, was_expected: bool, error: io::Error) {
        let is_expected = was_expected || self.errors_are_expected.load(SeqCst);
        assert!(is_expected, "{}: a {what} failed: {error}", self.name);
        *self.last_error.lock().unwrap() = Some(error);
        thread::sleep(Duration::from_millis(50));
    }
}

struct Worker {
    shared: Arc<Shared>,
    index: usize,
    blocks: [Block; BLOCKS_EACH],
    version: u64,
    buffer: Aligned,
}

impl Worker {
    fn new(shared: Arc<Shared>, index: usize) -> Self {
        let blocks = [Block::default(); BLOCKS_EACH];
        Self { shared, index, blocks, version: 0, buffer: Aligned::new() }
    }

    fn run(mut self) {
        // With no holes left, a failing disk cannot cost the store's file system its block map.
        for first in (0..BLOCKS_EACH).step_by(LONGEST_IO_BLOCKS) {
            while let Err(error) = self.write(first..first + LONGEST_IO_BLOCKS) {
                self.shared.put_up_with("write", false, error);
            }
        }
        while !self.shared.stopping.load(SeqCst) {
            let count = if fastrand::bool() { 1 } else { fastrand::usize(1..=LONGEST_IO_BLOCKS) };
            let first = fastrand::usize(..=BLOCKS_EACH - count);
            let (since, excused) = (Instant::now(), self.shared.errors_are_expected.load(SeqCst));
            let (what, outcome) = match fastrand::u8(..=2 * WRITES_PER_FLUSH) {
                0 => ("flush", self.flush()),
                1..=WRITES_PER_FLUSH => ("write", self.write(first..first + count)),
                _ => ("read", self.read(first..first + count)),
            };
            match outcome {
                Err(error) => self.shared.put_up_with(what, excused, error),
                Ok(()) if since.elapsed() > STALL => self.read_all(),
                Ok(()) => {}
            }
        }
        self.read_all();
    }

    fn offset(&self, block: usize) -> u64 {
        ((self.index * BLOCKS_EACH + block) * BLOCK_LEN) as u64
    }

    fn write(&mut self, range: Range<usize>) -> io::Result<()> {
        self.version += 1;
        let (shared, version, start) = (&*self.shared, self.version, self.offset(range.start));
        let bytes = self.buffer.blocks(range.len());
        for (offset, sector) in (start..).step_by(SECTOR_LEN).zip(bytes.chunks_mut(SECTOR_LEN)) {
            sector.copy_from_slice(&shared.sector(offset, version));
        }
        let (cuts, era) = (shared.cuts.load(SeqCst), shared.era());
        self.blocks[range.clone()].iter_mut().for_each(|block| block.tried = version);
        shared.file.write_all_at(bytes, start)?;
        for block in &mut self.blocks[range] {
            let stable = if shared.stable == Stable::AtOnce { version } else { block.stable };
            *block = Block { tried: version, written: version, stable, cuts, era };
        }
        shared.writes[self.index].fetch_add(1, SeqCst);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let shared = &*self.shared;
        let _turn = shared.flushing.lock().unwrap();
        if let Err(error) = shared.file.sync_data() {
            let earlier = shared.failed_flushes.fetch_add(1, SeqCst);
            let tells_of_a_cut =
                shared.stable == Stable::WhenFlushed && earlier < shared.cuts.load(SeqCst);
            return if tells_of_a_cut { Ok(()) } else { Err(error) };
        }
        let era = shared.era();
        for block in self.blocks.iter_mut().filter(|block| block.era == era) {
            block.stable = block.written;
        }
        Ok(())
    }

    fn read(&mut self, range: Range<usize>) -> io::Result<()> {
        let (shared, start) = (&*self.shared, self.offset(range.start));
        let bytes = self.buffer.blocks(range.len());
        bytes.fill(0xee);
        shared.file.read_exact_at(bytes, start)?;
        let cuts = shared.cuts.load(SeqCst);
        for (at, sector) in (0..).step_by(SECTOR_LEN).zip(bytes.chunks(SECTOR_LEN)) {
            let (block, offset) = (self.blocks[range.start + at / BLOCK_LEN], start + at as u64);
            let found = u64::from_le_bytes(*sector.first_chunk().expect("a sector"));
            let oldest = if block.cuts == cuts { block.written } else { block.stable };
            assert!(
                (oldest..=block.tried).contains(&found) && sector == shared.sector(offset, found),
                "{}: byte {offset} has version {found}, or a torn one, after {cuts} cuts: {block:?}",
                shared.name
            );
            if found < block.written {
                shared.unflushed_sectors_lost.fetch_add(1, SeqCst);
            }
        }
        Ok(())
    }

    fn read_all(&mut self) {
        for first in (0..BLOCKS_EACH).step_by(LONGEST_IO_BLOCKS) {
            let excused = self.shared.errors_are_expected.load(SeqCst);
            if let Err(error) = self.read(first..first + LONGEST_IO_BLOCKS) {
                return self.shared.put_up_with("read", excused, error);
            }
        }
    }
}
