//! Which hosts are connected to a poller, and the gauges that count and limit what they do.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use millrace_meter::{Gauge, Meter};

use crate::fs::{ExportId, ExportTable};

/// Where the server's owner keeps its meters. It is asked, on a poller, when a host connects and
/// when it first uses an export.
pub trait Meters: Send + Sync {
    fn host(&self, _address: IpAddr) -> Arc<Meter> {
        Arc::default()
    }

    fn export(&self, _path: &Path) -> Arc<Meter> {
        Arc::default()
    }
}

/// Meters that nobody reads.
impl Meters for () {}

thread_local! {
    /// Each of a host's connections on this poller holds its entry.
    static HOSTS: RefCell<HashMap<IpAddr, Weak<Usage>>> = RefCell::default();
}

/// A list that only grows, so that requests can borrow from it.
type Exports = OnceCell<Box<Used>>;

struct Used {
    export: ExportId,
    gauge: Gauge,
    next: Exports,
}

/// One host on one poller, for as long as it has a connection there.
pub struct Usage {
    pub host: Gauge,
    exports: Exports,
}

impl Usage {
    pub fn of(address: IpAddr, meters: &dyn Meters) -> Rc<Self> {
        HOSTS.with_borrow_mut(|hosts| {
            hosts.retain(|_, usage| usage.strong_count() > 0);
            let known = hosts.get(&address).and_then(Weak::upgrade);
            let usage = known.unwrap_or_else(|| Self::new(&meters.host(address)));
            hosts.insert(address, Rc::downgrade(&usage));
            usage
        })
    }

    /// For a host that is not to be reported.
    pub fn new(meter: &Arc<Meter>) -> Rc<Self> {
        Rc::new(Self { host: meter.open(), exports: Exports::new() })
    }

    pub fn export(&self, export: ExportId, meter: impl Fn() -> Arc<Meter>) -> &Gauge {
        let new = || Box::new(Used { export, gauge: meter().open(), next: Exports::new() });
        let mut used = self.exports.get_or_init(new);
        while used.export != export {
            used = used.next.get_or_init(new);
        }
        &used.gauge
    }
}

/// A connected host, as one poller sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostReport {
    pub address: IpAddr,
    pub connections: usize,
    /// The exports that it has used.
    pub exports: Vec<PathBuf>,
}

/// The hosts that are connected to the calling poller.
pub fn report(table: &ExportTable) -> Vec<HostReport> {
    let describe = |(&address, usage): (&IpAddr, &Weak<Usage>)| {
        let (connections, usage) = (usage.strong_count(), usage.upgrade()?);
        let used = std::iter::successors(usage.exports.get(), |used| used.next.get());
        let exports = used.filter_map(|used| Some(table.get(used.export)?.path().into())).collect();
        Some(HostReport { address, connections, exports })
    };
    HOSTS.with_borrow(|hosts| hosts.iter().filter_map(describe).collect())
}
