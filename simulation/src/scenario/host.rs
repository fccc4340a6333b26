//! The life of a host: it attaches the disk, makes requests, and tells the ledger of each.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use futures_lite::future::block_on;
use millrace_bdev::{Channel, IoResult, Request, Stability};
use millrace_reactor::{Buf, buffer, oneshot, sleep, spawn, stats};
use zerocopy::IntoBytes;

use super::{Patience, server, start_pollers};
use crate::chance::{self, Hazard, Pace};
use crate::kernel::{self, Topic};
use crate::oracle::{BLOCK_LEN, ledger, pattern};
use crate::{fabric, report};

const SMALL_DISK_BLOCKS: usize = 128;

/// A host's way to the disk.
pub trait Attachment: Send + Sync {
    fn open(&self) -> Rc<dyn Channel>;

    /// Fails what is in flight.
    fn close(&self) {}
}

pub struct Host {
    pub habits: Habits,
    /// `None` if it should be tried again.
    pub attach: Box<dyn Fn() -> Option<Arc<dyn Attachment>> + Send>,
}

#[derive(Clone, Copy)]
pub struct Habits {
    pub machine: usize,
    pub pollers: usize,
    pub longest_blocks: usize,
    /// Each is as likely as the next.
    pub mix: &'static [Errand],
    /// It waits out any outage, so an outage is no reason for a request to fail.
    pub is_patient: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    Read,
    Write(Stability),
    Flush,
}

impl Habits {
    /// The flush is last.
    pub const USUAL_MIX: &[Errand] = {
        use Errand::{Flush, Read, Write};
        use Stability::{Cached, Stable};
        &[Read, Read, Read, Write(Cached), Write(Cached), Write(Cached), Write(Stable), Flush]
    };
}

impl Host {
    pub fn live(self) {
        let Habits { machine, pollers, .. } = self.habits;
        let is_large = ledger(|it| it.len()) > SMALL_DISK_BLOCKS;
        let requests = chance::between(8..=if is_large { 10 } else { 56 }) as usize;
        let requests = Arc::new(AtomicUsize::new(requests));
        let mut patience = Patience::new();
        loop {
            if let Some(attachment) = (self.attach)() {
                let (pollers, busy) = (start_pollers(pollers), Arc::new(AtomicUsize::new(pollers)));
                for poller in pollers.all() {
                    let (attachment, requests, busy) =
                        (attachment.clone(), requests.clone(), busy.clone());
                    let work = move || async move {
                        Load { habits: self.habits, channel: attachment.open(), requests }
                            .run()
                            .await;
                        busy.fetch_sub(1, Relaxed);
                        kernel::wake(Topic::Machine(machine));
                    };
                    block_on(poller.spawn(work)).expect("it has just started");
                }
                let is_done = || (busy.load(Relaxed) == 0).then_some(());
                kernel::until(Topic::Machine(machine), || {
                    fabric::fate(machine).map(drop).or(is_done())
                });
                attachment.close();
                kernel::until(Topic::Machine(machine), is_done);
                drop(attachment);
                server::wind_up(machine, &pollers);
                if fabric::fate(machine).is_none() {
                    return;
                }
            }
            thread::sleep(patience.pause(format_args!("host {machine} can never attach")));
            if fabric::fate(machine).is_some() {
                ledger(|it| it.forget(machine));
                fabric::boot(machine);
            }
        }
    }
}

/// One poller's share of a host's requests.
struct Load {
    habits: Habits,
    channel: Rc<dyn Channel>,
    requests: Arc<AtomicUsize>,
}

impl Load {
    async fn run(self) {
        let load = Rc::new(self);
        let start = |_| {
            let (load, (done, ended)) = (load.clone(), oneshot::channel());
            spawn(async move {
                load.keep_busy().await;
                done.send(());
            });
            ended
        };
        for ended in (0..chance::spread(1..=24)).map(start).collect::<Vec<_>>() {
            ended.await;
        }
        if load.is_alive() {
            chance::calm();
            load.audit().await;
        }
    }

    fn is_alive(&self) -> bool {
        fabric::fate(self.habits.machine).is_none()
    }

