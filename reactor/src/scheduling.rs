//! Where, and how urgently, the kernel runs pollers and the threads that they start.

use std::cell::Cell;

use rustix::process::{getpid, getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Ordinary = 0,
    /// A niceness that makes the scheduler move other work off a poller's core.
    High = -10,
}

thread_local! {
    /// `None` if this thread's priority is not ours to change.
    static PRIORITY: Cell<Option<Priority>> = const { Cell::new(None) };
}

/// Pins the calling thread. It also gets priority, if it may and the user has chosen no other.
pub(crate) fn take_core(core: usize) -> rustix::io::Result<()> {
    let mut cores = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        cores.set(core);
    }
    sched_setaffinity(None, &cores)?;
    PRIORITY.set((getpriority_process(None) == Ok(0)).then_some(Priority::Ordinary));
    set_priority(Priority::High);
    Ok(())
}

#[inline]
pub(crate) fn set_priority(wanted: Priority) {
    if PRIORITY.get().is_some_and(|present| present != wanted) {
        PRIORITY.set(setpriority_process(None, wanted as i32).is_ok().then_some(wanted));
    }
}

/// Offers this thread's core to others; true if one took it.
#[cold]
pub(crate) fn is_core_wanted() -> bool {
    let before = preemptions();
    std::thread::yield_now();
    preemptions() != before
}

fn preemptions() -> libc::c_long {
    // SAFETY: the structure is all integers, and the call writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
}

/// A thread started by a poller inherits its core and priority; give it the process's instead.
pub(crate) fn leave_core() {
    let process = Some(getpid());
    let _ = sched_getaffinity(process).and_then(|cores| sched_setaffinity(None, &cores));
    let _ = getpriority_process(process).and_then(|niceness| setpriority_process(None, niceness));
}
