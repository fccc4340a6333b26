//! The running SRP targets, and the plan that makes them match a configuration.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_config::{Cause, Config, Guid, Listen, Problem, SrpConfig};
use millrace_reactor::Pollers;
use millrace_srp::protocol::{DEFAULT_MAX_IT_IU_LEN, add_target_line};
use millrace_srp::target::{Advertiser, Counters, Target, TargetSettings};
use millrace_transport::Listener;

use crate::admission::{Gate, Rules};
use crate::disks::Disks;
use crate::identities::Identities;
use crate::logging::announce;
use crate::meters::Meters;
use crate::port_groups::PortGroups;
use crate::portals::{Offers, RunningPortal, destinations, endpoint, when_absent};
use crate::state_dir::create_socket_dir;

/// How long a change waits for commands that are stuck in a disk. They are still never answered
/// under the old rules.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct RunningTarget {
    pub guid: Guid,
    pub target: Arc<Target>,
    pub gate: Arc<Gate>,
}

pub struct Targets {
    pollers: Pollers,
    meters: Arc<Meters>,
    /// In the order of the configuration.
    running: Vec<RunningTarget>,
    portals: HashMap<Listen, RunningPortal>,
    advertiser: Advertiser,
    /// The totals of the targets that are gone.
    past: Counters,
}

/// Bound, and not yet served.
pub struct NewListeners(HashMap<Listen, Listener>);

pub struct TargetPlan {
    targets: Vec<(RunningTarget, Arc<Rules>)>,
    listeners: NewListeners,
    offers: HashMap<Listen, Offers>,
    pub groups: PortGroups,
}

impl Targets {
    pub fn new(pollers: Pollers, meters: Arc<Meters>) -> Self {
        let (running, portals, past, advertiser) = Default::default();
        Self { pollers, meters, running, portals, past, advertiser }
    }

    pub fn all(&self) -> &[RunningTarget] {
        &self.running
    }

    pub fn follow_devices(&mut self) {
        self.advertiser.follow_devices();
    }

    pub fn bind(&self, config: &Config) -> Result<NewListeners, Problem> {
        let mut new = HashMap::new();
        for (index, target) in config.srp.iter().enumerate() {
            for (position, listen) in target.listen.iter().enumerate() {
                if self.portals.contains_key(listen) || new.contains_key(listen) {
                    continue;
                }
                if let Listen::Shm(path) = listen {
                    create_socket_dir(path);
                }
                let key = SrpConfig::key(index).field("listen").index(position);
                let listener = Listener::bind_or(&endpoint(listen), when_absent(&config.daemon));
                new.insert(
                    listen.clone(),
                    listener.map_err(|it| key.problem(&it).because((&it).into()))?,
                );
            }
        }
        Ok(NewListeners(new))
    }

    pub async fn prepare(
        &self,
        config: &Config,
        listeners: NewListeners,
        disks: &Disks,
        identities: &mut Identities,
    ) -> Result<TargetPlan, Problem> {
        let mut plan = TargetPlan {
            targets: Vec::new(),
            listeners,
            offers: HashMap::new(),
            groups: PortGroups::default(),
        };
        let mut guids = HashSet::new();
        for (index, config) in config.srp.iter().enumerate() {
            let (key, rules) = (SrpConfig::key(index), Rules::new(config, disks));
            let guid = config.guid.unwrap_or_else(|| identities.target(&config.name));
            if !guids.insert(guid) {
                let message =
                    format!("another target has the stored GUID {guid}; give each its own");
                return Err(key.field("guid").problem(message).because(Cause::Duplicate));
            }
            let running = match self.running.iter().find(|running| running.guid == guid) {
                Some(running) => running.clone(),
                None => RunningTarget::new(
                    guid,
                    Gate::new(rules.clone(), self.meters.clone()),
                    &self.pollers,
                ),
            };
            running
                .check_no_disk_is_swapped(&rules)
                .await
                .map_err(|why| key.problem(why).because(Cause::Busy))?;
            for listen in &config.listen {
                let port = identities.port(guid, listen).ok_or_else(|| {
                    key.field("listen").problem(
                        "65,535 listeners have been used; clear \"ports\" in identities.json",
                    )
                })?;
                plan.groups.add(config, listen, port);
                plan.offers.entry(listen.clone()).or_default().push((running.target.clone(), port));
            }
            plan.targets.push((running, rules));
        }
        Ok(plan)
    }