    async fn keep_busy(self: Rc<Self>) {
        let take = |left: usize| left.checked_sub(1);
        while self.is_alive() && self.requests.try_update(Relaxed, Relaxed, take).is_ok() {
            let disk = ledger(|it| it.len());
            let longest = disk.min(self.habits.longest_blocks);
            let len = match disk > SMALL_DISK_BLOCKS && chance::one_in(2) {
                true => chance::between(1..=longest as u64),
                false => chance::spread(1..=longest.min(48) as u64),
            } as usize;
            let first = chance::below(disk - len + 1);
            let _ = match chance::pick(self.habits.mix) {
                Errand::Read => self.read(first..first + len).await,
                Errand::Write(stability) => self.write(first..first + len, stability).await,
                Errand::Flush => self.flush().await,
            };
            if chance::one_in(4) {
                sleep(chance::delay(Pace::Disk)).await;
            }
        }
    }

    /// With no new faults, I/O must work again and all that it borrowed must come back.
    async fn audit(&self) {
        let (machine, mut patience) = (self.habits.machine, Patience::new());
        while self.habits.mix.contains(&Errand::Flush) && self.flush().await.is_err() {
            sleep(patience.pause(format_args!("host {machine} can never flush again"))).await;
        }
        while self.read(0..ledger(|it| it.len()).min(SMALL_DISK_BLOCKS)).await.is_err() {
            sleep(patience.pause(format_args!("host {machine} can never read again"))).await;
        }
        while stats().cache.buffers_in_use > 0 || fabric::bound_windows(machine) > 0 {
            sleep(patience.pause(format_args!("idle host {machine} holds a buffer or key"))).await;
        }
        while !server::is_at_rest().await {
            sleep(patience.pause("the idle server holds a buffer")).await;
        }
    }

    /// Mostly one that the channel can use in place.
    async fn buffer(&self, blocks: usize) -> Buf {
        if let Some(cache) = self.channel.buffers().filter(|_| !chance::one_in(4))
            && let Ok(buf) = cache.take(blocks * BLOCK_LEN).await
        {
            return buf;
        }
        buffer(blocks * BLOCK_LEN).await.expect("plain memory")
    }

    async fn submit(&self, what: std::fmt::Arguments<'_>, request: Request) -> IoResult {
        let (machine, is_flush) = (self.habits.machine, matches!(request, Request::Flush));
        trace!("host {machine} issues {what}");
        let result = self.channel.clone().submit(request).await;
        trace!("host {machine} ends {what}: {result:?}");
        let is_excused = !self.is_alive()
            || chance::has_struck(Hazard::DiskError)
            || is_flush && chance::has_struck(Hazard::PowerCut)
            || !self.habits.is_patient && !chance::is_faultless();
        require!(result.is_ok() || is_excused, "{what} fails for no good reason: {result:?}");
        report::count(if result.is_ok() { "requests done" } else { "requests failed" });
        result
    }

    async fn read(&self, blocks: Range<usize>) -> IoResult {
        let buf = self.buffer(blocks.len()).await;
        buf.fill(0xee);
        let (issued, offset) = (ledger(|it| it.tick()), (blocks.start * BLOCK_LEN) as u64);
        let request = Request::Read { offset, buf: buf.clone() };
        self.submit(format_args!("a read of {blocks:?}"), request).await?;
        ledger(|it| it.end_read(issued, blocks.start, &buf.to_vec()));
        Ok(())
    }

    async fn write(&self, blocks: Range<usize>, stability: Stability) -> IoResult {
        let buf = self.buffer(blocks.len()).await;
        let version = ledger(|it| it.issue(self.habits.machine, blocks.clone()));
        for (at, block) in blocks.clone().enumerate() {
            buf.write(at * BLOCK_LEN, pattern(version, block).as_bytes());
        }
        let offset = (blocks.start * BLOCK_LEN) as u64;
        let request = Request::Write { offset, buf: buf.clone(), stability };
        let result = self
            .submit(format_args!("write {version} of {blocks:?}, {stability:?}"), request)
            .await;
        ledger(|it| it.end_write(version, result.is_ok(), stability == Stability::Stable));
        // It is the caller's again.
        buf.fill(0xee);
        result
    }

    async fn flush(&self) -> IoResult {
        let issued = ledger(|it| it.tick());
        let result = self.submit(format_args!("flush {issued}"), Request::Flush).await;
        ledger(|it| it.end_flush(self.habits.machine, issued, result.is_ok()));
        result
    }
}
