//! The SRP target.
//!
//! A [`Portal`] takes logins from one listener and hands each to a poller, where it becomes a
//! channel of a [`Target`]. Everything public here works from any thread or executor.

mod advertiser;
mod channel;
mod command;
mod counters;
mod login;
mod pace;
mod portal;
mod roster;
mod transfer;

use std::fmt;
use std::sync::Arc;

pub use advertiser::Advertiser;
pub use counters::Counters;
use millrace_meter::Meter;
use millrace_reactor::Pollers;
use millrace_scsi::{LogicalUnit, LunMap};
use millrace_transport::{Endpoint, LocalPort, Peer};
use pace::Pace;
use parking_lot::Mutex;
pub use portal::Portal;
use roster::Roster;
pub use roster::{MAX_CHANNELS, MAX_CHANNELS_PER_NEXUS};

use crate::protocol::PortId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetSettings {
    pub name: String,
    /// Both halves of the target port ID.
    pub guid: u64,
    /// The one value behind both the login check and the IOControllerProfile.
    pub max_it_iu_size: u32,
}

/// A host that has logged in, or wants to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Applicant {
    /// A name, not a proof.
    pub initiator_id: PortId,
    pub peer: Peer,
    pub endpoint: Endpoint,
    pub local_port: LocalPort,
    /// The relative target port, as given to [`Portal::offer`].
    pub port: u16,
}

impl fmt::Display for Applicant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} (initiator ID {})", self.peer, self.initiator_id)
    }
}

/// Decides who is let in. Called on pollers too, so it must not block.
pub trait Admission: Send + Sync {
    /// The host's LUNs, or the explanation for the log.
    fn admit(&self, applicant: &Applicant) -> Result<LunMap, String>;

    /// What counts and limits an admitted host's commands.
    fn meter(&self, _applicant: &Applicant) -> Arc<Meter> {
        Arc::default()
    }
}

/// One live channel.
#[derive(Clone, Debug)]
pub struct SessionInfo {
    pub applicant: Applicant,
    /// The index of its poller.
    pub poller: usize,
    pub it_iu_len: u32,
    pub commands_in_flight: usize,
    pub counters: Counters,
}

pub struct Target {
    settings: Mutex<TargetSettings>,
    admission: Arc<dyn Admission>,
    pollers: Pollers,
    roster: Mutex<Roster>,
    pace: Mutex<Pace>,
}

impl Target {
    pub fn new(
        settings: TargetSettings,
        admission: Arc<dyn Admission>,
        pollers: Pollers,
    ) -> Arc<Self> {
        let (settings, roster) = (Mutex::new(settings), Mutex::default());
        Arc::new(Self { settings, admission, pollers, roster, pace: Mutex::default() })
    }

    pub fn settings(&self) -> TargetSettings {
        self.settings.lock().clone()
    }

    /// Takes effect at each host's next login.
    pub fn set_max_it_iu_size(&self, size: u32) {
        self.settings.lock().max_it_iu_size = size;
    }

    fn port_id(&self) -> PortId {
        let guid = self.settings.lock().guid;
        PortId::new(guid, guid)
    }

    pub async fn sessions(&self) -> Vec<SessionInfo> {
        let members = self.roster.lock().members();
        let reports: Vec<_> = members.iter().map(|member| member.report()).collect();
        let mut sessions = Vec::new();
        for report in reports {
            sessions.extend(report.await);
        }
        sessions
    }

    /// The totals of all channels, past and present.
    pub async fn counters(&self) -> Counters {
        let (mut total, members) = {
            let roster = self.roster.lock();
            (roster.past, roster.members())
        };
        for member in members {
            total += member.report().await.map_or_else(|| member.last_counters(), |it| it.counters);
        }
        total
    }

    /// Asks [`Admission`] again about every host that is logged in. When this returns, those that
    /// it refuses are disconnected, and the others have their new LUNs.
    pub async fn readmit(&self) {
        let members = self.roster.lock().members();
        let mut dismissed = Vec::new();
        for member in &members {
            match self.admission.admit(&member.applicant) {
                Ok(luns) => {
                    // Read under the roster's lock, so that a login either is seen or sees the change.
                    let nexus = self.roster.lock().nexus_of(member);
                    if let Some(nexus) = nexus.filter(|nexus| nexus.luns() != luns) {
                        nexus.remap(luns).await;
                    }
                }
                Err(_) => dismissed.push(member.dismiss(channel::Dismissal::Revoked)),
            }
        }
        for gone in dismissed {
            gone.await;
        }
    }

    /// Drops the connections of every host that has `unit`, with all that is unread on them.
    pub async fn disconnect_users_of(&self, unit: &LogicalUnit) {
        let mut members = self.roster.lock().members();
        // One with no nexus is leaving, and may still have commands; or is about to get one.
        members.retain(|member| {
            let nexus = self.roster.lock().nexus_of(member);
            nexus.is_none_or(|nexus| nexus.luns().iter().any(|(_, own, _)| **own == *unit))
        });
        let dismiss = |member: &Arc<roster::Member>| member.dismiss(channel::Dismissal::Stale);
        for gone in members.iter().map(dismiss).collect::<Vec<_>>() {
            gone.await;
        }
    }

    /// Refuses new logins, lets the commands in flight end, and disconnects every host.
    pub async fn shutdown(&self) {
        let members = self.roster.lock().close();
        let stop = |member: &Arc<roster::Member>| member.dismiss(channel::Dismissal::Stopping);
        for gone in members.iter().map(stop).collect::<Vec<_>>() {
            gone.await;
        }
    }
}
