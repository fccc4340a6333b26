//! Where, and how urgently, the kernel runs pollers and the threads that they start.

use rustix::process::{getpid, getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Enough for the scheduler to move other work off a poller's core, and not to leave it there.
const POLLER_NICENESS: i32 = -10;

/// Pins the calling thread. It also gets priority, if it may and the user has chosen no other.
pub(crate) fn take_core(core: usize) -> rustix::io::Result<()> {
    let mut cores = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        cores.set(core);
    }
    sched_setaffinity(None, &cores)?;
    if getpriority_process(None) == Ok(0) {
        let _ = setpriority_process(None, POLLER_NICENESS);
    }
    Ok(())
}

/// A thread started by a poller inherits its core and priority; give it the process's instead.
pub(crate) fn leave_core() {
    let process = Some(getpid());
    let _ = sched_getaffinity(process).and_then(|cores| sched_setaffinity(None, &cores));
    let _ = getpriority_process(process).and_then(|niceness| setpriority_process(None, niceness));
}
