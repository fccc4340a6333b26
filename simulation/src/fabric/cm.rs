//! Connection management between machines: its messages, which are delayed, repeated and lost,
//! and the events that come of them.

use std::time::Duration;

use millrace_transport::LinkKind;
use rdma_sys::rdma_cm_event_type::{self, *};

use super::machine::Place;
use super::{Fabric, with};
use crate::chance::{self, Pace};
use crate::kernel;

const RESEND_PAUSE: Duration = Duration::from_millis(600);
const TRIES: u32 = 8;
/// Reasons in an InfiniBand CM reject.
const TIMED_OUT: i32 = 4;
const INVALID_SERVICE: i32 = 8;
const BY_CONSUMER: i32 = 28;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Idle,
    Listening,
    Connecting,
    Requested,
    Accepted,
    Established,
    Ended,
    Destroyed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Service {
    Port(u16),
    Native(u64),
}

#[derive(Default)]
pub(super) struct Id {
    /// The address of its `rdma_cm_id`.
    pub handle: usize,
    pub state: State,
    pub device: Option<usize>,
    /// What it listens for, or where it connects to.
    pub address: Option<(Place, Service)>,
    pub peer: Option<usize>,
    pub pair: Option<usize>,
    /// How many READs it lets its peer have in flight.
    pub reads_served: u8,
    pub unacknowledged: u32,
}

#[derive(Default)]
pub(super) struct Event {
    pub id: usize,
    pub listener: Option<usize>,
    pub kind: rdma_cm_event_type::Type,
    pub status: i32,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Debug)]
pub(super) enum Message {
    Request(Vec<u8>),
    Reply(Vec<u8>),
    Ready,
    Reject(i32, Vec<u8>),
    Disconnect,
}

impl Message {
    pub fn refusal(private_data: Vec<u8>) -> Self {
        Self::Reject(BY_CONSUMER, private_data)
    }
}

impl Fabric {
    fn device_of(&self, id: usize) -> usize {
        self.ids[id].device.expect("it is bound")
    }

    fn link_of(&self, id: usize) -> LinkKind {
        self.devices[self.device_of(id)].link
    }

    pub(super) fn awaits_establishment(&self, pair: usize) -> bool {
        let id = self.pairs[pair].id;
        self.ids[id].state == State::Accepted && self.link_of(id) != LinkKind::Iwarp
    }

    pub(super) fn emit(&mut self, event: Event) {
        if self.ids[event.id].state != State::Destroyed {
            trace!("id {} has event {} with status {}", event.id, event.kind, event.status);
            self.events.push_back(event);
            self.announce_events();
        }
    }

    pub(super) fn announce_events(&self) {
        let channel = self.event_channel.as_ref().expect("identifiers have a channel");
        kernel::set_readable(channel.number(), !self.events.is_empty());
    }

    /// Private data as it arrives: on InfiniBand and RoCE, filled up to its field.
    pub(super) fn pad(&self, id: usize, mut private_data: Vec<u8>, field_len: usize) -> Vec<u8> {
        if self.link_of(id) != LinkKind::Iwarp {
            require!(private_data.len() <= field_len, "private data is longer than its field");
            private_data.resize(field_len, 0);
        }
        private_data
    }

    pub(super) fn send(&mut self, from: usize, message: Message) {
        kernel::after(chance::delay(Pace::Handshake), move || {
            with(|fabric| fabric.carry(from, message, TRIES));
        });
    }

    fn carry(&mut self, from: usize, message: Message, tries: u32) {
        let (source, id) = (self.device_of(from), &self.ids[from]);
        let there = match id.peer {
            Some(peer) => Some(self.device_of(peer)),
            None => id.address.and_then(|(place, _)| self.device_at(place)),
        };
        self.tempt_fate(source);
        if let Some(there) = there.filter(|there| self.is_up(source) && self.is_up(*there)) {
            return self.arrive(from, there, message);
        }
        let awaited = match message {
            Message::Request(_) => Some(State::Connecting),
            Message::Reply(_) => Some(State::Accepted),
            _ => None,
        };
        if tries > 1 && self.devices[source].is_present {
            return kernel::after(RESEND_PAUSE, move || {
                with(|fabric| {
                    if awaited.is_none_or(|state| state == fabric.ids[from].state) {
                        fabric.carry(from, message, tries - 1);
                    }
                });
            });
        }
        if awaited == Some(self.ids[from].state) {
            self.end(from, RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT, Vec::new());
        }
    }

