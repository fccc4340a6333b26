//! The login IUs, which travel as the private data of the connection's set-up.

use std::fmt;

use millrace_transport::Peer;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Malformed, split};

const REQUEST: u8 = 0x00;
const RESPONSE: u8 = 0xc0;
const REJECT: u8 = 0xc2;
const MULTICHANNEL_MASK: u8 = 0x03;
const IMMEDIATE: u8 = 0x80;
/// Our own use of a flag that the standard reserves in an acceptance.
const CAN_REVOKE: u8 = 0x40;
/// Direct and indirect descriptors.
pub(super) const FORMATS: u16 = 0x06;

/// An initiator or target port ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortId(pub [u8; 16]);

impl PortId {
    pub fn new(extension: u64, guid: u64) -> Self {
        Self((u128::from(extension) << 64 | u128::from(guid)).to_be_bytes())
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoginForm {
    /// The standard's 64 bytes.
    InfiniBand,
    /// Linux's 56 bytes, which fit behind RDMA-CM's own header.
    RdmaCm,
}

impl LoginForm {
    pub fn for_peer(peer: &Peer) -> Self {
        match peer {
            Peer::Rdma { address: None, .. } => Self::InfiniBand,
            _ => Self::RdmaCm,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StandardRequest {
    opcode: u8,
    _reserved_1: [u8; 7],
    tag: U64,
    it_iu_len: U32,
    _reserved_20: [u8; 4],
    formats: U16,
    flags: u8,
    _reserved_27: u8,
    immediate_offset: U16,
    _reserved_30: [u8; 2],
    initiator: [u8; 16],
    target: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ShortRequest {
    tag: U64,
    formats: U16,
    flags: u8,
    opcode: u8,
    it_iu_len: U32,
    initiator: [u8; 16],
    target: [u8; 16],
    immediate_offset: U16,
    _reserved: [u8; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginRequest {
    pub tag: u64,
    pub it_iu_len: u32,
    pub formats: u16,
    /// 0 ends the nexus's other channels, 1 joins them; the rest are reserved.
    pub multichannel: u8,
    /// Where in an IU the initiator would put immediate data.
    pub immediate_offset: Option<u16>,
    pub initiator: PortId,
    pub target: PortId,
}

/// The two forms have the same fields in different places.
macro_rules! convert {
    (read $wire:expr) => {{
        let wire = $wire;
        (wire.opcode == REQUEST).then(|| LoginRequest {
            tag: wire.tag.get(),
            it_iu_len: wire.it_iu_len.get(),
            formats: wire.formats.get(),
            multichannel: wire.flags & MULTICHANNEL_MASK,
            immediate_offset: (wire.flags & IMMEDIATE != 0).then_some(wire.immediate_offset.get()),
            initiator: PortId(wire.initiator),
            target: PortId(wire.target),
        })
    }};
    (write $request:expr, $form:ident) => {
        $form {
            tag: $request.tag.into(),
            it_iu_len: $request.it_iu_len.into(),
            formats: $request.formats.into(),
            flags: $request.multichannel | $request.immediate_offset.map_or(0, |_| IMMEDIATE),
            immediate_offset: $request.immediate_offset.unwrap_or(0).into(),
            initiator: $request.initiator.0,
            target: $request.target.0,
            ..$form::new_zeroed()
        }
        .as_bytes()
        .to_vec()
    };
}

impl LoginRequest {
    /// A single-channel login with no immediate data.
    pub fn new(initiator: PortId, target: PortId, it_iu_len: u32) -> Self {
        let (tag, multichannel, immediate_offset) = (0, 0, None);
        Self { tag, it_iu_len, formats: FORMATS, multichannel, immediate_offset, initiator, target }
    }

    pub fn parse(form: LoginForm, bytes: &[u8]) -> Result<Self, Malformed> {
        match form {
            LoginForm::InfiniBand => convert!(read split::<StandardRequest>(bytes)?.0),
            LoginForm::RdmaCm => convert!(read split::<ShortRequest>(bytes)?.0),
        }
        .ok_or(Malformed("it is not an SRP login"))
    }

    pub fn encode(&self, form: LoginForm) -> Vec<u8> {
        match form {
            LoginForm::InfiniBand => convert!(write self, StandardRequest),
            LoginForm::RdmaCm => convert!(write self, ShortRequest),
        }
    }
}

/// The start of an acceptance, and all of a reject.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Answer {
    opcode: u8,
    _reserved_1: [u8; 3],
    credits_or_reason: U32,
    tag: U64,
    max_it_iu_len: U32,
    max_ti_iu_len: U32,
    formats: U16,
    flags: u8,
    _reserved_27: [u8; 5],
}

impl Answer {
    fn new(opcode: u8, tag: u64, credits_or_reason: u32) -> Self {
        let (tag, credits_or_reason) = (tag.into(), credits_or_reason.into());
        Self { opcode, tag, credits_or_reason, formats: FORMATS.into(), ..Self::new_zeroed() }
    }

    fn parse(opcode: u8, bytes: &[u8]) -> Result<Self, Malformed> {
        Some(split::<Self>(bytes)?.0)
            .filter(|answer| answer.opcode == opcode)
            .ok_or(Malformed("it is not an answer to an SRP login"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginResponse {
    pub tag: u64,
    pub credits: u32,
    pub max_it_iu_len: u32,
    pub max_ti_iu_len: u32,
    /// What became of the nexus's other channels: 0 there were none, 1 ended, 2 kept.
    pub multichannel: u8,
    pub immediate: bool,
    /// Whether commands may ask for [`super::Command::revoke`].
    pub can_revoke: bool,
}

impl LoginResponse {
    const LEN: usize = 52;

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let wire = Answer::parse(RESPONSE, bytes)?;
        Ok(Self {
            tag: wire.tag.get(),
            credits: wire.credits_or_reason.get(),
            max_it_iu_len: wire.max_it_iu_len.get(),
            max_ti_iu_len: wire.max_ti_iu_len.get(),
            multichannel: wire.flags & MULTICHANNEL_MASK,
            immediate: wire.flags & IMMEDIATE != 0,
            can_revoke: wire.flags & CAN_REVOKE != 0,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let wire = Answer {
            max_it_iu_len: self.max_it_iu_len.into(),
            max_ti_iu_len: self.max_ti_iu_len.into(),
            flags: self.multichannel
                | if self.immediate { IMMEDIATE } else { 0 }
                | if self.can_revoke { CAN_REVOKE } else { 0 },
            ..Answer::new(RESPONSE, self.tag, self.credits)
        };
        let mut bytes = wire.as_bytes().to_vec();
        bytes.resize(Self::LEN, 0);
        bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub u32);

impl RejectReason {
    pub const CANNOT_ESTABLISH: Self = Self(0x1_0000);
    pub const NO_RESOURCES: Self = Self(0x1_0001);
    pub const IU_TOO_LARGE: Self = Self(0x1_0002);
    pub const CANNOT_ASSOCIATE: Self = Self(0x1_0003);
    pub const UNSUPPORTED_FORMAT: Self = Self(0x1_0004);
    pub const UNSUPPORTED_MULTICHANNEL: Self = Self(0x1_0005);
    pub const CHANNEL_LIMIT: Self = Self(0x1_0006);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginReject {
    pub tag: u64,
    pub reason: RejectReason,
}

impl LoginReject {
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let wire = Answer::parse(REJECT, bytes)?;
        Ok(Self { tag: wire.tag.get(), reason: RejectReason(wire.credits_or_reason.get()) })
    }

    pub fn encode(&self) -> Vec<u8> {
        Answer::new(REJECT, self.tag, self.reason.0).as_bytes().to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request() -> LoginRequest {
        LoginRequest {
            tag: 0x0102_0304_0506_0708,
            multichannel: 1,
            immediate_offset: Some(68),
            ..LoginRequest::new(PortId([0xaa; 16]), PortId([0xbb; 16]), 8260)
        }
    }

    #[test]
    fn the_native_form_has_the_standards_layout() {
        let peer = Peer::Rdma { gid: "fe80::1".parse().ok(), address: None };
        let mut bytes = request().encode(LoginForm::for_peer(&peer));
        // The kernel takes private data for an IP header unless it starts with zeroes.
        assert_eq!(bytes[..16], [0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(bytes[16..32], [0, 0, 0x20, 0x44, 0, 0, 0, 0, 0, 6, 0x81, 0, 0, 68, 0, 0]);
        assert_eq!(bytes[32..], [[0xaa; 16], [0xbb; 16]].concat());
        bytes.resize(92, 0);
        assert_eq!(LoginRequest::parse(LoginForm::InfiniBand, &bytes), Ok(request()));
    }

    #[test]
    fn the_rdma_cm_form_has_linuxs_layout() {
        let bytes = request().encode(LoginForm::RdmaCm);
        assert_eq!(bytes[..16], [1, 2, 3, 4, 5, 6, 7, 8, 0, 6, 0x81, 0, 0, 0, 0x20, 0x44]);
        assert_eq!(bytes[48..], [0, 68, 0, 0, 0, 0, 0, 0]);
        assert_eq!(LoginRequest::parse(LoginForm::RdmaCm, &bytes), Ok(request()));
        assert!(LoginRequest::parse(LoginForm::RdmaCm, &bytes[..55]).is_err());
    }
}
