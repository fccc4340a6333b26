//! Log lines go to standard error; what a script waits for goes to standard output.

use std::fmt::Display;
use std::io::{self, Write};

use millrace_config::rpc::LogLevel;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

pub struct Log {
    handle: reload::Handle<LevelFilter, Registry>,
    level: LogLevel,
}

impl Log {
    pub fn start() -> Self {
        let (filter, handle) = reload::Layer::new(LevelFilter::INFO);
        let lines =
            fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        // The journal has its own timestamps.
        let under_systemd = std::env::var_os("JOURNAL_STREAM").is_some();
        let lines = if under_systemd { lines.without_time().boxed() } else { lines.boxed() };
        drop(tracing_subscriber::registry().with(filter).with(lines).try_init());
        Self { handle, level: LogLevel::default() }
    }

    pub fn level(&self) -> LogLevel {
        self.level
    }

    pub fn set_level(&mut self, level: LogLevel) {
        self.level = level;
        drop(self.handle.reload(match level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warning => LevelFilter::WARN,
            LogLevel::Notice | LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        }));
    }
}

/// A reader that has gone away must not stop the daemon, as `println!` would.
pub fn announce(line: impl Display) {
    drop(writeln!(io::stdout(), "{line}"));
}
