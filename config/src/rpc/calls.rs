//! The parameters of the methods that ask or command the running daemon.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Off;
use crate::Name;

params! {
    struct Nothing {}

    struct Named {
        name: Name,
    }

    struct GetStatus {
        /// How long to measure rates for, up to 60,000. By default 0, which gives only totals.
        interval_ms: Option<u16>,
    }

    struct GetMethods {
        /// Makes no difference: every method can always be called.
        current: Option<bool>,
        /// Makes no difference: there are no aliases.
        include_aliases: Option<bool>,
    }

    struct ExpireClient {
        /// As `nfs_get_clients` gives it.
        id: String,
    }

    struct Kill {
        sig_name: SignalName,
    }

    struct GetSubsystem {
        name: String,
        /// Gives the calls as one batch.
        with_batches: Option<bool>,
    }

    struct SetLogLevel {
        level: LogLevel,
    }

    struct GetBdevs {
        /// A name or UUID.
        name: Option<String>,
        /// Milliseconds to wait for it to appear.
        timeout: Option<u32>,
    }

    struct GetIostat {
        name: Option<Name>,
        names: Option<Vec<Name>>,
        /// For one bdev, by poller.
        per_channel: Option<bool>,
        /// What to reset afterwards.
        reset_mode: Option<ResetMode>,
    }

    struct ResetIostat {
        name: Option<Name>,
        mode: Option<ResetMode>,
    }

    struct EnableHistogram {
        name: Name,
        enable: bool,
    }

    struct InjectError {
        name: Name,
        io_type: IoType,
        error_type: ErrorType,
        /// How many requests of each type; by default 1.
        num: Option<u32>,
        /// For `corrupt_data`, the byte to change.
        corrupt_offset: Option<usize>,
        /// What to XOR that byte with.
        corrupt_value: Option<u8>,
        queue_depth: Option<Off>,
    }

    struct CreateUblkTarget {
        disable_user_copy: Option<Off>,
    }

    struct GetUblkDisks {
        ublk_id: Option<u32>,
    }

    struct GetNbdDisks {
        nbd_device: Option<String>,
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum SignalName {
    Sigint,
    Sigterm,
    Sigquit,
    Sighup,
    Sigkill,
    Sigusr1,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum LogLevel {
    #[serde(alias = "error")]
    Error,
    #[serde(alias = "warning")]
    Warning,
    #[default]
    #[serde(alias = "notice")]
    Notice,
    #[serde(alias = "info")]
    Info,
    #[serde(alias = "debug")]
    Debug,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ResetMode {
    All,
    Maxmin,
    None,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IoType {
    Clear,
    Read,
    Write,
    Unmap,
    Flush,
    All,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorType {
    Failure,
    Pending,
    CorruptData,
}
