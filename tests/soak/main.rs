//! What is too slow, or too much a matter of timing, for CI. `./dev soak` runs it.

mod faults;
mod network;
mod scale;

/// How often to do something: `MILLRACE_{name}`, if that is set.
fn rounds(name: &str, default: u32) -> u32 {
    let given = std::env::var(format!("MILLRACE_{name}"));
    given.map_or(default, |count| count.parse().expect("a count"))
}
