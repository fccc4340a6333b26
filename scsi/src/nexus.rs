//! One host's login: who it is, and which units it may reach.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::quiesce::Order;
use crate::reservations::Path;
use crate::{Access, Code, LogicalUnit, LunMap};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NexusId {
    pub initiator: [u8; 16],
    pub target: [u8; 16],
    /// The relative target port, from 1.
    pub port: u16,
}

impl NexusId {
    pub(crate) fn path(&self) -> Path {
        Path { initiator: self.initiator, port: self.port }
    }
}

/// Tells a login from an earlier one with the same [`NexusId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Login(u64);

/// Shared by the channels of one login, on any pollers.
pub struct Nexus {
    id: NexusId,
    login: Login,
    mapping: Mutex<Mapping>,
}

#[derive(Default)]
struct Mapping {
    luns: LunMap,
    /// Units that were unmapped, where the host may yet have a command to abort.
    former: Vec<(u16, Weak<LogicalUnit>)>,
    lost: bool,
}

impl Nexus {
    pub fn new(id: NexusId, luns: LunMap) -> Arc<Self> {
        static LOGINS: AtomicU64 = AtomicU64::new(0);
        let login = Login(LOGINS.fetch_add(1, Relaxed));
        for (_, unit, _) in luns.iter() {
            unit.change(|state| state.join(login, &id, Code::NEXUS_LOSS));
        }
        Arc::new(Self { id, login, mapping: Mutex::new(Mapping { luns, ..Mapping::default() }) })
    }

    pub fn id(&self) -> &NexusId {
        &self.id
    }

    pub fn luns(&self) -> LunMap {
        self.mapping.lock().luns.clone()
    }

    /// Changes the host's LUNs and tells it so. Once this returns, no command reaches a disk
    /// under the old map; those that were cut short end with TASK ABORTED.
    pub async fn remap(&self, luns: LunMap) {
        for drained in self.replace(luns, false) {
            drained.await;
        }
    }

    /// I_T nexus loss, once the login's last channel has closed.
    pub async fn lose(&self) {
        for drained in self.replace(LunMap::new(), true) {
            drained.await;
        }
    }

    fn replace(&self, new: LunMap, lost: bool) -> Vec<impl Future<Output = ()> + Send + use<>> {
        let mut mapping = self.mapping.lock();
        if std::mem::replace(&mut mapping.lost, lost) {
            mapping.lost = true;
            return Vec::new();
        }
        let old = std::mem::replace(&mut mapping.luns, new.clone());
        let inventory = |map: &LunMap| -> Vec<_> {
            map.iter().map(|(lun, unit, _)| (lun, Arc::as_ptr(unit))).collect()
        };
        let inventory_changed = inventory(&old) != inventory(&new);
        for (lun, unit, access) in new.iter() {
            let access_changed = old.get(lun).is_some_and(|was| was.0 == unit && was.1 != access);
            if inventory_changed || access_changed {
                unit.change(|state| {
                    state.join(self.login, &self.id, Code::POWER_ON_OR_RESET);
                    let host = state.hosts.get_mut(&self.login).expect("it has just joined");
                    inventory_changed.then(|| host.alert(Code::REPORTED_LUNS_CHANGED));
                    access_changed.then(|| host.alert(Code::MODE_PARAMETERS_CHANGED));
                });
            }
        }
        let kept: HashSet<_> = new.iter().map(|(_, unit, _)| Arc::as_ptr(unit)).collect();
        let mut drains = Vec::new();
        mapping.former.retain(|(lun, unit)| {
            unit.upgrade().is_some_and(|unit| new.get(*lun).is_none_or(|now| *now.0 != unit))
        });
        for (lun, unit, access) in old.iter() {
            if new.get(lun) != Some((unit, access)) {
                if !kept.contains(&Arc::as_ptr(unit)) {
                    unit.change(|state| state.leave(self.login));
                }
                mapping.former.push((lun, Arc::downgrade(unit)));
                drains.push(unit.drain(&Order::Unmap(self.login, lun)));
            }
        }
        drains
    }

    #[inline]
    pub(crate) fn login(&self) -> Login {
        self.login
    }

    pub(crate) fn path(&self) -> Path {
        self.id.path()
    }

    /// The map cannot change during `act`, so a later change finds whatever `act` sets up.
    pub(crate) fn with_unit<T>(
        &self,
        lun: u16,
        act: impl FnOnce(&Arc<LogicalUnit>, Access) -> T,
    ) -> Option<T> {
        self.mapping.lock().luns.get(lun).map(|(unit, access)| act(unit, access))
    }

    pub(crate) fn former_units(&self, lun: u16) -> Vec<Arc<LogicalUnit>> {
        let former = &self.mapping.lock().former;
        former.iter().filter(|(was, _)| *was == lun).filter_map(|(_, it)| it.upgrade()).collect()
    }
}

impl Drop for Nexus {
    fn drop(&mut self) {
        for (_, unit, _) in self.mapping.get_mut().luns.iter() {
            unit.change(|state| state.leave(self.login));
        }
    }
}
