//! The command line: parse, call, print.

mod attach;
mod bench;
mod config;
mod connect;
mod demo;
mod discover;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use millrace_reactor::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// A polled-mode SRP target, SRP initiator and NFS-over-RDMA server.
#[derive(Parser)]
#[command(name = "millrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground.
    Serve {
        #[arg(long, short, value_name = "FILE", default_value = "/etc/millrace/millrace.toml")]
        config: PathBuf,
    },
    /// Run a target and an initiator together, with no set-up, and measure them.
    Demo,
    /// List SRP targets, with their profiles and the ways to log in to them.
    Discover(discover::Arguments),
    /// Make a LUN a block device of this host, and print its path.
    Attach(attach::Attach),
    /// End a device that `attach` made.
    Detach(attach::Detach),
    /// Measure a LUN. The options mean what fio's do.
    Bench(bench::Arguments),
    /// Work with configuration files.
    #[command(subcommand)]
    Config(config::Command),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve { config } => Ok(millrace_target_daemon::serve(&config)?),
        Command::Discover(arguments) => arguments.run(),
        Command::Demo => demo::run(),
        Command::Attach(arguments) => arguments.run(),
        Command::Detach(arguments) => arguments.run(),
        Command::Bench(arguments) => arguments.run(),
        Command::Config(command) => command.run(),
    }
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("millrace: {error:#}");
            ExitCode::FAILURE
        }
    }
}
