//! One poller's requests to an image.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_lite::future;
use millrace_reactor::{
    BlockingPool, Buf, Idling, Source, note_crowd, oneshot, ring, sleep, spawn, timeout, unblock,
    warn_limited, watch,
};

use super::RbdDisk;
use super::client::{BLOCKLISTED, Call, Client};
use super::roster::ROUND;
use crate::{Channel, Exchange, IoError, IoResult, Pending, Request};

/// The most that is discarded or zeroed by one call.
const STEP: u64 = 256 << 20;

/// This many requests keep librbd's threads busy.
const CROWD: usize = 4;

/// Apart from the general pool, which a hung cluster must not fill.
static COMPARERS: BlockingPool = BlockingPool::new("rbd-compare", 64);

pub struct RbdChannel {
    disk: Arc<RbdDisk>,
    /// Its place among the gateway's pulses.
    pulse: usize,
    listener: RefCell<Option<Rc<Listener>>>,
}

/// Takes one session's completions on this poller.
struct Listener {
    client: Arc<Client>,
    in_flight: Cell<usize>,
    _stops_alarm: oneshot::Sender<()>,
}

enum Work {
    Read(Buf),
    Write(Buf),
    Discard,
    Zero,
    CompareAndWrite(Exchange),
}

impl RbdChannel {
    pub fn open(disk: Arc<RbdDisk>) -> Rc<Self> {
        let pulse = disk.gateway.state().pulses.insert(Instant::now());
        let channel = Rc::new(Self { disk, pulse, listener: RefCell::default() });
        let weak = Rc::downgrade(&channel);
        spawn(async move {
            let beat =
                |channel: Rc<Self>| channel.disk.gateway.state().pulses[pulse] = Instant::now();
            while weak.upgrade().map(beat).is_some() {
                sleep(ROUND).await;
            }
        });
        channel
    }

    fn listener(&self, client: Arc<Client>) -> Rc<Listener> {
        let mut known = self.listener.borrow_mut();
        known.take_if(|listener| !Arc::ptr_eq(&listener.client, &client));
        known.get_or_insert_with(|| Listener::new(client)).clone()
    }

    fn start(self: Rc<Self>, work: Work, offset: u64, len: u64) -> Pending {
        let (sender, pending) = Pending::later();
        spawn(async move {
            let mut sender = Some(sender);
            let result = self.carry_out(work, offset, len, &mut sender).await;
            sender.into_iter().for_each(|sender| sender.send(result));
        });
        pending
    }

    /// Takes `caller`, and so fails it, if the cluster is too slow.
    async fn carry_out(
        &self,
        work: Work,
        offset: u64,
        len: u64,
        caller: &mut Option<oneshot::Sender<IoResult>>,
    ) -> IoResult {
        let gateway = &self.disk.gateway;
        let (client, writing) = match work {
            Work::Read(_) => (gateway.admit_read()?, None),
            _ => gateway.admit_write().await.map(|(client, writing)| (client, Some(writing)))?,
        };
        let (listener, size) =
            (self.listener(client), usize::try_from(len).expect("a step is small"));
        let mut answer = pin!(listener.call(&work, offset, size));
        // If the poller stops and drops this task, the write may still be under way.
        let writing = ManuallyDrop::new(writing);
        let code = match timeout(gateway.settings.timeout, &mut answer).await {
            Some(code) => code,
            None => {
                warn_limited!(
                    "{}: the cluster does not answer; requests fail until it does",
                    gateway.settings.spec()
                );
                let _late = gateway.overdue.add();
                *caller = None;
                answer.await
            }
        };
        drop(ManuallyDrop::into_inner(writing));
        match (i32::try_from(code.saturating_neg()).unwrap_or(libc::EIO), &work) {
            // The image has been shrunk.
            (..=0, Work::Read(_)) if code.unsigned_abs() != size => Err(IoError::OutOfRange),
            (..=0, _) => Ok(()),
            (libc::EILSEQ, Work::CompareAndWrite(_)) => Ok(()),
            (BLOCKLISTED, _) => {
                gateway.give_up(&listener.client, "this gateway has been blocklisted");
                Err(IoError::Interrupted)
            }
            (libc::ENOSPC | libc::EDQUOT, _) => Err(IoError::NoSpace),
            (libc::EROFS, _) => Err(IoError::ReadOnly),
            (errno, _) => {
                warn_limited!(
                    "{}: {}",
                    gateway.settings.spec(),
                    io::Error::from_raw_os_error(errno)
                );
                Err(IoError::Failed)
            }
        }
    }

