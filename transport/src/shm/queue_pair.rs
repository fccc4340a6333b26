//! The verbs, carried out by the CPU.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use millrace_reactor::{Buf, Idling, Region, Source, unblock, watch};
use rustix::net::{self, SendFlags, Shutdown};

use super::control::{self, Packet};
use super::copy::{copy_ahead_of, prefetch};
use super::ring::{Direction, MAX_MESSAGES, Ring};
use crate::RemoteSegment;
use crate::census::{self, Counted};
use crate::connection::Switchboard;
use crate::fabric::{Arrival, Fault, QueuePair, ReceiveRequest, SendRequest, Span, Work};

/// Far more than a poller's budget of pinned memory can hold.
const MAX_POOLS: usize = 4096;
/// For all of one peer's pools, so that no peer can use up this process's addresses.
const MAX_MAPPED_LEN: usize = 16 << 30;
/// Messages taken from one peer in one turn.
const BATCH: usize = 16;
/// Once a turn has copied this much for one peer, the rest waits. The disk then gets new work
/// between long copies, as it would from a NIC, and other peers get their turn.
const TURN_LEN: usize = 128 << 10;

struct Pool {
    key: u32,
    /// Where it lies in the peer.
    address: u64,
    memory: Buf,
}

pub(super) struct Pair {
    socket: Arc<OwnedFd>,
    switchboard: Switchboard,
    takes_pools: bool,
    live: Cell<bool>,
    inbound: RefCell<Ring>,
    outbound: RefCell<Ring>,
    receives: RefCell<VecDeque<ReceiveRequest>>,
    /// Requests that have been posted, and wait for a later turn.
    backlog: RefCell<Vec<SendRequest>>,
    /// The signalled requests that are done and not yet reported.
    sent: RefCell<Vec<u64>>,
    /// Sorted by key.
    pools: RefCell<Vec<Pool>>,
    _counted: Counted,
}

impl Pair {
    pub fn new(
        socket: Arc<OwnedFd>,
        rings: &Arc<Region>,
        inbound: Direction,
        receives: usize,
    ) -> Rc<Self> {
        let (outbound, takes_pools) = match inbound {
            Direction::ToListener => (Direction::ToConnector, true),
            Direction::ToConnector => (Direction::ToListener, false),
        };
        let pair = Rc::new(Self {
            socket,
            switchboard: Switchboard::of_this_poller(),
            takes_pools,
            live: Cell::new(true),
            inbound: RefCell::new(Ring::new(rings.clone(), inbound)),
            outbound: RefCell::new(Ring::new(rings.clone(), outbound)),
            receives: RefCell::new(VecDeque::with_capacity(receives)),
            backlog: RefCell::new(Vec::with_capacity(MAX_MESSAGES)),
            sent: RefCell::new(Vec::with_capacity(MAX_MESSAGES)),
            pools: RefCell::default(),
            _counted: Counted::new(&census::QUEUE_PAIRS),
        });
        watch(&pair);
        pair
    }

    async fn handle(&self, packet: Packet<OwnedFd>) -> io::Result<()> {
        let find = |key| self.pools.borrow().binary_search_by_key(&key, |pool| pool.key);
        match packet {
            Packet::Wake => {}
            Packet::Map { key, address, pool, receipt } if self.takes_pools => {
                let mapped: usize = self.pools.borrow().iter().map(|it| it.memory.len()).sum();
                let room = MAX_MAPPED_LEN - mapped;
                let region = unblock(move || Region::from_peer(pool.as_fd(), room)).await?;
                let at = find(key).err().filter(|_| self.pools.borrow().len() < MAX_POOLS);
                let at = at.ok_or_else(|| io::Error::other("the peer offers too many pools"))?;
                let memory = Buf::from_region(Arc::new(region));
                self.pools.borrow_mut().insert(at, Pool { key, address, memory });
                let _ = net::send(receipt, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            Packet::Unmap { key } => drop(find(key).map(|at| self.pools.borrow_mut().remove(at))),
            _ => return Err(control::out_of_turn()),
        }
        Ok(())
    }
}

/// The pool that holds `len` bytes of the peer's memory, and their place in it.
#[inline]
fn find(pools: &[Pool], address: u64, key: u32, len: u32) -> Option<(&Buf, usize)> {
    let pool = &pools[pools.binary_search_by_key(&key, |pool| pool.key).ok()?];
    let offset = usize::try_from(address.checked_sub(pool.address)?).ok()?;
    (offset.checked_add(len as usize)? <= pool.memory.len()).then_some((&pool.memory, offset))
}

/// Where those bytes lie in this process.
#[inline]
fn locate(pools: &[Pool], address: u64, key: u32, len: u32) -> Result<*mut u8, &'static str> {
    let place = find(pools, address, key, len).map(|(pool, at)| pool.as_ptr().wrapping_add(at));
    place.ok_or("the peer refused access to its memory: a bad key or range")
}

impl SendRequest {
    fn payload(&self) -> Option<Span> {
        if let Work::Write { local, .. } = self.work { Some(local) } else { None }
    }
}

/// `next` is what will be copied after it.
///
/// # Safety
/// The memory that `work` names must be valid.
#[inline]
unsafe fn carry_out(
    work: Work,
    next: Span,
    ring: &mut Ring,
    pools: &[Pool],
) -> Result<(), &'static str> {
    let (from, to, len) = match work {
        // SAFETY: the caller's contract.
        Work::Send { head, body, .. } => return unsafe { ring.write(head, body) },
        Work::Write { local: Span { len: 0, .. }, .. } => return Ok(()),
        Work::Write { local, address, key } => {
            (local.start, locate(pools, address, key, local.len)?, local.len)
        }
        Work::Read { local, address, key } => {
            (locate(pools, address, key, local.len)?, local.start, local.len)
        }
        Work::Bind { .. } | Work::Invalidate { .. } => return Err("shared memory has no windows"),
    };
    // SAFETY: one side is the caller's promise, and `locate` checked the other, which is in a
    // different mapping.
    unsafe { copy_ahead_of(next, from, to, len as usize) };
    Ok(())
}

