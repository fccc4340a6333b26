//! A target's channels on all pollers, grouped into nexuses.

use std::sync::{Arc, OnceLock};

use async_channel::{Receiver, Sender};
use futures_channel::oneshot;
use millrace_scsi::Nexus;

use super::channel::Dismissal;
use super::{Applicant, Counters, SessionInfo};
use crate::protocol::RejectReason;

/// Of one target. Pinned memory usually runs out first.
pub const MAX_CHANNELS: usize = 4096;
/// Linux opens one for each of its completion vectors at most.
pub const MAX_CHANNELS_PER_NEXUS: usize = 128;

pub(super) enum Order {
    Leave(Dismissal),
    Report(oneshot::Sender<SessionInfo>),
}

/// A channel, from its login until all its disk and RDMA operations have ended.
pub(super) struct Member {
    pub applicant: Applicant,
    orders: Sender<Order>,
    /// Nothing is sent: it closes when the channel is gone.
    gone: Receiver<()>,
    last_counters: OnceLock<Counters>,
}

/// The channel's own end of its [`Member`].
pub(super) struct Seat {
    pub member: Arc<Member>,
    pub orders: Receiver<Order>,
    _present: Sender<()>,
}

impl Member {
    pub fn dismiss(&self, why: Dismissal) -> impl Future<Output = ()> + use<> {
        drop(self.orders.try_send(Order::Leave(why)));
        self.gone()
    }

    pub fn gone(&self) -> impl Future<Output = ()> + use<> {
        let gone = self.gone.clone();
        async move { _ = gone.recv().await }
    }

    /// `None` unless it is logged in.
    pub fn report(&self) -> impl Future<Output = Option<SessionInfo>> + use<> {
        let (sender, report) = oneshot::channel();
        drop(self.orders.try_send(Order::Report(sender)));
        async { report.await.ok() }
    }

    pub fn last_counters(&self) -> Counters {
        self.last_counters.get().copied().unwrap_or_default()
    }
}

impl Drop for Seat {
    /// Orders that nobody will read would keep their askers waiting.
    fn drop(&mut self) {
        self.orders.close();
        while self.orders.try_recv().is_ok() {}
    }
}

struct Entry {
    member: Arc<Member>,
    nexus: Option<Arc<Nexus>>,
    /// It is on its way out, and no login may join it.
    leaving: bool,
}

#[derive(Default)]
pub(super) struct Roster {
    entries: Vec<Entry>,
    closed: bool,
    /// The totals of the channels that are gone.
    pub past: Counters,
}

/// A nexus is an initiator ID and a local port.
fn same_nexus(one: &Applicant, other: &Applicant) -> bool {
    (one.initiator_id, one.port, &one.local_port)
        == (other.initiator_id, other.port, &other.local_port)
}

pub(super) struct Enrolment {
    pub seat: Seat,
    /// Those that must be gone before this login is accepted.
    pub predecessors: Vec<Arc<Member>>,
    pub has_siblings: bool,
}

impl Roster {
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.entries.iter().map(|entry| entry.member.clone()).collect()
    }

    pub fn close(&mut self) -> Vec<Arc<Member>> {
        self.closed = true;
        self.members()
    }

    fn kin<'a>(&'a mut self, of: &'a Applicant) -> impl Iterator<Item = &'a mut Entry> {
        self.entries.iter_mut().filter(move |entry| same_nexus(&entry.member.applicant, of))
    }

    fn position(&self, member: &Arc<Member>) -> Option<usize> {
        self.entries.iter().position(|entry| Arc::ptr_eq(&entry.member, member))
    }

    /// Unless it `joins` them, the nexus's other channels are told to leave.
    pub fn enrol(
        &mut self,
        applicant: Applicant,
        joins: bool,
    ) -> Result<Enrolment, (RejectReason, String)> {
        let staying = self.kin(&applicant).filter(|entry| !entry.leaving);
        let peers: Vec<_> = staying.map(|entry| entry.member.applicant.peer).collect();
        if self.closed {
            return Err((RejectReason::NO_RESOURCES, "the target is stopping".into()));
        } else if self.entries.len() >= MAX_CHANNELS && (joins || peers.is_empty()) {
            let why = format!("the target already has {MAX_CHANNELS} channels");
            return Err((RejectReason::NO_RESOURCES, why));
        } else if joins && peers.len() >= MAX_CHANNELS_PER_NEXUS {
            let why = format!("it already has {MAX_CHANNELS_PER_NEXUS} channels");
            return Err((RejectReason::CHANNEL_LIMIT, why));
        } else if let Some(owner) = peers.iter().find(|peer| joins && **peer != applicant.peer) {
            // It would get the LUNs that were granted to the other.
            let why = format!("its initiator ID is logged in from {owner}");
            return Err((RejectReason::CANNOT_ASSOCIATE, why));
        }
        let mut predecessors = Vec::new();
        for entry in self.kin(&applicant).filter(|entry| entry.leaving || !joins) {
            if !std::mem::replace(&mut entry.leaving, true) {
                drop(entry.member.dismiss(Dismissal::Replaced));
            }
            predecessors.push(entry.member.clone());
        }
        let ((orders, inbox), (_present, gone)) =
            (async_channel::unbounded(), async_channel::bounded(1));
        let member = Arc::new(Member { applicant, orders, gone, last_counters: OnceLock::new() });
        self.entries.push(Entry { member: member.clone(), nexus: None, leaving: false });
        let seat = Seat { member, orders: inbox, _present };
        Ok(Enrolment { seat, predecessors, has_siblings: !peers.is_empty() })
    }

    pub fn nexus_of(&self, member: &Arc<Member>) -> Option<Arc<Nexus>> {
        self.entries[self.position(member)?].nexus.clone()
    }

    /// Gives `member` the nexus of its siblings, or else a new one.
    pub fn associate(
        &mut self,
        member: &Arc<Member>,
        make: impl FnOnce() -> Result<Arc<Nexus>, String>,
    ) -> Result<Arc<Nexus>, String> {
        let at = self.position(member).filter(|&at| !self.entries[at].leaving);
        let at = at.ok_or("a newer login has replaced it")?;
        let shared = self.kin(&member.applicant).find_map(|entry| entry.nexus.clone());
        let nexus = shared.map_or_else(make, Ok)?;
        self.entries[at].nexus = Some(nexus.clone());
        Ok(nexus)
    }

    /// Gives the nexus if `member` was its last channel.
    pub fn dissociate(&mut self, member: &Arc<Member>) -> Option<Arc<Nexus>> {
        let at = self.position(member)?;
        self.entries[at].leaving = true;
        let nexus = self.entries[at].nexus.take()?;
        let holds = |entry: &Entry| entry.nexus.as_ref().is_some_and(|it| Arc::ptr_eq(it, &nexus));
        (!self.entries.iter().any(holds)).then_some(nexus)
    }

    pub fn remove(&mut self, member: &Arc<Member>, counters: Counters) {
        member.last_counters.get_or_init(|| counters);
        self.past += counters;
        self.position(member).map(|at| self.entries.remove(at));
    }
}
