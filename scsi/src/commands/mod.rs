//! The table of commands, which both checks and dispatches them.

mod inquiry;
mod mode;
mod provisioning;
pub mod read_write;
mod report;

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

/// Runs even while a unit attention is pending.
const ALWAYS: Needs = Needs::empty();
const STATUS: Needs = Needs::ATTENTION;
const READ: Needs = Needs::ATTENTION;
const FLUSH: Needs = Needs::ATTENTION;
const WRITE: Needs = FLUSH.union(Needs::WRITABLE);

/// In order of operation code.
#[rustfmt::skip]
static COMMANDS: &[Command] = &[
    command("00 00000000 00", STATUS, rare!(report::test_unit_ready)),
    command("03 01 0000 ff 00", ALWAYS, rare!(report::request_sense)),
    command("08 1fffff ff 00", READ, Handler::Read),
    command("0a 1fffff ff 00", WRITE, Handler::Write),
    command("12 01 ff ffff 00", ALWAYS, rare!(inquiry::inquiry)),
    command("1a 08 ff ff ff 00", STATUS, rare!(mode::sense)),
    command("25 00 ffffffff 0000 01 00", STATUS, rare!(report::read_capacity_10)),
    command("28 1a ffffffff 3f ffff 00", READ, Handler::Read),
    command("2a 1a ffffffff 3f ffff 00", WRITE, Handler::Write),
    command("35 06 ffffffff 3f ffff 00", FLUSH, Handler::Flush),
    command("41 08 ffffffff 3f ffff 00", WRITE, rare!(provisioning::write_same)),
    command("42 00 00000000 3f ffff 00", WRITE, rare!(provisioning::unmap)),
    command("5a 18 ff ff 000000 ffff 00", STATUS, rare!(mode::sense)),
    command("88 1a ffffffffffffffff ffffffff 3f 00", READ, Handler::Read),
    command("8a 1a ffffffffffffffff ffffffff 3f 00", WRITE, Handler::Write),
    command("91 06 ffffffffffffffff ffffffff 3f 00", FLUSH, Handler::Flush),
    command("93 09 ffffffffffffffff ffffffff 3f 00", WRITE, rare!(provisioning::write_same)),
    command("9e 10 ffffffffffffffff ffffffff 01 00", STATUS, rare!(report::read_capacity_16)),
    command("a0 00 ff 000000 ffffffff 00 00", ALWAYS, rare!(report::report_luns)),
    command("a3 0c 87 ff ffff ffffffff 00 00", STATUS, rare!(report::supported_commands)),
    command("a3 0d 80 000000 ffffffff 00 00", STATUS, rare!(report::supported_functions)),
    command("a8 1a ffffffff ffffffff 3f 00", READ, Handler::Read),
    command("aa 1a ffffffff ffffffff 3f 00", WRITE, Handler::Write),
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
