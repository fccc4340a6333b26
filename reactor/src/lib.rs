//! The poller thread: run loop, tasks, timers, io_uring and buffers.
//!
//! A thread becomes a poller through [`Pollers::start`], [`block_on`] or [`Reactor::new`]. The
//! free functions here act on the calling thread's reactor and panic if it has none, except
//! [`unblock`] and [`now`]. Tasks never leave their thread, so they need not be `Send`; their
//! wakers work from any thread, so any executor-agnostic channel can feed them.

mod allocations;
mod arena;
mod blocking;
mod budget;
mod buf;
mod cache;
mod core;
mod fixed;
mod lasting;
mod log_limit;
mod numa;
pub mod oneshot;
mod pollers;
mod recycle;
mod region;
mod remote;
pub mod ring;
mod run_loop;
mod scheduling;
mod streaming;
mod task;
mod timer;
mod wait;

pub use allocations::CountingAllocator;
pub use arena::Arena;
pub use blocking::{BlockingPool, HOUSEKEEPING, unblock};
pub use budget::{DEFAULT_PINNED_BYTES, Pinned};
pub use buf::Buf;
pub use cache::{BufferCache, CacheStats, MAX_BUFFER_LEN, Provision, buffer};
pub use lasting::{ending, spawn_lasting};
pub use log_limit::LogLimit;
pub use pollers::{Placement, Poller, PollerGone, PollerSettings, Pollers, StartError};
pub use region::{DomainId, MemoryKey, PAGE_LEN, Region};
pub use run_loop::{Idling, Reactor, Source, Stats, block_on, catch_up, note_crowd, stats, watch};
pub use task::{spawn, spawn_with, yield_now};
pub use timer::{Sleep, now, sleep, sleep_until, timeout, turn};
#[doc(hidden)]
pub use tracing;
pub use wait::{Permit, Semaphore, WaitList};
