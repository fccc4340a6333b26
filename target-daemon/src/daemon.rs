//! Everything that runs, and the one step that changes it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use millrace_config::rpc::{Change, refusal};
use millrace_config::{Cause, Config, ConfigError, ConfigFile, DaemonConfig, Problem};
use millrace_reactor::{PollerSettings, Pollers, StartError, warn_limited};
use millrace_transport::WhenAbsent;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::Value;

use crate::disks::Disks;
use crate::durable::Staged;
use crate::host_devices::HostDevices;
use crate::identities::Identities;
use crate::logging::Log;
use crate::meters::Meters;
use crate::portals::when_absent;
use crate::state_dir::StateDir;
use crate::targets::Targets;
use crate::{counters, memlock};

/// Changes take turns, and nothing sees one half made.
pub type SharedDaemon = Rc<tokio::sync::Mutex<Daemon>>;

pub struct Daemon {
    /// What is live.
    pub config: Config,
    pub started: Instant,
    pub log: Log,
    pub pollers: Pollers,
    pub meters: Arc<Meters>,
    pub disks: Disks,
    pub targets: Targets,
    pub nfs: millrace_nfs_rdma::Server,
    pub host_devices: HostDevices,
    /// As it was last read or written.
    file: ConfigFile,
    identities: Identities,
    state: StateDir,
}

impl Daemon {
    /// Takes the cores and the state folder, and serves nothing yet.
    pub fn new(file: &ConfigFile, log: Log) -> Result<Self, Problem> {
        let settings = &file.config().daemon;
        memlock::raise_limits();
        let pollers = start_pollers(settings)?;
        let (state, meters) = (StateDir::open(settings.state_dir())?, Arc::<Meters>::default());
        Ok(Self {
            config: Config { daemon: settings.clone(), ..Config::default() },
            started: Instant::now(),
            log,
            nfs: millrace_nfs_rdma::Server::new(pollers.clone(), state.path(), meters.clone()),
            targets: Targets::new(pollers.clone(), meters.clone()),
            pollers,
            meters,
            disks: Disks::default(),
            host_devices: HostDevices::default(),
            file: file.clone(),
            identities: Identities::load(&state)?,
            state,
        })
    }

    /// Makes a file live. On an error, nothing has been created or changed.
    pub async fn load(
        &mut self,
        file: ConfigFile,
        back_ends: WhenAbsent,
    ) -> Result<(), ConfigError> {
        self.apply(file.config(), None, back_ends).await.map_err(|problem| file.locate(problem))?;
        self.file = file;
        self.state.keep();
        Ok(())
    }

    pub async fn reload(&mut self) -> Result<(), ConfigError> {
        let outcome = async { self.load(self.file.reload()?, WhenAbsent::Refuse).await }.await;
        match &outcome {
            Ok(()) => tracing::info!("reloaded {}", self.file.path().display()),
            Err(error) => tracing::error!("the reload changed nothing: {error}"),
        }
        outcome
    }

    /// Makes all of the changes, in the file too, or none of them. Gives each one's result.
    pub async fn change(
        &mut self,
        changes: impl IntoIterator<Item = &dyn Change>,
    ) -> Result<Vec<Value>, Problem> {
        let mut config = self.config.clone();
        let results =
            changes.into_iter().map(|it| it.apply(&mut config)).collect::<Result<_, _>>()?;
        config.check()?;
        let file = config.daemon.persist().then(|| self.file.with(&config)).transpose()?;
        self.apply(&config, file, WhenAbsent::Refuse).await?;
        Ok(results)
    }

    /// Makes all of `config` live, or none of it. `file` is written first, if given.
    async fn apply(
        &mut self,
        config: &Config,
        file: Option<ConfigFile>,
        back_ends: WhenAbsent,
    ) -> Result<(), Problem> {
        let mut identities = self.identities.clone();
        identities.set_flushed(false);

        // First, whatever leaves no trace.
        self.config.daemon.check_live_change(&config.daemon)?;
        let staged = file.as_ref().map(|file| self.stage(file)).transpose()?;
        let listeners = self.targets.bind(config)?;
        memlock::check(config)?;
        self.disks.check(config, &identities)?;
        let nfs = self.nfs.prepare(&config.nfs, when_absent(&config.daemon))?;

        let disks =
            self.disks.prepare(config, &mut identities, self.pollers.all().len(), back_ends)?;
        let mut targets =
            self.targets.prepare(config, listeners, &disks.disks, &mut identities).await?;
        let host_devices = self.host_devices.prepare(config, &disks.disks, &self.pollers)?;
        if identities != self.identities {
            identities.save(&self.state)?;
        }
        if let Some((staged, file)) = staged.zip(file) {
            // Opening disks can take seconds, in which somebody may have saved the file.
            let installed = self
                .file
                .check_unedited()
                .and_then(|()| staged.install().map_err(|it| self.unwritable(&it)));
            installed.inspect_err(|_| drop(self.identities.save(&self.state)))?;
            self.file = file;
        }

        self.identities = identities;
        self.config.clone_from(config);
        self.meters.commit(config);
        self.disks.commit(disks);
        std::mem::take(&mut targets.groups).commit(&self.disks);
        self.targets.commit(targets).await;
        self.nfs.commit(nfs);
        self.host_devices.commit(host_devices);
        Ok(())
    }

    fn stage(&self, new: &ConfigFile) -> Result<Staged, Problem> {
        self.file.check_unedited()?;
        Staged::write(new.path(), new.text().as_bytes()).map_err(|error| self.unwritable(&error))
    }

    fn unwritable(&self, error: &std::io::Error) -> Problem {
        let message = format!(
            "cannot write {}: {error}; nothing was changed (for a read-only file, set persist = false under [daemon])",
            self.file.path().display()
        );
        refusal(Cause::from(error), message)
    }

    /// Takes up what has happened to the disks by themselves.
    pub async fn follow_disks(&mut self) {
        if self.disks.retry_absent(&self.identities, self.pollers.all().len())
            && let Err(problem) = self.apply(&self.config.clone(), None, WhenAbsent::Refuse).await
        {
            warn_limited!("cannot serve a back end that has come: {problem}");
        }
        self.disks.follow_sizes();
        tokio::spawn(self.disks.settle_lapses(&self.targets));
    }

    /// Ends every session and flushes every disk; false if data may not be safe.
    pub async fn stop(&mut self) -> bool {
        self.meters.lift_limits();
        self.disks.hold_nothing_back();
        self.host_devices.shut_down();
        self.targets.shut_down().await;
        self.nfs.stop();
        let flushed = self.disks.flush(&self.pollers).await;
        self.identities.set_flushed(flushed);
        if let Err(problem) = self.identities.save(&self.state) {
            tracing::warn!("{problem}");
        }
        counters::log(self).await;
        self.pollers.stop();
        flushed
    }
}

fn start_pollers(settings: &DaemonConfig) -> Result<Pollers, Problem> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let cores = settings.cores.clone().unwrap_or_else(|| allowed.iter().copied().take(1).collect());
    let pinned_bytes = usize::try_from(settings.pinned_memory().0).unwrap_or(usize::MAX);
    Pollers::start(&PollerSettings { cores, pinned_bytes }).map_err(|error| {
        DaemonConfig::key("cores").problem(match error {
            StartError::Io(error) => format!("cannot start a poller: {error}"),
            error => format!("{error}; choose from {allowed:?}"),
        })
    })
}
