//! Persistent reservations (SPC-4 5.13), as pure state.

mod change;
mod stored;

use std::collections::BTreeMap;

pub(crate) use change::{Action, Change, Registration, Request};
use serde::{Deserialize, Serialize};

pub(crate) const MAX_REGISTRANTS: usize = 1024;

/// An I_T nexus, whether or not it is logged in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Path {
    pub initiator: [u8; 16],
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl Kind {
    pub fn from_code(code: u8) -> Option<Self> {
        [
            Self::WriteExclusive,
            Self::ExclusiveAccess,
            Self::WriteExclusiveRegistrantsOnly,
            Self::ExclusiveAccessRegistrantsOnly,
            Self::WriteExclusiveAllRegistrants,
            Self::ExclusiveAccessAllRegistrants,
        ]
        .into_iter()
        .find(|kind| *kind as u8 == code)
    }

    fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }

    fn lets_anybody_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive
                | Self::WriteExclusiveRegistrantsOnly
                | Self::WriteExclusiveAllRegistrants
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reservation {
    pub kind: Kind,
    /// `None` if every registrant holds it.
    pub holder: Option<Path>,
}

impl Reservation {
    fn new(kind: Kind, taker: Path) -> Self {
        Self { kind, holder: (!kind.is_held_by_all()).then_some(taker) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reservations {
    pub generation: u32,
    /// They are to outlast a loss of power (APTPL).
    pub persist: bool,
    pub keys: BTreeMap<Path, u64>,
    pub reservation: Option<Reservation>,
}

impl Reservations {
    pub fn is_holder(&self, path: Path) -> bool {
        self.keys.contains_key(&path)
            && self.reservation.is_some_and(|it| it.holder.is_none_or(|holder| holder == path))
    }

    pub fn may_write(&self, path: Path) -> bool {
        self.reservation.is_none_or(|it| {
            it.holder == Some(path) || it.kind.admits_registrants() && self.keys.contains_key(&path)
        })
    }

    pub fn may_read(&self, path: Path) -> bool {
        self.may_write(path) || self.reservation.is_some_and(|it| it.kind.lets_anybody_read())
    }

    /// The key that READ RESERVATION shows, and that preempts the reservation.
    pub fn holders_key(&self) -> Option<u64> {
        Some(self.reservation?.holder.and_then(|it| self.keys.get(&it).copied()).unwrap_or(0))
    }
}