    fn in_steps(self: Rc<Self>, work: fn() -> Work, offset: u64, len: u64) -> Pending {
        Pending::spawn(move || async move {
            for done in (0..len.div_ceil(STEP)).map(|step| step * STEP) {
                self.clone().start(work(), offset + done, STEP.min(len - done)).await?;
            }
            Ok(())
        })
    }
}

impl Channel for RbdChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let (checked, (offset, len)) =
            (self.disk.gateway.geometry().check(&request), request.range());
        match request {
            _ if checked.is_err() => Pending::done(checked),
            Request::Read { buf, .. } if len > 0 => self.start(Work::Read(buf), offset, len),
            Request::Write { buf, .. } if len > 0 => self.start(Work::Write(buf), offset, len),
            Request::Discard { .. } => self.in_steps(|| Work::Discard, offset, len),
            Request::WriteZeroes { .. } => self.in_steps(|| Work::Zero, offset, len),
            // Every write that has completed is stable.
            Request::Read { .. } | Request::Write { .. } | Request::Flush => Pending::done(Ok(())),
        }
    }

    fn compare_and_write(self: Rc<Self>, exchange: Exchange) -> Pending {
        let (geometry, offset) = (self.disk.gateway.geometry(), exchange.offset);
        // A longer range could lie in two objects, which Ceph cannot change as one.
        if [&exchange.expected, &exchange.new]
            .iter()
            .any(|buf| buf.len() != geometry.block_len as usize)
        {
            return Pending::done(Err(IoError::Unsupported));
        }
        let len = geometry.block_len.into();
        match geometry.check(&Request::WriteZeroes { offset, len }) {
            Ok(()) => self.start(Work::CompareAndWrite(exchange), offset, len),
            refused => Pending::done(refused),
        }
    }
}

impl Drop for RbdChannel {
    fn drop(&mut self) {
        self.disk.gateway.state().pulses.remove(self.pulse);
    }
}

impl Listener {
    fn new(client: Arc<Client>) -> Rc<Self> {
        let ((_stops_alarm, stop), held) = (oneshot::channel(), Held(Some(client.clone())));
        spawn(async move {
            let alarm = async {
                let error =
                    ring::alarm(&held.0.as_ref().expect("present until dropped").events).await;
                warn_limited!("cannot wait for librbd: {error}");
                future::pending().await
            };
            future::or(stop, alarm).await;
            drop(held);
        });
        let listener = Rc::new(Self { client, in_flight: Cell::new(0), _stops_alarm });
        watch(&listener);
        listener
    }

    /// Gives a count, or a negative error number.
    async fn call(self: &Rc<Self>, work: &Work, offset: u64, len: usize) -> isize {
        let (call, buf) = match work {
            Work::Read(buf) => (Call::Read { into: buf.as_ptr() }, Some(buf.slice(..len))),
            Work::Write(buf) => (Call::Write { from: buf.as_ptr() }, Some(buf.slice(..len))),
            Work::Discard => (Call::Discard, None),
            Work::Zero => (Call::Zero, None),
            Work::CompareAndWrite(exchange) => {
                let (client, expected, new) =
                    (self.client.clone(), exchange.expected.to_vec(), exchange.new.to_vec());
                let (code, at) =
                    COMPARERS.run(move || client.compare_and_write(offset, &expected, &new)).await;
                exchange.mismatch.set((code == -libc::EILSEQ as isize).then_some(at));
                return code;
            }
        };
        if self.in_flight.get() >= CROWD {
            note_crowd();
        }
        // If the poller stops and drops this future, librbd keeps both.
        let lent = ManuallyDrop::new((buf, self.clone()));
        self.in_flight.update(|count| count + 1);
        // SAFETY: the buffer is `len` bytes long. It and the client are let go only below.
        let code = unsafe { self.client.start(&call, offset, len) }.await;
        self.in_flight.update(|count| count - 1);
        drop(ManuallyDrop::into_inner(lent));
        code.unwrap_or(isize::MIN)
    }
}

/// Outlasts its listener, so that the session, whose closing blocks, is never closed on a poller.
struct Held(Option<Arc<Client>>);

impl Drop for Held {
    fn drop(&mut self) {
        let client = self.0.take();
        drop(unblock(move || drop(client)));
    }
}

impl Source for Listener {
    fn poll(&self) -> bool {
        self.in_flight.get() > 0 && self.client.reap()
    }

    fn arm(&self) {}

    /// librbd's own threads do the work.
    fn idling(&self) -> Idling {
        if self.in_flight.get() > 0 { Idling::Yield } else { Idling::Spin }
    }
}
