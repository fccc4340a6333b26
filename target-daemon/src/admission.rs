//! Who may log in to a target, and what each gets.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use millrace_config::{InitiatorId, Name, SrpConfig};
use millrace_meter::Meter;
use millrace_scsi::{Access, LogicalUnit, LunMap};
use millrace_srp::target::{Admission, Applicant};
use millrace_transport::Peer;
use parking_lot::Mutex;

use crate::disks::Disks;
use crate::meters::{Caller, Meters};
use crate::portals::endpoint;

/// A target's table, with the names of the bdevs that are served resolved.
pub struct Rules {
    pub config: SrpConfig,
    units: HashMap<Name, Arc<LogicalUnit>>,
}

impl Rules {
    pub fn new(config: &SrpConfig, disks: &Disks) -> Arc<Self> {
        let unit = |name: &Name| Some((name.clone(), disks.get(name)?.unit.clone()));
        let units = config.all_luns().filter_map(|lun| unit(&lun.bdev)).collect();
        Arc::new(Self { config: config.clone(), units })
    }

    /// The error is for the log, and gives the line that would admit the host.
    pub fn luns_for(&self, applicant: &Applicant) -> Result<LunMap, String> {
        let target = &self.config.name;
        if !self.config.listen.iter().any(|listen| endpoint(listen) == applicant.endpoint) {
            return Err(format!("target {target} no longer listens on {}", applicant.endpoint));
        }
        let (address, id) = (address_of(&applicant.peer), InitiatorId(applicant.initiator_id.0));
        if self.config.denies(address, id) {
            return Err(format!("it is denied; to admit it to target {target}, take it off deny"));
        }
        let grant = self.config.grant(address, id).ok_or_else(|| {
            let host = address.map_or_else(|| id.to_string(), |address| address.to_string());
            format!("it is not allowed; to admit it to target {target}, add allow = [\"{host}\"]")
        })?;
        let luns = grant.luns.iter().filter_map(|(&number, lun)| {
            let access =
                if grant.read_only || lun.read_only { Access::ReadOnly } else { Access::ReadWrite };
            Some((number.into(), self.units.get(&lun.bdev)?.clone(), access))
        });
        Ok(luns.collect())
    }
}

/// What `allow` is matched against; `None` for a process on this machine.
fn address_of(peer: &Peer) -> Option<IpAddr> {
    match *peer {
        Peer::Rdma { gid, address } => {
            let gid = gid.unwrap_or(std::net::Ipv6Addr::UNSPECIFIED);
            Some(address.unwrap_or(gid.into()).to_canonical())
        }
        Peer::Local { .. } => None,
    }
}

pub fn caller(applicant: &Applicant) -> Caller {
    Caller { address: address_of(&applicant.peer), id: Some(InitiatorId(applicant.initiator_id.0)) }
}

/// The rules in force.
pub struct Gate {
    rules: Mutex<Arc<Rules>>,
    meters: Arc<Meters>,
}

impl Gate {
    pub fn new(rules: Arc<Rules>, meters: Arc<Meters>) -> Arc<Self> {
        Arc::new(Self { rules: Mutex::new(rules), meters })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.lock().clone()
    }

    pub fn replace(&self, rules: Arc<Rules>) {
        *self.rules.lock() = rules;
    }
}

impl Admission for Gate {
    fn admit(&self, applicant: &Applicant) -> Result<LunMap, String> {
        self.rules().luns_for(applicant)
    }

    fn meter(&self, applicant: &Applicant) -> Arc<Meter> {
        self.meters.of(caller(applicant))
    }
}
