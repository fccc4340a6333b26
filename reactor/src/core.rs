//! The state that one reactor thread owns, and the way to reach it.

use std::cell::Cell;
use std::ptr;

use crate::budget::Budget;
use crate::cache::Caches;
use crate::remote::Inbox;
use crate::ring::Driver;
use crate::run_loop::LoopState;
use crate::task::Tasks;
use crate::timer::Timers;

pub(crate) struct Core {
    pub inbox: Inbox,
    pub tasks: Tasks,
    pub timers: Timers,
    pub ring: Driver,
    pub budget: std::rc::Rc<Budget>,
    pub caches: Caches,
    pub run_loop: LoopState,
}

thread_local! {
    static CURRENT: Cell<*const Core> = const { Cell::new(ptr::null()) };
}

/// Makes `core` this thread's reactor.
///
/// # Safety
/// `core` must stay valid, and not move, until [`uninstall`].
pub(crate) unsafe fn install(core: &Core) {
    assert!(CURRENT.get().is_null(), "this thread already has a reactor");
    CURRENT.set(core);
}

/// A destructor that panics keeps the reactor from getting to [`uninstall`].
impl Drop for Core {
    fn drop(&mut self) {
        if ptr::eq(CURRENT.get(), self) {
            uninstall();
        }
    }
}

pub(crate) fn uninstall() {
    CURRENT.set(ptr::null());
}

#[inline]
pub(crate) fn try_with<T>(act: impl FnOnce(&Core) -> T) -> Option<T> {
    // SAFETY: the pointer is null or, by `install`'s contract, valid.
    unsafe { CURRENT.get().as_ref() }.map(act)
}

#[inline]
#[track_caller]
pub(crate) fn with<T>(act: impl FnOnce(&Core) -> T) -> T {
    try_with(act).expect("this thread has no reactor")
}
