//! What all pollers must agree on about a logical unit, and what it means for one host.

use std::collections::{HashMap, HashSet, VecDeque};

use millrace_bdev::Geometry;

use crate::nexus::Login;
use crate::ports::Ports;
use crate::quiesce::{Holds, Mailbox};
use crate::reservations::Reservations;
use crate::task::Stop;
use crate::{Access, AccessState, Code, NexusId, Sense, SenseKey, Status};

/// Hosts past this many hear of a power loss at every login, rather than once.
const MAX_HOSTS_TOLD: usize = 4096;

bitflags::bitflags! {
    /// What a command needs before it may run.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Needs: u16 {
        /// The host has been told of every unit attention.
        const ATTENTION = 1;
        /// The host's port is in an active state.
        const ACTIVE_PORT = 1 << 1;
        /// The host's port is active or in standby.
        const AVAILABLE_PORT = 1 << 2;
        /// No other host has used RESERVE.
        const UNRESERVED = 1 << 3;
        /// The persistent reservation lets the host read.
        const READ_RIGHT = 1 << 4;
        const WRITE_RIGHT = 1 << 5;
        /// The host has not stopped the unit.
        const STARTED = 1 << 6;
        /// The medium may be changed.
        const WRITABLE = 1 << 7;
        /// The host is not mapped read-only, and so may change what other hosts can do.
        const CONTROL = 1 << 8;
    }
}

/// The mode parameters that a host can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modes {
    pub write_cache: bool,
    pub write_protect: bool,
    pub descriptor_sense: bool,
}

impl Modes {
    pub fn initial(geometry: &Geometry) -> Self {
        Self { write_cache: geometry.write_cache, write_protect: false, descriptor_sense: false }
    }
}

pub(crate) struct Host {
    pub id: NexusId,
    attentions: VecDeque<Code>,
    pub stopped: bool,
    /// By list identifier.
    pub copies: HashMap<u8, Option<CopyStatus>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CopyStatus {
    /// `None` while it runs.
    pub succeeded: Option<bool>,
    pub segments: usize,
    pub bytes: usize,
}

/// How often the store has reported an I/O error.
#[derive(Clone, Copy, Default)]
pub(crate) struct Failures {
    pub reads: u64,
    pub writes: u64,
}

impl Host {
    pub fn alert(&mut self, code: Code) {
        if code.asc() == Code::POWER_ON.asc() {
            // A reset outranks other news, and a loss of power outranks other resets.
            if self.attentions.front() != Some(&Code::POWER_ON) {
                self.attentions.retain(|known| known.asc() != code.asc());
                self.attentions.push_front(code);
            }
        } else if !self.attentions.contains(&code) {
            self.attentions.push_back(code);
        }
    }

    pub fn forget(&mut self, code: Code) {
        self.attentions.retain(|known| *known != code);
    }
}

pub(crate) struct State {
    pub geometry: Geometry,
    pub modes: Modes,
    pub hosts: HashMap<Login, Host>,
    pub reservations: Reservations,
    /// By RESERVE.
    pub reserved_by: Option<Login>,
    pub ports: Ports,
    pub failures: Failures,
    /// The journal could not be cleared, so the next start would undo any further write there.
    pub awaits_undo: bool,
    /// Present if the unit's machine lost power.
    told_of_power_loss: Option<HashSet<NexusId>>,
    pub holds: Holds,
    /// One for each poller that has used the unit.
    pub stations: Vec<Mailbox>,
}

/// One host's copy of what its commands need from [`State`], so that they take no lock.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub version: u64,
    pub blocks: u64,
    pub block_shift: u32,
    pub grants: Needs,
    pub modes: Modes,
    /// Some range is quiesced.
    pub held: bool,
}

impl State {
    pub fn new(geometry: Geometry, lost_power: bool) -> Self {
        Self {
            geometry,
            modes: Modes::initial(&geometry),
            hosts: HashMap::new(),
            reservations: Reservations::default(),
            reserved_by: None,
            ports: Ports::default(),
            failures: Failures::default(),
            awaits_undo: false,
            told_of_power_loss: lost_power.then(HashSet::new),
            holds: Holds::default(),
            stations: Vec::new(),
        }
    }

    /// Starts to keep unit attentions for a host, with `greeting` as the first.
    pub fn join(&mut self, login: Login, id: &NexusId, greeting: Code) {
        let untold = self.told_of_power_loss.as_ref().is_some_and(|told| !told.contains(id));
        let first = if untold { Code::POWER_ON } else { greeting };
        let host = Host {
            id: id.clone(),
            attentions: [first].into(),
            stopped: false,
            copies: HashMap::new(),
        };
        self.hosts.entry(login).or_insert(host);
    }

