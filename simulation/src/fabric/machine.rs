//! Machines, the networks between them, and the mishaps that befall both.

use std::net::Ipv4Addr;
use std::time::Duration;

use millrace_transport::{Gid, LinkKind};

use super::profile::Profile;
use super::{Fabric, with};
use crate::chance::{self, Hazard, Pace};
use crate::kernel::{self, Topic};

/// The other machines are hosts.
pub const SERVER: usize = 0;

/// A machine's port on one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub machine: usize,
    pub network: usize,
}

impl Place {
    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, (16 * self.network + self.machine + 1) as u8)
    }

    pub fn gid(self, link: LinkKind) -> Gid {
        match link {
            LinkKind::InfiniBand => Gid::from(0xfe80 << 112 | u128::from(self.address().to_bits())),
            _ => self.address().to_ipv6_mapped(),
        }
    }

    pub fn device_name(self) -> String {
        format!("strict{}_{}", self.machine, self.network)
    }
}

/// Why a machine's process must end. Its owner winds it up, and calls [`boot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It goes on working until it has stopped.
    Restart,
    /// Nothing that it does from now on is seen, but its kernel tells its peers.
    Kill,
    PowerCut,
}

pub(super) struct Machine {
    is_mortal: bool,
    fate: Option<Fate>,
}

/// Adds a machine with a device on each network, and gives its number.
pub fn build(link: LinkKind, networks: usize, is_mortal: bool) -> usize {
    with(|fabric| {
        let machine = fabric.machines.len();
        fabric.machines.push(Machine { is_mortal, fate: None });
        for network in 0..networks {
            fabric.plug_in(Place { machine, network }, link, Profile::choose(link));
        }
        machine
    })
}

pub fn fate(machine: usize) -> Option<Fate> {
    with(|fabric| fabric.machines[machine].fate)
}

pub fn is_halted(machine: usize) -> bool {
    with(|fabric| fabric.is_halted(machine))
}

/// Its old process has gone, and a new one may start.
pub fn boot(machine: usize) {
    trace!("machine {machine} starts again");
    with(|fabric| fabric.machines[machine].fate = None);
    chance::stir();
}

impl Fabric {
    pub(super) fn is_halted(&self, machine: usize) -> bool {
        matches!(self.machines[machine].fate, Some(Fate::Kill | Fate::PowerCut))
    }

    pub(super) fn has_power(&self, machine: usize) -> bool {
        self.machines[machine].fate != Some(Fate::PowerCut)
    }

    pub(super) fn machine_of(&self, device: usize) -> usize {
        self.devices[device].place.machine
    }

    /// Whether packets pass in and out of `device`.
    pub(super) fn is_up(&self, device: usize) -> bool {
        let device = &self.devices[device];
        self.has_power(device.place.machine)
            && device.is_present
            && !device.cut.contains(&kernel::now())
    }

    fn cut(&mut self, device: usize, after: Duration, outage: Duration) {
        trace!("device {device} is cut off in {after:?}, for {outage:?}");
        self.devices[device].cut = kernel::now() + after..kernel::now() + after + outage;
    }

    /// `poller` may stop while messages pile up, and then wake to a link that has been cut.
    pub(super) fn tempt_freeze(&mut self, poller: usize, device: usize) {
        if chance::strikes(Hazard::Freeze) {
            let time = chance::outage() / 4 + Duration::from_millis(650);
            kernel::freeze(poller, time);
            if !chance::one_in(4) {
                self.cut(device, 4 * chance::delay(Pace::Wire), time);
            }
        }
    }

    /// Any step of `device` may be the one at which something breaks.
    pub(super) fn tempt_fate(&mut self, device: usize) {
        let machine = self.machine_of(device);
        if chance::strikes(Hazard::Cut) {
            let outage = chance::outage() + Duration::from_millis(chance::pick(&[0, 500]));
            self.cut(device, Duration::ZERO, outage);
        }
        if self.devices[device].is_present && chance::strikes(Hazard::Removal) {
            self.pull_out(device);
        }
        let fates = [
            (Hazard::Restart, Fate::Restart),
            (Hazard::Kill, Fate::Kill),
            (Hazard::PowerCut, Fate::PowerCut),
        ];
        for (hazard, fate) in fates {
            let Machine { is_mortal, fate: earlier } = self.machines[machine];
            if is_mortal && earlier.is_none() && chance::strikes(hazard) {
                trace!("machine {machine}: {fate:?}");
                self.machines[machine].fate = Some(fate);
                kernel::wake(Topic::Machine(machine));
                if fate != Fate::Restart {
                    self.end_connections(|fabric, device| fabric.machine_of(device) == machine);
                }
            }
        }
    }
}
