//! The daemon's main loop.
//!
//! It runs on the calling thread and may block there, as when it opens a disk. Logins are taken
//! by the runtime's worker meanwhile.

use std::io;
use std::path::Path;

use millrace_config::{ConfigError, ConfigFile};
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::Daemon;
use crate::{counters, logging};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a disk could not be flushed, so its latest writes may be lost")]
    Unflushed,
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(config: &Path) -> Result<(), ServeError> {
    let file = ConfigFile::load(config)?;
    logging::start();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("control").enable_all().build()?.block_on(run(file))
}

async fn run(file: ConfigFile) -> Result<(), ServeError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut report = signal(SignalKind::user_defined1())?;
    let daemon = Daemon::start(file).await?;
    logging::announce("millrace is ready");
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = report.recv() => counters::log(&daemon).await,
        }
    }
    tracing::info!("stopping");
    daemon.stop().await.then_some(()).ok_or(ServeError::Unflushed)
}
