//! A target on two pollers, with a RAM disk whose writes can be held in the back end.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use millrace_bdev::{Bdev, Channel, Geometry, Pending, RamBdev, Request};
use millrace_reactor::{PollerSettings, Pollers, sleep, spawn, timeout};
use millrace_scsi::{Access, Identity, LogicalUnit, LunMap};
use millrace_srp::target::{Admission, Applicant, Portal, Target, TargetSettings};
use millrace_transport::{Destination, Endpoint, Listener};

use crate::client::GUID;

/// A host whose ID is all this byte is not let in.
pub const STRANGER: u8 = 0x66;

pub struct Disk {
    ram: Arc<RamBdev>,
    pub holding: AtomicBool,
    held: AtomicUsize,
}

struct DiskChannel(Arc<Disk>, Rc<dyn Channel>);

impl Bdev for Disk {
    fn geometry(&self) -> Geometry {
        self.ram.geometry()
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(DiskChannel(self.clone(), self.ram.clone().open()))
    }
}

impl Channel for DiskChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        Pending::spawn(async move {
            if matches!(request, Request::Write { .. }) {
                self.0.held.fetch_add(1, SeqCst);
                while self.0.holding.load(SeqCst) {
                    sleep(Duration::from_millis(10)).await;
                }
                self.0.held.fetch_sub(1, SeqCst);
            }
            self.1.clone().submit(request).await
        })
    }
}

pub struct Rules {
    luns: LunMap,
    pub revoked: AtomicBool,
}

impl Admission for Rules {
    fn admit(&self, applicant: &Applicant) -> Result<LunMap, String> {
        let refused = applicant.initiator_id.0[0] == STRANGER || self.revoked.load(SeqCst);
        if refused { Err("not allowed".into()) } else { Ok(self.luns.clone()) }
    }
}

pub struct Rig {
    pub to: Destination,
    pub disk: Arc<Disk>,
    pub rules: Arc<Rules>,
    pub target: Arc<Target>,
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(30), poll).await.unwrap_or_else(|| panic!("never saw {what}"));
}

impl Rig {
    pub fn start(endpoint: Endpoint, pinned_bytes: usize) -> Self {
        let ram = Arc::new(RamBdev::new(128 << 10, 512).unwrap());
        let disk = Arc::new(Disk { ram, holding: false.into(), held: 0.into() });
        let mut luns = LunMap::new();
        let unit = LogicalUnit::new(disk.clone(), Identity::from_random([1; 16]));
        luns.insert(0, unit, Access::ReadWrite);
        let rules = Arc::new(Rules { luns, revoked: false.into() });
        let core = rustix::thread::sched_getcpu();
        let pollers = Pollers::start(&PollerSettings { cores: vec![core; 2], pinned_bytes });
        let settings = TargetSettings { name: "raw".into(), guid: GUID, max_it_iu_size: 4148 };
        let target = Target::new(settings, rules.clone(), pollers.unwrap());
        let portal = Portal::new(Listener::bind(&endpoint).unwrap());
        portal.offer(vec![(target.clone(), 1)]);
        spawn(async move { panic!("{}", portal.serve().await) });
        let to = match endpoint {
            Endpoint::Ip(to) => Destination::Ip { to, from: None },
            Endpoint::Shm(path) => Destination::Shm(path),
            Endpoint::InfiniBand { .. } => panic!("there is no InfiniBand in the lab"),
        };
        Self { to, disk, rules, target }
    }

    pub fn hold_writes(&self, holding: bool) {
        self.disk.holding.store(holding, SeqCst);
    }

    pub async fn until_held(&self, count: usize) {
        eventually("the writes held", async || self.disk.held.load(SeqCst) == count).await;
    }
}
