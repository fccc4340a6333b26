//! Threads for calls that may block, so that a poller never does.

use std::collections::VecDeque;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use parking_lot::{Mutex, MutexGuard};

use crate::scheduling::leave_core;

const IDLE_LIFETIME: Duration = Duration::from_secs(10);

/// Creates, registers and destroys on behalf of pollers. It is apart from [`unblock`]'s pool so
/// that a hung file system cannot hold up a login or a buffer refill.
pub static HOUSEKEEPING: BlockingPool = BlockingPool::new("housekeeping", 8);
static GENERAL: BlockingPool = BlockingPool::new("blocking", 128);

/// Runs `job` on the general blocking pool. Works from any thread or executor. The job starts
/// at once, and runs to its end even if the future is dropped.
pub fn unblock<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> + Send {
    GENERAL.run(job)
}

/// Threads that are started on demand, up to a limit, and end when idle.
pub struct BlockingPool {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
}

struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// The last is woken first: its caches are warm, and those that are not needed can end.
    idle: Vec<Thread>,
}

impl BlockingPool {
    pub const fn new(name: &'static str, max_threads: usize) -> Self {
        let state = Mutex::new(State { jobs: VecDeque::new(), threads: 0, idle: Vec::new() });
        Self { name, max_threads, state }
    }

    pub fn run<T: Send + 'static>(
        &'static self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + Send {
        let (sender, receiver) = oneshot::channel();
        self.detach(move || drop(sender.send(job())));
        async { receiver.await.expect("a blocking job panicked") }
    }

    pub fn detach(&'static self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        let idle = state.idle.pop();
        let grow = idle.is_none() && state.threads < self.max_threads;
        state.threads += usize::from(grow);
        drop(state);
        idle.iter().for_each(Thread::unpark);
        if grow {
            let builder = thread::Builder::new().name(self.name.into());
            if let Err(error) = builder.spawn(|| self.serve()) {
                self.state.lock().threads -= 1;
                crate::warn_limited!("cannot start a {} thread: {error}", self.name);
            }
        }
    }

    fn serve(&self) {
        leave_core();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                drop(state);
                job();
                state = self.state.lock();
                continue;
            }
            let (this, since) = (thread::current(), Instant::now());
            state.idle.push(this.clone());
            MutexGuard::unlocked(&mut state, || thread::park_timeout(IDLE_LIFETIME));
            state.idle.retain(|other| other.id() != this.id());
            let expired = since.elapsed() >= IDLE_LIFETIME;
            // The last thread stays, so that a job runs even when no new one can be started.
            if expired && state.jobs.is_empty() && state.threads > 1 {
                state.threads -= 1;
                return;
            }
        }
    }
}
