//! Log lines go to standard error; what a script waits for goes to standard output.

use std::fmt::Display;
use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

pub type LogLevel = reload::Handle<LevelFilter, Registry>;

pub fn start() -> LogLevel {
    let (filter, level) = reload::Layer::new(LevelFilter::INFO);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    // The journal has its own timestamps.
    let under_systemd = std::env::var_os("JOURNAL_STREAM").is_some();
    let lines = if under_systemd { lines.without_time().boxed() } else { lines.boxed() };
    drop(tracing_subscriber::registry().with(filter).with(lines).try_init());
    level
}

/// A reader that has gone away must not stop the daemon, as `println!` would.
pub fn announce(line: impl Display) {
    drop(writeln!(io::stdout(), "{line}"));
}
