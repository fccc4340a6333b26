//! What the pollers share, and the thread that keeps it connected.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use event_listener::Event;
use millrace_reactor::{Region, info_limited, warn_limited};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::VhostSettings;
use super::ring::QUEUE_LEN;
use super::session::{Drive, Session};
use crate::Geometry;
use crate::overdue::Overdue;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const SIZE_CHECK_PERIOD: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

#[derive(Clone)]
pub enum Standing {
    /// A poller holds the session for as long as it touches its ring.
    Connected(Arc<Session>),
    Away,
    Closed,
}

/// Written by one poller, in a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
pub struct Count(pub AtomicU64);

pub struct Link {
    pub settings: VhostSettings,
    pub memory: Arc<Region>,
    /// As it first was; only its size changes.
    pub drive: Drive,
    pub serial: String,
    pub overdue: Overdue,
    pub free_queues: Mutex<Vec<usize>>,
    /// By queue, the bytes that have had to be copied.
    pub copied: Vec<Count>,
    /// Fires when the standing changes.
    pub changed: Event,
    standing: Mutex<Standing>,
    blocks: AtomicU64,
}

impl Link {
    pub fn start(settings: VhostSettings) -> io::Result<Arc<Self>> {
        // A back end that drives hardware needs huge pages.
        let memory = Arc::new(Region::shareable_pool(settings.queues * QUEUE_LEN)?);
        let (session, drive, serial) = Session::open(&settings, &memory)?;
        let session = Arc::new(session);
        let link = Arc::new(Self {
            free_queues: Mutex::new((0..settings.queues).rev().collect()),
            copied: (0..settings.queues).map(|_| Count::default()).collect(),
            settings,
            memory,
            drive,
            serial,
            overdue: Overdue::default(),
            changed: Event::new(),
            standing: Mutex::new(Standing::Connected(session.clone())),
            blocks: drive.geometry.blocks.into(),
        });
        let kept = link.clone();
        std::thread::Builder::new().name("vhost-user".into()).spawn(move || kept.keep(session))?;
        Ok(link)
    }

    #[inline]
    pub fn geometry(&self) -> Geometry {
        Geometry { blocks: self.blocks.load(Relaxed), ..self.drive.geometry }
    }

    pub fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    pub fn close(&self) {
        self.enter(Standing::Closed);
    }

    /// False if the disk is closed.
    fn enter(&self, next: Standing) -> bool {
        let mut standing = self.standing.lock();
        match &*standing {
            Standing::Closed => return false,
            Standing::Connected(session) => session.hang_up(),
            Standing::Away => {}
        }
        *standing = next;
        drop(standing);
        self.changed.notify(usize::MAX);
        true
    }

    fn keep(&self, mut session: Arc<Session>) {
        let name = self.settings.socket.display();
        loop {
            self.watch(&session);
            if !self.enter(Standing::Away) {
                return;
            }
            warn_limited!("the vhost-user back end at {name} has gone; requests wait for it");
            while Arc::strong_count(&session) > 1 {
                std::thread::sleep(Duration::from_millis(1));
            }
            let Some(next) = self.reconnect() else { return };
            session = Arc::new(next);
            if !self.enter(Standing::Connected(session.clone())) {
                return;
            }
            info_limited!("the vhost-user back end at {name} is back");
        }
    }

    /// Returns when the connection has ended. One that only hangs is kept: its requests may yet be
    /// carried out, so they must not be sent again.
    fn watch(&self, session: &Session) {
        loop {
            match poll(&mut [PollFd::new(&session.socket, PollFlags::IN)], Some(&SIZE_CHECK_PERIOD))
            {
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                _ => return,
            }
            let Ok(drive) = session.drive(&self.settings) else { return };
            self.blocks.fetch_max(drive.geometry.blocks, Relaxed);
        }
    }

    fn reconnect(&self) -> Option<Session> {
        let mut last_complaint = String::new();
        while !matches!(self.standing(), Standing::Closed) {
            let opened = Session::open(&self.settings, &self.memory);
            match opened.and_then(|(session, drive, serial)| {
                self.recognise(drive, &serial).map(|()| session)
            }) {
                Ok(session) => return Some(session),
                Err(error) if error.to_string() == last_complaint => {}
                Err(error) => {
                    last_complaint = error.to_string();
                    warn_limited!("cannot use {} yet: {error}", self.settings.socket.display());
                }
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        None
    }

    fn recognise(&self, drive: Drive, serial: &str) -> io::Result<()> {
        let geometry = Geometry { blocks: self.drive.geometry.blocks, ..drive.geometry };
        let why = if serial != self.serial {
            format!("it now has the drive \"{serial}\", not \"{}\"", self.serial)
        } else if drive.geometry.blocks < self.geometry().blocks {
            "its drive is smaller than it was".into()
        } else if (Drive { geometry, ..drive }) != self.drive {
            format!("its drive was {:?}, and is now {drive:?}", self.drive)
        } else {
            self.blocks.store(drive.geometry.blocks, Relaxed);
            return Ok(());
        };
        Err(io::Error::other(why + "; if that is meant, delete the bdev and create it again"))
    }
}
