//! Version 4's tree, sessions, opens and limits.

use std::fs;

use millrace_lab::nfs::v3::{ACCES, INVAL, NOENT, ROFS, STALE};
use millrace_lab::nfs::v4::*;
use millrace_lab::nfs::{RpcClient, Xdr};

use super::{OPEN, Served, config, export};

#[test]
fn a_host_sees_only_the_way_to_its_own_exports() {
    let mut served = Served::new();
    let top = served.folder.path().to_owned();
    let [theirs, inner] = [top.join("theirs"), served.export.join("inner")];
    fs::create_dir(&theirs).and(fs::create_dir(&inner)).unwrap();
    let exports = [
        export(&served.export, OPEN),
        export(&theirs, "allow = ['127.0.0.2']\nreserved_port = false"),
        export(&inner, &format!("{OPEN}\nread_only = true")),
    ];
    served.daemon.stop();
    served.daemon.write_config(config(served.port, &exports.concat()));
    served.daemon.restart();

    let mut session = served.session("one");
    let above = session.handle(&walk(&top)).unwrap();
    assert_eq!(session.names(&above), ["export"]);
    for hidden in ["theirs", "secret"] {
        assert_eq!(session.handle(&walk(top.join(hidden))), Err(NOENT));
    }
    let mkdir = op(6).words(&[2]).opaque("new").words(&[0, 0]);
    assert_eq!(session.on(&above, mkdir.clone()), Err(ROFS));
    let [root, inner] = [&served.export, &inner].map(|path| session.handle(&walk(path)).unwrap());
    assert_eq!(session.on(&inner, mkdir), Err(ROFS), "the inner export has its own terms");
    assert_eq!(session.handle(&[putfh(&inner), op(16)]).unwrap(), root);
    assert_eq!(session.handle(&[putfh(&root), op(16)]).unwrap(), above);
    for name in ["..", "../secret"] {
        assert_eq!(session.on(&root, op(15).opaque(name)), Err(10041), "BADNAME");
    }

    let mut other = Session::new(RpcClient::connect(2, served.port), "two");
    assert_eq!(other.names(&above), ["theirs"]);
    assert_eq!(other.on(&root, op(10)), Err(ACCES));
    assert_eq!(RpcClient::connect(3, served.port).exchange_id("three", 1), Err(ACCES));
}

#[test]
fn a_reply_lost_with_its_connection_is_replayed() {
    let served = Served::new();
    let mut session = served.session("one");
    let root = session.handle(&walk(&served.export)).unwrap();
    fs::write(served.export.join("file"), "").unwrap();
    let remove = session.message(&[putfh(&root), op(28).opaque("file")]);
    session.rpc.send(&remove);
    session.rpc = served.client();
    millrace_lab::wait_until("the removal", || !served.export.join("file").exists());
    fs::write(served.export.join("file"), "a newer one").unwrap();
    let replayed = millrace_lab::wait_for("its reply", || {
        session.rpc.send(&remove);
        Some(session.rpc.compound_results()).filter(|reply| *reply != Err(DELAY))
    });
    assert!(replayed.is_ok() && served.export.join("file").exists());

    session.sequence += 1;
    assert_eq!(session.on(&root, op(28).opaque("file")), Err(SEQ_MISORDERED));
    session.sequence -= 3;
    assert_eq!(session.run(&[]), Err(10076), "SEQ_FALSE_RETRY");
    assert!(served.export.join("file").exists());
    session.on(&root, op(28).opaque("file")).unwrap();
}

#[test]
fn opens_and_locks_bind_other_clients() {
    let served = Served::new();
    let (mut one, mut two) = (served.session("one"), served.session("two"));
    let file = served.file(&mut one, "file");
    let guarding = one.open(&file, "owner", [READ, WRITE]).unwrap();
    assert_eq!(two.open(&file, "owner", [WRITE, 0]), Err(SHARE_DENIED));
    let root = two.handle(&walk(&served.export)).unwrap();
    let truncate = Session::opening("owner", [WRITE, 0]).words(&[1, 0, 1, 1 << 4, 8, 0, 0, 0]);
    assert_eq!(two.on(&root, truncate.opaque("file")), Err(SHARE_DENIED));
    assert_eq!(two.write(&Open { stateid: vec![0; 16], ..guarding.clone() }, "no"), Err(LOCKED));
    assert_eq!(two.read(&guarding), Err(BAD_STATEID), "it is another client's");
    assert_eq!(one.write(&guarding, "no"), Err(OPENMODE));
    assert_eq!(one.lock(&guarding, 0, false), Err(OPENMODE));

    let widened = one.open(&file, "owner", [BOTH, 0]).unwrap();
    let mut future = widened.clone();
    future.stateid[3] += 1;
    assert_eq!((one.close(&guarding), one.close(&future)), (Err(OLD_STATEID), Err(BAD_STATEID)));
    assert_eq!(one.read(&widened).unwrap(), b"file", "none of that changed anything");
    one.close(&widened).unwrap();
    assert_eq!(one.read(&widened), Err(BAD_STATEID));

    let [first, second] =
        [&mut one, &mut two].map(|it| it.open(&file, "owner", [BOTH, 0]).unwrap());
    one.lock(&first, 5, false).unwrap();
    assert_eq!((two.lock(&second, 5, false), two.lock(&second, 6, false)), (Err(DENIED), Ok(())));
    one.close(&first).unwrap();
    two.lock(&second, 5, false).unwrap();

    served.file(&mut one, "newer");
    one.run(&[putfh(&root), op(32), op(29).opaque("newer").opaque("file")]).unwrap();
    assert_eq!(two.read(&second).unwrap(), b"file", "it outlives its name while it is open");
    two.close(&second).unwrap();
    assert_eq!(two.on(&file, op(9).words(&[0])), Err(STALE));
}

