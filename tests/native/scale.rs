//! Many hosts, and badly behaved ones, over shared memory. The soak measures their shares.

use millrace_lab::crowd::{Crowd, check_memory, serve};
use millrace_lab::{Daemon, Nuisance, wait_until};
use millrace_transport::Destination;

fn start(pinned_mib: u64) -> (Daemon, Crowd) {
    let daemon = serve("shm:$DIR/store.sock", pinned_mib);
    let crowd = Crowd::new(&format!("shm:{}/store.sock?lun=0", daemon.dir().display()));
    (daemon, crowd)
}

fn until_channels(daemon: &mut Daemon, count: u64) {
    wait_until("the others to have gone", || daemon.counters().get("queue_pairs") == count);
}

#[test]
fn hundreds_of_hosts_fit_the_budget_and_outlast_nuisances() {
    let (mut daemon, mut crowd) = start(128);
    let descriptors = daemon.open_descriptors();
    crowd.add(256);
    let loads = crowd.verify();
    loads.wait_for_io(20);

    let to = Destination::Shm(daemon.dir().join("store.sock"));
    let stalled = Nuisance::that_stops_reading(to.clone());
    let restless = Nuisance::that_comes_and_goes(to);
    loads.wait_for_io(20);
    check_memory(&mut daemon, 128);
    drop((stalled, restless));
    loads.finish();

    crowd.leave();
    until_channels(&mut daemon, 0);
    wait_until("their descriptors to close", || daemon.open_descriptors() <= descriptors);
    daemon.stop();
}

#[test]
fn a_login_past_the_budget_is_told_why_and_harms_nobody() {
    let (mut daemon, mut crowd) = start(16);
    crowd.add(4);
    let loads = crowd.verify();
    loads.wait_for_io(20);
    let refusal = (0..100).find_map(|_| crowd.try_add().err()).expect("a refusal").to_string();
    assert!(refusal.contains("out of resources; see its log"), "{refusal}");
    daemon.wait_for_line("pinned_memory of 16 MiB is used up; raise it");
    loads.wait_for_io(20);
    check_memory(&mut daemon, 16);

    crowd.keep_only(4);
    until_channels(&mut daemon, 8);
    crowd.add(1);
    loads.finish();
    crowd.leave();
    daemon.stop();
}
