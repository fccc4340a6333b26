//! One job on one poller: a task for each place in its queue.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use millrace_bdev::{Bdev, Channel, Request, Stability};
use millrace_reactor::{Buf, BufferCache, now, oneshot, sleep, spawn, yield_now};

use super::ledger::{self, Ledger};
use super::{Fault, Mix, Progress, Tally, Workload};
use crate::split;

const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

struct Job {
    channel: Rc<dyn Channel>,
    workload: Workload,
    blocks: Range<u64>,
    cursor: Cell<u64>,
    random: RefCell<Rng>,
    running: Cell<bool>,
    unreported: Cell<u64>,
    unflushed: Cell<u32>,
    tally: RefCell<Tally>,
    ledger: RefCell<Ledger>,
}

pub async fn run(
    bdev: Arc<dyn Bdev>,
    workload: Workload,
    blocks: Range<u64>,
    progress: Arc<Progress>,
) -> io::Result<Tally> {
    let job = Rc::new(Job {
        channel: bdev.open(),
        cursor: Cell::new(blocks.start),
        random: RefCell::new(Rng::new()),
        running: Cell::new(true),
        unreported: Cell::new(0),
        unflushed: Cell::new(0),
        tally: RefCell::new(Tally::new()),
        ledger: RefCell::default(),
        workload,
        blocks,
    });
    let buffers = job.buffers().await?;
    let places: Vec<_> = buffers.iter().map(|buf| start(job.clone().work(buf.clone()))).collect();
    if !job.workload.ramp_time.is_zero() {
        job.watch(job.workload.ramp_time, &progress).await;
        let mut tally = job.tally.borrow_mut();
        tally.reads.reset();
        tally.writes.reset();
    }
    let begun = Instant::now();
    job.watch(job.workload.runtime, &progress).await;
    job.running.set(false);
    join(places).await;
    job.tally.borrow_mut().elapsed = begun.elapsed();
    if !job.ledger.borrow().stamps.is_empty() {
        let mut written: Vec<_> = job.ledger.take().stamps.into_iter().collect();
        written.sort_unstable();
        let written = Rc::new(RefCell::new(written.into_iter()));
        join(
            buffers
                .into_iter()
                .map(|buf| start(job.clone().read_back(written.clone(), buf)))
                .collect(),
        )
        .await;
    }
    Ok(job.tally.replace(Tally::new()))
}

fn start(work: impl Future<Output = ()> + 'static) -> oneshot::Receiver<()> {
    let (sender, receiver) = oneshot::channel();
    spawn(async move {
        work.await;
        sender.send(());
    });
    receiver
}

async fn join(tasks: Vec<oneshot::Receiver<()>>) {
    for task in tasks {
        task.await;
    }
}

impl Job {
    /// One for each place, in memory that the channel can use as it is, and full of noise.
    async fn buffers(&self) -> io::Result<Vec<Buf>> {
        let Workload { block_len, depth, pattern, verify, .. } = self.workload;
        let blocks = usize::try_from(self.blocks.end - self.blocks.start).unwrap_or(usize::MAX);
        let depth = if verify { depth.min(blocks) } else { depth };
        let len = match pattern.mix {
            Mix::Trim => 1,
            _ => usize::try_from(block_len).map_err(io::Error::other)?,
        };
        let arena = self.channel.arena();
        let lent = arena.and_then(|arena| (0..depth).map(|_| arena.try_take(len)).collect());
        let buffers: Vec<Buf> = match lent {
            Some(buffers) => buffers,
            None => {
                let cache = self.channel.buffers().map_or_else(BufferCache::plain, Ok)?;
                let all = cache.arena(len.saturating_mul(depth)).await?;
                (0..all.len()).step_by(len).map(|at| all.slice(at..at + len)).collect()
            }
        };
        let mut noise = vec![0; len];
        for buf in &buffers {
            self.random.borrow_mut().fill(&mut noise);
            buf.write(0, &noise);
        }
        Ok(buffers)
    }

    /// Reports progress for `time`, unless the run is stopped.
    async fn watch(&self, time: Duration, progress: &Progress) {
        let since = Instant::now();
        while let Some(left) = time.checked_sub(since.elapsed())
            && !progress.stopped.load(Relaxed)
        {
            sleep(left.min(PROGRESS_PERIOD)).await;
            progress.ios.fetch_add(self.unreported.take(), Relaxed);
        }
    }

