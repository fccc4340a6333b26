//! Faults under verified I/O from every kind of client. CI runs each a few times, and the soak
//! runs them often.

mod clients;
mod power;
mod stage;
mod witness;

use std::time::Instant;

pub use clients::{Clients, GUID, Way};
pub use power::cut_the_power;
pub use stage::Stage;
pub use witness::{Stable, Witness};

/// Runs `body`, and prints how long it took.
pub fn step<T>(what: &str, body: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = body();
    println!("{what}: {:.1} s", start.elapsed().as_secs_f64());
    outcome
}
