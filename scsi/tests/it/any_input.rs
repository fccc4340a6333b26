//! Whatever a host sends gets a well-formed answer, and what is refused changes nothing.

use std::cell::RefCell;

use millrace_reactor::{DEFAULT_PINNED_BYTES, Reactor, block_on};
use millrace_scsi::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::host::*;
use crate::judge::*;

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
