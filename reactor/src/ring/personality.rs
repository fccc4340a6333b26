//! Credentials that an operation can run under, in place of the poller's own.

use std::io;
use std::sync::Arc;

use io_uring::IoUring;

use crate::core;

/// A snapshot of credentials, known to one poller's ring.
pub struct Personality {
    pub(super) id: u16,
    ring: Arc<IoUring>,
}

impl Personality {
    /// A function that takes, for the calling poller, the credentials of the thread that runs it.
    ///
    /// That should be another thread: the kernel's RDMA descriptors refuse a thread whose
    /// credentials have ever changed, even if they were changed back.
    pub fn recorder() -> impl FnOnce() -> io::Result<Self> + Send {
        let ring = core::with(|core| core.ring.shared());
        move || Ok(Self { id: ring.submitter().register_personality()?, ring })
    }
}

impl Drop for Personality {
    fn drop(&mut self) {
        let _ = self.ring.submitter().unregister_personality(self.id);
    }
}