    pub fn leave(&mut self, login: Login) {
        self.hosts.remove(&login);
        self.reserved_by.take_if(|holder| *holder == login);
    }

    /// Gives a unit attention to every host but `except`.
    pub fn alert(&mut self, code: Code, except: Option<Login>) {
        let others = self.hosts.iter_mut().filter(|(login, _)| Some(**login) != except);
        others.for_each(|(_, host)| host.alert(code));
    }

    pub fn take_attention(&mut self, login: Login) -> Option<Sense> {
        let host = self.hosts.get_mut(&login)?;
        let code = host.attentions.pop_front()?;
        if let (Code::POWER_ON, Some(told)) = (code, &mut self.told_of_power_loss)
            && told.len() < MAX_HOSTS_TOLD
        {
            told.insert(host.id.clone());
        }
        Some(Sense::new(SenseKey::UNIT_ATTENTION, code))
    }

    pub fn reset(&mut self) {
        self.modes = Modes::initial(&self.geometry);
        self.reserved_by = None;
        self.hosts.values_mut().for_each(|host| host.copies.clear());
        self.alert(Code::LUN_RESET, None);
    }

    fn grants(&self, login: Login, access: Access) -> Needs {
        let Some(host) = self.hosts.get(&login) else { return Needs::empty() };
        let (path, port) = (host.id.path(), self.ports.state_of(host.id.port));
        let is_protected = self.geometry.read_only || self.modes.write_protect || self.awaits_undo;
        let granted = [
            (Needs::ATTENTION, host.attentions.is_empty()),
            (
                Needs::ACTIVE_PORT,
                matches!(port, AccessState::Optimized | AccessState::NonOptimized),
            ),
            (Needs::AVAILABLE_PORT, port != AccessState::Unavailable),
            (Needs::UNRESERVED, self.reserved_by.is_none_or(|holder| holder == login)),
            (Needs::READ_RIGHT, self.reservations.may_read(path)),
            (Needs::WRITE_RIGHT, self.reservations.may_write(path)),
            (Needs::STARTED, !host.stopped),
            (Needs::WRITABLE, access == Access::ReadWrite && !is_protected),
            (Needs::CONTROL, access == Access::ReadWrite),
        ];
        granted.into_iter().filter_map(|(need, is_met)| is_met.then_some(need)).collect()
    }

    /// Lets a command run, or says why it may not. That uses up a unit attention.
    pub fn admit(&mut self, login: Login, access: Access, needs: Needs) -> Result<(), Stop> {
        let grants = self.grants(login, access);
        let lacks = |some: Needs| (needs - grants).intersects(some);
        if !lacks(Needs::all()) {
            return Ok(());
        }
        if lacks(Needs::ATTENTION)
            && let Some(attention) = self.take_attention(login)
        {
            return Err(attention.into());
        }
        let (key, code) = if !self.hosts.contains_key(&login) {
            (SenseKey::ILLEGAL_REQUEST, Code::LUN_NOT_SUPPORTED)
        } else if lacks(Needs::ACTIVE_PORT | Needs::AVAILABLE_PORT) {
            let is_standby = grants.contains(Needs::AVAILABLE_PORT);
            (
                SenseKey::NOT_READY,
                if is_standby { Code::PORT_IN_STANDBY } else { Code::PORT_UNAVAILABLE },
            )
        } else if lacks(Needs::UNRESERVED | Needs::READ_RIGHT | Needs::WRITE_RIGHT) {
            return Err(Stop::Status(Status::RESERVATION_CONFLICT));
        } else if lacks(Needs::STARTED) {
            (SenseKey::NOT_READY, Code::START_REQUIRED)
        } else if self.modes.write_protect && access == Access::ReadWrite {
            (SenseKey::DATA_PROTECT, Code::SOFTWARE_WRITE_PROTECTED)
        } else {
            (SenseKey::DATA_PROTECT, Code::WRITE_PROTECTED)
        };
        Err(Sense::new(key, code).into())
    }

    pub fn view(&self, version: u64, login: Login, access: Access) -> View {
        View {
            version,
            blocks: self.geometry.blocks,
            block_shift: self.geometry.block_len.ilog2(),
            grants: self.grants(login, access),
            modes: self.modes,
            held: !self.holds.is_empty(),
        }
    }
}
