//! Runs the real target, initiator and NFS server on a strict, seeded, simulated machine.
//!
//! The product has no hooks for this. The program defines the functions of libibverbs and
//! librdmacm ([`fabric`]) and those of libc that wait or tell the time ([`kernel`]), so the linker
//! gives the product these. docs/simulation.md says what is modelled and what is checked.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    clippy::cast_sign_loss,
    reason = "C interfaces, and numbers that a scenario keeps small"
)]

#[macro_use]
mod report;
mod chance;
mod fabric;
mod kernel;
mod oracle;
mod runner;
mod scenario;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// Print every step, and the product's log
    #[arg(long)]
    trace: bool,
    /// Print a digest of all that happened in each seed
    #[arg(long)]
    digests: bool,
    /// Stop once this many seeds have failed
    #[arg(long, default_value_t = 10)]
    failures: u64,
}

fn main() -> std::io::Result<ExitCode> {
    runner::run(&Options::parse())
}
