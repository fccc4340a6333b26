//! What a target grants a login.

use millrace_transport::{Limits, QueueShape};

use super::login::FORMATS;
use super::{COMMAND_LEN, DESCRIPTOR_LEN, LoginRequest, RejectReason};

/// The same as Linux's target, and enough for all that its initiator asks.
pub const DEFAULT_MAX_IT_IU_LEN: u32 = 8276;
/// A command with one direct descriptor.
pub const MIN_IT_IU_LEN: u32 = 64;
pub const CREDITS: u16 = 128;
/// What the IOControllerProfile advertises. Longer transfers work too.
pub const MAX_TRANSFER_LEN: u32 = 8 << 20;

const _: () = assert!(MIN_IT_IU_LEN as usize == COMMAND_LEN + DESCRIPTOR_LEN);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub credits: u32,
    pub it_iu_len: u32,
    pub immediate_offset: Option<usize>,
}

impl Terms {
    /// Where an IU's immediate data lies, if that was agreed and the IU holds all of it.
    #[inline]
    pub fn immediate_offset_in(&self, iu_len: usize, data_len: usize) -> Option<usize> {
        self.immediate_offset.filter(|offset| offset + data_len <= iu_len)
    }

    pub fn shape(&self) -> QueueShape {
        QueueShape {
            // One more than was granted, so that an overrun arrives and is seen.
            receives: self.credits as usize + 1,
            message_len: self.it_iu_len as usize,
            align_at: self.immediate_offset,
        }
    }
}

/// `max_it_iu_len` is the value in the target's profile. A refusal comes with its explanation.
pub fn negotiate(
    request: &LoginRequest,
    max_it_iu_len: u32,
    limits: &Limits,
) -> Result<Terms, (RejectReason, String)> {
    let it_iu_len = request.it_iu_len;
    let most = max_it_iu_len.min(limits.max_message_len.try_into().unwrap_or(u32::MAX));
    let credits = u16::try_from(limits.max_receives - 1).map_or(CREDITS, |it| it.min(CREDITS));
    if it_iu_len > most {
        // Linux would ignore a smaller length in an acceptance.
        let why = format!(
            "it asks for IUs of {it_iu_len} bytes; log in with max_it_iu_size={most} or less"
        );
        Err((RejectReason::IU_TOO_LARGE, why))
    } else if it_iu_len < MIN_IT_IU_LEN {
        Err((RejectReason::CANNOT_ESTABLISH, format!("IUs of {it_iu_len} bytes hold no command")))
    } else if request.formats & !FORMATS != 0 {
        let why = format!("it needs descriptor formats {:#06x}", request.formats);
        Err((RejectReason::UNSUPPORTED_FORMAT, why))
    } else if request.multichannel > 1 {
        let why = format!("its multichannel action {} is reserved", request.multichannel);
        Err((RejectReason::UNSUPPORTED_MULTICHANNEL, why))
    } else {
        let usable = |offset: &usize| (COMMAND_LEN + 4..it_iu_len as usize).contains(offset);
        let immediate_offset = request.immediate_offset.map(usize::from).filter(usable);
        Ok(Terms { credits: credits.into(), it_iu_len, immediate_offset })
    }
}
