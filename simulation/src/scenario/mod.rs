//! What a seed does: one server and a host or two, under load and faults, and then in calm.

mod caller;
mod disk;
mod host;
mod nfs;
mod nfs_client;
mod scattering_host;
mod server;
mod srp;

use std::path::Path;
use std::time::Duration;

pub use disk::{disk_delay, read_file, write_file};
use millrace_reactor::{PollerSettings, Pollers, Region};

use crate::oracle::ledger;
use crate::{chance, fabric, kernel};

/// Longer than every fault of a seed, end to end.
const RECOVERY_LIMIT: Duration = Duration::from_secs(240);

pub fn play(folder: &Path) {
    // A small disk makes requests collide. A large one lets them span several buffers.
    let blocks = if chance::one_in(128) { 6144 } else { chance::pick(&[8, 32, 128]) };
    ledger(|it| it.format(blocks));
    if chance::one_in(4) {
        nfs::play(folder)
    } else {
        srp::play()
    }
    let mut patience = Patience::new();
    while let Some(kind) = fabric::leftovers().or((Region::live() > 0).then_some("memory")) {
        std::thread::sleep(patience.pause(format_args!("{kind} is never given back")));
    }
}

fn start_pollers(count: usize) -> Pollers {
    let cores = vec![rustix::thread::sched_getcpu(); count];
    Pollers::start(&PollerSettings::on(cores)).expect("pollers")
}

/// For waiting on what must come true.
struct Patience(Duration);

impl Patience {
    fn new() -> Self {
        Self(kernel::now())
    }

    fn pause(&mut self, complaint: impl std::fmt::Display) -> Duration {
        let waited = kernel::now() - self.0;
        require!(waited < RECOVERY_LIMIT, "{complaint}");
        waited.clamp(Duration::from_millis(2), Duration::from_secs(1))
    }
}
