//! SRP's wire formats and rules, with no sockets or clocks. Parsers take any bytes.

mod add_target;
mod command;
mod credits;
pub mod device_management;
mod login;
mod negotiate;
mod response;

pub use add_target::add_target_line;
pub use command::{
    COMMAND_LEN, Command, DESCRIPTOR_LEN, Descriptor, HEAD_LEN, IMMEDIATE_OFFSET, InitiatorIu,
    TaskManagement, segment_at,
};
pub use credits::Credits;
pub use login::{LoginForm, LoginReject, LoginRequest, LoginResponse, PortId, RejectReason};
pub use negotiate::{
    CREDITS, DEFAULT_MAX_IT_IU_LEN, MAX_TRANSFER_LEN, MIN_IT_IU_LEN, Terms, negotiate,
};
pub use response::{Residual, Response, ResponseCode, TargetIu, credit_answer, target_logout};

/// What is wrong with an IU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed IU: {0}")]
pub struct Malformed(pub &'static str);

const TOO_SHORT: Malformed = Malformed("it is too short");

/// The fixed part of an IU, and what follows it.
#[inline]
fn split<T: zerocopy::FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Malformed> {
    T::read_from_prefix(bytes).map_err(|_| TOO_SHORT)
}
