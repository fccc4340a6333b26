//! Persistent reservations, and RESERVE and RELEASE.

use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::Stability;
use millrace_reactor::{block_on, oneshot};
use millrace_scsi::TaskAttribute::Simple;
use millrace_scsi::*;

use crate::host::*;

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const MOVE: u8 = 7;

fn list(key: u64, action_key: u64, rest: &str) -> Vec<u8> {
    hex(&format!("{key:016x} {action_key:016x} {rest}"))
}

fn transport_id(host: u8) -> String {
    format!("04 00000000000000 {}", format!("{host:02x}").repeat(16))
}

impl Host {
    async fn send(&self, action: u8, kind: u8, list: &[u8]) -> Reply {
        self.run(&hex(&format!("5f {action:02x} {kind:02x} 0000 {:08x} 00", list.len())), list)
            .await
    }

    async fn out(&self, action: u8, kind: u8, key: u64, action_key: u64) -> Reply {
        self.send(action, kind, &list(key, action_key, "00000000 00 000000")).await
    }

    async fn keys(&self) -> Vec<u8> {
        self.ask("5e 00 0000000000 ffff 00").await.unwrap()[8..]
            .chunks(8)
            .map(|key| key[7])
            .collect()
    }

    /// The holder's key and the type.
    async fn reservation(&self) -> Option<(u8, u8)> {
        let data = self.ask("5e 01 0000000000 ffff 00").await.unwrap();
        (data.len() > 8).then(|| (data[15], data[21]))
    }

    async fn rights(&self) -> &'static str {
        match (self.read(0, 1).await, self.write(0, &[0; 512]).await) {
            (Ok(_), Ok(_)) => "rw",
            (Ok(_), write) if write == CONFLICT => "r",
            (read, write) if read == CONFLICT && write == CONFLICT => "",
            other => panic!("{other:?}"),
        }
    }
}

/// Hosts 1 and 2 are registered, with their numbers as keys.
async fn cluster(unit: &Arc<LogicalUnit>) -> [Host; 3] {
    let luns = map(&[unit]);
    let hosts = [
        Host::new(1, luns.clone()).await,
        Host::new(2, luns.clone()).await,
        Host::new(3, luns).await,
    ];
    for (key, host) in (1..=2).zip(&hosts) {
        assert_eq!(host.out(REGISTER, 0, 0, key).await, GOOD);
    }
    hosts
}

#[test]
fn each_type_gives_its_rights_and_ends_in_its_own_way() {
    for (kind, registrant, stranger) in
        [(1, "r", "r"), (3, "", ""), (5, "rw", "r"), (6, "rw", ""), (7, "rw", "r"), (8, "rw", "")]
    {
        block_on(async {
            let [one, two, three] = cluster(&unit_on(ram())).await;
            assert_eq!(three.out(RESERVE, kind, 0, 0).await, CONFLICT);
            assert_eq!(one.out(RESERVE, kind, 2, 0).await, CONFLICT);
            assert_eq!(one.out(RESERVE, kind, 1, 0).await, GOOD);
            assert_eq!(two.out(RESERVE, kind, 2, 0).await, if kind < 7 { CONFLICT } else { GOOD });
            assert_eq!(
                [one.rights().await, two.rights().await, three.rights().await],
                ["rw", registrant, stranger]
            );
            assert_eq!(three.reservation().await, Some(((kind < 7).into(), kind)));
            assert_eq!(
                code(one.out(RELEASE, 9 - kind, 1, 0).await),
                Code::INVALID_RELEASE_OF_RESERVATION
            );
            assert_eq!(one.out(REGISTER, 0, 1, 0).await, GOOD);
            assert_eq!(three.reservation().await.is_some(), kind >= 7);
            assert_eq!(
                two.attentions().await == [Code::RESERVATIONS_RELEASED],
                matches!(kind, 5 | 6)
            );
            assert_eq!(two.out(REGISTER, 0, 2, 0).await, GOOD);
            assert_eq!((three.reservation().await, three.rights().await), (None, "rw"));
        });
    }
}

#[test]
fn preempting_moving_and_clearing() {
    block_on(async {
        let unit = unit_on(ram());
        unit.set_ports(vec![PortGroup { ports: vec![1, 2, 3], ..PortGroup::default() }]);
        let [one, two, three] = cluster(&unit).await;
        three.out(REGISTER, 0, 0, 3).await.unwrap();
        one.out(RESERVE, 1, 1, 0).await.unwrap();
        assert_eq!(two.out(PREEMPT, 3, 2, 9).await, CONFLICT);
        assert_eq!(bad_parameter(two.out(PREEMPT, 3, 2, 0).await), 8);
        assert_eq!(code(two.out(PREEMPT, 2, 2, 1).await), Code::INVALID_FIELD_IN_CDB);
        assert_eq!(two.out(PREEMPT, 3, 2, 1).await, GOOD);
        assert_eq!(one.attentions().await, [Code::REGISTRATIONS_PREEMPTED]);
        assert_eq!(three.attentions().await, [Code::RESERVATIONS_RELEASED]);
        assert_eq!((one.keys().await, one.reservation().await), (vec![2, 3], Some((2, 3))));

        let to_one =
            |port: u16| list(2, 7, &format!("00 02 {port:04x} 00000018 {}", transport_id(1)));
        assert_eq!(bad_parameter(two.send(MOVE, 3, &to_one(9)).await), 18);
        assert_eq!(two.send(MOVE, 3, &to_one(1)).await, GOOD);
        assert_eq!([one.rights().await, two.rights().await], ["rw", ""]);
        let status = one.ask("5e 03 0000000000 0038 00").await.unwrap();
        let holder =
            format!("0000000000000007 00000000 01 03 00000000 0001 00000018 {}", transport_id(1));
        assert_eq!(status, hex(&format!("00000005 00000060 {holder}")));

        assert_eq!(three.out(CLEAR, 0, 3, 0).await, GOOD);
        assert_eq!(one.attentions().await, [Code::RESERVATIONS_PREEMPTED]);
        let with_two = list(0, 5, &format!("00000000 0c 000000 00000018 {}", transport_id(2)));
        assert_eq!(one.send(REGISTER, 0, &with_two).await, GOOD);
        assert_eq!(one.keys().await, [5; 6]);
        assert_eq!(two.out(RESERVE, 8, 5, 0).await, GOOD);
        assert_eq!(two.out(PREEMPT, 1, 5, 0).await, GOOD);
        assert_eq!((two.keys().await, two.reservation().await), (vec![5], Some((5, 1))));
    });
}

