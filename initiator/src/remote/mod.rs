//! A remote LUN as a [`Bdev`].
//!
//! A control thread supervises each path: it logs in, checks that the path reaches the same disk,
//! watches it, and logs in again. Each poller joins every path that is up with a channel of its
//! own, and sends I/O down the first.

mod board;
mod channel;
mod dial;
mod error;
mod extension;
mod lane;
mod probe;
mod recovery;
mod requests;
mod session;
mod supervisor;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use board::Board;
pub use board::PathStatus;
use channel::DiskChannel;
pub use error::{ConnectError, PathError};
use millrace_bdev::{Bdev, Channel, Geometry};
use millrace_config::DaemonConfig;
use parking_lot::Mutex;

use crate::LunUrl;

#[derive(Clone, Debug)]
pub struct ConnectSettings {
    /// Keeps apart the stored initiator IDs of different uses of one LUN.
    pub purpose: String,
    /// Where those IDs are stored.
    pub state_dir: PathBuf,
    /// A command that takes longer is aborted and sent again. A URL's option overrides it.
    pub command_timeout: Duration,
    /// How long I/O waits for a path, or is retried, before it fails. A URL's option overrides it.
    pub no_path_timeout: Duration,
}

impl Default for ConnectSettings {
    fn default() -> Self {
        Self {
            purpose: "library".into(),
            state_dir: DaemonConfig::default().state_dir(),
            command_timeout: Duration::from_secs(30),
            no_path_timeout: Duration::from_secs(120),
        }
    }
}

/// A LUN behind one or more paths. It stays logged in until it is closed, or until it and all its
/// channels are dropped.
pub struct RemoteDisk {
    board: Arc<Board>,
    control: Mutex<Option<JoinHandle<()>>>,
}

impl RemoteDisk {
    /// Logs in on every path; the first is preferred. Blocks, for about four seconds at most.
    ///
    /// A path that cannot be reached is left to come up later, if another can. One that refuses,
    /// or leads to another disk, is an error.
    pub fn connect(urls: &[LunUrl], settings: ConnectSettings) -> Result<Arc<Self>, ConnectError> {
        let (board, control) = supervisor::start(urls, settings)?;
        Ok(Arc::new(Self { board, control: Mutex::new(Some(control)) }))
    }

    /// Like [`Bdev::open`], but waits until the calling poller has logged in, and says why if it
    /// cannot.
    pub async fn open_ready(self: &Arc<Self>) -> Result<Rc<dyn Channel>, ConnectError> {
        let channel = DiskChannel::of_this_poller(self);
        channel.ready().await?;
        Ok(channel)
    }

    /// The disk's designator, from its device identification page.
    pub fn identity(&self) -> Vec<u8> {
        self.board.facts().identity
    }

    /// The IU length of the latest login on the path in use.
    pub fn max_it_iu_size(&self) -> u32 {
        let paths = self.paths();
        let in_use = paths.iter().find(|path| path.is_up).or(paths.first());
        in_use.map_or(0, |path| path.max_it_iu_size)
    }

    /// For a process that carries on from a dead one, whose writes may not have been flushed: if
    /// the target has lost power since, or does before the next flush, that flush fails.
    pub fn inherit_cached_writes(&self) {
        self.board.inherit_cached_writes();
    }

    pub fn paths(&self) -> Vec<PathStatus> {
        self.board.statuses()
    }

    /// Logs out; I/O in flight and to come fails. Blocks briefly.
    pub fn close(&self) {
        self.board.close();
        drop(self.control.lock().take().map(JoinHandle::join));
    }
}

impl Drop for RemoteDisk {
    /// Does not wait, since this may be a poller.
    fn drop(&mut self) {
        self.board.close();
    }
}

impl Bdev for RemoteDisk {
    fn geometry(&self) -> Geometry {
        self.board.limits().geometry
    }

    fn writes_through(&self) -> bool {
        let limits = self.board.limits();
        limits.has_fua && !limits.geometry.write_cache
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        DiskChannel::of_this_poller(&self)
    }
}
