//! IUs from the initiator: commands with their descriptors, and task management.

use millrace_scsi::cdb::Cdb;
use millrace_scsi::{Lun, TaskAttribute, TaskFunction};
use millrace_transport::RemoteSegment;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Malformed, TOO_SHORT, split};

const TASK_MANAGEMENT: u8 = 0x01;
const COMMAND: u8 = 0x02;
const LOGOUT: u8 = 0x03;
/// A whole byte, which another initiator is unlikely to leave there by chance.
const REVOKE: u8 = b'R';

pub const COMMAND_LEN: usize = size_of::<WireCommand>();
pub const DESCRIPTOR_LEN: usize = size_of::<WireSegment>();
/// The part of an IU that holds all but its tables and data, in the usual case.
pub const HEAD_LEN: usize = 64;
/// Where Linux puts immediate data.
pub const IMMEDIATE_OFFSET: u16 = 68;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireCommand {
    opcode: u8,
    _reserved_1: [u8; 3],
    /// Our own use of a byte that the standard reserves.
    extension: u8,
    /// Data-out in the high half, data-in in the low.
    formats: u8,
    out_count: u8,
    in_count: u8,
    tag: U64,
    _reserved_16: [u8; 4],
    lun: [u8; 8],
    _reserved_28: u8,
    attribute: u8,
    /// In task management.
    function: u8,
    extra_cdb_len: u8,
    /// In task management, it starts with the tag of the task to manage.
    cdb: Cdb,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireSegment {
    address: U64,
    key: U32,
    len: U32,
}

/// Reads a direct descriptor, or an entry of a table.
#[inline]
pub fn segment_at(bytes: [u8; DESCRIPTOR_LEN]) -> RemoteSegment {
    let wire: WireSegment = zerocopy::transmute!(bytes);
    RemoteSegment { address: wire.address.get(), key: wire.key.get(), len: wire.len.get() }
}

/// Where one direction's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    None,
    Direct(RemoteSegment),
    /// `count` entries lie at `offset` in the IU.
    Listed {
        offset: u32,
        count: u8,
        len: u32,
    },
    /// The entries are in the initiator's memory.
    External {
        table: RemoteSegment,
        len: u32,
    },
    /// The data lies at the login's offset in the IU.
    Immediate {
        len: u32,
    },
}

impl Descriptor {
    #[inline]
    pub fn data_len(&self) -> u32 {
        match *self {
            Self::None => 0,
            Self::Direct(RemoteSegment { len, .. })
            | Self::Listed { len, .. }
            | Self::External { len, .. }
            | Self::Immediate { len } => len,
        }
    }

    /// Reads the descriptor at `offset`, and moves `offset` past it.
    #[inline]
    fn parse(format: u8, count: u8, iu: &[u8], offset: &mut usize) -> Result<Self, Malformed> {
        let mut rest = iu.get(*offset..).ok_or(TOO_SHORT)?;
        let descriptor = match format {
            0 => Self::None,
            1 => Self::Direct(segment_at(take(&mut rest)?)),
            2 => {
                let table = segment_at(take(&mut rest)?);
                let len = u32::from_be_bytes(take(&mut rest)?);
                let offset = u32::try_from(iu.len() - rest.len()).map_err(|_| TOO_SHORT)?;
                let listed = usize::from(count) * DESCRIPTOR_LEN;
                rest = rest.get(listed..).ok_or(TOO_SHORT)?;
                match table.len as usize {
                    whole if whole == listed => Self::Listed { offset, count, len },
                    whole if whole > listed && whole.is_multiple_of(DESCRIPTOR_LEN) => {
                        Self::External { table, len }
                    }
                    _ => return Err(Malformed("its table's length does not fit its entries")),
                }
            }
            3 => Self::Immediate { len: u32::from_be_bytes(take(&mut rest)?) },
            _ => return Err(Malformed("its descriptor format is unknown")),
        };
        *offset = iu.len() - rest.len();
        Ok(descriptor)
    }
}

#[inline]
fn take<const LEN: usize>(bytes: &mut &[u8]) -> Result<[u8; LEN], Malformed> {
    let first;
    (first, *bytes) = bytes.split_first_chunk().ok_or(TOO_SHORT)?;
    Ok(*first)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    pub tag: u64,
    pub lun: Lun,
    pub attribute: TaskAttribute,
    /// Its first 16 bytes: no longer command is served.
    pub cdb: Cdb,
    pub data_out: Descriptor,
    pub data_in: Descriptor,
    /// Asks for the response to revoke the key of its direct descriptor, as a SEND with
    /// invalidation. Only for a target that has said that it can.
    pub revoke: bool,
}

impl Command {
    #[inline]
    pub fn key_to_revoke(&self) -> Option<u32> {
        match (self.data_out, self.data_in) {
            (Descriptor::Direct(it), _) | (_, Descriptor::Direct(it)) if self.revoke => {
                Some(it.key)
            }
            _ => None,
        }
    }

