//! The table of commands, which both checks and dispatches them.

mod compare;
mod copy;
mod inquiry;
mod mode;
mod port_groups;
mod provisioning;
pub mod read_write;
mod report;
mod reserve;
mod upkeep;

pub use report::unmapped;

use crate::context::Context;
use crate::state::Needs;
use crate::task::Done;
use crate::transfer::Boxed;
use crate::{Code, Sense};

pub type Cdb = [u8; 16];

#[derive(Clone, Copy)]
pub enum Handler {
    Read,
    Write,
    Flush,
    Rare(for<'a> fn(Context<'a>) -> Boxed<'a, Done>),
}

pub struct Command {
    /// The CDB's operation code and service action, and elsewhere the bits that may be set.
    usage: Cdb,
    len: u8,
    action: Option<u8>,
    /// The bits that must be clear.
    reserved: u128,
    pub needs: Needs,
    pub handler: Handler,
}

const ACTION_BITS: u8 = 0x1f;

/// `usage` is in hex, with a space between fields.
const fn command(usage: &str, needs: Needs, handler: Handler) -> Command {
    let (text, mut at, mut digits, mut bits) = (usage.as_bytes(), 0, 0u8, 0u128);
    while at < text.len() {
        if let Some(digit) = (text[at] as char).to_digit(16) {
            digits += 1;
            bits |= (digit as u128) << (128 - 4 * digits);
        }
        at += 1;
    }
    let (usage, len) = (bits.to_be_bytes(), digits / 2);
    assert!(len == [6, 10, 10, 0, 16, 12, 0, 0][usage[0] as usize >> 5]);
    let action = match usage[0] {
        0x5e | 0x5f | 0x83 | 0x84 | 0x9e | 0xa3 | 0xa4 => Some(usage[1] & ACTION_BITS),
        _ => None,
    };
    let reserved = !bits & u128::MAX << (128 - 8 * len);
    Command { usage, len, action, reserved, needs, handler }
}

macro_rules! rare {
    ($run:path) => {
        Handler::Rare(|context| Box::pin($run(context)))
    };
}

// What commands need, from the tables of SPC-4 5.13.1 and 5.15.2.4, and SBC-3 4.17.
const ALWAYS: Needs = Needs::empty();
const ANY_PORT: Needs = Needs::ATTENTION;
const STATUS: Needs = ANY_PORT.union(Needs::AVAILABLE_PORT);
const UNRESERVED: Needs = STATUS.union(Needs::UNRESERVED);
const LOOK: Needs = UNRESERVED.union(Needs::READ_RIGHT);
const RESERVE: Needs = STATUS.union(Needs::CONTROL);
const CONFIGURE: Needs = UNRESERVED.union(Needs::WRITE_RIGHT).union(Needs::CONTROL);
const SWITCH_PORTS: Needs = CONFIGURE.difference(Needs::AVAILABLE_PORT);
const ACTIVE: Needs = UNRESERVED.union(Needs::ACTIVE_PORT);
const READY: Needs = ACTIVE.union(Needs::STARTED);
const READ: Needs = READY.union(Needs::READ_RIGHT);
const WRITE_RIGHT: Needs = READY.union(Needs::WRITE_RIGHT);
const WRITE: Needs = WRITE_RIGHT.union(Needs::WRITABLE);

