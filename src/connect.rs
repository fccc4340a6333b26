//! What `attach`, `bench` and `demo` share: pollers that are logged in to a LUN.

use std::io::stderr;
use std::sync::Arc;

use millrace_initiator::{ConnectSettings, LunUrl, RemoteDisk};
use millrace_reactor::{PollerSettings, Pollers};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub fn log_to_stderr(level: tracing::Level) {
    tracing_subscriber::fmt().with_writer(stderr).with_target(false).with_max_level(level).init();
}

pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Catches SIGINT and SIGTERM.
pub struct Interruptions([Signal; 2]);

impl Interruptions {
    pub fn catch() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Up to `count` of the process's cores, last first, since a target takes the first by default.
pub fn last_cores(count: usize) -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).rev().filter(|core| allowed.is_set(*core)).take(count.max(1)).collect()
}

pub fn parse_urls(urls: &[String]) -> anyhow::Result<Vec<LunUrl>> {
    Ok(urls.iter().map(|url| url.parse()).collect::<Result<_, _>>()?)
}

pub struct Connection {
    pub disk: Arc<RemoteDisk>,
    pub pollers: Pollers,
}

impl Connection {
    pub async fn open(
        urls: &[LunUrl],
        settings: ConnectSettings,
        cores: Vec<usize>,
    ) -> anyhow::Result<Self> {
        let limit = getrlimit(Resource::Memlock);
        let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
        let pollers = Pollers::start(&PollerSettings::on(cores))?;
        let disk = RemoteDisk::connect(urls, settings)?;
        for poller in pollers.all() {
            let disk = disk.clone();
            let log_in = move || async move {
                // The poller stays logged in for as long as it runs.
                disk.open_ready().await.map(|channel| {
                    millrace_reactor::spawn(async move {
                        let _channel = channel;
                        std::future::pending().await
                    });
                })
            };
            poller.call(log_in).await??;
        }
        Ok(Self { disk, pollers })
    }

    pub fn close(self) {
        self.disk.close();
        self.pollers.stop();
    }
}