#[test]
fn no_write_of_a_fenced_host_lands_after_preempt_and_abort() {
    block_on(async {
        let disk = Slow::new();
        let [one, two, _] = cluster(&unit_on(disk.clone())).await;
        one.out(RESERVE, 5, 1, 0).await.unwrap();
        disk.stall(true);
        let in_back_end = one.start_write(0, 1, Simple);
        let (arrive, delay) = oneshot::channel();
        let data = Data { out: vec![2; 512], delay: Some(delay), ..Data::default() };
        let on_the_wire = one.start(2, Simple, &cdb::write(1, 1, Stability::Cached), data);
        disk.await_writes(1).await;
        let two = Rc::new(two);
        let same = two.clone();
        let mut fence = Job::start(async move { same.out(PREEMPT_AND_ABORT, 5, 2, 1).await });
        assert!(fence.is_waiting().await);
        disk.stall(false);
        assert_eq!(fence.end().await, GOOD);
        two.write(0, &[9; 1024]).await.unwrap();
        arrive.send(());
        assert_eq!([in_back_end.end().await, on_the_wire.end().await], [GOOD, ABORTED]);
        assert_eq!(two.read(0, 2).await, Ok(vec![9; 1024]));
    });
}

#[test]
fn reservations_outlast_the_daemon_and_with_aptpl_the_machine() {
    let store = Arc::new(Store::default());
    let start = |boot| stored_unit(ram(), &store, &Arc::default(), boot);
    let after = async |boot| Host::new(2, map(&[&start(boot).unwrap()])).await.rights().await;
    block_on(async {
        let [one, ..] = cluster(&start("a").unwrap()).await;
        one.out(RESERVE, 1, 1, 0).await.unwrap();
        assert_eq!([after("a").await, after("b").await], ["r", "rw"]);
        one.send(REGISTER, 0, &list(1, 1, "00000000 01 000000")).await.unwrap();
        assert_eq!(after("b").await, "r");
        *store.full.lock() = true;
        assert_eq!(code(one.out(CLEAR, 0, 1, 0).await), Code::INTERNAL_TARGET_FAILURE);
        assert_eq!(one.reservation().await, Some((1, 1)));
    });
    store.record.lock().as_mut().unwrap().truncate(40);
    assert!(start("a").unwrap_err().to_string().contains("cannot read the reservations"));
}

#[test]
fn reserve_lasts_until_release_reset_or_logout() {
    let (reserve, release) = ("16 00000000 00", "57 0000000000000000 00");
    block_on(async {
        let luns = map(&[&unit_on(ram())]);
        let (one, two) = (Host::new(1, luns.clone()).await, Host::new(2, luns).await);
        assert_eq!([one.ask(reserve).await, two.ask(reserve).await], [GOOD, CONFLICT]);
        assert_eq!((two.ask(release).await, two.rights().await), (GOOD, ""));
        assert_eq!(one.out(REGISTER, 0, 0, 1).await, CONFLICT);
        assert_eq!([one.ask(release).await, two.ask(reserve).await], [GOOD, GOOD]);
        one.session.manage(one.lun, TaskFunction::LogicalUnitReset).await;
        assert_eq!([one.attentions().await, two.attentions().await], [[Code::LUN_RESET]; 2]);
        assert_eq!(one.ask(reserve).await, GOOD);
        one.session.nexus().lose().await;
        assert_eq!(two.rights().await, "rw");
        two.out(REGISTER, 0, 0, 2).await.unwrap();
        assert_eq!(two.ask(reserve).await, CONFLICT);
    });
}

#[test]
fn a_read_only_host_cannot_lock_the_others_out() {
    block_on(async {
        let reader = Host::new(1, LunMap::from_iter([(0, unit_on(ram()), Access::ReadOnly)])).await;
        assert_eq!(reader.out(REGISTER, 0, 0, 1).await, GOOD);
        for action in [RESERVE, CLEAR, PREEMPT, PREEMPT_AND_ABORT, MOVE] {
            assert_eq!(code(reader.out(action, 3, 1, 1).await), Code::WRITE_PROTECTED);
        }
        assert_eq!(code(reader.ask("16 00000000 00").await), Code::WRITE_PROTECTED);
        assert_eq!(code(reader.ask("15 10 0000 00 00").await), Code::WRITE_PROTECTED);
    });
}
