//! Requests that have been reported as failed, though the back end may still carry them out.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// How long a request waits for a back end that is away or hung, unless another time is set.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// While there are any, a disk takes no new request, so that an old write cannot land on a newer.
#[derive(Default)]
pub(crate) struct Overdue(Arc<AtomicUsize>);

/// Counts one request until it is dropped.
pub(crate) struct Late(Arc<AtomicUsize>);

impl Overdue {
    #[inline]
    pub fn any(&self) -> bool {
        self.0.load(SeqCst) > 0
    }

    /// Call it before the failure is reported.
    pub fn add(&self) -> Late {
        self.0.fetch_add(1, SeqCst);
        Late(self.0.clone())
    }
}

impl Drop for Late {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
