//! A channel's life on its poller: the rest of the login, service, and leaving the nexus.

use std::sync::Arc;

use futures_lite::FutureExt;
use millrace_reactor::{Placement, info_limited, now, sleep, warn_limited};
use millrace_scsi::{Nexus, NexusId};
use millrace_transport::{Connection, Incoming, SMALL_MESSAGE_LEN};

use super::channel::Channel;
use super::portal::refuse;
use super::roster::{Enrolment, Order};
use super::{Counters, Target};
use crate::protocol::{LoginRequest, LoginResponse, RejectReason, Terms};

pub(super) struct Login {
    pub target: Arc<Target>,
    pub placement: Placement,
    pub enrolment: Enrolment,
    pub terms: Terms,
    pub request: LoginRequest,
}

impl Login {
    pub async fn run(self, incoming: Incoming) {
        let member = &self.enrolment.seat.member;
        let counters = match self.prepare(&incoming).await {
            Ok((nexus, connection)) => self.serve(incoming, nexus, connection).await,
            Err(refusal) => {
                refuse(incoming, self.request.tag, &member.applicant, refusal);
                Counters::default()
            }
        };
        let lost = self.target.roster.lock().dissociate(member);
        if let Some(nexus) = lost {
            nexus.lose().or(self.ignore_orders()).await;
        }
        self.target.roster.lock().remove(member, counters);
    }

    async fn prepare(
        &self,
        incoming: &Incoming,
    ) -> Result<(Arc<Nexus>, Connection), (RejectReason, String)> {
        let Enrolment { seat, predecessors, .. } = &self.enrolment;
        let fenced = async {
            if self.request.multichannel == 0 {
                let delay = self.target.pace.lock().delay(self.request.initiator, now());
                sleep(delay).await;
            }
            // No write of the old session may land after one of the new.
            for predecessor in predecessors {
                predecessor.gone().await;
            }
            Ok(())
        };
        let dismissed = async {
            loop {
                if let Ok(Order::Leave(why)) = seat.orders.recv().await {
                    return Err(why.to_string());
                }
            }
        };
        fenced.or(dismissed).await.map_err(|why| (RejectReason::NO_RESOURCES, why))?;
        let applicant = &seat.member.applicant;
        let (initiator, target) = (applicant.initiator_id.0, self.target.port_id().0);
        let id = NexusId { initiator, target, port: applicant.port };
        // Asked again, since the rules may have changed while this login waited.
        let make = || self.target.admission.admit(applicant).map(|luns| Nexus::new(id, luns));
        let nexus = self.target.roster.lock().associate(&seat.member, make);
        let nexus = nexus.map_err(|why| (RejectReason::CANNOT_ESTABLISH, why))?;
        let connection = incoming.prepare(self.terms.shape()).await;
        Ok((nexus, connection.map_err(|error| (RejectReason::NO_RESOURCES, error.to_string()))?))
    }

    async fn serve(
        &self,
        incoming: Incoming,
        nexus: Arc<Nexus>,
        connection: Connection,
    ) -> Counters {
        let Enrolment { seat, predecessors, has_siblings } = &self.enrolment;
        let response = LoginResponse {
            tag: self.request.tag,
            credits: self.terms.credits,
            max_it_iu_len: self.terms.it_iu_len,
            max_ti_iu_len: SMALL_MESSAGE_LEN.try_into().expect("it is small"),
            multichannel: match (has_siblings, self.request.multichannel) {
                (true, 1) => 2,
                _ => (!predecessors.is_empty()).into(),
            },
            immediate: self.terms.immediate_offset.is_some(),
            can_revoke: true,
        };
        let (name, who) = (self.target.settings().name, &seat.member.applicant);
        if let Err(error) = incoming.accept(&connection, &response.encode()).await {
            warn_limited!("{name}: cannot accept the login from {who}: {error}");
            return Counters::default();
        }
        let poller = self.placement.index();
        info_limited!("{name}: {who} logged in at {}, on poller {poller}", who.endpoint);
        let gauge = self.target.admission.meter(who).open();
        let channel = Channel::new(connection.clone(), nexus, self.terms, gauge);
        let counters = channel.serve(seat, poller).await;
        let why = connection.closing().await;
        info_limited!("{name}: {who} logged out: {why}");
        counters
    }

    /// Lets those who ask for a report go on.
    async fn ignore_orders(&self) {
        loop {
            drop(self.enrolment.seat.orders.recv().await);
        }
    }
}