    /// The next offset, and whether to read there.
    #[inline]
    fn choose(&self) -> (u64, bool) {
        let Workload { pattern, read_percent, offset, block_len, .. } = self.workload;
        let mut random = self.random.borrow_mut();
        let block = if pattern.random {
            random.u64(self.blocks.clone())
        } else {
            let next = self.cursor.get() + 1;
            self.cursor.replace(if next == self.blocks.end { self.blocks.start } else { next })
        };
        let reading = match pattern.mix {
            Mix::Read => true,
            Mix::Write | Mix::Trim => false,
            Mix::ReadWrite => random.u8(..100) < read_percent,
        };
        (offset + block * block_len, reading)
    }

    #[inline]
    fn request(&self, offset: u64, reading: bool, buf: &Buf) -> Request {
        let stability = if self.workload.sync { Stability::Stable } else { Stability::Cached };
        match self.workload.pattern.mix {
            _ if reading => Request::Read { offset, buf: buf.clone() },
            Mix::Trim => Request::Discard { offset, len: self.workload.block_len },
            _ => Request::Write { offset, buf: buf.clone(), stability },
        }
    }

    async fn work(self: Rc<Self>, buf: Buf) {
        while self.running.get() {
            let (offset, reading) = self.choose();
            let stamp = match self.workload.verify {
                true if !self.ledger.borrow_mut().busy.insert(offset) => continue,
                true => self.prepare(offset, reading, &buf),
                false => None,
            };
            let begun = now();
            let succeeded = self.submit(self.request(offset, reading, &buf)).await;
            let ended = now();
            if succeeded {
                let nanoseconds = (ended - begun).as_nanos().try_into().unwrap_or(u64::MAX);
                let tally = &mut *self.tally.borrow_mut();
                if reading { &mut tally.reads } else { &mut tally.writes }
                    .saturating_record(nanoseconds);
                self.unreported.set(self.unreported.get() + 1);
            }
            if self.workload.verify {
                match (succeeded, reading, stamp) {
                    (true, true, _) => self.check(&buf, offset, stamp),
                    (true, false, Some(stamp)) => {
                        self.ledger.borrow_mut().stamps.insert(offset, stamp);
                    }
                    _ => {}
                }
                self.ledger.borrow_mut().busy.remove(&offset);
            }
            if !reading && self.workload.writes_per_flush > 0 {
                self.unflushed.set((self.unflushed.get() + 1) % self.workload.writes_per_flush);
                if self.unflushed.get() == 0 {
                    self.submit(Request::Flush).await;
                }
            }
            // A disk that never makes its caller wait would keep the clock from moving.
            if ended == begun {
                yield_now().await;
            }
        }
    }

    /// Readies the buffer, and gives the stamp that is written or expected.
    fn prepare(&self, offset: u64, reading: bool, buf: &Buf) -> Option<u64> {
        let stamps = &mut self.ledger.borrow_mut().stamps;
        if reading {
            ledger::spoil(buf);
            return stamps.get(&offset).copied();
        }
        // If the write fails, the block may hold either version.
        stamps.remove(&offset);
        let stamp = self.random.borrow_mut().u64(..);
        ledger::fill(buf, offset, stamp);
        Some(stamp)
    }

    async fn read_back(
        self: Rc<Self>,
        written: Rc<RefCell<std::vec::IntoIter<(u64, u64)>>>,
        buf: Buf,
    ) {
        let next = || written.borrow_mut().next();
        while let Some((offset, stamp)) = next() {
            ledger::spoil(&buf);
            if self.submit(self.request(offset, true, &buf)).await {
                self.check(&buf, offset, Some(stamp));
            }
        }
    }

    /// True if it succeeded.
    #[inline]
    async fn submit(&self, request: Request) -> bool {
        let (offset, _) = request.range();
        let result = split::submit(&self.channel, request).await;
        result.inspect_err(|&error| self.fail(Fault::Io { offset, error })).is_ok()
    }

    fn check(&self, buf: &Buf, offset: u64, stamp: Option<u64>) {
        match ledger::check(buf, offset, stamp) {
            Ok(bytes) => self.tally.borrow_mut().verified_bytes += bytes,
            Err(offset) => self.fail(Fault::Mismatch { offset }),
        }
    }

    #[cold]
    fn fail(&self, fault: Fault) {
        let mut tally = self.tally.borrow_mut();
        tally.errors += 1;
        tally.first_fault.get_or_insert(fault);
    }
}
