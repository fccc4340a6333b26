//! Pinned poller threads, their mailboxes, and the spreading of connections across them.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use futures_channel::oneshot;
use parking_lot::Mutex;
use rustix::thread::gettid;

use crate::scheduling::take_core;
use crate::{DEFAULT_PINNED_BYTES, Reactor, numa, spawn};

const MAILBOX_LEN: usize = 1024;

type Letter = Box<dyn FnOnce() + Send>;

#[derive(Clone, Debug)]
pub struct PollerSettings {
    /// One poller each.
    pub cores: Vec<usize>,
    /// Each poller's budget of pinned memory.
    pub pinned_bytes: usize,
}

impl PollerSettings {
    pub fn on(cores: impl Into<Vec<usize>>) -> Self {
        Self { cores: cores.into(), pinned_bytes: DEFAULT_PINNED_BYTES }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("no cores were given for pollers")]
    NoCores,
    #[error("core {0} does not exist, or this process may not run on it")]
    Core(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the poller has stopped")]
pub struct PollerGone;

/// The way to reach one poller from any thread or executor.
#[derive(Clone)]
pub struct Poller(Arc<Shared>);

struct Shared {
    index: usize,
    core: usize,
    thread_id: i32,
    numa_node: Option<u32>,
    mailbox: async_channel::Sender<Letter>,
    connections: AtomicUsize,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Poller {
    fn start(index: usize, core: usize, pinned_bytes: usize) -> Result<Self, StartError> {
        let (mailbox, letters) = async_channel::bounded::<Letter>(MAILBOX_LEN);
        let (report, started) = std::sync::mpsc::channel();
        let body = move || match take_core(core)
            .map_err(|_| StartError::Core(core))
            .and_then(|()| Ok(Reactor::new(pinned_bytes)?))
        {
            Err(error) => drop(report.send(Err(error))),
            Ok(mut reactor) => {
                drop(report.send(Ok((gettid().as_raw_nonzero().get(), numa::current_node()))));
                let _fuse = AbortOnPanic;
                reactor.block_on(async {
                    while let Ok(letter) = letters.recv().await {
                        letter();
                    }
                });
            }
        };
        let thread = std::thread::Builder::new().name(format!("poller-{index}")).spawn(body)?;
        let (thread_id, numa_node) = started.recv().map_err(io::Error::other)??;
        Ok(Self(Arc::new(Shared {
            index,
            core,
            thread_id,
            numa_node,
            mailbox,
            connections: AtomicUsize::new(0),
            thread: Mutex::new(Some(thread)),
        })))
    }

    /// Its position among [`Pollers::all`].
    pub fn index(&self) -> usize {
        self.0.index
    }

    pub fn core(&self) -> usize {
        self.0.core
    }

    pub fn thread_id(&self) -> i32 {
        self.0.thread_id
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.0.numa_node
    }

    pub fn connections(&self) -> usize {
        self.0.connections.load(Relaxed)
    }

    /// Starts the task that `make` returns on the poller. Waits only for room in the mailbox.
    pub async fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Result<(), PollerGone> {
        self.0.mailbox.send(Box::new(move || spawn(make()))).await.map_err(|_| PollerGone)
    }

    /// Runs the task that `make` returns on the poller, and waits for its result.
    pub async fn call<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Result<T, PollerGone> {
        let (sender, receiver) = oneshot::channel();
        self.spawn(move || async move { drop(sender.send(make().await)) }).await?;
        receiver.await.map_err(|_| PollerGone)
    }
}

/// A process that has lost a poller would accept work that nobody does.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::abort();
        }
    }
}

/// Counts one connection against a poller until dropped.
pub struct Placement(Poller);

impl Deref for Placement {
    type Target = Poller;

    fn deref(&self) -> &Poller {
        &self.0
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.0.0.connections.fetch_sub(1, Relaxed);
    }
}

/// A set of pollers. They end on [`Self::stop`], or when the last handle on them is dropped.
#[derive(Clone)]
pub struct Pollers(Arc<[Poller]>);

impl Pollers {
    pub fn start(settings: &PollerSettings) -> Result<Self, StartError> {
        if settings.cores.is_empty() {
            return Err(StartError::NoCores);
        }
        let start = |(index, &core)| Poller::start(index, core, settings.pinned_bytes);
        settings.cores.iter().enumerate().map(start).collect::<Result<_, _>>().map(Self)
    }

    pub fn all(&self) -> &[Poller] {
        &self.0
    }

    /// The poller with the fewest connections, among those on `numa_node` if there are any.
    pub fn place(&self, numa_node: Option<u32>) -> Placement {
        let cost = |poller: &&Poller| {
            (numa_node.is_some() && poller.numa_node() != numa_node, poller.connections())
        };
        let poller = self.0.iter().min_by_key(cost).expect("there is at least one poller");
        poller.0.connections.fetch_add(1, Relaxed);
        Placement(poller.clone())
    }

    /// Drops every task and waits for the threads to end. Not to be called from one of them.
    pub fn stop(&self) {
        for poller in self.all() {
            poller.0.mailbox.close();
        }
        for thread in self.0.iter().filter_map(|poller| poller.0.thread.lock().take()) {
            drop(thread.join());
        }
    }
}
