//! The target against a client that breaks the rules: over shared memory, Soft-RoCE and iWARP.

mod client;
mod scenarios;
mod scribbler;

use millrace_lab::rig::Rig;
use millrace_lab::{ADDRESS, Lab};
use millrace_reactor::{DEFAULT_PINNED_BYTES, Reactor};
use millrace_transport::{Census, Endpoint, census};

const LITTLE_MEMORY: usize = 6 << 20;

fn run(endpoint: Endpoint, pinned_bytes: usize, scenario: impl AsyncFnOnce(&Rig)) {
    Reactor::new(1 << 30).unwrap().block_on(async {
        let rig = Rig::start(&[endpoint], pinned_bytes, Default::default());
        scenario(&rig).await;
        rig.target.shutdown().await;
    });
}

fn over_shm(pinned_bytes: usize, scenario: impl AsyncFnOnce(&Rig)) {
    let folder = tempfile::tempdir().unwrap();
    run(Endpoint::Shm(folder.path().join("raw.sock")), pinned_bytes, scenario);
}

fn over_rdma(name: &str, scenario: impl AsyncFnOnce(&Rig)) {
    println!("{name}");
    run(Endpoint::Ip(format!("{ADDRESS}:5555").parse().unwrap()), DEFAULT_PINNED_BYTES, scenario);
    millrace_lab::wait_until("every RDMA object to be gone", || census() == Census::default());
}

macro_rules! on_every_fabric {
    ($($name:ident,)*) => {
        $(#[test]
        fn $name() {
            over_shm(DEFAULT_PINNED_BYTES, scenarios::$name);
        })*

        fn all_over_rdma() {
            $(over_rdma(stringify!($name), scenarios::$name);)*
        }
    };
}

on_every_fabric! {
    bad_logins_get_their_reasons,
    every_descriptor_form_moves_the_right_bytes,
    residuals_are_true,
    a_malformed_iu_costs_only_its_connection,
    overrunning_credits_costs_only_that_connection,
    abort_task_waits_for_the_disk_and_returns_the_credit,
    task_set_functions_cover_every_channel,
    a_replacing_login_waits_for_the_old_writes,
    logout_revocation_and_shutdown_end_sessions,
}

#[test]
fn logins_past_the_memory_budget_are_refused() {
    over_shm(LITTLE_MEMORY, scenarios::logins_past_the_memory_budget_are_refused);
}

#[test]
fn channels_of_one_nexus_are_limited() {
    over_shm(DEFAULT_PINNED_BYTES, scenarios::channels_of_one_nexus_are_limited);
}

#[test]
fn a_peer_that_corrupts_shared_memory_costs_only_its_connection() {
    over_shm(DEFAULT_PINNED_BYTES, scribbler::corrupt_rings_and_packets);
}

#[test]
fn in_guest_over_roce() {
    Lab::new().test(|| {
        all_over_rdma();
        over_rdma("a revoked key", scenarios::a_revoked_key_no_longer_works);
        over_rdma("a key that a response revokes", scenarios::a_response_revokes_the_key_if_asked);
    });
}

#[test]
fn in_guest_over_iwarp() {
    Lab::new().iwarp().test(all_over_rdma);
}
