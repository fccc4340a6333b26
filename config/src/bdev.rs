//! The `[[bdev]]` tables.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::num::NonZeroU16;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    AbsolutePath, ByteSize, Cause, Key, Limits, Naa, Name, Problem, RbdImage, Serial, Uuid, ceph,
    is_default,
};

/// A request goes down a stack of bdevs by recursion.
const MAX_STACKED: usize = 8;

/// One disk, with its keys as they are written. [`Self::backend`] is the typed view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BdevConfig {
    pub name: Name,
    pub kind: BdevKind,
    /// The file or block device; for `vhost-user`, the socket.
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
    /// What SPDK's tools know it by. Hosts do not see it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uuid: Option<Uuid>,
    /// For `error` and `delay`, the bdev beneath.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base: Option<Name>,
    /// For `delay`: `read`, `write`, `p99_read` and `p99_write`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub latency_us: Latencies,
    /// For `srp`, the paths to the remote LUN.
    #[serde(default, skip_serializing_if = "is_default")]
    pub urls: Vec<String>,
    /// For `rbd`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<RbdImage>,
    /// For `rbd`. By default `admin`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ceph_user: Option<Name>,
    /// For `rbd`. By default `/etc/ceph/ceph.conf`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ceph_conf: Option<AbsolutePath>,
    /// For `rbd`, settings of Ceph's, such as `mon_host` and `keyring`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ceph_options: BTreeMap<String, String>,
    /// For `vhost-user` and `rbd`, how long a request waits for the back end. By default 30.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: Option<NonZeroU16>,
    /// For all hosts together.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
}

/// What a `delay` bdev adds, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Latencies {
    pub read: u32,
    pub write: u32,
    /// For one read in a hundred. By default, `read`.
    pub p99_read: Option<u32>,
    pub p99_write: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BdevKind {
    File,
    Ram,
    Null,
    Error,
    Delay,
    Srp,
    VhostUser,
    Rbd,
}

const KINDS: [(BdevKind, &str); 8] = [
    (BdevKind::File, "file"),
    (BdevKind::Ram, "ram"),
    (BdevKind::Null, "null"),
    (BdevKind::Error, "error"),
    (BdevKind::Delay, "delay"),
    (BdevKind::Srp, "srp"),
    (BdevKind::VhostUser, "vhost-user"),
    (BdevKind::Rbd, "rbd"),
];

