//! Whatever a host sends gets a well-formed answer, and what is refused changes nothing.

use std::cell::RefCell;
use std::sync::Arc;

use millrace_bdev::RamBdev;
use millrace_reactor::{DEFAULT_PINNED_BYTES, Reactor, block_on};
use millrace_scsi::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::host::*;

const DISK_BLOCKS: u32 = 64;

async fn host() -> Host {
    let bdev = Arc::new(RamBdev::new(u64::from(DISK_BLOCKS) * 512, 512).unwrap());
    let unit = stored_unit(bdev, &Arc::default(), &Arc::default(), "boot").unwrap();
    unit.set_ports(vec![PortGroup { id: 1, ports: vec![1], ..PortGroup::default() }]);
    let host = Host::new(1, map(&[&unit])).await;
    host.write(0, &pattern(DISK_BLOCKS as usize * 512)).await.unwrap();
    host
}

/// Every supported command's usage map, as the unit itself reports it.
async fn usage_maps(host: &Host) -> Vec<Vec<u8>> {
    let mut maps = Vec::new();
    for entry in host.ask("a3 0c 00 00 0000 0000ffff 00 00").await.unwrap()[4..].chunks(8) {
        let one = format!("a3 0c 03 {:02x} 00{:02x} 000000ff 00 00", entry[0], entry[3]);
        maps.push(host.ask(&one).await.unwrap()[4..].to_vec());
    }
    maps
}

fn has_service_actions(opcode: u8) -> bool {
    matches!(opcode, 0x5e | 0x5f | 0x83 | 0x84 | 0x9e | 0xa3 | 0xa4)
}

async fn snapshot(host: &Host) -> Vec<Reply> {
    let mut all = vec![host.read(0, DISK_BLOCKS).await];
    for question in
        ["1a 00 3f 00 ff 00", "5e 03 0000000000 ffff 00", "a3 0a 00000000 000000ff 00 00"]
    {
        all.push(host.ask(question).await);
    }
    all
}

#[test]
fn every_reserved_bit_and_unknown_command_is_pointed_at() {
    block_on(async {
        let host = host().await;
        let maps = usage_maps(&host).await;
        assert!(maps.len() > 60);
        for usage in &maps {
            let mut blank = vec![0; usage.len()];
            blank[0] = usage[0];
            blank[1] = if has_service_actions(usage[0]) { usage[1] & 0x1f } else { 0 };
            assert_eq!(
                code(host.run(&blank[..blank.len() - 1], &[]).await),
                Code::INVALID_FIELD_IN_COMMAND_IU
            );
            for (byte, bit) in (1..usage.len()).flat_map(|byte| (0..8).map(move |bit| (byte, bit)))
            {
                if usage[byte] >> bit & 1 == 0
                    && !(has_service_actions(usage[0]) && byte == 1 && bit < 5)
                {
                    let mut cdb = blank.clone();
                    cdb[byte] |= 1 << bit;
                    let field =
                        Field { in_cdb: true, byte: byte.try_into().unwrap(), bit: Some(bit) };
                    let found = sense(host.run(&cdb, &[]).await);
                    assert_eq!(
                        (found.code, found.field),
                        (Code::INVALID_FIELD_IN_CDB, Some(field))
                    );
                }
            }
        }
        for opcode in (0..=255).filter(|opcode| maps.iter().all(|usage| usage[0] != *opcode)) {
            assert_eq!(code(host.run(&[opcode; 16], &[]).await), Code::INVALID_OPERATION_CODE);
        }
    });
}

/// Mostly zeroes and small numbers, which get past the first checks, and some extremes.
fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![12 => Just(0), 3 => 0..9u8, 1 => Just(0xff), 2 => any::<u8>()]
}

/// Valid commands that take a parameter list, and where the CDB gives its length's last byte.
fn valid_lists() -> Vec<(Vec<u8>, usize, Vec<u8>)> {
    let (naa, id) = ("66".repeat(16), format!("0400000000000000 {}", "07".repeat(16)));
    [
        ("42 00 00000000 00 0000 00", 8, "0026 0020 00000000 0000000000000001 00000002 00000000 0000000000000009 00000001 00000000".into()),
        ("15 10 0000 00 00", 4, "00000008 00000040 00000200 0a0a 26 10 08 40 0000 ffff 0000".into()),
        ("55 10 0000000000 0000 00", 8, "0000000000000000 0a0a 22 10 08 40 0000 ffff 0000".into()),
        ("5f 00 00 0000 00000000 00", 8, format!("0000000000000000 0000000000000001 00000000 08000000 00000018 {id}")),
        ("5f 07 01 0000 00000000 00", 8, format!("0000000000000001 0000000000000002 00000001 00000018 {id}")),
        ("a4 0a 00000000 00000000 00 00", 9, "00000000 01000001".into()),
        (
            "83 00 0000000000000000 00000000 00 00",
            13,
            format!("01000020 00000000 0000001c 00000000 e4000000 01030010 {naa} 00000000 00000200 02000018 00000000 00000004 0000000000000001 0000000000000003"),
        ),
    ]
    .map(|(cdb, at, list): (_, _, String)| (hex(cdb), at, hex(&list)))
    .into()
}

