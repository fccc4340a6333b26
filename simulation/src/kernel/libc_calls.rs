//! The functions of libc by which the product waits, starts threads and tells the time. Outside
//! a seed they are libc's own.

use std::ffi::{c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::time::Duration;

use libc::{pthread_attr_t, pthread_t, timespec};

use super::scheduler::{self, Topic, own_clock, this_thread, wait};
use super::{Exclusive, fail_with, readiness, ring};

/// The threads that have not ended.
static THREADS: Exclusive<Vec<(pthread_t, usize)>> = Exclusive::new(Vec::new());

/// Calls the function that one of these hides. `$pass` are its arguments.
macro_rules! real {
    ($name:ident($($pass:expr),*) as $signature:ty) => {{
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        // SAFETY: the name ends in a zero and the signature is libc's; the arguments are those of
        // our own caller, who took us for libc.
        unsafe {
            if FOUND.load(Relaxed).is_null() {
                let name = concat!(stringify!($name), "\0");
                FOUND.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
            }
            std::mem::transmute::<*mut c_void, $signature>(FOUND.load(Relaxed))($($pass),*)
        }
    }};
}

fn is_real() -> bool {
    this_thread().is_none()
}

pub(super) fn duration(time: &timespec) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[unsafe(no_mangle)]
extern "C" fn clock_gettime(clock: c_int, time: &mut timespec) -> c_int {
    if is_real() {
        return real!(clock_gettime(clock, time) as extern "C" fn(c_int, &mut timespec) -> c_int);
    }
    let now = scheduler::read_clock();
    (time.tv_sec, time.tv_nsec) = (now.as_secs() as _, now.subsec_nanos().into());
    0
}

#[unsafe(no_mangle)]
extern "C" fn nanosleep(time: &timespec, left: *mut timespec) -> c_int {
    clock_nanosleep(libc::CLOCK_MONOTONIC, 0, time, left)
}

/// The runner itself never sleeps.
#[unsafe(no_mangle)]
extern "C" fn clock_nanosleep(_: c_int, flags: c_int, time: &timespec, _: *mut timespec) -> c_int {
    let start = if flags & libc::TIMER_ABSTIME == 0 { own_clock() } else { Duration::ZERO };
    wait(None, Some(start + duration(time)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    if !is_real() {
        scheduler::yield_now();
    }
    0
}

/// The real kernel's count of preemptions would make no two runs of a seed alike.
#[unsafe(no_mangle)]
extern "C" fn getrusage(_: c_int, usage: &mut MaybeUninit<libc::rusage>) -> c_int {
    *usage = MaybeUninit::zeroed();
    0
}

/// Only for the descriptors of the fabric.
#[unsafe(no_mangle)]
extern "C" fn poll(first: *mut libc::pollfd, count: libc::nfds_t, limit_ms: c_int) -> c_int {
    type Real = extern "C" fn(*mut libc::pollfd, libc::nfds_t, c_int) -> c_int;
    if is_real() {
        return real!(poll(first, count, limit_ms) as Real);
    }
    assert_eq!(count, 1, "only one descriptor can be polled");
    // SAFETY: the caller gave one entry.
    let watched = unsafe { &mut *first };
    let deadline = u64::try_from(limit_ms).ok().map(|ms| own_clock() + Duration::from_millis(ms));
    while !readiness::is_readable(watched.fd) {
        if !wait(Some(Topic::Readable(watched.fd)), deadline) {
            return 0;
        }
    }
    watched.revents = libc::POLLIN;
    1
}

/// Pools and rings become private memory that costs nothing until it is touched.
#[unsafe(no_mangle)]
extern "C" fn mmap(
    at: u64,
    len: usize,
    rights: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> u64 {
    type Real = extern "C" fn(u64, usize, c_int, c_int, c_int, i64) -> u64;
    let map = |flags, fd, offset| real!(mmap(at, len, rights, flags, fd, offset) as Real);
    if is_real() || flags & libc::MAP_SHARED == 0 {
        return map(flags, fd, offset);
    }
    let address = map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
    ring::mapped(fd, offset, address);
    address
}

/// libc's is variadic, which on our architectures passes integers in the same way.
#[unsafe(no_mangle)]
extern "C" fn syscall(number: c_long, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> c_long {
    type Real = unsafe extern "C" fn(c_long, ...) -> c_long;
    let outcome = match if is_real() { -1 } else { number } {
        libc::SYS_futex => futex(a, b as c_int, c as u32, d),
        libc::SYS_io_uring_setup => ring::set_up(b),
        libc::SYS_io_uring_enter => ring::enter(a as c_int, c as u32, d as u32, e),
        libc::SYS_io_uring_register | libc::SYS_set_mempolicy => Ok(0),
        _ => return real!(syscall(number, a, b, c, d, e, f) as Real),
    };
    outcome.unwrap_or_else(fail_with).into()
}

fn futex(address: u64, operation: c_int, value: u32, limit: u64) -> Result<c_int, c_int> {
    let topic = Topic::Futex(address as usize);
    let start = match operation & !libc::FUTEX_PRIVATE_FLAG {
        libc::FUTEX_WAKE => return Ok(scheduler::wake_some(topic, value as usize) as c_int),
        libc::FUTEX_WAIT => own_clock(),
        libc::FUTEX_WAIT_BITSET => Duration::ZERO,
        other => panic!("futex operation {other} is not simulated"),
    };
    // SAFETY: a wait passes its word, and a time or null.
    let (word, limit) =
        unsafe { (&*(address as *const AtomicU32), (limit as *const timespec).as_ref()) };
    if word.load(Relaxed) != value {
        return Err(libc::EAGAIN);
    }
    let woken = wait(Some(topic), limit.map(|limit| start + duration(limit)));
    if woken { Ok(0) } else { Err(libc::ETIMEDOUT) }
}

type Routine = extern "C" fn(usize) -> usize;
type Body = Box<dyn FnOnce() -> usize + Send>;

/// Made before the thread's other locals, so that their destructors run before this one.
struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        let this = this_thread().expect("a simulated thread");
        THREADS.with(|threads| threads.retain(|(_, thread)| *thread != this));
        scheduler::wake(Topic::Exit(this));
        scheduler::retire();
    }
}

thread_local! {
    static FAREWELL: Farewell = const { Farewell };
}

/// The runner itself starts no threads.
#[unsafe(no_mangle)]
extern "C" fn pthread_create(
    handle: &mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: usize,
) -> c_int {
    type Start = extern "C" fn(Box<Body>) -> usize;
    type Real = extern "C" fn(&mut pthread_t, *const pthread_attr_t, Start, Box<Body>) -> c_int;
    extern "C" fn start(body: Box<Body>) -> usize {
        body()
    }
    let (thread, await_turn) = scheduler::enlist();
    let body: Box<Body> = Box::new(Box::new(move || {
        await_turn();
        FAREWELL.with(|_| routine(argument))
    }));
    assert_eq!(real!(pthread_create(handle, attributes, start, body) as Real), 0);
    THREADS.with(|threads| threads.push((*handle, thread)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn pthread_join(handle: pthread_t, result: *mut usize) -> c_int {
    let find = |threads: &mut Vec<_>| threads.iter().copied().find(|(known, _)| *known == handle);
    if let Some((_, thread)) = THREADS.with(find) {
        wait(Some(Topic::Exit(thread)), None);
    }
    real!(pthread_join(handle, result) as extern "C" fn(pthread_t, *mut usize) -> c_int)
}