text_type!(
    BdevKind,
    "file (also for a block device), ram, null, error, delay, srp, vhost-user or rbd."
);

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
    Error { base: &'a Name },
    Delay { base: &'a Name },
    Srp { urls: &'a [String] },
    VhostUser { socket: &'a AbsolutePath },
    Rbd { image: &'a RbdImage },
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
            uuid: None,
            base: None,
            latency_us: Latencies::default(),
            urls: Vec::new(),
            image: None,
            ceph_user: None,
            ceph_conf: None,
            ceph_options: BTreeMap::new(),
            timeout_seconds: None,
            limits: Limits::default(),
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
        let base = || self.base.as_ref().ok_or_else(|| missing("base", "\"disk0\""));
        Ok(match self.kind {
            BdevKind::File => Backend::File {
                path: self.path.as_ref().ok_or_else(|| missing("path", "\"/srv/disk.img\""))?,
                size: self.size,
            },
            BdevKind::Ram => Backend::Ram { size: size()? },
            BdevKind::Null => Backend::Null { size: size()? },
            BdevKind::Error => Backend::Error { base: base()? },
            BdevKind::Delay => Backend::Delay { base: base()? },
            BdevKind::Srp if self.urls.is_empty() => {
                return Err(missing("urls", "[\"srp://192.0.2.1/0\"]"));
            }
            BdevKind::Srp => Backend::Srp { urls: &self.urls },
            BdevKind::VhostUser => Backend::VhostUser {
                socket: self
                    .path
                    .as_ref()
                    .ok_or_else(|| missing("path", "\"/var/tmp/vhost.0\""))?,
            },
            BdevKind::Rbd => Backend::Rbd {
                image: self.image.as_ref().ok_or_else(|| missing("image", "\"rbd/disk0\""))?,
            },
        })
    }

    fn check(&self, key: &Key) -> Result<(), Problem> {
        use BdevKind::{Delay, Error, File, Null, Ram, Rbd, Srp, VhostUser};
        let keys_and_kinds: [(_, _, &[_]); 14] = [
            ("path", self.path.is_some(), &[File, VhostUser]),
            ("size", self.size.is_some(), &[File, Ram, Null, Rbd]),
            ("block_size", self.block_size.is_some(), &[File, Ram, Null, Rbd]),
            ("read_only", self.read_only, &[File, VhostUser, Rbd]),
            ("base", self.base.is_some(), &[Error, Delay]),
            ("latency_us", !is_default(&self.latency_us), &[Delay]),
            ("urls", !self.urls.is_empty(), &[Srp]),
            ("serial", self.serial.is_some(), &[File, VhostUser]),
            ("naa", self.naa.is_some(), &[File, VhostUser]),
            ("image", self.image.is_some(), &[Rbd]),
            ("ceph_user", self.ceph_user.is_some(), &[Rbd]),
            ("ceph_conf", self.ceph_conf.is_some(), &[Rbd]),
            ("ceph_options", !self.ceph_options.is_empty(), &[Rbd]),
            ("timeout_seconds", self.timeout_seconds.is_some(), &[VhostUser, Rbd]),
        ];
        for (field, given, kinds) in keys_and_kinds {
            if given && !kinds.contains(&self.kind) {
                let message = format!("a {} bdev has no {field}; remove it", self.kind);
                return Err(key.field(field).problem(message));
            }
        }
        self.backend(key)?;
        if self.kind == Rbd && !is_default(&self.limits) {
            return Err(key.field("limits").problem(
                "an rbd bdev has no limits, since a write that waited for them could outlast a \
                 failover; limit its hosts, or use Ceph's rbd_qos settings",
            ));
        }
        self.limits.check(key)?;
        ceph::check_options(&self.ceph_options, &key.field("ceph_options"))?;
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

/// Each bdev's name, and that of the bdev that stands on it, if any does.
#[derive(Default)]
pub(crate) struct Usable<'a>(HashMap<&'a Name, Option<&'a Name>>);

impl Usable<'_> {
    /// `key` is where the bdev is named.
    pub fn check(&self, name: &Name, key: &Key) -> Result<(), Problem> {
        let (cause, message) = match self.0.get(name) {
            Some(None) => return Ok(()),
            // Two logical units over one store would not see each other's reservations.
            Some(Some(upper)) => (
                Cause::Busy,
                format!("{name} is the base of {upper}, and can be nothing else; use {upper}"),
            ),
            None => (
                Cause::Missing,
                format!("no bdev is named {name}; add one ahead of this, or correct the name"),
            ),
        };
        Err(key.problem(message).because(cause))
    }
}

pub(crate) fn check(bdevs: &[BdevConfig]) -> Result<Usable<'_>, Problem> {
    let (mut usable, mut heights) = (Usable::default(), HashMap::new());
    let images: HashSet<_> =
        bdevs.iter().filter(|it| it.kind == BdevKind::Rbd).map(|it| &it.name).collect();
    for (index, bdev) in bdevs.iter().enumerate() {
        let key = BdevConfig::key(index);
        bdev.check(&key)?;
        if let Some(base) = &bdev.base {
            usable.check(base, &key.field("base"))?;
            if images.contains(base) {
                let message = format!(
                    "{base} is an rbd bdev, whose writes nothing may hold back; use another"
                );
                return Err(key.field("base").problem(message));
            }
            usable.0.insert(base, Some(&bdev.name));
            let height = heights.get(base).unwrap_or(&0) + 1;
            if height > MAX_STACKED {
                return Err(key.field("base").problem(format!(
                    "more than {MAX_STACKED} bdevs would stand on one; use fewer"
                )));
            }
            heights.insert(&bdev.name, height);
        }
        usable.0.entry(&bdev.name).or_default();
    }
    unique(bdevs, "name", |bdev| Some(&bdev.name))?;
    unique(bdevs, "path", |bdev| bdev.path.as_ref())?;
    unique(bdevs, "serial", |bdev| bdev.serial.as_ref())?;
    unique(bdevs, "naa", |bdev| bdev.naa.as_ref())?;
    unique(bdevs, "uuid", |bdev| bdev.uuid.as_ref())?;
    Ok(usable)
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
