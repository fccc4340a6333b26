//! Threads, time and io_uring. The threads are real, but only one runs at a time, and the seed
//! chooses which; time passes only by the agenda.

mod libc_calls;
mod readiness;
mod ring;
mod scheduler;

use std::sync::Mutex;

pub use readiness::{Descriptor, set_readable};
pub use scheduler::{Topic, after, begin, freeze, now, preempt, this_thread, until, wake};

/// State of the simulation. Only one thread runs, so it is never waited for: the user must not
/// block, or use it again from inside.
pub struct Exclusive<T>(Mutex<T>);

impl<T> Exclusive<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[track_caller]
    pub fn with<R>(&self, act: impl FnOnce(&mut T) -> R) -> R {
        act(&mut self.0.try_lock().expect("it is not in use"))
    }
}

/// Fails a call in the manner of libc.
pub fn fail_with(errno: i32) -> i32 {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// The product's memory, as a device or the kernel reaches it.
///
/// # Safety
/// The range must be mapped, and the result dropped before the product runs again.
pub unsafe fn memory<'a>(address: u64, len: usize) -> &'a mut [u8] {
    match len {
        0 => &mut [],
        // SAFETY: the caller's contract; no other thread is running.
        _ => unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) },
    }
}
