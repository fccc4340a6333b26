//! The command line: parse, call, print.

mod attach;
mod bench;
mod config;
mod connect;
mod demo;
mod discover;
mod doctor;
mod manage;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use millrace_reactor::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// A polled-mode SRP target, SRP initiator and NFS-over-RDMA server.
#[derive(Parser)]
#[command(name = "millrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The socket of the daemon to manage [default: $MILLRACE_SOCKET, or /run/millrace/rpc.sock]
    #[arg(long, short = 's', global = true, value_name = "PATH", display_order = 900)]
    socket: Option<PathBuf>,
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
    #[command(flatten)]
    Manage(manage::Command),
    /// Show what this machine lacks, and the command that mends each.
    Doctor(doctor::Arguments),
    /// Print a shell's completion script.
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder.
    ManPages { folder: PathBuf },
}

fn run(Cli { command, socket }: Cli) -> anyhow::Result<()> {
    anyhow::ensure!(
        socket.is_none() || matches!(command, Command::Manage(_) | Command::Config(_)),
        "--socket is for the commands that manage a daemon; its own is rpc_socket under [daemon]"
    );
    let client = manage::Client::new(socket);
    match command {
        Command::Serve { config } => Ok(millrace_target_daemon::serve(&config)?),
        Command::Discover(arguments) => arguments.run(),
        Command::Demo => demo::run(),
        Command::Attach(arguments) => arguments.run(),
        Command::Detach(arguments) => arguments.run(),
        Command::Bench(arguments) => arguments.run(),
        Command::Config(command) => command.run(&client),
        Command::Manage(command) => command.run(&client),
        Command::Doctor(arguments) => arguments.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millrace", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::ManPages { folder } => {
            std::fs::create_dir_all(&folder)?;
            Ok(clap_mangen::generate_to(Cli::command(), folder)?)
        }
    }
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        // As under `| head`.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("millrace: {error:#}");
            ExitCode::FAILURE
        }
    }
}
