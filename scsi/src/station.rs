//! One poller's share of a logical unit: its channel to the disk and its commands in flight.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::Channel;
use millrace_reactor::{Arena, WaitList, catch_up, sleep, spawn, timeout};
use slab::Slab;

use crate::quiesce::{Letter, Mailbox, Order, Span};
use crate::session::Desk;
use crate::state::View;
use crate::{Access, LogicalUnit, Nexus, TaskAttribute};

const COMMANDS_AHEAD: usize = 128;
const PATROL_PERIOD: Duration = Duration::from_millis(500);
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

thread_local! {
    static STATIONS: RefCell<HashMap<*const LogicalUnit, Weak<Station>>> = RefCell::default();
}

/// What has been decided about a command, from mildest to harshest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Run,
    Aborted,
    Silenced,
}

pub(crate) struct Entry {
    /// The attachment's number.
    pub owner: u64,
    /// Its place in the order of arrival.
    pub serial: u64,
    pub tag: u64,
    pub attribute: TaskAttribute,
    pub fate: Fate,
    /// What it is doing in the back end, if anything.
    pub in_back_end: Span,
}

pub(crate) struct Station {
    pub unit: Arc<LogicalUnit>,
    pub channel: Rc<dyn Channel>,
    pub arena: Option<Rc<Arena>>,
    pub commands: RefCell<Slab<Entry>>,
    /// Woken when a command ends, leaves the back end or is aborted.
    pub changed: WaitList,
    serials: Cell<u64>,
    attachments: RefCell<Vec<Weak<Attachment>>>,
    mailbox: Mailbox,
}

/// One session's way to one LUN.
pub(crate) struct Attachment {
    pub station: Rc<Station>,
    pub nexus: Arc<Nexus>,
    pub lun: u16,
    pub access: Access,
    pub number: u64,
    /// How many ordered and head-of-queue commands are in flight.
    pub barriers: Cell<usize>,
    pub desk: Weak<Desk>,
    view: Cell<View>,
}

impl Attachment {
    pub fn new(desk: &Rc<Desk>, lun: u16, unit: &Arc<LogicalUnit>, access: Access) -> Rc<Self> {
        let station = Station::of(unit);
        let attachment = Rc::new(Self {
            nexus: desk.nexus.clone(),
            lun,
            access,
            number: station.next_serial(),
            barriers: Cell::new(0),
            desk: Rc::downgrade(desk),
            view: Cell::new(look(unit, &desk.nexus, access)),
            station,
        });
        let mut attachments = attachment.station.attachments.borrow_mut();
        attachments.retain(|known| known.strong_count() > 0);
        attachments.push(Rc::downgrade(&attachment));
        drop(attachments);
        attachment
    }

    #[inline]
    pub fn view(&self) -> View {
        if self.view.get().version != self.station.unit.version() {
            self.refresh();
        }
        self.view.get()
    }

    #[cold]
    fn refresh(&self) {
        self.view.set(look(&self.station.unit, &self.nexus, self.access));
    }
}

fn look(unit: &LogicalUnit, nexus: &Nexus, access: Access) -> View {
    let state = unit.state();
    state.view(unit.version(), nexus.login(), access)
}

impl Station {
    fn of(unit: &Arc<LogicalUnit>) -> Rc<Self> {
        let key = Arc::as_ptr(unit);
        if let Some(known) = STATIONS.with_borrow(|all| all.get(&key).and_then(Weak::upgrade)) {
            return known;
        }
        // Each letter has a sender waiting for it, which bounds their number.
        let (mailbox, letters) = async_channel::unbounded::<Letter>();
        let mut state = unit.state();
        state.stations.retain(|known| !known.is_closed());
        state.stations.push(mailbox.clone());
        drop(state);
        let channel = unit.bdev().clone().open();
        let station = Rc::new(Self {
            unit: unit.clone(),
            arena: channel.arena(),
            channel,
            commands: RefCell::new(Slab::with_capacity(COMMANDS_AHEAD)),
            changed: WaitList::default(),
            serials: Cell::new(0),
            attachments: RefCell::default(),
            mailbox,
        });
        let weak = Rc::downgrade(&station);
        STATIONS.with_borrow_mut(|all| all.insert(key, weak.clone()));
        if unit.is_shared() {
            spawn(Self::patrol(weak.clone()));
        }
        spawn(async move {
            while let Ok(letter) = letters.recv().await {
                // Every letter is taken out, since one that is left would never be answered.
                let Some(station) = weak.upgrade() else { continue };
                spawn(async move {
                    station.obey(&letter.order).await;
                    drop((station, letter));
                });
            }
        });
        station
    }

