//! The `[[bdev]]` tables.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AbsolutePath, ByteSize, Cause, Key, Naa, Name, Problem, Serial, is_default};

/// One disk, with its keys as they are written. [`Self::backend`] is the typed view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BdevConfig {
    pub name: Name,
    pub kind: BdevKind,
    /// The file or block device.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: Option<AbsolutePath>,
    /// Creates a new disk's file, or grows it; never shrinks it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: Option<ByteSize>,
    /// 512 or 4096. By default 512, or a block device's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub block_size: Option<BlockSize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// The unit serial number, for a disk that hosts already know. Needs `naa`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub serial: Option<Serial>,
    /// The NAA identifier, for a disk that hosts already know. Needs `serial`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub naa: Option<Naa>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BdevKind {
    File,
    Ram,
    Null,
}

const KINDS: [(BdevKind, &str); 3] =
    [(BdevKind::File, "file"), (BdevKind::Ram, "ram"), (BdevKind::Null, "null")];

text_type!(BdevKind, "file (also for a block device), ram or null.");

impl FromStr for BdevKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = KINDS.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        kind.map(|&(kind, _)| kind).ok_or_else(|| {
            let names = KINDS.map(|(_, name)| name).join(", ");
            format!("{text:?} is not a kind of bdev; use one of {names} (a block device is a file)")
        })
    }
}

impl fmt::Display for BdevKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        KINDS.iter().filter(|(kind, _)| kind == self).try_for_each(|(_, name)| name.fmt(f))
    }
}

/// 512 or 4096.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "ByteSize", into = "u32")]
pub struct BlockSize(u32);

impl Default for BlockSize {
    fn default() -> Self {
        Self(512)
    }
}

impl TryFrom<ByteSize> for BlockSize {
    type Error = String;

    fn try_from(size: ByteSize) -> Result<Self, String> {
        match size.0 {
            512 => Ok(Self(512)),
            4096 => Ok(Self(4096)),
            other => Err(format!("{other} is not a supported block size; use 512 or 4096")),
        }
    }
}

impl From<BlockSize> for u32 {
    fn from(size: BlockSize) -> u32 {
        size.0
    }
}

/// What holds a disk's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend<'a> {
    File { path: &'a AbsolutePath, size: Option<ByteSize> },
    Ram { size: ByteSize },
    Null { size: ByteSize },
}

impl BdevConfig {
    /// A disk with no optional key set.
    pub fn new(name: Name, kind: BdevKind) -> Self {
        Self {
            name,
            kind,
            path: None,
            size: None,
            block_size: None,
            read_only: false,
            serial: None,
            naa: None,
        }
    }

    pub fn key(index: usize) -> Key {
        Key::new("bdev").index(index)
    }

    /// Fails if a key that this kind needs is missing. `key` is this table's.
    pub fn backend(&self, key: &Key) -> Result<Backend<'_>, Problem> {
        let missing = |field, example| {
            let message = format!("a {} bdev needs this; add {field} = {example}", self.kind);
            key.field(field).problem(message)
        };
        let size = || self.size.ok_or_else(|| missing("size", "\"1GiB\""));
        Ok(match self.kind {
            BdevKind::File => Backend::File {
                path: self.path.as_ref().ok_or_else(|| missing("path", "\"/srv/disk.img\""))?,
                size: self.size,
            },
            BdevKind::Ram => Backend::Ram { size: size()? },
            BdevKind::Null => Backend::Null { size: size()? },
        })
    }

    fn check(&self, key: &Key) -> Result<(), Problem> {
        use BdevKind::{File, Null, Ram};
        let keys_and_kinds: [(_, _, &[_]); 4] = [
            ("path", self.path.is_some(), &[File]),
            ("size", self.size.is_some(), &[File, Ram, Null]),
            ("serial", self.serial.is_some(), &[File]),
            ("naa", self.naa.is_some(), &[File]),
        ];
        for (field, given, kinds) in keys_and_kinds {
            if given && !kinds.contains(&self.kind) {
                let message = format!("a {} bdev has no {field}; remove it", self.kind);
                return Err(key.field(field).problem(message));
            }
        }
        self.backend(key)?;
        if self.serial.is_some() != self.naa.is_some() {
            let given = if self.serial.is_some() { "serial" } else { "naa" };
            return Err(key
                .field(given)
                .problem("serial and naa go together; give both or neither"));
        }
        let block = u64::from(self.block_size.unwrap_or_default().0);
        match self.size {
            Some(ByteSize(size)) if size == 0 || size % block != 0 => {
                let rounded = ByteSize(size.max(1).next_multiple_of(block));
                Err(key.field("size").problem(format!(
                    "{size} bytes is not a whole number of {block}-byte blocks; add a unit, or \
                     write \"{rounded}\""
                )))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn check(bdevs: &[BdevConfig]) -> Result<(), Problem> {
    for (index, bdev) in bdevs.iter().enumerate() {
        bdev.check(&BdevConfig::key(index))?;
    }
    unique(bdevs, "name", |bdev| Some(&bdev.name))?;
    unique(bdevs, "path", |bdev| bdev.path.as_ref())?;
    unique(bdevs, "serial", |bdev| bdev.serial.as_ref())?;
    unique(bdevs, "naa", |bdev| bdev.naa.as_ref())
}

fn unique<T: Eq + Hash + fmt::Display>(
    bdevs: &[BdevConfig],
    field: &str,
    value_of: fn(&BdevConfig) -> Option<&T>,
) -> Result<(), Problem> {
    let mut seen = HashMap::new();
    for (index, bdev) in bdevs.iter().enumerate() {
        if let Some(value) = value_of(bdev)
            && let Some(first) = seen.insert(value, &bdev.name)
        {
            let message =
                format!("bdev {first} already has the {field} {value}; give each its own");
            return Err(BdevConfig::key(index)
                .field(field)
                .problem(message)
                .because(Cause::Duplicate));
        }
    }
    Ok(())
}