    #[inline]
    fn parse(wire: &WireCommand, iu: &[u8]) -> Result<Self, Malformed> {
        let mut offset = COMMAND_LEN + usize::from(wire.extra_cdb_len & 0xfc);
        let data_out = Descriptor::parse(wire.formats >> 4, wire.out_count, iu, &mut offset)?;
        let data_in = Descriptor::parse(wire.formats & 0x0f, wire.in_count, iu, &mut offset)?;
        if matches!(data_in, Descriptor::Immediate { .. }) {
            return Err(Malformed("data-in cannot be immediate"));
        }
        let attribute = match wire.attribute & 0x07 {
            0 => TaskAttribute::Simple,
            1 => TaskAttribute::HeadOfQueue,
            2 => TaskAttribute::Ordered,
            // The reserved ones get the same sense data as ACA, which is not supported.
            _ => TaskAttribute::Aca,
        };
        let (tag, lun) = (wire.tag.get(), Lun::from_wire(wire.lun));
        let revoke = wire.extension == REVOKE;
        Ok(Self { tag, lun, attribute, cdb: wire.cdb, data_out, data_in, revoke })
    }

    /// Encodes a simple command with at most one direct or immediate descriptor, which is all
    /// that an initiator with contiguous buffers needs. Immediate data is to follow the result.
    #[inline]
    pub fn encode<'a>(&self, iu: &'a mut [u8; IMMEDIATE_OFFSET as usize]) -> &'a [u8] {
        let (head, tail) = iu.split_at_mut(COMMAND_LEN);
        let mut direct = |RemoteSegment { address, key, len }| {
            let wire = WireSegment { address: address.into(), key: key.into(), len: len.into() };
            tail[..DESCRIPTOR_LEN].copy_from_slice(wire.as_bytes());
            COMMAND_LEN + DESCRIPTOR_LEN
        };
        let (formats, len) = match (self.data_out, self.data_in) {
            (Descriptor::None, Descriptor::None) => (0x00, COMMAND_LEN),
            (Descriptor::None, Descriptor::Direct(segment)) => (0x01, direct(segment)),
            (Descriptor::Direct(segment), Descriptor::None) => (0x10, direct(segment)),
            (Descriptor::Immediate { len }, Descriptor::None) => {
                tail.fill(0);
                tail[..4].copy_from_slice(&len.to_be_bytes());
                (0x30, IMMEDIATE_OFFSET.into())
            }
            other => panic!("cannot encode the descriptors {other:?}"),
        };
        let (tag, lun, cdb) = (self.tag.into(), self.lun.to_wire(), self.cdb);
        let extension = if self.revoke { REVOKE } else { 0 };
        let wire = WireCommand {
            opcode: COMMAND,
            extension,
            formats,
            tag,
            lun,
            cdb,
            ..FromZeros::new_zeroed()
        };
        head.copy_from_slice(wire.as_bytes());
        &iu[..len]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskManagement {
    pub tag: u64,
    pub lun: Lun,
    /// `None` for one that is not supported.
    pub function: Option<TaskFunction>,
}

impl TaskManagement {
    fn parse(wire: &WireCommand) -> Self {
        let managed = wire.cdb.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
        let function = match wire.function {
            0x01 => Some(TaskFunction::AbortTask(managed)),
            0x02 => Some(TaskFunction::AbortTaskSet),
            0x04 => Some(TaskFunction::ClearTaskSet),
            0x08 => Some(TaskFunction::LogicalUnitReset),
            _ => None,
        };
        Self { tag: wire.tag.get(), lun: Lun::from_wire(wire.lun), function }
    }

    pub fn encode(tag: u64, lun: Lun, function: TaskFunction) -> [u8; COMMAND_LEN] {
        let (function, managed) = match function {
            TaskFunction::AbortTask(managed) => (0x01, managed),
            TaskFunction::AbortTaskSet => (0x02, 0),
            TaskFunction::ClearTaskSet => (0x04, 0),
            TaskFunction::LogicalUnitReset => (0x08, 0),
        };
        zerocopy::transmute!(WireCommand {
            opcode: TASK_MANAGEMENT,
            tag: tag.into(),
            lun: lun.to_wire(),
            function,
            cdb: (u128::from(managed) << 64).to_be_bytes(),
            ..FromZeros::new_zeroed()
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitiatorIu {
    Command(Command),
    TaskManagement(TaskManagement),
    Logout,
}

impl InitiatorIu {
    /// The most that [`Self::parse`] looks at: a long CDB and two full lists.
    pub const MAX_PARSED_LEN: usize = COMMAND_LEN + 252 + 2 * (20 + 255 * DESCRIPTOR_LEN);

    /// `iu` need not include immediate data.
    #[inline]
    pub fn parse(iu: &[u8]) -> Result<Self, Malformed> {
        match *iu.first().ok_or(TOO_SHORT)? {
            COMMAND => Command::parse(&split(iu)?.0, iu).map(Self::Command),
            TASK_MANAGEMENT => Ok(Self::TaskManagement(TaskManagement::parse(&split(iu)?.0))),
            LOGOUT => Ok(Self::Logout),
            _ => Err(Malformed("its type is unknown, or answers nothing")),
        }
    }
}
