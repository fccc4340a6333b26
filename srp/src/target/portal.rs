//! One listener, and the first look at each login that comes to it.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use millrace_reactor::warn_limited;
use millrace_transport::{Endpoint, Incoming, Listener, Peer};
use parking_lot::Mutex;

use super::login::Login;
use super::{Applicant, Target};
use crate::protocol::{LoginForm, LoginReject, LoginRequest, PortId, RejectReason, negotiate};

pub struct Portal {
    listener: Listener,
    offers: Mutex<Vec<(Arc<Target>, u16)>>,
}

/// Logs who was refused and why, and tells the host.
pub(super) fn refuse(
    incoming: Incoming,
    tag: u64,
    who: impl Display,
    (reason, why): (RejectReason, String),
) {
    warn_limited!("refused a login from {who}: {why}");
    incoming.reject(&LoginReject { tag, reason }.encode());
}

impl Portal {
    pub fn new(listener: Listener) -> Arc<Self> {
        Arc::new(Self { listener, offers: Mutex::default() })
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.listener.endpoint()
    }

    /// Sets the targets that new logins can reach here, each with the relative target port that
    /// this listener is to it: from 1, and the same after a restart.
    pub fn offer(&self, targets: Vec<(Arc<Target>, u16)>) {
        *self.offers.lock() = targets;
    }

    pub fn targets(&self) -> Vec<Arc<Target>> {
        self.offers.lock().iter().map(|(target, _)| target.clone()).collect()
    }

    /// Takes logins until it is dropped, or the listener fails. Sessions outlive it.
    pub async fn serve(&self) -> io::Error {
        loop {
            match self.listener.next().await {
                Ok(incoming) => self.take(incoming).await,
                Err(error) => return error,
            }
        }
    }

    async fn take(&self, incoming: Incoming) {
        let peer = incoming.path.peer;
        let request = match LoginRequest::parse(LoginForm::for_peer(&peer), &incoming.private_data)
        {
            Ok(request) => request,
            Err(why) => {
                return refuse(
                    incoming,
                    0,
                    peer,
                    (RejectReason::CANNOT_ESTABLISH, why.to_string()),
                );
            }
        };
        let found = self.find(request.target, &peer);
        let applicant = Applicant {
            initiator_id: request.initiator,
            peer,
            endpoint: self.endpoint().clone(),
            local_port: incoming.path.port.clone(),
            port: found.as_ref().map_or(0, |(_, port)| *port),
        };
        let examine = |(target, _): (Arc<Target>, u16)| {
            let admitted = target.admission.admit(&applicant);
            admitted.map_err(|why| (RejectReason::CANNOT_ESTABLISH, why))?;
            let most = target.settings.lock().max_it_iu_size;
            let terms = negotiate(&request, most, &incoming.path.limits)?;
            let enrolment =
                target.roster.lock().enrol(applicant.clone(), request.multichannel == 1)?;
            Ok((target, terms, enrolment))
        };
        let (target, terms, enrolment) = match found.and_then(examine) {
            Ok(accepted) => accepted,
            Err(refusal) => return refuse(incoming, request.tag, applicant, refusal),
        };
        let placement = target.pollers.place(applicant.local_port.numa_node);
        let poller = (*placement).clone();
        let login = Login { target, placement, enrolment, terms, request };
        // If the pollers have stopped, dropping the login refuses it.
        let _ = poller.spawn(move || login.run(incoming)).await;
    }

    /// A socket's path names its target, so over shared memory a host need give no target ID.
    fn find(&self, id: PortId, peer: &Peer) -> Result<(Arc<Target>, u16), (RejectReason, String)> {
        let offers = self.offers.lock();
        let any =
            matches!(peer, Peer::Local { .. }) && id == PortId::default() && offers.len() == 1;
        offers.iter().find(|(target, _)| any || target.port_id() == id).cloned().ok_or_else(|| {
            let guid =
                |(target, _): &(Arc<Target>, u16)| format!("{:016x}", target.settings().guid);
            let guids = offers.iter().map(guid).collect::<Vec<_>>().join(" or ");
            let why =
                format!("it asks for target ID {id}, but id_ext and ioc_guid here are {guids}");
            (RejectReason::CANNOT_ASSOCIATE, why)
        })
    }
}
