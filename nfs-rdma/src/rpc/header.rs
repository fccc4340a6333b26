//! ONC RPC (RFC 5531) call and reply headers.

use crate::fs::{Identity, MAX_GROUPS};
use crate::xdr::{self, Decoder, Encoder, Malformed};

const CALL: u32 = 0;
const REPLY: u32 = 1;
const RPC_VERSION: u32 = 2;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;
pub const AUTH_NONE: u32 = 0;
pub const AUTH_SYS: u32 = 1;
const MAX_AUTH_LEN: usize = 400;
const MAX_MACHINE_NAME: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CallHeader {
    pub program: u32,
    pub version: u32,
    pub procedure: u32,
    /// Who the caller says it is; `None` under AUTH_NONE.
    pub identity: Option<Identity>,
}

/// Why a call was not executed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is not RPC version 2")]
    RpcVersion,
    #[error("its credential is not a well-formed AUTH_SYS or AUTH_NONE")]
    BadCredential,
    #[error("its verifier is not AUTH_NONE")]
    BadVerifier,
    #[error("there is no such program")]
    Program,
    #[error("its program has versions {low} to {high}")]
    Version { low: u32, high: u32 },
    #[error("there is no such procedure")]
    Procedure,
    #[error("its arguments are malformed")]
    GarbageArguments,
}

impl From<Malformed> for Refusal {
    fn from(_: Malformed) -> Self {
        Self::GarbageArguments
    }
}

/// The transaction ID, if the message is a call. Anything else gets no answer.
pub fn call_xid(input: &mut Decoder) -> Option<u32> {
    let xid = input.u32().ok()?;
    (input.u32() == Ok(CALL)).then_some(xid)
}

impl CallHeader {
    /// Decodes what follows [`call_xid`].
    #[inline]
    pub fn decode(input: &mut Decoder) -> Result<Self, Refusal> {
        let [program, version, procedure] = callee(input)?;
        let identity = credential(input).map_err(|_| Refusal::BadCredential)?;
        match authenticator(input) {
            Ok((AUTH_NONE, _)) => Ok(Self { program, version, procedure, identity }),
            _ => Err(Refusal::BadVerifier),
        }
    }
}

/// The program, version and procedure, which follow [`call_xid`].
#[inline]
pub fn callee(input: &mut Decoder) -> Result<[u32; 3], Refusal> {
    if input.u32()? != RPC_VERSION {
        return Err(Refusal::RpcVersion);
    }
    Ok([input.u32()?, input.u32()?, input.u32()?])
}

/// A credential or a verifier: its flavour and its body.
#[inline]
pub fn authenticator<'a>(input: &mut Decoder<'a>) -> xdr::Result<(u32, &'a [u8])> {
    Ok((input.u32()?, input.opaque_up_to(MAX_AUTH_LEN)?))
}

#[inline]
fn credential(input: &mut Decoder) -> xdr::Result<Option<Identity>> {
    match authenticator(input)? {
        (AUTH_NONE, _) => Ok(None),
        (AUTH_SYS, body) => auth_sys(&mut Decoder::new(body)).map(Some),
        _ => Err(Malformed),
    }
}

#[inline]
pub fn auth_sys(input: &mut Decoder) -> xdr::Result<Identity> {
    let _stamp = input.u32()?;
    let _machine = input.opaque_up_to(MAX_MACHINE_NAME)?;
    let mut identity = Identity::new(input.u32()?, input.u32()?);
    for _ in 0..input.count(MAX_GROUPS)? {
        identity.groups.push(input.u32()?);
    }
    Ok(identity)
}

fn accept(out: &mut Encoder, xid: u32, status: u32) -> &mut Encoder {
    let verifier_len = 0;
    out.words([xid, REPLY, ACCEPTED, AUTH_NONE, verifier_len, status])
}

/// Starts the reply to a call that is executed.
pub fn encode_success(out: &mut Encoder, xid: u32) {
    accept(out, xid, 0);
}

impl Refusal {
    pub fn encode(self, out: &mut Encoder, xid: u32) {
        const RPC_MISMATCH: u32 = 0;
        const AUTH_ERROR: u32 = 1;
        match self {
            Self::Program => accept(out, xid, 1),
            Self::Version { low, high } => accept(out, xid, 2).u32(low).u32(high),
            Self::Procedure => accept(out, xid, 3),
            Self::GarbageArguments => accept(out, xid, 4),
            Self::RpcVersion => deny(out, xid).u32(RPC_MISMATCH).u32(RPC_VERSION).u32(RPC_VERSION),
            Self::BadCredential => deny(out, xid).u32(AUTH_ERROR).u32(1),
            Self::BadVerifier => deny(out, xid).u32(AUTH_ERROR).u32(3),
        };
    }
}

fn deny(out: &mut Encoder, xid: u32) -> &mut Encoder {
    out.u32(xid).u32(REPLY).u32(DENIED)
}

/// Starts a call of our own, with no credentials.
pub fn encode_call(out: &mut Encoder, xid: u32, program: u32, version: u32, procedure: u32) {
    out.u32(xid).u32(CALL).u32(RPC_VERSION).u32(program).u32(version).u32(procedure);
    out.u32(AUTH_NONE).opaque(&[]).u32(AUTH_NONE).opaque(&[]);
}

/// Steps over the header of a successful reply to [`encode_call`].
pub fn decode_success(input: &mut Decoder, xid: u32) -> xdr::Result<()> {
    let start = [input.u32()?, input.u32()?, input.u32()?];
    authenticator(input)?;
    if start == [xid, REPLY, ACCEPTED] && input.u32()? == 0 { Ok(()) } else { Err(Malformed) }
}
