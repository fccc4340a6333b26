//! What one end encodes, the other reads back. Other bytes are tried in fuzz/.

use millrace_scsi::{Lun, TaskAttribute, TaskFunction};
use millrace_srp::protocol::*;
use millrace_transport::RemoteSegment;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Mostly small bytes, so that lengths and formats often pass their first check.
fn bytes(len: impl Into<proptest::collection::SizeRange>) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![Just(0), 0..4u8, Just(0x22), Just(16), any::<u8>()], len)
}

fn residual() -> impl Strategy<Value = Residual> {
    prop_oneof![
        Just(Residual::None),
        any::<u32>().prop_map(Residual::Under),
        any::<u32>().prop_map(Residual::Over)
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn commands_round_trip(tag: u64, lun: [u8; 8], cdb: [u8; 16], address: u64, key: u32, len: u32, form in 0..4usize) {
        let (none, direct) = (Descriptor::None, Descriptor::Direct(RemoteSegment { address, key, len }));
        let (data_out, data_in) = [(none, none), (direct, none), (none, direct), (Descriptor::Immediate { len }, none)][form];
        let lun = Lun::from_wire(lun);
        let command = Command { tag, lun, attribute: TaskAttribute::Simple, cdb, data_out, data_in, revoke: tag % 2 == 0 };
        prop_assert_eq!(InitiatorIu::parse(command.encode(&mut [0xff; 68])), Ok(InitiatorIu::Command(command)));
        let abort = TaskFunction::AbortTask(address);
        let expected = InitiatorIu::TaskManagement(TaskManagement { tag, lun, function: Some(abort) });
        prop_assert_eq!(InitiatorIu::parse(&TaskManagement::encode(tag, lun, abort)), Ok(expected));
    }

    #[test]
    fn responses_round_trip(tag: u64, credits: i32, status: u8, code: Option<u8>, data_out in residual(), data_in in residual(), sense in bytes(0..28)) {
        let response = Response { tag, credits, status, data_out, data_in, code: code.map(ResponseCode), sense: &sense };
        let mut iu = [0xff; Response::MAX_SENT_LEN];
        prop_assert_eq!(TargetIu::parse(response.encode(&mut iu)), Ok(TargetIu::Response(response)));
    }
}
