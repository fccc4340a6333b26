//! Logging in: finding the controller, and fitting the IU length to it.

use std::rc::Rc;
use std::time::Duration;

use millrace_reactor::{timeout, unblock};
use millrace_scsi::Lun;
use millrace_srp::protocol::device_management::CLASS;
use millrace_srp::protocol::{
    IMMEDIATE_OFFSET, LoginForm, LoginReject, LoginRequest, LoginResponse, MIN_IT_IU_LEN, PortId,
    RejectReason,
};
use millrace_transport::mad::Client;
use millrace_transport::{Destination, DialError, LinkKind, Path, Redundancy, Route};

use super::error::PathError;
use super::extension::Extension;
use super::session::{Session, shape};
use super::supervisor::PATIENT_LIMIT;
use crate::discovery::{self, Discovered};
use crate::{LunUrl, Place};

/// A command with 8 KiB of immediate data. Larger writes are better fetched by RDMA READ.
const WANTED_IT_IU_LEN: u32 = IMMEDIATE_OFFSET as u32 + 8192;
const SMALLEST_BLOCK_LEN: u32 = 512;

/// All that a poller needs to join a login with a channel of its own.
#[derive(Clone, Debug)]
pub(super) struct Ticket {
    pub destination: Destination,
    pub request: LoginRequest,
    pub lun: Lun,
    pub command_timeout: Duration,
    redundancy: Redundancy,
}

impl Ticket {
    pub async fn join(&self, limit: Duration) -> Result<Rc<Session>, PathError> {
        let route = Route::resolve_as(self.redundancy, &self.destination).await?;
        self.log_in(route, LoginRequest { multichannel: 1, ..self.request }, limit).await
    }

