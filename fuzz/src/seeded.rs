//! Each target on its seeds, and on a fixed series of damaged ones.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{GAP, local, nfs, scsi, srp, text};

fn exercise(run: fn(&[u8]), seeds: Vec<Vec<u8>>, cases: u32) {
    seeds.iter().for_each(|seed| run(seed));
    let byte = prop_oneof![Just(0), 0..9u8, Just(0xff), any::<u8>()];
    let damage =
        (vec((any::<Index>(), byte), 1..5), proptest::option::weighted(0.2, any::<Index>()));
    let inputs = (vec(select(seeds), 1..3), damage).prop_map(|(seeds, (changes, end))| {
        let mut input = seeds.join(GAP);
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut input) = byte);
        input.truncate(end.map_or(usize::MAX, |end| end.index(input.len())));
        input
    });
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        run(&input);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn rings_and_nbd_bear_any_bytes() {
    exercise(local::run, local::seeds(), 2000);
}

#[test]
fn nfs_bears_any_bytes() {
    exercise(nfs::run, nfs::seeds(), 3000);
}

#[test]
fn scsi_bears_any_bytes() {
    exercise(scsi::run, scsi::seeds(), 5000);
}

#[test]
fn srp_bears_any_bytes() {
    exercise(srp::run, srp::seeds(), 20_000);
}

#[test]
fn files_and_requests_bear_any_text() {
    exercise(text::run, text::seeds(), 3000);
}