impl Pair {
    /// Carries out a turn's worth of `requests`, and says how many that was.
    ///
    /// # Safety
    /// The memory that they name must be valid.
    #[inline]
    unsafe fn carry_out_some(&self, requests: &[SendRequest]) -> Result<usize, &'static str> {
        let (mut ring, pools) = (self.outbound.borrow_mut(), self.pools.borrow());
        let mut ahead = requests.iter().filter_map(SendRequest::payload);
        prefetch(ahead.next().unwrap_or(Span::EMPTY));
        let (mut done, mut copied) = (0, 0);
        for request in requests {
            if let Work::Write { local, .. } | Work::Read { local, .. } = request.work {
                if copied >= TURN_LEN {
                    break;
                }
                copied += local.len as usize;
            }
            let next = request.payload().and_then(|_| ahead.next()).unwrap_or(Span::EMPTY);
            // SAFETY: the caller's contract.
            unsafe { carry_out(request.work, next, &mut ring, &pools) }?;
            if request.signalled {
                self.sent.borrow_mut().push(request.id);
            }
            done += 1;
        }
        if ring.must_wake_reader() {
            // A full socket wakes the peer as well, and a closed one is noticed by `attend`.
            drop(control::send(&self.socket, &Packet::Wake));
        }
        Ok(done)
    }

    /// True if there was any.
    #[inline]
    fn work_off_backlog(&self) -> bool {
        let mut backlog = self.backlog.borrow_mut();
        let Some(&SendRequest { id, .. }) = backlog.first() else { return false };
        // SAFETY: a posted request's memory is valid until it completes, or until the queue pair
        // is destroyed, which empties the backlog.
        match unsafe { self.carry_out_some(&backlog) } {
            Ok(done) => drop(backlog.drain(..done)),
            Err(why) => {
                self.live.set(false);
                self.switchboard.complete(id, Err(Fault::Failed(why)));
            }
        }
        true
    }
}

impl QueuePair for Pair {
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()> {
        let mut backlog = self.backlog.borrow_mut();
        let done = match backlog.is_empty() {
            // SAFETY: the caller's contract.
            true => unsafe { self.carry_out_some(requests) }.map_err(io::Error::other)?,
            false => 0,
        };
        backlog.extend_from_slice(&requests[done..]);
        Ok(())
    }

    unsafe fn post_receives(&self, requests: &[ReceiveRequest]) -> io::Result<()> {
        self.receives.borrow_mut().extend(requests);
        Ok(())
    }

    fn view(&self, RemoteSegment { address, key, len }: RemoteSegment) -> Option<Buf> {
        let pools = self.pools.borrow();
        find(&pools, address, key, len).map(|(pool, at)| pool.slice(at..at + len as usize))
    }

    /// A peer that was only stalled still has our pools mapped, and goes on with its copies.
    fn reclaim(&self, buf: &Buf) {
        if let Err(error) = buf.unshare() {
            tracing::error!("cannot take a buffer back from a lost target: {error}");
            std::process::abort();
        }
    }

    fn attend(self: Rc<Self>) -> BoxedLocal<String> {
        Box::pin(async move {
            loop {
                let handled = async { self.handle(control::next(&self.socket).await?).await };
                if let Err(error) = handled.await {
                    return error.to_string();
                }
            }
        })
    }

    fn disconnect(self: Rc<Self>) -> BoxedLocal<bool> {
        self.live.set(false);
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        Box::pin(async { false })
    }

    fn destroy(self: Rc<Self>) -> BoxedLocal<io::Result<()>> {
        self.backlog.take();
        self.pools.take();
        Box::pin(async { Ok(()) })
    }
}

impl Source for Pair {
    fn poll(&self) -> bool {
        let mut found = self.live.get() && self.work_off_backlog();
        if !self.live.get() {
            return found;
        }
        let mut sent = self.sent.borrow_mut();
        found |= !sent.is_empty();
        sent.drain(..).for_each(|id| self.switchboard.complete(id, Ok(Arrival::default())));
        let (mut ring, mut receives) = (self.inbound.borrow_mut(), self.receives.borrow_mut());
        for _ in 0..BATCH {
            let Some(&ReceiveRequest { id, into }) = receives.front() else { break };
            // SAFETY: a posted receive's memory is valid until it completes.
            let Some(outcome) = unsafe { ring.read(into) }.transpose() else { break };
            receives.pop_front();
            found = true;
            let arrival = outcome.map(|len| Arrival { len, revoked: None });
            self.switchboard.complete(id, arrival.map_err(Fault::Failed));
            if outcome.is_err() {
                self.live.set(false);
                break;
            }
        }
        found
    }

    fn arm(&self) {
        self.inbound.borrow().set_asleep(true);
    }

    fn disarm(&self) {
        self.inbound.borrow().set_asleep(false);
    }

    fn idling(&self) -> Idling {
        Idling::Spin
    }
}
