//! Everything that runs, and the one step that changes it.

use millrace_config::{Config, ConfigError, ConfigFile, DaemonConfig, Problem};
use millrace_reactor::{PollerSettings, Pollers, StartError};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::disks::Disks;
use crate::identities::Identities;
use crate::state_dir::StateDir;
use crate::targets::Targets;
use crate::{counters, memlock};

pub struct Daemon {
    pub pollers: Pollers,
    pub disks: Disks,
    pub targets: Targets,
    pub nfs: millrace_nfs_rdma::Server,
    identities: Identities,
    state: StateDir,
}

impl Daemon {
    /// On an error, nothing has been created or changed.
    pub async fn start(file: ConfigFile) -> Result<Self, ConfigError> {
        let mut daemon = Self::empty(&file).map_err(|problem| file.locate(problem))?;
        daemon.apply(file.config()).await.map_err(|problem| file.locate(problem))?;
        daemon.state.keep();
        Ok(daemon)
    }

    fn empty(file: &ConfigFile) -> Result<Self, Problem> {
        let settings = &file.config().daemon;
        memlock::raise_limits();
        let pollers = start_pollers(settings)?;
        let state = StateDir::open(settings.state_dir())?;
        Ok(Self {
            nfs: millrace_nfs_rdma::Server::new(
                pollers.clone(),
                state.path(),
                std::sync::Arc::new(()),
            ),
            pollers,
            disks: Disks::default(),
            targets: Targets::default(),
            identities: Identities::load(&state)?,
            state,
        })
    }

    /// Makes all of `config` live, or none of it.
    async fn apply(&mut self, config: &Config) -> Result<(), Problem> {
        let mut identities = self.identities.clone();
        identities.set_flushed(false);

        // First, whatever leaves no trace.
        let listeners = self.targets.bind(config)?;
        memlock::check(config)?;
        self.disks.check(config, &identities)?;
        let nfs = self.nfs.prepare(&config.nfs)?;

        let disks = self.disks.prepare(config, &mut identities)?;
        let mut targets = self
            .targets
            .prepare(config, listeners, &disks.disks, &mut identities, &self.pollers)
            .await?;
        if identities != self.identities {
            identities.save(&self.state)?;
        }

        self.identities = identities;
        self.disks.commit(disks);
        std::mem::take(&mut targets.groups).commit(&self.disks);
        self.targets.commit(targets).await;
        self.nfs.commit(nfs);
        Ok(())
    }

    /// Ends every session and flushes every disk; false if data may not be safe.
    pub async fn stop(mut self) -> bool {
        self.targets.shut_down().await;
        self.nfs.stop();
        let flushed = self.disks.flush();
        self.identities.set_flushed(flushed);
        if let Err(problem) = self.identities.save(&self.state) {
            tracing::warn!("{problem}");
        }
        counters::log(&self).await;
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
            StartError::Io(error) => format!(
                "cannot start a poller: {error}; io_uring must be allowed, by the sysctl \
                 kernel.io_uring_disabled and by any seccomp profile"
            ),
            error => format!("{error}; choose from {allowed:?}"),
        })
    })
}
