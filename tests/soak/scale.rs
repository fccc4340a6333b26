//! Each host's share of a busy target. These are ratios of speeds, so they need a quiet machine.

use std::time::Duration;

use millrace_lab::crowd::{Crowd, Loads, check_memory, serve};
use millrace_lab::faults::{GUID, step};
use millrace_lab::{Daemon, Nuisance, in_guest, wait_until};
use millrace_transport::Destination;

const PINNED_MIB: u64 = 256;
/// The well-behaved hosts beside one that is not.
const NEIGHBOURS: u32 = 3;
const ROUNDS: usize = 3;

fn total(loads: &Loads) -> f64 {
    loads.shares(Duration::from_secs(1)).iter().sum::<u64>() as f64
}

fn shares_are_fair(daemon: &mut Daemon, crowd: &mut Crowd, hosts: usize, time: Duration) {
    step(&format!("{hosts} logins"), || crowd.add(hosts));
    let loads = crowd.verify();
    loads.wait_for_io(10);
    loads.finish();
    let loads = crowd.read();
    loads.wait_for_io(8);
    let shares = loads.shares(time);
    check_memory(daemon, PINNED_MIB);
    loads.finish();
    let fair = shares.iter().sum::<u64>() as f64 / hosts as f64;
    let least = shares.into_iter().min().unwrap() as f64 / fair;
    println!("of {hosts} hosts, the least served got {least:.2} of a fair {fair:.0} reads");
    assert!(least >= 0.5);
}

/// The median of what the neighbours keep, as a part of what they had just before.
fn kept_beside(what: &str, loads: &Loads, start: impl Fn() -> Nuisance) -> f64 {
    let mut kept = [(); ROUNDS].map(|()| {
        let (alone, _nuisance) = (total(loads), start());
        total(loads) / alone
    });
    kept.sort_by(f64::total_cmp);
    println!("beside a host that {what}, the others keep {kept:.2?}");
    kept[ROUNDS / 2]
}

fn nuisances_take_only_their_share(mut crowd: Crowd, to: &Destination) {
    crowd.keep_only(NEIGHBOURS as usize);
    let loads = crowd.read();
    loads.wait_for_io(100);
    let kept = [
        kept_beside("stops reading", &loads, || Nuisance::that_stops_reading(to.clone())),
        kept_beside("comes and goes", &loads, || Nuisance::that_comes_and_goes(to.clone())),
    ];
    loads.finish();
    crowd.leave();
    assert!(kept.iter().all(|kept| *kept >= f64::from(NEIGHBOURS) / f64::from(NEIGHBOURS + 1)));
}

#[test]
fn shares_over_shared_memory() {
    let mut daemon = serve("shm:$DIR/store.sock", PINNED_MIB);
    let socket = daemon.dir().join("store.sock");
    let mut crowd = Crowd::new(&format!("shm:{}?lun=0", socket.display()));
    shares_are_fair(&mut daemon, &mut crowd, 256, Duration::from_secs(3));
    nuisances_take_only_their_share(crowd, &Destination::Shm(socket));
    daemon.stop();
}

#[test]
fn shares_over_rdma() {
    in_guest(|| {
        let mut daemon = serve("192.0.2.1:5555", PINNED_MIB);
        let mut crowd = Crowd::new(&format!("srp://192.0.2.1/{GUID}/0?src=192.0.2.1"));
        shares_are_fair(&mut daemon, &mut crowd, 64, Duration::from_secs(6));
        let to = Destination::Ip { to: "192.0.2.1:5555".parse().unwrap(), from: None };
        nuisances_take_only_their_share(crowd, &to);
        // The fabric's own retries or our stall limit end it, whichever run out first.
        let _stalled = Nuisance::that_stops_reading(to);
        wait_until("it to be dropped", || daemon.counters().get("queue_pairs") == 0);
        daemon.stop();
    });
}
