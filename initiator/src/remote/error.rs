//! Why a path could not be used.

use std::io;

use millrace_srp::protocol::{PortId, RejectReason};
use millrace_transport::DialError;

/// Each message is one line, with the cause and the mend.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no URL was given")]
    NoUrl,
    #[error("{0} is given twice; give each path once")]
    Repeated(String),
    #[error("{url}: {cause}")]
    Path { url: String, cause: PathError },
    #[error("no path to the disk is up: {0}")]
    Offline(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the target refused the login of initiator ID {id}: {}", explain(*.reason))]
    Refused { id: PortId, reason: RejectReason },
    #[error("its GUID cannot be found by MAD ({0}); give it in the URL, before the LUN")]
    NoGuid(String),
    #[error("several controllers answer there; give one of these GUIDs before the LUN: {0}")]
    Ambiguous(String),
    #[error("the target has no disk at LUN {lun} for this host; {offered}")]
    NoLun { lun: u16, offered: String },
    #[error("it leads to a different disk ({found}, not {expected}), which will not be used")]
    DifferentDisk { expected: String, found: String },
    #[error("the disk is not ready: {0}")]
    NotReady(String),
    #[error("the connection was lost: {0}")]
    Lost(String),
    #[error("the target gave a senseless answer to {0}")]
    Senseless(&'static str),
    #[error("{0}")]
    Local(io::Error),
}

impl PathError {
    /// Whether it may mend itself, and so is no reason to refuse a disk that has another path.
    pub(super) fn is_passing(&self) -> bool {
        matches!(self, Self::Dial(_) | Self::NotReady(_) | Self::Lost(_))
    }
}

fn explain(reason: RejectReason) -> String {
    match reason {
        // Linux's target gives the second for a host that has no ACL.
        RejectReason::CANNOT_ESTABLISH | RejectReason::CHANNEL_LIMIT => {
            "add that ID or this host's address to its allow list (for LIO, give the ID an ACL)"
        }
        RejectReason::NO_RESOURCES => "it is disabled, stopping or out of resources; see its log",
        RejectReason::IU_TOO_LARGE => "it takes no IU that is large enough for a command",
        RejectReason::CANNOT_ASSOCIATE => "it has another GUID; `millrace discover` lists them",
        RejectReason::UNSUPPORTED_FORMAT => "it lacks direct or indirect descriptors",
        RejectReason::UNSUPPORTED_MULTICHANNEL => "it allows a host only one channel",
        RejectReason(other) => return format!("it gave reason {other:#x}; see its log"),
    }
    .into()
}
