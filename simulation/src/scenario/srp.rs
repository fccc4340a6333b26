//! The real target, with the real initiator on one or two paths, or a host that scatters.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use millrace_bdev::{Bdev, Channel, Stability};
use millrace_initiator::{ConnectSettings, LunUrl, Place as UrlPlace, RemoteDisk};
use millrace_reactor::{MAX_BUFFER_LEN, Pollers, sleep};
use millrace_scsi::{Access, Identity, LogicalUnit, LunMap, UnitSettings};
use millrace_srp::protocol::{DEFAULT_MAX_IT_IU_LEN, PortId};
use millrace_srp::target::{Admission, Applicant, Portal, Target, TargetSettings};
use millrace_transport::{Endpoint, LinkKind, Listener, WhenAbsent};

use super::disk::{UnsteadyDisk, WatchedRam};
use super::host::{Attachment, Errand, Habits, Host};
use super::scattering_host::{self, SCATTERED_IU_LEN};
use super::server::{self, Service};
use crate::chance::{self, Hazard};
use crate::fabric::{self, Place, SERVER};
use crate::oracle::BLOCK_LEN;
use crate::report;

pub const GUID: u64 = 0x0002_c903_00a1_b2c3;
pub const PORT: u16 = 5555;
const REBIND_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
struct Site {
    theme: Theme,
    link: LinkKind,
    networks: usize,
    /// InfiniBand's own addresses, in place of IP's.
    is_native: bool,
    max_it_iu_size: u32,
}

/// Some faults need so much to coincide that seeds are set aside for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Theme {
    Anything,
    /// Small writes pile up on a path that then fails.
    Failover,
    /// The server loses power between flushes, and something else goes wrong.
    Power,
}

pub fn play() {
    let theme = if chance::one_in(3) {
        chance::pick(&[Theme::Failover, Theme::Power])
    } else {
        Theme::Anything
    };
    let perhaps = |chances| theme == Theme::Anything && chance::one_in(chances);
    let (link, hosts) = (fabric::choose_link(), 1 + usize::from(perhaps(2)));
    let site = Site {
        theme,
        link,
        networks: 1 + usize::from(theme == Theme::Failover || chance::one_in(3)),
        is_native: link == LinkKind::InfiniBand && hosts == 1 && chance::one_in(2),
        max_it_iu_size: match theme {
            Theme::Failover => DEFAULT_MAX_IT_IU_LEN,
            _ => chance::pick(&[DEFAULT_MAX_IT_IU_LEN, 4148, SCATTERED_IU_LEN]),
        },
    };
    trace!("{site:?}");
    report::count(if site.is_native { "seeds of native SRP" } else { "seeds of SRP by IP" });
    fabric::build(link, site.networks, theme != Theme::Failover);
    let host = |_| match !site.is_native && perhaps(4) {
        true => scattering_host::host(fabric::build(link, 1, false)),
        false => site.host(fabric::build(link, site.networks, perhaps(2))),
    };
    let hosts = (0..hosts).map(host).collect();
    let disk: Arc<dyn Bdev> =
        if perhaps(3) { Arc::new(WatchedRam::new()) } else { Arc::new(UnsteadyDisk) };
    match theme {
        Theme::Anything => chance::brew(&[]),
        Theme::Failover => chance::brew(&[Hazard::Freeze]),
        Theme::Power => {
            let other = chance::pick(&[Hazard::Cut, Hazard::Kill, Hazard::PairFault]);
            chance::brew(&[Hazard::PowerCut, other]);
        }
    }
    server::serve(hosts, |pollers, settings| site.start_target(pollers, &disk, settings));
}

struct OpenDoor(LunMap);

impl Admission for OpenDoor {
    fn admit(&self, _: &Applicant) -> Result<LunMap, String> {
        Ok(self.0.clone())
    }
}

impl Service for Arc<Target> {
    fn stop(&mut self) {
        block_on(self.shutdown());
    }
}

impl Attachment for Arc<RemoteDisk> {
    fn open(&self) -> Rc<dyn Channel> {
        Bdev::open(self.clone())
    }

    fn close(&self) {
        RemoteDisk::close(self);
    }
}

impl Site {
    fn start_target(
        self,
        pollers: &Pollers,
        disk: &Arc<dyn Bdev>,
        settings: UnitSettings,
    ) -> Arc<Target> {
        let unit =
            LogicalUnit::with_settings(disk.clone(), Identity::from_random([1; 16]), settings);
        let mut luns = LunMap::new();
        luns.insert(0, unit.expect("nothing is stored"), Access::ReadWrite);
        let settings = TargetSettings {
            name: "target".into(),
            guid: GUID,
            max_it_iu_size: self.max_it_iu_size,
        };
        let target = Target::new(settings, Arc::new(OpenDoor(luns)), pollers.clone());
        for network in 0..self.networks {
            let place = Place { machine: SERVER, network };
            let endpoint = match self.is_native {
                true => Endpoint::InfiniBand { device: place.device_name(), port: 1 },
                false => Endpoint::Ip((place.address(), PORT).into()),
            };
            let offer = (target.clone(), network as u16 + 1);
            let listen = move || async move {
                loop {
                    if let Ok(portal) =
                        Listener::bind_or(&endpoint, WhenAbsent::Wait).map(Portal::new)
                    {
                        portal.offer(vec![offer.clone()]);
                        portal.serve().await;
                    }
                    sleep(REBIND_PAUSE).await;
                }
            };
            block_on(pollers.all()[0].spawn(listen)).expect("it has just started");
        }
        target
    }

    fn host(self, machine: usize) -> Host {
        let url = |network| {
            let target = Place { machine: SERVER, network };
            let source = Some(Place { machine, network }.address().into());
            let place = match self.is_native {
                true => UrlPlace::InfiniBand {
                    gid: target.gid(self.link),
                    pkey: None,
                    service_id: None,
                },
                false => {
                    UrlPlace::Ip { host: target.address().to_string(), port: Some(PORT), source }
                }
            };
            LunUrl {
                guid: Some(GUID),
                initiator_id: Some(PortId::new(machine as u64, network as u64)),
                // Without it, the initiator steps down until the target agrees.
                max_it_iu_size: (!chance::one_in(8)).then_some(self.max_it_iu_size),
                ..LunUrl::new(place, 0)
            }
        };
        let urls: Vec<_> = (0..self.networks).map(url).collect();
        let is_patient = !chance::one_in(3);
        let settings = ConnectSettings {
            purpose: "simulation".into(),
            state_dir: "/nonexistent".into(),
            command_timeout: Duration::from_secs(chance::pick(&[1, 1, 30])),
            no_path_timeout: if is_patient {
                super::RECOVERY_LIMIT
            } else {
                Duration::from_millis(200)
            },
        };
        let attach = move || match RemoteDisk::connect(&urls, settings.clone()) {
            Ok(disk) => Some(Arc::new(disk) as _),
            Err(error) => {
                trace!("host {machine} cannot attach: {error}");
                None
            }
        };
        let (mix, longest_blocks) = match self.theme {
            Theme::Anything => (Habits::USUAL_MIX, MAX_BUFFER_LEN / BLOCK_LEN),
            Theme::Failover => (&[Errand::Write(Stability::Cached)][..], 8),
            Theme::Power => (&[Errand::Write(Stability::Cached), Errand::Flush][..], 32),
        };
        let habits =
            Habits { machine, pollers: 1 + chance::below(2), mix, longest_blocks, is_patient };
        Host { habits, attach: Box::new(attach) }
    }
}