    async fn log_in(
        &self,
        route: Route,
        request: LoginRequest,
        limit: Duration,
    ) -> Result<Rc<Session>, PathError> {
        let login = request.encode(LoginForm::for_peer(&route.path.peer));
        let shape = shape(&route.path.limits);
        let answer = timeout(limit, route.connect(shape, &login)).await;
        let senseless = || PathError::Senseless("the login; is it an SRP target?");
        match answer.ok_or(DialError::Unreachable)? {
            Ok((connection, reply)) => {
                // A command needs one credit, and another is kept for aborting it.
                let usable =
                    |it: &LoginResponse| it.credits >= 2 && it.max_it_iu_len >= MIN_IT_IU_LEN;
                let response =
                    LoginResponse::parse(&reply).ok().filter(usable).ok_or_else(senseless)?;
                Ok(Session::start(connection, &request, &response, self))
            }
            Err(DialError::Rejected(reply)) => {
                let reason = LoginReject::parse(&reply).map_err(|_| senseless())?.reason;
                Err(PathError::Refused { id: request.initiator, reason })
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// The next IU length to try after `refused`: half as much immediate data, and at last none.
fn step_down(refused: u32) -> Option<u32> {
    let with_data = (0..5).map(|halvings| u32::from(IMMEDIATE_OFFSET) + (8192 >> halvings));
    with_data.chain([MIN_IT_IU_LEN]).find(|len| *len < refused)
}

/// Makes the first, replacing login of each of a path's lives.
pub(super) struct Dialer {
    url: LunUrl,
    extension: Option<Extension>,
    command_timeout: Duration,
    redundancy: Redundancy,
}

impl Dialer {
    pub fn new(
        url: LunUrl,
        extension: Option<Extension>,
        command_timeout: Duration,
        redundancy: Redundancy,
    ) -> Self {
        Self { url, extension, command_timeout, redundancy }
    }

    /// `limit` bounds the wait for each answer to a login, if the target shows no sign of life.
    pub async fn dial(&mut self, limit: Duration) -> Result<(Rc<Session>, Ticket), PathError> {
        let place = self.url.place.clone();
        let located = unblock(move || discovery::locate(&place)).await;
        let mut destination = located.map_err(DialError::from)?;
        let mut ceiling = u32::MAX;
        loop {
            let route = Route::resolve_as(self.redundancy, &destination).await?;
            // Asked at every try, since a target that is just starting may not have answered.
            let controller = self.controller(&route.path, &destination).await?;
            if let Some(found) = controller.as_ref().filter(|it| it.destination != destination) {
                destination = found.destination.clone();
                continue;
            }
            let advertised = controller.as_ref().map(|it| it.profile.max_it_iu_size);
            let fabric = route.path.limits.max_message_len.try_into().ok();
            let bounds = [advertised, self.url.max_it_iu_size, fabric, Some(ceiling)];
            let it_iu_len = bounds.into_iter().flatten().fold(WANTED_IT_IU_LEN, u32::min);
            let request =
                self.request(&route.path, controller.as_ref(), it_iu_len.max(MIN_IT_IU_LEN));
            let (lun, command_timeout) = (Lun::new(self.url.lun), self.command_timeout);
            let (destination, redundancy) = (destination.clone(), self.redundancy);
            let ticket = Ticket { destination, request, lun, command_timeout, redundancy };
            // A target that is there and slow is busy, and logins that are given up would keep it so.
            let is_there = controller.is_some() || route.path.port.link == LinkKind::SharedMemory;
            let limit = if is_there { PATIENT_LIMIT } else { limit };
            match (ticket.log_in(route, request, limit).await, step_down(request.it_iu_len)) {
                (
                    Err(PathError::Refused { reason: RejectReason::IU_TOO_LARGE, .. }),
                    Some(lower),
                ) => {
                    ceiling = lower;
                }
                (session, _) => {
                    let session = session?;
                    // From now on, only this controller will do.
                    if let Some(found) = controller {
                        self.url.guid = Some(found.profile.guid);
                        self.url.id_ext = Some(found.service.id_ext);
                    }
                    return Ok((session, ticket));
                }
            }
        }
    }

    fn request(
        &self,
        path: &Path,
        controller: Option<&Discovered>,
        it_iu_len: u32,
    ) -> LoginRequest {
        let own = |extension: &Extension| PortId::new(extension.value, path.port.guid);
        let initiator = self.url.initiator_id.or(self.extension.as_ref().map(own));
        let guid = self.url.guid.or(controller.map(|it| it.profile.guid)).unwrap_or(0);
        let id_ext = self.url.id_ext.or(controller.map(|it| it.service.id_ext)).unwrap_or(guid);
        let holds_a_block = it_iu_len >= u32::from(IMMEDIATE_OFFSET) + SMALLEST_BLOCK_LEN;
        LoginRequest {
            immediate_offset: holds_a_block.then_some(IMMEDIATE_OFFSET),
            ..LoginRequest::new(initiator.unwrap_or_default(), PortId::new(id_ext, guid), it_iu_len)
        }
    }

    /// The controller that the URL means, if MADs tell of it. That is an error only if the URL
    /// has no GUID.
    async fn controller(
        &self,
        path: &Path,
        asked: &Destination,
    ) -> Result<Option<Discovered>, PathError> {
        if path.port.link == LinkKind::SharedMemory {
            return Ok(None);
        }
        let (path, there) = (path.clone(), asked.clone());
        let found = unblock(move || discovery::ask(&Client::along(&path, CLASS)?, &there)).await;
        let mut found = match (found, self.url.guid) {
            (Ok(found), _) => found,
            (Err(_), Some(_)) => return Ok(None),
            (Err(error), None) => return Err(PathError::NoGuid(error.to_string())),
        };
        let service_is_open = matches!(self.url.place, Place::InfiniBand { service_id: None, .. });
        found.retain(|it| {
            (service_is_open || it.destination == *asked)
                && self.url.guid.is_none_or(|guid| guid == it.profile.guid)
                && self.url.id_ext.is_none_or(|id_ext| id_ext == it.service.id_ext)
        });
        found.dedup_by_key(|it| it.profile.guid);
        match (found.len(), self.url.guid) {
            (0, None) => Err(PathError::NoGuid("no controller is listed for that port".into())),
            (2.., None) => {
                let name =
                    |it: &Discovered| format!("{:016x} ({:?})", it.profile.guid, it.profile.name);
                Err(PathError::Ambiguous(found.iter().map(name).collect::<Vec<_>>().join(", ")))
            }
            _ => Ok(found.into_iter().next()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stepping_down_keeps_whole_blocks_and_ends() {
        let steps: Vec<_> = std::iter::successors(Some(8260), |len| step_down(*len)).collect();
        assert_eq!(steps, [8260, 4164, 2116, 1092, 580, 64]);
        assert_eq!(step_down(4148), Some(2116));
    }
}