/// In order of operation code.
#[rustfmt::skip]
static COMMANDS: &[Command] = &[
    command("00 00000000 00", READY, rare!(report::test_unit_ready)),
    command("03 01 0000 ff 00", ALWAYS, rare!(report::request_sense)),
    command("08 1fffff ff 00", READ, Handler::Read),
    command("0a 1fffff ff 00", WRITE, Handler::Write),
    command("12 01 ff ffff 00", ALWAYS, rare!(inquiry::inquiry)),
    command("15 10 0000 ff 00", CONFIGURE, rare!(mode::select)),
    command("16 00000000 00", RESERVE, rare!(reserve::reserve_or_release)),
    command("17 00000000 00", STATUS, rare!(reserve::reserve_or_release)),
    command("1a 08 ff ff ff 00", LOOK, rare!(mode::sense)),
    command("1b 01 00 0f f7 00", ACTIVE, rare!(upkeep::start_stop)),
    command("25 00 ffffffff 0000 01 00", STATUS, rare!(report::read_capacity_10)),
    command("28 1a ffffffff 3f ffff 00", READ, Handler::Read),
    command("2a 1a ffffffff 3f ffff 00", WRITE, Handler::Write),
    command("2e 12 ffffffff 3f ffff 00", WRITE, rare!(compare::write_and_verify)),
    command("2f 16 ffffffff 3f ffff 00", READ, rare!(compare::verify)),
    command("34 02 ffffffff 3f ffff 00", READ, rare!(upkeep::pre_fetch)),
    command("35 06 ffffffff 3f ffff 00", WRITE_RIGHT, Handler::Flush),
    command("37 00 1f 00000000 ffff 00", READ, rare!(upkeep::read_defect_data)),
    command("41 08 ffffffff 3f ffff 00", WRITE, rare!(provisioning::write_same)),
    command("42 00 00000000 3f ffff 00", WRITE, rare!(provisioning::unmap)),
    command("4d 00 ff ff 00 ffff ffff 00", STATUS, rare!(upkeep::log_sense)),
    command("55 10 0000000000 ffff 00", CONFIGURE, rare!(mode::select)),
    command("56 0000000000000000 00", RESERVE, rare!(reserve::reserve_or_release)),
    command("57 0000000000000000 00", STATUS, rare!(reserve::reserve_or_release)),
    command("5a 18 ff ff 000000 ffff 00", LOOK, rare!(mode::sense)),
    command("5e 00 0000000000 ffff 00", STATUS, rare!(reserve::persistent_in)),
    command("5e 01 0000000000 ffff 00", STATUS, rare!(reserve::persistent_in)),
    command("5e 02 0000000000 ffff 00", STATUS, rare!(reserve::persistent_in)),
    command("5e 03 0000000000 ffff 00", STATUS, rare!(reserve::persistent_in)),
    command("5f 00 ff 0000 ffffffff 00", STATUS, rare!(reserve::persistent_out)),
    command("5f 01 ff 0000 ffffffff 00", RESERVE, rare!(reserve::persistent_out)),
    command("5f 02 ff 0000 ffffffff 00", STATUS, rare!(reserve::persistent_out)),
    command("5f 03 ff 0000 ffffffff 00", RESERVE, rare!(reserve::persistent_out)),
    command("5f 04 ff 0000 ffffffff 00", RESERVE, rare!(reserve::persistent_out)),
    command("5f 05 ff 0000 ffffffff 00", RESERVE, rare!(reserve::persistent_out)),
    command("5f 06 ff 0000 ffffffff 00", STATUS, rare!(reserve::persistent_out)),
    command("5f 07 ff 0000 ffffffff 00", RESERVE, rare!(reserve::persistent_out)),
    command("83 00 0000000000000000 ffffffff 00 00", WRITE_RIGHT, rare!(copy::extended_copy)),
    command("84 00 ff 00000000000000 ffffffff 00 00", WRITE_RIGHT, rare!(copy::copy_status)),
    command("84 03 ff 00000000000000 ffffffff 00 00", WRITE_RIGHT, rare!(copy::operating_parameters)),
    command("88 1a ffffffffffffffff ffffffff 3f 00", READ, Handler::Read),
    command("89 1a ffffffffffffffff 000000 ff 3f 00", WRITE, rare!(compare::compare_and_write)),
    command("8a 1a ffffffffffffffff ffffffff 3f 00", WRITE, Handler::Write),
    command("8b 1a ffffffffffffffff ffffffff 3f 00", WRITE, rare!(compare::or_write)),
    command("8e 12 ffffffffffffffff ffffffff 3f 00", WRITE, rare!(compare::write_and_verify)),
    command("8f 16 ffffffffffffffff ffffffff 3f 00", READ, rare!(compare::verify)),
    command("90 02 ffffffffffffffff ffffffff 3f 00", READ, rare!(upkeep::pre_fetch)),
    command("91 06 ffffffffffffffff ffffffff 3f 00", WRITE_RIGHT, Handler::Flush),
    command("93 09 ffffffffffffffff ffffffff 3f 00", WRITE, rare!(provisioning::write_same)),
    command("9c 18 ffffffffffffffff 0000 ffff 3f 00", WRITE, rare!(compare::write_atomic)),
    command("9e 10 ffffffffffffffff ffffffff 01 00", STATUS, rare!(report::read_capacity_16)),
    command("9e 12 ffffffffffffffff ffffffff 00 00", READ, rare!(provisioning::lba_status)),
    command("a0 00 ff 000000 ffffffff 00 00", ALWAYS, rare!(report::report_luns)),
    command("a3 2a 00000000 ffffffff 00 00", ANY_PORT, rare!(port_groups::report)),
    command("a3 0c 87 ff ffff ffffffff 00 00", LOOK, rare!(report::supported_commands)),
    command("a3 0d 80 000000 ffffffff 00 00", LOOK, rare!(report::supported_functions)),
    command("a4 0a 00000000 ffffffff 00 00", SWITCH_PORTS, rare!(port_groups::set)),
    command("a8 1a ffffffff ffffffff 3f 00", READ, Handler::Read),
    command("aa 1a ffffffff ffffffff 3f 00", WRITE, Handler::Write),
    command("ae 12 ffffffff ffffffff 3f 00", WRITE, rare!(compare::write_and_verify)),
    command("af 16 ffffffff ffffffff 3f 00", READ, rare!(compare::verify)),
    command("b7 1f ffffffff ffffffff 00 00", READ, rare!(upkeep::read_defect_data)),
];

