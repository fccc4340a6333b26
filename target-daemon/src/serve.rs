//! The daemon's main loop.
//!
//! It runs on the calling thread with the RPC and metrics clients, and may block there, as when it
//! opens a disk. Logins are taken by the runtime's worker meanwhile.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use millrace_config::{ConfigError, ConfigFile};
use millrace_transport::WhenAbsent;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;
use tokio::task::{LocalSet, spawn_local};

use crate::daemon::Daemon;
use crate::logging::{Log, announce};
use crate::{counters, prometheus, rpc};

/// How soon hosts hear that a disk which is kept elsewhere has grown, and can discover a new device.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a disk could not be flushed, so its latest writes may be lost")]
    Unflushed,
}

/// Serves until SIGTERM, SIGINT or SIGQUIT.
pub fn serve(config: &Path) -> Result<(), ServeError> {
    let (file, log) = (ConfigFile::load(config)?, Log::start());
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).thread_name("control").enable_all().build()?;
    LocalSet::new().block_on(&runtime, run(file, log))
}

async fn run(file: ConfigFile, log: Log) -> Result<(), ServeError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut report = signal(SignalKind::user_defined1())?;

    let (settings, located) = (&file.config().daemon, |problem| file.locate(problem));
    let mut daemon = Daemon::new(&file, log).map_err(located)?;
    let socket = rpc::Socket::bind(settings.rpc_socket()).map_err(located)?;
    let metrics = match settings.metrics {
        Some(address) => Some(prometheus::bind(address).await.map_err(located)?),
        None => None,
    };
    daemon.load(file, WhenAbsent::Wait).await?;

    let daemon = Rc::new(Mutex::new(daemon));
    spawn_local(socket.serve(daemon.clone()));
    metrics.map(|listener| spawn_local(prometheus::serve(listener, daemon.clone())));
    announce("millrace is ready");
    drop(sd_notify::notify(&[NotifyState::Ready]));
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = quit.recv() => break,
            _ = hangup.recv() => drop(daemon.lock().await.reload().await),
            _ = report.recv() => counters::log(&*daemon.lock().await).await,
            () = tokio::time::sleep(CHECK_PERIOD) => {
                let mut daemon = daemon.lock().await;
                daemon.follow_disks().await;
                daemon.targets.follow_devices();
            }
        }
    }
    tracing::info!("stopping");
    drop(sd_notify::notify(&[NotifyState::Stopping]));
    daemon.lock().await.stop().await.ok_or(ServeError::Unflushed)
}