#[test]
fn the_change_attribute_changes_with_every_change_and_no_other() {
    let served = Served::new();
    let mut session = served.session("one");
    let (file, root) =
        (served.file(&mut session, "file"), session.handle(&walk(&served.export)).unwrap());
    let (open, mut seen) =
        (session.open(&file, "owner", [BOTH, 0]).unwrap(), std::collections::HashSet::new());
    for _ in 0..200 {
        session.write(&open, "same").unwrap();
        assert!(seen.insert(session.change(&file)));
    }
    let before = session.change(&root);
    session.run(&[putfh(&root), op(32), op(29).opaque("file").opaque("file")]).unwrap();
    assert_eq!(session.change(&root), before);
}

#[test]
fn a_name_is_taken_over_only_by_a_reboot_or_when_idle() {
    let served = Served::with("allow = ['127.0.0.0/8']\nreserved_port = false");
    let (mut one, mut other) = (served.session("localhost"), served.session("other"));
    let file = served.file(&mut one, "file");
    one.open(&file, "owner", [READ, BOTH]).unwrap();
    assert_eq!(RpcClient::connect(2, served.port).exchange_id("localhost", 2), Err(CLID_INUSE));

    let mut rebooted = served.client();
    let registered = rebooted.exchange_id("localhost", 2).unwrap();
    assert_eq!(other.open(&file, "owner", [READ, 0]), Err(SHARE_DENIED));
    let id = rebooted.create_session(registered).unwrap();
    other.open(&file, "owner", [READ, 0]).unwrap();
    assert_eq!(one.run(&[]), Err(BADSESSION));

    rebooted.compound(&[op(44).raw(&id)]).unwrap();
    one.rpc.ids = vec![7, 7];
    one.rpc.exchange_id("localhost", 3).unwrap();
    assert_eq!(rebooted.create_session((registered.0, registered.1 + 1)), Err(STALE_CLIENTID));
    assert_eq!(rebooted.compound(&[op(42).long(1).opaque("flags").words(&[4, 0, 0])]), Err(INVAL));
}

#[test]
fn each_limit_has_its_error_and_leaves_others_their_share() {
    const MOST: u64 = 1 << 16;
    let served = Served::with("allow = ['127.0.0.0/8']\nreserved_port = false");
    let (mut greedy, mut other) =
        (served.session("greedy"), Session::new(RpcClient::connect(2, served.port), "other"));
    let file = served.file(&mut greedy, "file");
    assert_eq!(greedy.run(&vec![op(24); 64]), Err(10070), "TOO_MANY_OPS");
    greedy.sequence -= 1;
    assert_eq!(
        greedy.rpc.compound(&[op(53).raw(&greedy.id).words(&[1, 128, 0, 0])]),
        Err(10053),
        "BADSLOT"
    );
    assert_eq!(greedy.run(&[op(9999)]), Err(10044), "OP_ILLEGAL");
    assert_eq!(greedy.run(&[op(22).words(&[u32::MAX])]), Err(10036), "BADXDR");
    assert_eq!(greedy.on(&file, op(7).long(0)), Err(10004), "NOTSUPP");
    let version_4_0 = greedy.rpc.call([100_003, 4, 1], &Xdr::new().words(&[0, 0, 1, 24]));
    assert_eq!(version_4_0.unwrap().word(), 10021, "MINOR_VERS_MISMATCH");

    let open = greedy.open(&file, "owner", [BOTH, 0]).unwrap();
    let mut repeat = |count: u64, operation: &dyn Fn(u64) -> Xdr| {
        for batch in (0..count).collect::<Vec<_>>().chunks(50) {
            let operations = [putfh(&file)].into_iter().chain(batch.iter().map(|&n| operation(n)));
            greedy.run(&operations.collect::<Vec<_>>()).unwrap();
        }
    };
    repeat(MOST, &|n| Session::locking(&open, 2 * n, false));
    repeat(MOST - 2, &|n| Session::opening(&n.to_string(), [READ, 0]).words(&[0, 4]));
    assert_eq!(greedy.lock(&open, 4 * MOST, false), Err(DELAY));
    assert_eq!(greedy.open(&file, "one more", [READ, 0]), Err(28), "NOSPC");
    for session in 2..=8 {
        greedy.rpc.create_session((greedy.client, session)).unwrap();
    }
    assert_eq!(greedy.rpc.create_session((greedy.client, 9)), Err(28), "NOSPC");
    (1..2048).for_each(|n| _ = greedy.rpc.exchange_id(&n.to_string(), 1).unwrap());
    assert_eq!(greedy.rpc.exchange_id("one more", 1), Err(DELAY));

    other.rpc.exchange_id("one more", 1).unwrap();
    let open = other.open(&file, "owner", [BOTH, 0]).unwrap();
    other.lock(&open, 1, false).unwrap();
    assert!(served.daemon.resident_kib() < 96 << 10);
}