    /// A host whose path is cut turns to another gateway, and cannot say so. So a command that is
    /// slow, such as a long copy or one that waits for a limit, goes on only while its host answers.
    async fn patrol(station: Weak<Self>) {
        while let Some(mark) = station.upgrade().map(|it| it.next_serial()) {
            sleep(PATROL_PERIOD).await;
            let Some(station) = station.upgrade() else { return };
            let is_slow = |it: &Entry| it.serial < mark && it.fate == Fate::Run;
            let owners: HashSet<_> = station
                .commands
                .borrow()
                .iter()
                .filter(|(_, it)| is_slow(it))
                .map(|(_, it)| it.owner)
                .collect();
            for attachment in station.attached(|it| owners.contains(&it.number)) {
                let Some(answer) = attachment.desk.upgrade().map(|desk| desk.link.answers()) else {
                    continue;
                };
                spawn(async move {
                    if timeout(ANSWER_LIMIT, answer).await != Some(true) {
                        attachment
                            .station
                            .condemn(Fate::Aborted, |it| it.owner == attachment.number);
                    }
                });
            }
        }
    }

    #[inline]
    pub fn next_serial(&self) -> u64 {
        self.serials.replace(self.serials.get() + 1)
    }

    /// Waits until `matches` is true of no command.
    pub async fn until_none(&self, matches: impl Fn(&Entry) -> bool) {
        let none = || !self.commands.borrow().iter().any(|(_, entry)| matches(entry));
        self.changed.until(|| none().then_some(())).await;
    }

    pub fn condemn(&self, fate: Fate, matches: impl Fn(&Entry) -> bool) {
        for (_, entry) in self.commands.borrow_mut().iter_mut().filter(|(_, it)| matches(it)) {
            entry.fate = entry.fate.max(fate);
        }
        self.changed.wake_all();
    }

    fn attached(&self, matches: impl Fn(&Attachment) -> bool) -> Vec<Rc<Attachment>> {
        self.attachments
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|it| matches(it))
            .collect()
    }

    async fn obey(&self, order: &Order) {
        let (attachments, fate) = match order {
            Order::Range(span) => {
                return self.until_none(|it| it.in_back_end.overlaps(*span)).await;
            }
            Order::Fence(hosts) => {
                (self.attached(|it| hosts.contains(&it.nexus.path())), Fate::Aborted)
            }
            Order::FenceOthers(host) => {
                // A unit attention stops only the first of the commands that are still queued,
                // and a host that fails over takes them all for ended.
                catch_up().await;
                (self.attached(|it| Some(it.nexus.login()) != *host), Fate::Aborted)
            }
            Order::Unmap(host, lun) => {
                (self.attached(|it| it.nexus.login() == *host && it.lun == *lun), Fate::Aborted)
            }
            Order::Finish(host) => (self.attached(|it| it.nexus.login() == *host), Fate::Run),
            Order::Abort(host, _) => {
                (self.attached(|it| it.nexus.login() == *host), Fate::Silenced)
            }
        };
        let now = self.next_serial();
        let affected = |entry: &Entry| {
            entry.serial < now
                && attachments.iter().any(|attachment| attachment.number == entry.owner)
                && !matches!(order, Order::Abort(_, tag) if *tag != entry.tag)
        };
        let desks = attachments.iter().filter_map(|it| Some((it, it.desk.upgrade()?)));
        self.condemn(fate, affected);
        if let Order::Unmap(..) = order {
            desks.clone().for_each(|(attachment, desk)| desk.detach(attachment));
        }
        if fate == Fate::Aborted {
            return self.until_none(|it| it.in_back_end != Span::NONE && affected(it)).await;
        }
        self.until_none(affected).await;
        for (_, desk) in desks {
            desk.link.settled().await;
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.mailbox.close();
        let _ = STATIONS.try_with(|all| all.borrow_mut().remove(&Arc::as_ptr(&self.unit)));
    }
}
