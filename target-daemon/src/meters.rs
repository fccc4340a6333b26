//! The meters of hosts and exports, and the limits that the configuration sets on them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use millrace_config::{ByteSize, Config, HostConfig, InitiatorId, Limits, Name};
use millrace_meter::{Meter, Rates, Throttle};
use parking_lot::Mutex;

/// One source of requests. Over NFS it has no ID, and over shared memory no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller {
    pub address: Option<IpAddr>,
    pub id: Option<InitiatorId>,
}

#[derive(Default)]
pub struct Meters(Mutex<State>);

#[derive(Default)]
struct State {
    hosts: Vec<HostConfig>,
    /// One for each limited host, shared by all its callers.
    throttles: HashMap<Name, Arc<Throttle>>,
    /// Each lives as long as its caller is connected.
    callers: HashMap<Caller, Weak<Meter>>,
    exports: HashMap<PathBuf, Arc<Meter>>,
}

impl State {
    fn throttle_of(&self, caller: &Caller) -> Option<Arc<Throttle>> {
        self.throttles.get(&HostConfig::of(&self.hosts, caller.address, caller.id)?.name).cloned()
    }
}

impl Meters {
    pub fn of(&self, caller: Caller) -> Arc<Meter> {
        let mut state = self.0.lock();
        state.callers.get(&caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let meter = Arc::new(Meter::default());
            meter.set_throttle(state.throttle_of(&caller));
            state.callers.retain(|_, meter| meter.strong_count() > 0);
            state.callers.insert(caller, Arc::downgrade(&meter));
            meter
        })
    }

    pub fn commit(&self, config: &Config) {
        let state = &mut *self.0.lock();
        state.hosts.clone_from(&config.host);
        let renew = |host: &HostConfig| {
            Some((
                host.name.clone(),
                throttle(&host.limits, state.throttles.get(&host.name).cloned())?,
            ))
        };
        state.throttles = config.host.iter().filter_map(renew).collect();
        for (caller, meter) in &state.callers {
            meter
                .upgrade()
                .into_iter()
                .for_each(|meter| meter.set_throttle(state.throttle_of(caller)));
        }
        // A connected host keeps a removed export's meter, and would use it if the export returned.
        let mut known = std::mem::take(&mut state.exports);
        for export in &config.nfs.export {
            let meter = known.remove(&*export.path).unwrap_or_default();
            set_limits(&meter, &export.limits);
            state.exports.insert(export.path.to_path_buf(), meter);
        }
        state.exports.extend(known.into_iter().filter(|(_, meter)| Arc::strong_count(meter) > 1));
    }

    /// Lets all that waits for its turn finish.
    pub fn lift_limits(&self) {
        let state = self.0.lock();
        let callers = state.callers.values().filter_map(Weak::upgrade);
        callers.chain(state.exports.values().cloned()).for_each(|meter| meter.set_throttle(None));
    }
}

impl millrace_nfs_rdma::Meters for Meters {
    fn host(&self, address: IpAddr) -> Arc<Meter> {
        self.of(Caller { address: Some(address.to_canonical()), id: None })
    }

    fn export(&self, path: &Path) -> Arc<Meter> {
        self.0.lock().exports.get(path).cloned().unwrap_or_default()
    }
}

pub fn set_limits(meter: &Meter, limits: &Limits) {
    meter.set_throttle(throttle(limits, meter.throttle()));
}

/// `old` if its limits stand, since a new one would forget what has been booked.
fn throttle(limits: &Limits, old: Option<Arc<Throttle>>) -> Option<Arc<Throttle>> {
    let bytes = |limit: Option<ByteSize>| NonZeroU64::new(limit?.0);
    let rates = Rates {
        operations: limits.iops.and_then(NonZeroU64::new),
        bytes: bytes(limits.bandwidth),
        read_bytes: bytes(limits.read_bandwidth),
        written_bytes: bytes(limits.write_bandwidth),
    };
    old.filter(|old| old.rates() == rates).or_else(|| Throttle::new(rates))
}
