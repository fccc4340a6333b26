//! The functions of librdmacm.

use std::ffi::c_int;
use std::net::Ipv4Addr;

use millrace_transport::{Gid, LinkKind};
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;

use super::cm::{Event, Id, Message, Service, State};
use super::machine::{Place, SERVER};
use super::queue_pair::State as PairState;
use super::{Fabric, Handle, with};
use crate::chance::{self, Pace};
use crate::kernel::{self, Descriptor, Topic};
use crate::oracle::Conversation;

/// Enough of a socket address for IPv4 and InfiniBand.
type Sockaddr = [u8; 32];
type CmId = Handle<rdma_cm_id>;

fn bytes(start: *const std::ffi::c_void, len: u8) -> Vec<u8> {
    // SAFETY: private data is as long as it is said to be.
    unsafe { kernel::memory(start as u64, len.into()) }.to_vec()
}

/// A call that acts on a live identifier, after others have had a chance to get ahead.
fn call(id: &CmId, act: impl FnOnce(&mut Fabric, usize) -> Result<(), c_int>) -> c_int {
    let index = id.index;
    kernel::preempt();
    let outcome = with(|fabric| {
        require!(fabric.ids[index].state != State::Destroyed, "id {index} is used after its end");
        act(fabric, index)
    });
    outcome.map_or_else(kernel::fail_with, |()| 0)
}

impl Fabric {
    pub(super) fn new_id(&mut self) -> usize {
        let handle = CmId::new(self.ids.len());
        self.ids.push(Id { handle: handle.as_ptr() as usize, ..Id::default() });
        handle.index
    }

    fn public(&mut self, id: usize) -> &mut rdma_cm_id {
        // SAFETY: it is never freed, and the product is not running.
        unsafe { &mut *(self.ids[id].handle as *mut rdma_cm_id) }
    }

    /// Binds an identifier to `device`, on a path to `peer`.
    pub(super) fn route(
        &mut self,
        id: usize,
        device: usize,
        peer: Place,
        to: Option<(Place, Service)>,
    ) {
        (self.ids[id].device, self.ids[id].address) = (Some(device), to);
        let (context, own, link) =
            (self.devices[device].context, self.devices[device].place, self.devices[device].link);
        let public = self.public(id);
        (public.verbs, public.port_num) = (context as _, 1);
        if link != LinkKind::Iwarp {
            let record = Handle::<ibv_sa_path_rec>::new(id);
            (record.sgid.raw, record.dgid.raw) = (own.gid(link).octets(), peer.gid(link).octets());
            (public.route.path_rec, public.route.num_paths) = (record.as_ptr(), 1);
        }
        let is_native = matches!(to, Some((_, Service::Native(_))));
        public.route.addr.dst_addr_union.dst_sin = libc::sockaddr_in {
            sin_family: if is_native { libc::AF_IB } else { libc::AF_INET } as _,
            sin_port: 0,
            sin_addr: libc::in_addr { s_addr: peer.address().to_bits().to_be() },
            sin_zero: [0; 8],
        };
    }

    fn parse(&self, address: &Sockaddr) -> Result<(Place, Service), c_int> {
        let mut places = self.devices.iter().map(|device| device.place);
        let found = match c_int::from(u16::from_ne_bytes([address[0], address[1]])) {
            libc::AF_INET => {
                let ip = Ipv4Addr::new(address[4], address[5], address[6], address[7]);
                let service = Service::Port(u16::from_be_bytes([address[2], address[3]]));
                places.find(|place| place.address() == ip).zip(Some(service))
            }
            libc::AF_IB => {
                let gid = Gid::from(*address[8..].first_chunk::<16>().expect("it is long enough"));
                let id = u64::from_be_bytes(*address.last_chunk().expect("it is long enough"));
                places.find(|it| it.gid(LinkKind::InfiniBand) == gid).zip(Some(Service::Native(id)))
            }
            other => panic!("address family {other} is not simulated"),
        };
        found.ok_or(libc::EADDRNOTAVAIL)
    }

    /// The device at `place`, if a live process can have it.
    fn usable_device(&self, place: Place) -> Result<usize, c_int> {
        let device = self.device_at(place).filter(|_| !self.is_halted(place.machine));
        device.ok_or(libc::ENODEV).and_then(|device| self.grant(device).map(|()| device))
    }