    pub async fn commit(&mut self, plan: TargetPlan) {
        let TargetPlan { targets, listeners: NewListeners(mut listeners), offers, .. } = plan;
        let old = std::mem::take(&mut self.running);
        for (running, rules) in targets {
            let was_running = old.iter().any(|it| it.guid == running.guid);
            let known = running.gate.rules();
            running.target.set_max_it_iu_size(max_it_iu_size(&rules.config));
            running.gate.replace(rules.clone());
            let is_new = |listen: &&Listen| !was_running || !known.config.listen.contains(listen);
            for listen in rules.config.listen.iter().filter(is_new) {
                running
                    .logins(listen)
                    .iter()
                    .for_each(|line| announce(format!("{}: {line}", rules.config.name)));
            }
            self.running.push(running);
        }

        let listed = offers.iter().flat_map(|(listen, offers)| {
            offers.iter().map(|(target, _)| (endpoint(listen), target.clone()))
        });
        self.advertiser.publish(listed.collect());

        let mut unwanted = std::mem::take(&mut self.portals);
        for (listen, offers) in offers {
            let portal = match listeners.remove(&listen) {
                Some(listener) => RunningPortal::start(listener, offers),
                None => {
                    let portal = unwanted.remove(&listen).expect("what was not bound is running");
                    portal.offer(offers);
                    portal
                }
            };
            self.portals.insert(listen, portal);
        }
        for portal in unwanted.into_values() {
            portal.stop().await;
        }
        self.settle(old).await;
    }

    /// Brings the sessions of the targets that were running under the new rules.
    async fn settle(&mut self, old: Vec<RunningTarget>) {
        let start = |RunningTarget { guid, target, .. }| {
            let stays = self.running.iter().any(|it| it.guid == guid);
            tokio::spawn(async move {
                if stays {
                    target.readmit().await;
                    return Counters::default();
                }
                target.shutdown().await;
                target.counters().await
            })
        };
        let deadline = tokio::time::Instant::now() + DRAIN_PATIENCE;
        for task in old.into_iter().map(start).collect::<Vec<_>>() {
            match tokio::time::timeout_at(deadline, task).await {
                Ok(counters) => self.past += counters.unwrap_or_default(),
                Err(_) => {
                    tracing::warn!("commands are still stuck in a disk; going on without them")
                }
            }
        }
    }

    pub async fn shut_down(&mut self) {
        let (targets, listeners, offers) =
            (Vec::new(), NewListeners(HashMap::new()), HashMap::new());
        self.commit(TargetPlan { targets, listeners, offers, groups: PortGroups::default() }).await;
    }

    /// The totals of all targets, past and present.
    pub async fn counters(&self) -> Counters {
        let mut total = self.past;
        for running in &self.running {
            total += running.target.counters().await;
        }
        total
    }
}

fn max_it_iu_size(config: &SrpConfig) -> u32 {
    config.max_it_iu_size.unwrap_or(DEFAULT_MAX_IT_IU_LEN)
}

impl RunningTarget {
    fn new(guid: Guid, gate: Arc<Gate>, pollers: &Pollers) -> Self {
        let rules = gate.rules();
        let (name, max_it_iu_size) = (rules.config.name.to_string(), max_it_iu_size(&rules.config));
        let settings = TargetSettings { name, guid: guid.0, max_it_iu_size };
        Self { guid, target: Target::new(settings, gate.clone(), pollers.clone()), gate }
    }

    /// Linux's `add_target` lines for a listener or, for shared memory, its URL.
    pub fn logins(&self, listen: &Listen) -> Vec<String> {
        let TargetSettings { guid, max_it_iu_size, .. } = self.target.settings();
        let line = |to| match add_target_line(guid, guid, &to, max_it_iu_size) {
            Some(line) => format!("add_target {line}"),
            None => format!("{to}?lun=N"),
        };
        destinations(listen).into_iter().map(line).collect()
    }

    /// A host would write what it has cached for one disk to the other.
    async fn check_no_disk_is_swapped(&self, new: &Rules) -> Result<(), String> {
        let old = self.gate.rules();
        for session in self.target.sessions().await {
            let host = &session.applicant;
            let (Ok(before), Ok(after)) = (old.luns_for(host), new.luns_for(host)) else {
                continue;
            };
            let swapped =
                |(lun, unit, _): &(_, _, _)| after.get(*lun).is_some_and(|now| now.0 != *unit);
            if let Some((lun, ..)) = before.iter().find(swapped) {
                return Err(format!(
                    "LUN {lun} would become another disk under {host}; remove the LUN first, and \
                     add the new one when the host has let go of it"
                ));
            }
        }
        Ok(())
    }
}
