//! What all pollers must agree on about a logical unit, and what it means for one host.

use std::collections::{HashMap, HashSet, VecDeque};

use millrace_bdev::Geometry;

use crate::nexus::Login;
use crate::quiesce::{Holds, Mailbox};
use crate::task::Stop;
use crate::{Access, Code, NexusId, Sense, SenseKey};

/// Hosts past this many hear of a power loss at every login, rather than once.
const MAX_HOSTS_TOLD: usize = 4096;

bitflags::bitflags! {
    /// What a command needs before it may run.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Needs: u8 {
        /// The host has been told of every unit attention.
        const ATTENTION = 1;
        /// The medium may be changed.
        const WRITABLE = 1 << 1;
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
            told_of_power_loss: lost_power.then(HashSet::new),
            holds: Holds::default(),
            stations: Vec::new(),
        }
    }

    /// Starts to keep unit attentions for a host, with `greeting` as the first.
    pub fn join(&mut self, login: Login, id: &NexusId, greeting: Code) {
        let untold = self.told_of_power_loss.as_ref().is_some_and(|told| !told.contains(id));
        let first = if untold { Code::POWER_ON } else { greeting };
        self.hosts.entry(login).or_insert(Host { id: id.clone(), attentions: [first].into() });
    }

    pub fn leave(&mut self, login: Login) {
        self.hosts.remove(&login);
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
        self.alert(Code::LUN_RESET, None);
    }

    fn grants(&self, login: Login, access: Access) -> Needs {
        let Some(host) = self.hosts.get(&login) else { return Needs::empty() };
        let writable = access == Access::ReadWrite && !self.geometry.read_only;
        let mut grants = Needs::empty();
        grants.set(Needs::ATTENTION, host.attentions.is_empty());
        grants.set(Needs::WRITABLE, writable && !self.modes.write_protect);
        grants
    }

    /// Lets a command run, or says why it may not. That uses up a unit attention.
    pub fn admit(&mut self, login: Login, access: Access, needs: Needs) -> Result<(), Stop> {
        let lacking = needs - self.grants(login, access);
        let sense = if lacking.is_empty() {
            return Ok(());
        } else if lacking.contains(Needs::ATTENTION) {
            self.take_attention(login).unwrap_or(Sense::illegal(Code::LUN_NOT_SUPPORTED))
        } else if self.modes.write_protect {
            Sense::new(SenseKey::DATA_PROTECT, Code::SOFTWARE_WRITE_PROTECTED)
        } else {
            Sense::new(SenseKey::DATA_PROTECT, Code::WRITE_PROTECTED)
        };
        Err(sense.into())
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