    /// The queue pair of an identifier that is about to connect or accept.
    fn agree(&mut self, id: usize, from: State, terms: &rdma_conn_param) -> Result<usize, c_int> {
        let Some(index) = self.ids[id].pair else { violation!("id {id} has no queue pair") };
        let pair = &self.pairs[index];
        let most = self.devices[pair.device].profile.read_depth;
        let fits = terms.initiator_depth.max(terms.responder_resources) <= most;
        require!(fits, "a READ depth is more than the device allows");
        self.grant(pair.device)?;
        let is_halted = self.is_halted(self.machine_of(pair.device));
        if self.ids[id].state != from || pair.state != PairState::New || is_halted {
            return Err(libc::EINVAL);
        }
        self.pairs[index].read_depth = terms.initiator_depth.into();
        self.ids[id].reads_served = terms.responder_resources;
        Ok(index)
    }

    /// What the library does to an identifier's queue pair as it reads an event.
    fn follow(&mut self, event: &mut Event) {
        let has_pair = !self.public(event.id).qp.is_null();
        let Id { pair, peer, .. } = self.ids[event.id];
        let Some(pair) = pair.filter(|_| has_pair) else { return };
        let state = self.pairs[pair].state;
        require!(state != PairState::Destroyed, "librdmacm is left with a destroyed queue pair");
        match event.kind {
            RDMA_CM_EVENT_CONNECT_RESPONSE if state == PairState::New => {
                event.kind = RDMA_CM_EVENT_ESTABLISHED;
                let peer = peer.and_then(|peer| self.ids[peer].pair);
                trace!("pair {pair} is connected to {peer:?}");
                (self.pairs[pair].state, self.pairs[pair].peer) = (PairState::Ready, peer);
                self.send(event.id, Message::Ready);
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                event.kind = RDMA_CM_EVENT_CONNECT_ERROR;
                self.hang_up(event.id);
            }
            RDMA_CM_EVENT_REJECTED => self.break_pair(pair),
            _ => {}
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> &'static mut Handle<rdma_event_channel> {
    let (channel, descriptor) = (Handle::<rdma_event_channel>::new(0), Descriptor::new());
    channel.fd = descriptor.number();
    assert!(with(|it| it.event_channel.replace(descriptor)).is_none(), "only one is simulated");
    channel
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(_channel: usize, id: &mut usize, _context: usize, _: c_int) -> c_int {
    with(|fabric| {
        let index = fabric.new_id();
        *id = fabric.ids[index].handle;
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: &CmId) -> c_int {
    let index = id.index;
    call(id, |fabric, id| {
        let has_pair = fabric.ids[id].pair.is_some_and(|pair| fabric.pairs[pair].is_alive());
        require!(!has_pair, "id {id} is destroyed before its queue pair");
        let unread = fabric.events.iter().filter(|event| event.listener == Some(id));
        for id in unread.map(|event| event.id).chain([id]).collect::<Vec<_>>() {
            fabric.hang_up(id);
            fabric.ids[id].state = State::Destroyed;
            fabric.events.retain(|event| event.id != id);
        }
        fabric.announce_events();
        Ok(())
    });
    let is_acknowledged = || with(|it| it.ids[index].unacknowledged == 0).then_some(0);
    kernel::until(Topic::Acknowledgement, is_acknowledged)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(_: &CmId, _level: c_int, _name: c_int, _: usize, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_bind_addr(id: &CmId, address: &Sockaddr) -> c_int {
    call(id, |fabric, id| {
        let address = fabric.parse(address)?;
        if fabric.ids.iter().any(|it| it.state == State::Listening && it.address == Some(address)) {
            return Err(libc::EADDRINUSE);
        }
        fabric.route(id, fabric.usable_device(address.0)?, address.0, Some(address));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: &CmId, _backlog: c_int) -> c_int {
    call(id, |fabric, id| {
        let state = &mut fabric.ids[id].state;
        (*state == State::Idle).then(|| *state = State::Listening).ok_or(libc::EINVAL)
    })
}

/// With no source address, the caller is taken to be the first host.
#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_addr(
    id: &CmId,
    from: Option<&Sockaddr>,
    to: &Sockaddr,
    _: c_int,
) -> c_int {
    call(id, |fabric, id| {
        let to = fabric.parse(to)?;
        let from = match from {
            Some(from) => fabric.parse(from)?.0,
            None => Place { machine: SERVER + 1, ..to.0 },
        };
        fabric.route(id, fabric.usable_device(from)?, to.0, Some(to));
        resolve(id, RDMA_CM_EVENT_ADDR_RESOLVED);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: &CmId, _limit_ms: c_int) -> c_int {
    call(id, |_, id| {
        resolve(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
        Ok(())
    })
}

fn resolve(id: usize, kind: rdma_cm_event_type::Type) {
    let emit = move || with(|fabric| fabric.emit(Event { id, kind, ..Event::default() }));
    kernel::after(chance::delay(Pace::Thread), emit);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: &CmId, terms: &rdma_conn_param) -> c_int {
    call(id, |fabric, id| {
        fabric.agree(id, State::Idle, terms)?;
        let is_native = matches!(fabric.ids[id].address, Some((_, Service::Native(_))));
        let private_data = bytes(terms.private_data, terms.private_data_len);
        let private_data = fabric.pad(id, private_data, if is_native { 92 } else { 56 });
        fabric.ids[id].state = State::Connecting;
        fabric.send(id, Message::Request(private_data));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: &CmId, terms: &rdma_conn_param) -> c_int {
    call(id, |fabric, id| {
        let index = fabric.agree(id, State::Requested, terms)?;
        let peer = &fabric.ids[fabric.ids[id].peer.expect("it was requested")];
        let fits = terms.initiator_depth <= peer.reads_served;
        require!(fits, "a READ depth is more than the peer allows");
        let private_data = bytes(terms.private_data, terms.private_data_len);
        let pair = &mut fabric.pairs[index];
        (pair.state, pair.peer, pair.is_passive) = (PairState::Ready, peer.pair, true);
        pair.conversation = Conversation::after_login(&private_data);
        fabric.ids[id].state = State::Accepted;
        fabric.send(id, Message::Reply(fabric.pad(id, private_data, 196)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_reject(id: &CmId, private_data: *const std::ffi::c_void, len: u8) -> c_int {
    call(id, |fabric, id| {
        let state = &mut fabric.ids[id].state;
        (*state == State::Requested).then(|| *state = State::Ended).ok_or(libc::EINVAL)?;
        fabric.send(id, Message::refusal(bytes(private_data, len)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: &CmId, _event: c_int) -> c_int {
    call(id, |fabric, id| {
        (fabric.ids[id].state == State::Accepted).then(|| fabric.establish(id)).ok_or(libc::EISCONN)
    })
}

/// A connection that is not yet established hangs up only when its identifier is destroyed.
#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: &CmId) -> c_int {
    call(id, |fabric, id| {
        fabric.ids[id].pair.inspect(|&pair| fabric.break_pair(pair));
        (fabric.ids[id].state == State::Established).then(|| fabric.hang_up(id)).ok_or(libc::EINVAL)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(_channel: usize, out: &mut *mut rdma_cm_event) -> c_int {
    with(|fabric| {
        let Some(mut event) = fabric.events.pop_front() else {
            return kernel::fail_with(libc::EAGAIN);
        };
        fabric.announce_events();
        fabric.follow(&mut event);
        // A request counts against its listener.
        let owner = event.listener.unwrap_or(event.id);
        fabric.ids[owner].unacknowledged += 1;
        let public = Handle::<rdma_cm_event>::new(owner);
        (public.id, public.event) = (fabric.ids[event.id].handle as _, event.kind);
        public.listen_id = event.listener.map_or(0, |id| fabric.ids[id].handle) as _;
        public.status = event.status;
        public.param.conn.initiator_depth =
            fabric.ids[event.id].peer.map_or(0, |peer| fabric.ids[peer].reads_served);
        public.param.conn.private_data_len = event.private_data.len() as u8;
        public.param.conn.private_data = event.private_data.leak().as_ptr().cast();
        *out = public.as_ptr();
        0
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: &Handle<rdma_cm_event>) -> c_int {
    kernel::preempt();
    with(|fabric| fabric.ids[event.index].unacknowledged -= 1);
    kernel::wake(Topic::Acknowledgement);
    0
}