    fn end(&mut self, id: usize, kind: rdma_cm_event_type::Type, status: i32, data: Vec<u8>) {
        self.ids[id].state = State::Ended;
        // On InfiniBand the queue pair works on, until its owner hears of this.
        if let (Some(pair), LinkKind::Iwarp) = (self.ids[id].pair, self.link_of(id)) {
            self.break_pair(pair);
        }
        self.emit(Event { id, kind, status, private_data: data, listener: None });
    }

    fn rejected(&mut self, id: usize, reason: i32, private_data: Vec<u8>) {
        let status = if self.link_of(id) == LinkKind::Iwarp { -libc::ECONNREFUSED } else { reason };
        self.end(id, RDMA_CM_EVENT_REJECTED, status, self.pad(id, private_data, 148));
    }

    fn arrive(&mut self, from: usize, device: usize, message: Message) {
        if let Message::Request(private_data) = message {
            return self.request(from, device, private_data);
        }
        let Some(id) = self.ids[from].peer else { return };
        match (message, self.ids[id].state) {
            (Message::Reply(private_data), State::Connecting) => {
                (self.ids[id].state, self.ids[id].peer) = (State::Established, Some(from));
                let kind = RDMA_CM_EVENT_CONNECT_RESPONSE;
                self.emit(Event { id, kind, private_data, ..Event::default() });
            }
            (Message::Reply(_), _) if self.ids[from].state == State::Accepted => {
                self.rejected(from, TIMED_OUT, Vec::new());
            }
            (Message::Ready, State::Accepted) => self.establish(id),
            (_, State::Ended | State::Destroyed) | (Message::Ready | Message::Reply(_), _) => {}
            (Message::Reject(reason, private_data), _) => self.rejected(id, reason, private_data),
            (_, State::Connecting) => self.rejected(id, TIMED_OUT, Vec::new()),
            _ => self.end(id, RDMA_CM_EVENT_DISCONNECTED, 0, Vec::new()),
        }
    }

    pub(super) fn establish(&mut self, id: usize) {
        self.ids[id].state = State::Established;
        self.emit(Event { id, kind: RDMA_CM_EVENT_ESTABLISHED, ..Event::default() });
    }

    /// It may be from one who has given up since.
    fn request(&mut self, from: usize, device: usize, private_data: Vec<u8>) {
        let address = self.ids[from].address;
        let listens = |id: &Id| id.state == State::Listening && id.address == address;
        let listener = self.ids.iter().position(listens);
        if listener.is_none() || self.is_halted(self.machine_of(device)) {
            if self.ids[from].state == State::Connecting {
                self.rejected(from, INVALID_SERVICE, Vec::new());
            }
            return;
        }
        let id = self.new_id();
        trace!("id {id} is a request from id {from}");
        (self.ids[id].state, self.ids[id].peer) = (State::Requested, Some(from));
        self.ids[from].peer = Some(id);
        self.route(id, device, self.devices[self.device_of(from)].place, address);
        let kind = RDMA_CM_EVENT_CONNECT_REQUEST;
        self.emit(Event { id, listener, kind, private_data, status: 0 });
    }

    /// Tells its peer, if it has one that does not know, that it is over.
    pub(super) fn hang_up(&mut self, id: usize) {
        let farewell = match std::mem::replace(&mut self.ids[id].state, State::Ended) {
            State::Connecting if self.ids[id].peer.is_some() => Message::Reject(TIMED_OUT, vec![]),
            State::Requested | State::Accepted => Message::refusal(Vec::new()),
            State::Established => Message::Disconnect,
            _ => return,
        };
        if self.has_power(self.machine_of(self.device_of(id))) {
            self.send(id, farewell);
        }
    }

    /// Ends at once all that is on the chosen devices.
    pub(super) fn end_connections(&mut self, chosen: impl Fn(&Self, usize) -> bool) {
        for id in 0..self.ids.len() {
            let Id { state, device, pair, .. } = self.ids[id];
            if state != State::Destroyed && device.is_some_and(|device| chosen(self, device)) {
                self.hang_up(id);
                pair.inspect(|&pair| self.break_pair(pair));
                // Only so that what is left of a dead process winds up quickly.
                if state != State::Listening && self.devices[self.device_of(id)].is_present {
                    self.emit(Event { id, kind: RDMA_CM_EVENT_DISCONNECTED, ..Event::default() });
                }
            }
        }
    }

    pub(super) fn report_removal(&mut self, device: usize) {
        for id in 0..self.ids.len() {
            if self.ids[id].device == Some(device) {
                self.emit(Event { id, kind: RDMA_CM_EVENT_DEVICE_REMOVAL, ..Event::default() });
            }
        }
    }
}
