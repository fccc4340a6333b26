//! Leases, grace and reclaim.

use std::fs;

use millrace_lab::nfs::v4::*;
use millrace_lab::{sh, sh_fails, wait_for, wait_until};

use super::{OPEN, Served, config, export, free_port};

/// A client of that name with byte 0 of a file of that name locked.
fn holder(served: &Served, name: &str) -> (Session, Open) {
    let mut session = served.session(name);
    let file = served.file(&mut session, name);
    let open = session.open(&file, "owner", [BOTH, 0]).unwrap();
    session.lock(&open, 0, false).unwrap();
    (session, open)
}

fn crash(served: &mut Served) {
    served.daemon.kill();
    served.daemon.restart();
}

#[test]
fn grace_lasts_only_until_every_client_is_back() {
    let mut served = Served::new();
    let mut leaving = served.session("unmounts");
    leaving.rpc.compound(&[op(44).raw(&leaving.id)]).unwrap();
    leaving.rpc.compound(&[op(57).long(leaving.client)]).unwrap();
    crash(&mut served);
    let [(mut before, first), (_, second)] = ["one", "two"].map(|name| holder(&served, name));
    served.session("idle");
    crash(&mut served);
    before.rpc = served.client();
    assert_eq!(before.run(&[]), Err(BADSESSION));

    let mut newcomer = Session::reclaiming(served.client(), "newcomer");
    assert_eq!(newcomer.reclaim(&first.handle, "owner", [BOTH, 0]), Err(NO_GRACE));
    newcomer.finish_reclaiming();
    for (name, old) in [("one", &first), ("two", &second)] {
        assert_eq!(newcomer.open(&first.handle, "owner", [BOTH, 0]), Err(GRACE));
        let mut session = Session::reclaiming(served.client(), name);
        assert_eq!(session.read(old), Err(BAD_STATEID));
        let open = session.reclaim(&old.handle, "owner", [BOTH, 0]).unwrap();
        session.lock(&open, 0, true).unwrap();
        session.write(&open, "at once").unwrap();
        session.finish_reclaiming();
        assert_eq!(session.lock(&open, 1, true), Err(NO_GRACE));
    }
    assert_eq!(newcomer.open(&first.handle, "owner", [BOTH, 0]), Err(GRACE));
    served.session("idle");
    let open = newcomer.open(&first.handle, "owner", [BOTH, 0]).unwrap();
    assert_eq!(newcomer.lock(&open, 0, false), Err(DENIED));
}

#[test]
fn a_silent_client_loses_its_locks_for_good() {
    let mut served = Served::leased(10, OPEN);
    let (mut silent, held) = holder(&served, "silent");
    let mut waiting = served.session("waiting");
    let open = waiting.open(&held.handle, "owner", [BOTH, 0]).unwrap();
    wait_until("the lease to end", || waiting.lock(&open, 0, false).is_ok());
    assert_eq!(silent.read(&held), Err(BADSESSION));

    crash(&mut served);
    let mut silent = Session::reclaiming(served.client(), "silent");
    assert_eq!(silent.reclaim(&held.handle, "owner", [BOTH, 0]), Err(NO_GRACE));
}

#[test]
fn a_client_that_misses_grace_cannot_reclaim_after_the_next_crash() {
    let mut served = Served::leased(10, OPEN);
    let (_, held) = holder(&served, "late");
    crash(&mut served);
    let mut other = served.session("other");
    wait_for("grace to end", || other.open(&held.handle, "owner", [BOTH, 0]).ok());
    crash(&mut served);
    let mut late = Session::reclaiming(served.client(), "late");
    assert_eq!(late.reclaim(&held.handle, "owner", [BOTH, 0]), Err(NO_GRACE));
}

#[test]
fn reclaims_that_keep_coming_prolong_grace_but_not_for_ever() {
    let mut served = Served::leased(10, OPEN);
    let (_, held) = holder(&served, "slow");
    served.daemon.kill();
    let killed = std::time::Instant::now();
    served.daemon.restart();
    let mut slow = Session::reclaiming(served.client(), "slow");
    wait_until("grace to end", || slow.reclaim(&held.handle, "owner", [BOTH, 0]) == Err(NO_GRACE));
    assert!(killed.elapsed().as_secs() >= 15, "it ended after one lease");
}

#[test]
fn a_damaged_record_is_reported_and_grants_no_reclaim() {
    let mut served = Served::new();
    let damages: [fn(String) -> String; 2] =
        [|text| text[..text.len() / 2].into(), |text| text.replace("\"uid\":0", "\"uid\":1")];
    for (name, damage) in ["cut", "altered"].into_iter().zip(damages) {
        let (_, held) = holder(&served, name);
        served.daemon.kill();
        for record in fs::read_dir(served.daemon.dir().join("state/nfs/clients")).unwrap() {
            let path = record.unwrap().path();
            fs::write(&path, damage(fs::read_to_string(&path).unwrap())).unwrap();
        }
        served.daemon.restart();
        assert!(served.daemon.wait_for_line("grants no reclaim").contains("damaged"));
        let mut session = Session::reclaiming(served.client(), name);
        assert_eq!(session.reclaim(&held.handle, "owner", [BOTH, 0]), Err(NO_GRACE));
    }
}

#[test]
fn an_administrator_sees_clients_and_expires_one() {
    let (mut served, metrics) = (Served::new(), free_port());
    let nfs = config(served.port, &export(&served.export, OPEN));
    served.daemon.write_config(format!("[daemon]\nmetrics = '127.0.0.1:{metrics}'\n{nfs}"));
    crash(&mut served);
    let (mut dead, held) = holder(&served, "dead\x1b[2J");
    let millrace = format!("MILLRACE_SOCKET={} millrace", served.daemon.rpc_socket().display());

    let (id, status) = (format!("{:016x}", dead.client), sh(format!("{millrace} status")));
    let row: Vec<_> =
        status.lines().find(|it| it.contains(&id)).unwrap().split_whitespace().collect();
    assert_eq!([row[1], row[2], row[3], row[5]], ["127.0.0.1", "1", "1", "dead\\u{1b}[2J"]);
    let page = sh(format!(
        "exec 3<>/dev/tcp/127.0.0.1/{metrics}; printf 'GET /metrics HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3"
    ));
    assert!(page.contains("millrace_nfs_locks{address=\"127.0.0.1\"} 1"), "{page}");

    sh(format!("{millrace} nfs expire {id}"));
    assert!(sh_fails(format!("{millrace} nfs expire {id}")).contains(&id));
    assert_eq!(sh(format!("{millrace} nfs clients --json")), "[]");
    assert_eq!(dead.read(&held), Err(BADSESSION));
    let mut other = served.session("other");
    let open = other.open(&held.handle, "owner", [BOTH, 0]).unwrap();
    other.lock(&open, 0, false).unwrap();
}