/// A CDB, its data-out, and the room for data-in.
fn command(maps: Vec<Vec<u8>>) -> impl Strategy<Value = (Vec<u8>, Vec<u8>, usize)> {
    let data = || {
        prop_oneof![vec(byte(), 0..80), (byte(), 1..5usize).prop_map(|(it, n)| vec![it; 512 * n])]
    };
    let plausible = (select(maps), vec(byte(), 16)).prop_map(|(usage, noise)| {
        let mut cdb: Vec<u8> =
            usage.iter().zip(noise).map(|(usage, noise)| usage & noise).collect();
        cdb[0] = usage[0];
        cdb[1] |= if has_service_actions(usage[0]) { usage[1] & 0x1f } else { 0 };
        cdb
    });
    let damage = (
        select(valid_lists()),
        vec((any::<Index>(), byte()), 0..3),
        proptest::option::weighted(0.3, 0..140usize),
    );
    let damaged = damage.prop_map(|((mut cdb, at, mut list), changes, len)| {
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut list) = byte);
        list.resize(len.unwrap_or(list.len()), 0);
        cdb[at] = list.len().try_into().unwrap();
        (cdb, list, 0)
    });
    let room = || select(vec![0, 3, 700, 1 << 20]);
    prop_oneof![1 => (vec(any::<u8>(), 0..40), data(), room()), 6 => (plausible, data(), room()), 4 => damaged]
}

async fn check(host: &Host, cdb: &[u8], out: Vec<u8>, room: usize) {
    let before = snapshot(host).await;
    let mut data = Data { out, room, ..Data::default() };
    let Outcome::Ended(ending) = host.exchange(cdb, &mut data).await else { panic!("no response") };
    if ending.status != Status::GOOD {
        assert!(snapshot(host).await == before, "{ending:?} changed something");
    }
    let sense = Sense::parse(ending.sense.as_bytes());
    assert_eq!(sense.is_some(), ending.status == Status::CHECK_CONDITION);
    let Some(sense) = sense else { return };
    let (in_cdb, len) = match sense.code {
        Code::INVALID_FIELD_IN_CDB => (true, cdb.len().max(2)),
        Code::INVALID_FIELD_IN_PARAMETER_LIST => (false, data.fetched),
        _ => {
            return assert!(!matches!(
                sense.key,
                SenseKey::HARDWARE_ERROR | SenseKey::MEDIUM_ERROR | SenseKey::NO_SENSE
            ));
        }
    };
    let field = sense.field.expect("a field pointer");
    assert_eq!((sense.key, field.in_cdb), (SenseKey::ILLEGAL_REQUEST, in_cdb));
    assert!(usize::from(field.byte) < len, "{sense:?}");
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

#[test]
fn any_commands_get_a_sound_answer() {
    let reactor = RefCell::new(Reactor::new(DEFAULT_PINNED_BYTES).unwrap());
    let maps = reactor.borrow_mut().block_on(async { usage_maps(&host().await).await });
    let outcome = runner(10_000).run(&vec(command(maps), 1..6), |commands| {
        reactor.borrow_mut().block_on(async {
            let mut host = host().await;
            for (cdb, out, room) in commands {
                check(&host, &cdb, out.clone(), room).await;
                host.lun = Lun::new(1);
                check(&host, &cdb, out, room).await;
                host.lun = Lun::new(0);
            }
        });
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn an_initiator_can_parse_any_answer() {
    let start = select(vec![[0x70, 0], [0xf0, 0], [0x72, 5], [0, 0x83], [0, 0xb0], [0, 0]]);
    let outcome =
        runner(20_000).run(&(start, vec(byte(), 0..64), 0..70usize), |(start, rest, len)| {
            let bytes: Vec<u8> = start.into_iter().chain(rest).take(len).collect();
            if let Some(sense) = Sense::parse(&bytes) {
                prop_assert_eq!(Sense::parse(sense.encode(true).as_bytes()), Some(sense));
            }
            let _ = (
                reply::Capacity::parse(&bytes),
                reply::BlockLimits::parse(&bytes),
                reply::Caching::parse(&bytes),
            );
            let _ = (reply::unit_designator(&bytes), reply::luns(&bytes));
            Ok(())
        });
    outcome.unwrap();
}
