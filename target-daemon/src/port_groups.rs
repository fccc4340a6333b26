//! Which target ports lead to each disk, and in which ALUA groups.

use std::collections::{BTreeMap, HashMap, HashSet};

use millrace_config::{Listen, Name, PortState, SrpConfig};
use millrace_scsi::{AccessState, PortGroup};

use crate::disks::Disks;

/// Each group of each bdev, by name and id.
#[derive(Default)]
pub struct PortGroups(HashMap<Name, BTreeMap<u16, PortGroup>>);

impl PortGroups {
    /// Adds the port on which `target` listens at `listen`.
    pub fn add(&mut self, target: &SrpConfig, listen: &Listen, port: u16) {
        let configured = target.port_group.iter().find(|group| group.listen.contains(listen));
        let empty = configured.map_or_else(PortGroup::default, |group| PortGroup {
            id: group.id.get(),
            ports: Vec::new(),
            preferred: group.preferred,
            state: match group.state {
                PortState::Optimized => AccessState::Optimized,
                PortState::NonOptimized => AccessState::NonOptimized,
                PortState::Standby => AccessState::Standby,
                PortState::Unavailable => AccessState::Unavailable,
            },
        });
        for bdev in target.all_luns().map(|lun| &lun.bdev).collect::<HashSet<_>>() {
            let groups = self.0.entry(bdev.clone()).or_default();
            groups.entry(empty.id).or_insert_with(|| empty.clone()).ports.push(port);
        }
    }

    pub fn commit(self, disks: &Disks) {
        for (name, groups) in self.0 {
            let Some(disk) = disks.get(&name) else { continue };
            disk.unit.set_ports(groups.into_values().collect());
        }
    }
}
