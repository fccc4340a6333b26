//! One fio job's connection, behind the C functions that `engine.c` declares.
//!
//! The job's own thread is the poller: it turns whenever fio commits or reaps. All calls for one
//! [`Engine`] must come from the thread that opened it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{Bdev, Channel, Request, Stability};
use millrace_initiator::{ConnectSettings, LunUrl, RemoteDisk, host, split};
use millrace_reactor::{Buf, BufferCache, Reactor, WaitList, spawn, timeout};

/// fio's `iodepth` and `bs` decide how much is pinned.
const PINNED_BYTES: usize = usize::MAX / 2;
const BATCH: usize = 8;

/// `enum millrace_operation`.
#[repr(C)]
pub enum Operation {
    Read,
    Write,
    StableWrite,
    Discard,
    Flush,
}

/// `struct millrace_completion`.
#[repr(C)]
pub struct Completion {
    token: *mut c_void,
    errno: c_int,
}

#[derive(Default)]
struct Completions {
    queue: RefCell<VecDeque<Completion>>,
    arrived: WaitList,
}

pub struct Engine {
    arena: Option<Buf>,
    channel: Rc<dyn Channel>,
    completions: Rc<Completions>,
    /// Queued since the reactor last turned.
    unsent: usize,
    disk: Arc<RemoteDisk>,
    /// Last, since dropping the rest needs it.
    reactor: Reactor,
}

impl Engine {
    fn open(urls: &CStr) -> anyhow::Result<Self> {
        let urls = urls
            .to_str()?
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<LunUrl>, _>>()?;
        let mut reactor = Reactor::new(PINNED_BYTES)?;
        let disk = RemoteDisk::connect(
            &urls,
            ConnectSettings { purpose: "fio".into(), ..Default::default() },
        )?;
        let channel = reactor.block_on(disk.open_ready())?;
        Ok(Self { arena: None, channel, completions: Rc::default(), unsent: 0, disk, reactor })
    }

    /// A range outside the arena would be a fault in the shim, and panics.
    fn buffer(&self, start: *mut u8, len: usize) -> Buf {
        let arena = self.arena.as_ref().expect("fio has allocated its buffers");
        let at = start.addr().wrapping_sub(arena.as_ptr().addr());
        arena.slice(at..at + len)
    }
}

/// Logs in to `urls`, which are paths to one LUN with spaces between them. If that fails, it
/// prints why and gives null.
///
/// # Safety
/// `urls` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millrace_open(urls: *const c_char) -> Option<Box<Engine>> {
    // SAFETY: the caller's contract.
    let engine = Engine::open(unsafe { CStr::from_ptr(urls) });
    engine.inspect_err(|error| eprintln!("millrace: {error:#}")).ok().map(Box::new)
}

#[unsafe(no_mangle)]
pub extern "C" fn millrace_close(engine: Box<Engine>) {
    engine.disk.close();
}

#[unsafe(no_mangle)]
pub extern "C" fn millrace_size(engine: &Engine) -> u64 {
    engine.disk.geometry().bytes()
}

/// Registered memory for all of the job's buffers, which lasts until the engine is closed. If
/// there is none, it prints why and gives null.
#[unsafe(no_mangle)]
pub extern "C" fn millrace_allocate(engine: &mut Engine, len: usize) -> *mut u8 {
    let cache = engine.channel.buffers().map_or_else(BufferCache::plain, Ok);
    match engine.reactor.block_on(async { cache?.arena(len).await }) {
        Ok(arena) => engine.arena.insert(arena).as_ptr(),
        Err(error) => {
            eprintln!("millrace: cannot get {len} bytes of buffers: {error}");
            ptr::null_mut()
        }
    }
}

/// `token` comes back from [`millrace_reap`].
#[unsafe(no_mangle)]
pub extern "C" fn millrace_queue(
    engine: &mut Engine,
    operation: Operation,
    offset: u64,
    start: *mut u8,
    len: usize,
    token: *mut c_void,
) {
    engine.unsent += 1;
    let write = |stability| Request::Write { offset, buf: engine.buffer(start, len), stability };
    let request = match operation {
        Operation::Read => Request::Read { offset, buf: engine.buffer(start, len) },
        Operation::Write => write(Stability::Cached),
        Operation::StableWrite => write(Stability::Stable),
        Operation::Discard => Request::Discard { offset, len: len as u64 },
        Operation::Flush => Request::Flush,
    };
    let (pending, completions) =
        (split::submit(&engine.channel, request), engine.completions.clone());
    spawn(async move {
        let errno = pending.await.map_or_else(|error| host::errno(error).raw_os_error(), |()| 0);
        completions.queue.borrow_mut().push_back(Completion { token, errno });
        completions.arrived.wake_all();
    });
}

/// Sends what has been queued. While fio has completions to reap, it will be back at once with
/// more requests, so a few wait to share a doorbell.
#[unsafe(no_mangle)]
pub extern "C" fn millrace_commit(engine: &mut Engine) {
    if engine.unsent >= BATCH || engine.completions.queue.borrow().is_empty() {
        engine.unsent = 0;
        engine.reactor.turn();
    }
}

/// Waits for `least` completions, or for `patience_ns` unless that is negative, and gives the
/// number that can be reaped.
#[unsafe(no_mangle)]
pub extern "C" fn millrace_wait(engine: &mut Engine, least: usize, patience_ns: i64) -> usize {
    let Engine { completions, reactor, unsent, .. } = engine;
    let count = || completions.queue.borrow().len();
    let enough = completions.arrived.until(|| (count() >= least).then_some(()));
    if count() >= least.max(1) {
        return count();
    }
    *unsent = 0;
    match u64::try_from(patience_ns) {
        _ if least == 0 => _ = reactor.turn(),
        Ok(limit) => _ = reactor.block_on(timeout(Duration::from_nanos(limit), enough)),
        Err(_) => reactor.block_on(enough),
    }
    count()
}

/// Takes the oldest completion, of which there must be one.
#[unsafe(no_mangle)]
pub extern "C" fn millrace_reap(engine: &Engine) -> Completion {
    engine.completions.queue.borrow_mut().pop_front().expect("`millrace_wait` counted it")
}