/// The commands of each operation code.
static BY_OPCODE: [&[Command]; 256] = {
    let (mut index, mut rest): ([&[Command]; 256], _) = ([&[]; 256], COMMANDS);
    while let [first, ..] = rest {
        let (opcode, mut count) = (first.usage[0], 1);
        while count < rest.len() && rest[count].usage[0] == opcode {
            count += 1;
        }
        assert!(index[opcode as usize].is_empty());
        (index[opcode as usize], rest) = rest.split_at(count);
    }
    index
};

#[inline]
pub fn pad(bytes: &[u8]) -> Cdb {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut cdb = Cdb::default();
        cdb[..bytes.len()].copy_from_slice(bytes);
        cdb
    })
}

#[inline]
pub fn find(cdb: &Cdb) -> Result<&'static Command, Sense> {
    match BY_OPCODE[usize::from(cdb[0])] {
        [only @ Command { action: None, .. }] => Ok(only),
        [] => Err(Sense::illegal(Code::INVALID_OPERATION_CODE).at(true, 0, None)),
        several => several
            .iter()
            .find(|command| command.action == Some(cdb[1] & ACTION_BITS))
            .ok_or(Sense::bad_cdb_bit(1, 4)),
    }
}

impl Command {
    /// False for those whose effect would hold on one gateway alone: MODE SELECT, both kinds of
    /// reservation, and ORWRITE.
    pub fn can_be_shared(&self) -> bool {
        !matches!(self.usage[0], 0x15 | 0x55 | 0x16 | 0x17 | 0x56 | 0x57 | 0x5e | 0x5f | 0x8b)
    }

    /// Refuses a CDB that was cut short to `len` bytes, or has a bit set that means nothing here.
    #[inline]
    pub fn check(&self, cdb: &Cdb, len: usize) -> Result<(), Sense> {
        match u128::from_be_bytes(*cdb) & self.reserved {
            _ if len < self.len.into() => Err(Sense::illegal(Code::INVALID_FIELD_IN_COMMAND_IU)),
            0 => Ok(()),
            stray => {
                let first = stray.leading_zeros().to_le_bytes()[0];
                Err(Sense::bad_cdb_bit((first / 8).into(), 7 - first % 8))
            }
        }
    }
}
