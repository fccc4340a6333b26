//! IUs from the target.

use zerocopy::big_endian::{I32, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Malformed, TOO_SHORT, split};

const LOGOUT: u8 = 0x80;
const CREDIT_REQUEST: u8 = 0x81;
const EVENT_REQUEST: u8 = 0x82;
const RESPONSE: u8 = 0xc1;
/// A target's request is answered by the IU whose type is this much lower.
const ANSWER_DISTANCE: u8 = 0x40;

const HAS_CODE: u8 = 0x01;
const HAS_SENSE: u8 = 0x02;
/// The flag for overflow; that for underflow is the next bit.
const OUT_OVER: u8 = 0x04;
const IN_OVER: u8 = 0x10;

/// How every IU from a target starts.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Common {
    opcode: u8,
    _reserved: [u8; 3],
    credits: I32,
    tag: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireResponse {
    common: Common,
    _reserved: [u8; 2],
    flags: u8,
    status: u8,
    out_residual: U32,
    in_residual: U32,
    sense_len: U32,
    code_len: U32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residual {
    #[default]
    None,
    /// This much of the initiator's buffer was not used.
    Under(u32),
    /// The command wanted this much more than the buffer.
    Over(u32),
}

impl Residual {
    #[inline]
    fn parse(flags: u8, over: u8, count: U32) -> Result<Self, Malformed> {
        match (flags & over != 0, flags & over << 1 != 0) {
            (false, false) => Ok(Self::None),
            (true, false) => Ok(Self::Over(count.get())),
            (false, true) => Ok(Self::Under(count.get())),
            (true, true) => Err(Malformed("it reports both overflow and underflow")),
        }
    }

    #[inline]
    fn encode(self, over: u8) -> (u8, U32) {
        match self {
            Self::None => (0, U32::ZERO),
            Self::Over(count) => (over, count.into()),
            Self::Under(count) => (over << 1, count.into()),
        }
    }
}

/// The result of task management.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseCode(pub u8);

impl ResponseCode {
    pub const COMPLETE: Self = Self(0);
    pub const UNSUPPORTED: Self = Self(4);
    pub const FAILED: Self = Self(5);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Response<'a> {
    pub tag: u64,
    pub credits: i32,
    pub status: u8,
    pub data_out: Residual,
    pub data_in: Residual,
    pub code: Option<ResponseCode>,
    pub sense: &'a [u8],
}

impl<'a> Response<'a> {
    /// Room for any that our target sends.
    pub const MAX_SENT_LEN: usize = 96;

    #[inline]
    fn parse(iu: &'a [u8]) -> Result<Self, Malformed> {
        let (wire, rest) = split::<WireResponse>(iu)?;
        let len = |flag, len: U32| if wire.flags & flag == 0 { 0 } else { len.get() as usize };
        let (code, rest) = rest.split_at_checked(len(HAS_CODE, wire.code_len)).ok_or(TOO_SHORT)?;
        let code = match wire.flags & HAS_CODE {
            0 => None,
            _ => Some(ResponseCode(*code.get(3).ok_or(TOO_SHORT)?)),
        };
        Ok(Self {
            tag: wire.common.tag.get(),
            credits: wire.common.credits.get(),
            status: wire.status,
            data_out: Residual::parse(wire.flags, OUT_OVER, wire.out_residual)?,
            data_in: Residual::parse(wire.flags, IN_OVER, wire.in_residual)?,
            code,
            sense: rest.get(..len(HAS_SENSE, wire.sense_len)).ok_or(TOO_SHORT)?,
        })
    }

    #[inline]
    pub fn encode<'b>(&self, iu: &'b mut [u8; Response::MAX_SENT_LEN]) -> &'b [u8] {
        let (out_flag, out_residual) = self.data_out.encode(OUT_OVER);
        let (in_flag, in_residual) = self.data_in.encode(IN_OVER);
        let (credits, tag) = (self.credits.into(), self.tag.into());
        let mut wire = WireResponse {
            common: Common { opcode: RESPONSE, credits, tag, _reserved: [0; 3] },
            flags: out_flag | in_flag,
            status: self.status,
            out_residual,
            in_residual,
            ..FromZeros::new_zeroed()
        };
        let mut end = size_of::<WireResponse>();
        let mut append = |bytes: &[u8]| {
            iu[end..][..bytes.len()].copy_from_slice(bytes);
            end += bytes.len();
            U32::new(bytes.len().try_into().expect("it fitted the IU"))
        };
        if let Some(code) = self.code {
            (wire.flags, wire.code_len) = (wire.flags | HAS_CODE, append(&[0, 0, 0, code.0]));
        }
        if !self.sense.is_empty() {
            (wire.flags, wire.sense_len) = (wire.flags | HAS_SENSE, append(self.sense));
        }
        iu[..size_of::<WireResponse>()].copy_from_slice(wire.as_bytes());
        &iu[..end]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetIu<'a> {
    Response(Response<'a>),
    /// A change of credits or an event, which is to be answered with [`credit_answer`].
    Request {
        opcode: u8,
        tag: u64,
        credits: i32,
    },
    Logout,
}

impl<'a> TargetIu<'a> {
    #[inline]
    pub fn parse(iu: &'a [u8]) -> Result<Self, Malformed> {
        let (Common { opcode, credits, tag, .. }, _) = split(iu)?;
        match opcode {
            RESPONSE => Response::parse(iu).map(Self::Response),
            CREDIT_REQUEST | EVENT_REQUEST => {
                Ok(Self::Request { opcode, tag: tag.get(), credits: credits.get() })
            }
            LOGOUT => Ok(Self::Logout),
            _ => Err(Malformed("its type is unknown")),
        }
    }
}

fn bare(opcode: u8, tag: u64) -> [u8; 16] {
    zerocopy::transmute!(Common { opcode, tag: tag.into(), ..FromZeros::new_zeroed() })
}

pub fn credit_answer(request_opcode: u8, tag: u64) -> [u8; 16] {
    bare(request_opcode - ANSWER_DISTANCE, tag)
}

/// With no reason given.
pub fn target_logout() -> [u8; 16] {
    bare(LOGOUT, 0)
}
