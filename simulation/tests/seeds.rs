//! The fixed seeds, and their replay.

use std::process::Command;

/// What the fixed seeds must meet, so that they cannot pass by doing nothing.
const EXPECTED: [&str; 34] = [
    "devices like mlx5",
    "devices like irdma",
    "devices like bnxt_re",
    "devices like cxgb4",
    "devices like hfi1",
    "seeds of native SRP",
    "seeds of SRP by IP",
    "faults: a thread stalls",
    "faults: a poller freezes under load",
    "faults: a verbs or CM call fails",
    "faults: a chain is posted in part",
    "faults: a link is cut",
    "faults: a queue pair fails",
    "faults: a device vanishes",
    "faults: a process is killed",
    "faults: a machine loses power",
    "faults: a process is stopped and started",
    "faults: the disk fails a request",
    "faults: the disk hangs on a request",
    "faults: an NFS client sends a bad key",
    "blocks that lost unflushed writes",
    "messages that came before ESTABLISHED",
    "requests that overtook a READ",
    "windows whose key wrapped",
    "keys that the peer invalidated",
    "SRP aborts",
    "SRP LUN resets",
    "SRP writes served at once",
    "SRP tables outside the IU",
    "NFS position-zero chunks",
    "NFS Read chunks",
    "NFS Write chunks",
    "NFS Reply chunks",
    "NFS malformed chunk lists",
];

/// Its output, if every seed passes.
fn simulate(arguments: &str) -> String {
    let program = env!("CARGO_BIN_EXE_millrace-simulation");
    let output = Command::new(program).args(arguments.split(' ')).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

fn digests(arguments: &str) -> Vec<String> {
    let output = simulate(&format!("--digests {arguments}"));
    let lines = output.lines().filter_map(|line| line.strip_prefix("seed ")?.split_once(": "));
    lines.map(|(_, digest)| digest.into()).collect()
}

#[test]
fn the_fixed_seeds_pass_and_meet_every_fault() {
    let summary = simulate("--seeds 2000");
    for name in EXPECTED {
        assert!(summary.contains(name), "no seed met {name:?}:\n{summary}");
    }
}

#[test]
fn a_seed_replays_identically() {
    let mut first = digests("--seeds 200");
    assert_eq!(first, digests("--seeds 200"));
    for seed in (0..200).step_by(20) {
        let alone = digests(&format!("--first {seed} --trace"));
        assert_eq!(alone, [first[seed].clone()], "seed {seed}, alone and traced");
    }
    first.sort();
    first.dedup();
    assert_eq!(first.len(), 200, "each seed has a digest of its own");
}
