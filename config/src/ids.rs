//! Names, paths and identifiers.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::text::{hex, strip_prefix};

/// What a bdev, target or host is called. Safe in logs, metrics and shell commands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(String);

text_type!(Name, "Up to 63 letters, digits and `_.:-`.");

fn suits_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.:-".contains(c)
}

impl Name {
    /// The nearest name to any text.
    pub(crate) fn like(text: &str) -> Self {
        let mended =
            text.trim_start_matches('-').chars().map(|c| if suits_name(c) { c } else { '_' });
        Self(
            Some(mended.take(63).collect::<String>())
                .filter(|it| !it.is_empty())
                .unwrap_or("_".into()),
        )
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if (1..64).contains(&text.len()) && text.chars().all(suits_name) && !text.starts_with('-') {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "{text:?} is not a name; use 1 to 63 letters, digits and _.:- with no dash first"
        ))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A path that means the same to every process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AbsolutePath(PathBuf);

text_type!(AbsolutePath, "A path that starts with `/`.");

impl FromStr for AbsolutePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err(format!("{text:?} is not an absolute path; write it in full, from /"));
        }
        if text.contains(char::is_control) {
            return Err(format!("{text:?} has a control character; rename it"));
        }
        Ok(Self(text.into()))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for AbsolutePath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Display for AbsolutePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// A target's `id_ext` and `ioc_guid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guid(pub u64);

text_type!(Guid, "16 hex digits.");

impl FromStr for Guid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = hex(&text.trim().replace(':', ""), 16).and_then(|value| value.try_into().ok());
        value.map(Self).ok_or_else(|| {
            format!("{text:?} is not a GUID; write 16 hex digits, such as 0002c90300a1b2c3")
        })
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// An SRP initiator port ID: its extension, then its port's GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InitiatorId(pub [u8; 16]);

text_type!(InitiatorId, "32 hex digits.");

impl FromStr for InitiatorId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = hex(text.trim(), 32).map(|id| Self(id.to_be_bytes()));
        id.ok_or_else(|| format!("{text:?} is not an initiator port ID; write 32 hex digits"))
    }
}

impl fmt::Display for InitiatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A disk's identifier in VPD page 83, in NAA format 6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Naa(pub [u8; 16]);

text_type!(Naa, "32 hex digits, the first of them 6.");

impl FromStr for Naa {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = strip_prefix(text.trim(), "naa.").unwrap_or(text.trim());
        let naa = hex(digits, 32).filter(|naa| naa >> 124 == 6).map(|naa| Self(naa.to_be_bytes()));
        naa.ok_or_else(|| {
            format!("{text:?} is not an NAA identifier; write 32 hex digits, the first of them 6")
        })
    }
}

impl fmt::Display for Naa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A disk's unit serial number, in VPD page 80.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Serial(String);

text_type!(Serial, "Up to 64 printable ASCII characters.");

impl FromStr for Serial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic() || b == b' ')
        {
            return Ok(Self(text.into()));
        }
        Err(format!("{text:?} is not a serial number; use 1 to 64 printable ASCII characters"))
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What SPDK's tools know a bdev by. Hosts do not see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Uuid(pub u128);

text_type!(Uuid, "32 hex digits, with or without dashes.");

impl FromStr for Uuid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let uuid = hex(&text.trim().replace('-', ""), 32).map(Self);
        uuid.ok_or_else(|| format!("{text:?} is not a UUID; write 32 hex digits"))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{:032x}", self.0);
        f.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
    }
}
