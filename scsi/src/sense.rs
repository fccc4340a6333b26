//! Status codes, and sense data in both of its formats (SPC-4 4.5).

use std::fmt;

use millrace_bdev::IoError;

use crate::wire::{be16, be32, be64, flag, put};

/// Defines the named values of a newtype, and prints them by name.
macro_rules! named {
    ($type:ident { $($name:ident = $value:expr,)* }) => {
        impl $type {
            $(pub const $name: Self = Self($value);)*
        }

        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => out.write_str(&stringify!($name).replace('_', " ")),)*
                    Self(other) => write!(out, "{other:#04x}"),
                }
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, out)
            }
        }
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(pub u8);

named!(Status {
    GOOD = 0x00,
    CHECK_CONDITION = 0x02,
    CONDITION_MET = 0x04,
    BUSY = 0x08,
    RESERVATION_CONFLICT = 0x18,
    TASK_SET_FULL = 0x28,
    TASK_ABORTED = 0x40,
});

impl Status {
    #[inline]
    pub const fn code(self) -> u8 {
        self.0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SenseKey(pub u8);

named!(SenseKey {
    NO_SENSE = 0x0,
    RECOVERED_ERROR = 0x1,
    NOT_READY = 0x2,
    MEDIUM_ERROR = 0x3,
    HARDWARE_ERROR = 0x4,
    ILLEGAL_REQUEST = 0x5,
    UNIT_ATTENTION = 0x6,
    DATA_PROTECT = 0x7,
    COPY_ABORTED = 0xa,
    ABORTED_COMMAND = 0xb,
    MISCOMPARE = 0xe,
});

/// The additional sense code in the high byte, and its qualifier in the low.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16);

named!(Code {
    NO_ADDITIONAL_SENSE = 0x0000,
    OPERATION_IN_PROGRESS = 0x0016,
    BECOMING_READY = 0x0401,
    START_REQUIRED = 0x0402,
    PORT_IN_TRANSITION = 0x040a,
    PORT_IN_STANDBY = 0x040b,
    PORT_UNAVAILABLE = 0x040c,
    COMMUNICATION_FAILURE = 0x0800,
    UNREACHABLE_COPY_TARGET = 0x0804,
    WRITE_ERROR = 0x0c00,
    COPY_TARGET_NOT_REACHABLE = 0x0d02,
    INCORRECT_COPY_TARGET_TYPE = 0x0d03,
    INVALID_FIELD_IN_COMMAND_IU = 0x0e03,
    UNRECOVERED_READ_ERROR = 0x1100,
    PARAMETER_LIST_LENGTH_ERROR = 0x1a00,
    MISCOMPARE_DURING_VERIFY = 0x1d00,
    INVALID_OPERATION_CODE = 0x2000,
    LBA_OUT_OF_RANGE = 0x2100,
    INVALID_FIELD_IN_CDB = 0x2400,
    LUN_NOT_SUPPORTED = 0x2500,
    INVALID_FIELD_IN_PARAMETER_LIST = 0x2600,
    INVALID_RELEASE_OF_RESERVATION = 0x2604,
    TOO_MANY_TARGET_DESCRIPTORS = 0x2606,
    UNSUPPORTED_TARGET_DESCRIPTOR = 0x2607,
    TOO_MANY_SEGMENT_DESCRIPTORS = 0x2608,
    UNSUPPORTED_SEGMENT_DESCRIPTOR = 0x2609,
    UNEXPECTED_INEXACT_SEGMENT = 0x260a,
    INLINE_DATA_LENGTH_EXCEEDED = 0x260b,
    WRITE_PROTECTED = 0x2700,
    SOFTWARE_WRITE_PROTECTED = 0x2702,
    SPACE_ALLOCATION_FAILED = 0x2707,
    POWER_ON_OR_RESET = 0x2900,
    POWER_ON = 0x2901,
    LUN_RESET = 0x2903,
    NEXUS_LOSS = 0x2907,
    MODE_PARAMETERS_CHANGED = 0x2a01,
    RESERVATIONS_PREEMPTED = 0x2a03,
    RESERVATIONS_RELEASED = 0x2a04,
    REGISTRATIONS_PREEMPTED = 0x2a05,
    ACCESS_STATE_CHANGED = 0x2a06,
    CAPACITY_CHANGED = 0x2a09,
    SAVING_NOT_SUPPORTED = 0x3900,
    INQUIRY_DATA_CHANGED = 0x3f03,
    REPORTED_LUNS_CHANGED = 0x3f0e,
    INTERNAL_TARGET_FAILURE = 0x4400,
    INVALID_MESSAGE = 0x4900,
    INSUFFICIENT_REGISTRATION_RESOURCES = 0x5504,

});

impl Code {
    pub const fn asc(self) -> u8 {
        self.0.to_be_bytes()[0]
    }

    pub const fn ascq(self) -> u8 {
        self.0.to_be_bytes()[1]
    }
}

/// The first byte, and perhaps the highest bit, of a field that is in error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Otherwise it is in the parameter list.
    pub in_cdb: bool,
    pub byte: u16,
    pub bit: Option<u8>,
}

impl Field {
    fn encode(self) -> [u8; 3] {
        let [high, low] = self.byte.to_be_bytes();
        [0x80 | flag(self.in_cdb, 0x40) | self.bit.map_or(0, |bit| 0x08 | bit), high, low]
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let bit = (bytes[0] & 0x08 != 0).then_some(bytes[0] & 7);
        (bytes[0] & 0x80 != 0).then(|| Self {
            in_cdb: bytes[0] & 0x40 != 0,
            byte: be16(bytes, 1),
            bit,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    pub key: SenseKey,
    pub code: Code,
    pub field: Option<Field>,
    /// The block that failed, or the offset of a miscompare.
    pub information: Option<u64>,
}

impl Sense {
    pub const fn new(key: SenseKey, code: Code) -> Self {
        Self { key, code, field: None, information: None }
    }

    pub(crate) const fn illegal(code: Code) -> Self {
        Self::new(SenseKey::ILLEGAL_REQUEST, code)
    }

    pub(crate) fn at(self, in_cdb: bool, byte: usize, bit: Option<u8>) -> Self {
        Self { field: byte.try_into().ok().map(|byte| Field { in_cdb, byte, bit }), ..self }
    }

    pub(crate) fn bad_cdb(byte: usize) -> Self {
        Self::illegal(Code::INVALID_FIELD_IN_CDB).at(true, byte, None)
    }

    pub(crate) const fn bad_cdb_bit(byte: u16, bit: u8) -> Self {
        let field = Some(Field { in_cdb: true, byte, bit: Some(bit) });
        Self { field, ..Self::illegal(Code::INVALID_FIELD_IN_CDB) }
    }

    pub(crate) fn bad_parameter_bit(byte: usize, bit: u8) -> Self {
        Self::illegal(Code::INVALID_FIELD_IN_PARAMETER_LIST).at(false, byte, Some(bit))
    }

    pub(crate) fn bad_parameter(byte: usize) -> Self {
        Self::illegal(Code::INVALID_FIELD_IN_PARAMETER_LIST).at(false, byte, None)
    }

    /// What a host is told when the store fails.
    pub(crate) fn of(error: IoError, reading: bool) -> Self {
        match error {
            IoError::OutOfRange => Self::illegal(Code::LBA_OUT_OF_RANGE),
            IoError::Unsupported => Self::illegal(Code::INVALID_OPERATION_CODE),
            IoError::ReadOnly => Self::new(SenseKey::DATA_PROTECT, Code::WRITE_PROTECTED),
            IoError::NoSpace => Self::new(SenseKey::DATA_PROTECT, Code::SPACE_ALLOCATION_FAILED),
            IoError::Offline => Self::new(SenseKey::NOT_READY, Code::COMMUNICATION_FAILURE),
            IoError::Interrupted => {
                Self::new(SenseKey::ABORTED_COMMAND, Code::COMMUNICATION_FAILURE)
            }
            IoError::Failed if reading => {
                Self::new(SenseKey::MEDIUM_ERROR, Code::UNRECOVERED_READ_ERROR)
            }
            IoError::Failed => Self::new(SenseKey::MEDIUM_ERROR, Code::WRITE_ERROR),
        }
    }

    /// What the user of a remote disk is told, if the command is not tried again.
    pub fn io_error(&self) -> IoError {
        match (self.key, self.code) {
            (_, Code::SPACE_ALLOCATION_FAILED) => IoError::NoSpace,
            (_, Code::LBA_OUT_OF_RANGE) => IoError::OutOfRange,
            (_, Code::INVALID_OPERATION_CODE) => IoError::Unsupported,
            (SenseKey::DATA_PROTECT, _) => IoError::ReadOnly,
            (SenseKey::NOT_READY, _) | (_, Code::LUN_NOT_SUPPORTED) => IoError::Offline,
            _ => IoError::Failed,
        }
    }

    /// Reads either format. `None` if `bytes` are not sense data.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut sense = match bytes.first()? & 0x7f {
            0x70 | 0x71 if bytes.len() >= 14 => Self {
                key: SenseKey(bytes[2] & 0x0f),
                code: Code(be16(bytes, 12)),
                field: bytes.get(15..18).and_then(Field::parse),
                information: (bytes[0] & 0x80 != 0).then(|| be32(bytes, 3).into()),
            },
            0x72 | 0x73 if bytes.len() >= 4 => {
                let mut sense = Self::new(SenseKey(bytes[1] & 0x0f), Code(be16(bytes, 2)));
                let mut rest = bytes.get(8..).unwrap_or_default();
                while let Some((descriptor, after)) =
                    rest.get(1).and_then(|len| rest.split_at_checked(usize::from(*len) + 2))
                {
                    match descriptor {
                        [0, 10, ..] => sense.information = Some(be64(descriptor, 4)),
                        [2, 6, ..] => sense.field = Field::parse(&descriptor[4..]),
                        _ => {}
                    }
                    rest = after;
                }
                sense
            }
            _ => return None,
        };
        // Under other keys those bytes mean other things.
        sense
            .field
            .take_if(|_| !matches!(sense.key, SenseKey::ILLEGAL_REQUEST | SenseKey::COPY_ABORTED));
        Some(sense)
    }

    pub fn encode(&self, descriptor_format: bool) -> SenseData {
        let SenseData { mut bytes, mut len } = SenseData::NONE;
        if descriptor_format {
            bytes[..4].copy_from_slice(&[0x72, self.key.0, self.code.asc(), self.code.ascq()]);
            len += 8;
            if let Some(information) = self.information {
                bytes[8..11].copy_from_slice(&[0, 10, 0x80]);
                put::<8>(&mut bytes, 12, information);
                len += 12;
            }
            if let Some([first, high, low]) = self.field.map(Field::encode) {
                bytes[len.into()..][..7].copy_from_slice(&[2, 6, 0, 0, first, high, low]);
                len += 8;
            }
        } else {
            let information = self.information.and_then(|value| u32::try_from(value).ok());
            bytes[0] = 0x70 | flag(information.is_some(), 0x80);
            bytes[2] = self.key.0;
            put::<4>(&mut bytes, 3, information.unwrap_or(0));
            put::<2>(&mut bytes, 12, self.code.0);
            bytes[15..18].copy_from_slice(&self.field.map_or([0; 3], Field::encode));
            len += 18;
        }
        bytes[7] = len - 8;
        SenseData { bytes, len }
    }
}

impl fmt::Display for Sense {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.key, self.code)
    }
}

/// Sense data as it goes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SenseData {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl SenseData {
    pub const MAX_LEN: usize = 28;
    pub const NONE: Self = Self { bytes: [0; Self::MAX_LEN], len: 0 };

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}
