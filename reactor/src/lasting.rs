//! Tasks that a reactor does not drop when it ends, because they must undo things in order.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;

use crate::spawn;

/// Only a device that has hung takes this long.
const LIMIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_micros(500);

thread_local! {
    /// Those whose tasks the ending reactor has dropped.
    static ORPHANS: RefCell<Vec<BoxedLocal<()>>> = const { RefCell::new(Vec::new()) };
    /// How many of those have yet to finish.
    static FINISHING: Cell<usize> = const { Cell::new(0) };
}

struct Lasting(Option<BoxedLocal<()>>);

impl Drop for Lasting {
    fn drop(&mut self) {
        ORPHANS.with_borrow_mut(|orphans| orphans.extend(self.0.take()));
    }
}

/// Like [`spawn`], but a reactor that ends first drops its other tasks, and then runs this one to
/// its end. It should watch for [`ending`].
pub fn spawn_lasting(future: impl Future<Output = ()> + 'static) {
    let mut lasting = Lasting(Some(future.boxed_local()));
    spawn(async move {
        poll_fn(|context| lasting.0.as_mut().expect("present until done").poll(context)).await;
        lasting.0.take();
    });
}

/// For a lasting task: waits until its reactor is ending.
pub async fn ending() {
    // It needs no waker, since the task is polled anew at that point.
    poll_fn(|_| if FINISHING.get() > 0 { Poll::Ready(()) } else { Poll::Pending }).await;
}

/// `turn` says whether it found work. What is left afterwards is dropped like any task.
pub(crate) fn finish(turn: impl Fn() -> bool) {
    let orphans = ORPHANS.take();
    FINISHING.set(orphans.len());
    for orphan in orphans {
        spawn(async {
            orphan.await;
            FINISHING.update(|count| count - 1);
        });
    }
    let deadline = Instant::now() + LIMIT;
    while FINISHING.get() > 0 && !std::thread::panicking() && Instant::now() < deadline {
        if !turn() {
            std::thread::sleep(PAUSE);
        }
    }
    FINISHING.set(0);
}
