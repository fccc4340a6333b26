//! A target in the test's own process, on two pollers, with a RAM disk whose writes can be held in
//! the back end.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize};
use std::time::Duration;

use millrace_bdev::{Bdev, Channel, Geometry, Pending, RamBdev, Request};
use millrace_reactor::{PollerSettings, Pollers, sleep, timeout};
use millrace_scsi::{Access, Identity, LogicalUnit, LunMap, UnitSettings};
use millrace_srp::target::{Admission, Applicant, Portal, Target, TargetSettings};
use millrace_transport::{Destination, Endpoint, Listener};

pub const GUID: u64 = 0x0002_c903_00a1_b2c3;
/// A host whose ID is all this byte is not let in.
pub const STRANGER: u8 = 0x66;

pub struct Disk {
    pub ram: Arc<RamBdev>,
    pub holding: AtomicBool,
    held: AtomicUsize,
    pub writes: AtomicUsize,
}

struct DiskChannel(Arc<Disk>, Rc<dyn Channel>);

impl Bdev for Disk {
    fn geometry(&self) -> Geometry {
        Geometry { write_cache: true, ..self.ram.geometry() }
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(DiskChannel(self.clone(), self.ram.clone().open()))
    }
}

impl Channel for DiskChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        Pending::spawn(move || async move {
            if matches!(request, Request::Write { .. }) {
                self.0.writes.fetch_add(1, SeqCst);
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
    /// Logins to this relative port are refused.
    pub cut_port: AtomicU16,
}

impl Admission for Rules {
    fn admit(&self, applicant: &Applicant) -> Result<LunMap, String> {
        let refused = applicant.initiator_id.0 == [STRANGER; 16]
            || self.revoked.load(SeqCst)
            || self.cut_port.load(SeqCst) == applicant.port;
        if refused { Err("not allowed".into()) } else { Ok(self.luns.clone()) }
    }
}

pub struct Rig {
    pub to: Destination,
    pub disk: Arc<Disk>,
    pub rules: Arc<Rules>,
    pub target: Arc<Target>,
    pub unit: Arc<LogicalUnit>,
    pollers: Pollers,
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
    /// Listens on each of `endpoints`, as relative ports from 1. [`Self::to`] is the first.
    pub fn start(endpoints: &[Endpoint], pinned_bytes: usize, unit: UnitSettings) -> Self {
        let ram = Arc::new(RamBdev::new(128 << 10, 512).unwrap());
        let disk = Arc::new(Disk { ram, holding: false.into(), held: 0.into(), writes: 0.into() });
        let unit =
            LogicalUnit::with_settings(disk.clone(), Identity::from_random([1; 16]), unit).unwrap();
        let mut luns = LunMap::new();
        luns.insert(0, unit.clone(), Access::ReadWrite);
        let rules = Arc::new(Rules { luns, revoked: false.into(), cut_port: 0.into() });
        let cores = vec![rustix::thread::sched_getcpu(); 2];
        let pollers = Pollers::start(&PollerSettings { cores, pinned_bytes }).unwrap();
        let settings = TargetSettings { name: "rig".into(), guid: GUID, max_it_iu_size: 4148 };
        let target = Target::new(settings, rules.clone(), pollers.clone());
        for (port, endpoint) in (1..).zip(endpoints) {
            let portal = Portal::new(Listener::bind(endpoint).unwrap());
            portal.offer(vec![(target.clone(), port)]);
            let serve = || async move { panic!("{}", portal.serve().await) };
            futures_lite::future::block_on(pollers.all()[0].spawn(serve)).unwrap();
        }
        let to = match endpoints[0].clone() {
            Endpoint::Ip(to) => Destination::Ip { to, from: None },
            Endpoint::Shm(path) => Destination::Shm(path),
            Endpoint::InfiniBand { .. } => panic!("there is no InfiniBand in the lab"),
        };
        Self { to, disk, rules, target, unit, pollers }
    }

    pub fn hold_writes(&self, holding: bool) {
        self.disk.holding.store(holding, SeqCst);
    }

    pub async fn until_held(&self, count: usize) {
        eventually("the writes held", async || self.disk.held.load(SeqCst) == count).await;
    }
}

impl Drop for Rig {
    /// As if the target's process had died.
    fn drop(&mut self) {
        self.pollers.stop();
    }
}
