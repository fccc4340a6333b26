//! A drive of another process, such as SPDK, through a vhost-user-blk socket.
//!
//! The back end sees one memfd, in which each poller has a virtqueue and buffers. A thread keeps
//! the socket, and starts the queues afresh when the back end has been away.

mod channel;
mod link;
mod queue;
mod ring;
mod session;

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::link::Link;
use crate::{Bdev, Channel, Geometry};

#[derive(Clone, Debug)]
pub struct VhostSettings {
    pub socket: PathBuf,
    /// One for each thread that will open a channel.
    pub queues: usize,
    pub read_only: bool,
    /// How long a request waits for a back end that is away or hung.
    pub timeout: Duration,
}

pub struct VhostDisk(Arc<Link>);

impl VhostDisk {
    /// The shared memory that each queue takes.
    pub const QUEUE_BYTES: usize = ring::QUEUE_LEN;

    /// Blocks, for a few seconds at most.
    pub fn connect(settings: VhostSettings) -> io::Result<Self> {
        let socket = settings.socket.display().to_string();
        let named = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("cannot use the vhost-user socket {socket}: {error}"),
            )
        };
        Link::start(settings).map(Self).map_err(named)
    }

    /// The data that did not lie in the shared memory already.
    pub fn copied_bytes(&self) -> u64 {
        self.0.copied.iter().map(|count| count.0.load(Relaxed)).sum()
    }

    /// What the back end calls the drive: for SPDK, the name of its bdev.
    pub fn serial(&self) -> &str {
        &self.0.serial
    }
}

impl Drop for VhostDisk {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Bdev for VhostDisk {
    #[inline]
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(channel::VhostChannel::new(self))
    }

    fn is_ready(&self) -> bool {
        !self.0.overdue.any()
    }
}
