//! The `[[srp]]` tables.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize, Serializer};

use crate::bdev::Usable;
use crate::text::strip_prefix;
use crate::{AbsolutePath, Cause, Guid, HostPattern, InitiatorId, Key, Name, Problem};
use crate::{PortGroupConfig, is_default};

const DEFAULT_PORT: u16 = 5555;
/// The last that SCSI's flat addressing can name.
const LAST_LUN: u16 = 16383;
const IU_SIZES: std::ops::RangeInclusive<u32> = 128..=66560;
/// srp_daemon passes no limit on from 8192 up, and ib_srp then asks for 8260.
const IU_SIZES_THAT_LINUX_OVERRUNS: std::ops::Range<u32> = 8192..8260;

/// One target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SrpConfig {
    pub name: Name,
    /// `id_ext` and `ioc_guid`; made once and stored if left out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub guid: Option<Guid>,
    pub listen: Vec<Listen>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub luns: Luns,
    /// Numbers that were removed, and that a new LUN gets only if asked to: a host may still take
    /// one for the old disk.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retired_luns: Vec<LunNumber>,
    /// The hosts that get `luns`. By default, nobody.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow: Vec<HostPattern>,
    /// Hosts that are refused, whatever would admit them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deny: Vec<HostPattern>,
    /// The largest IU that a host may send.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_it_iu_size: Option<u32>,
    /// Hosts that get other LUNs, or may only read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Vec<Access>,
    /// With any, the target's disks report ALUA.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port_group: Vec<PortGroupConfig>,
}

/// Admits some hosts on terms of their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Access {
    pub allow: Vec<HostPattern>,
    /// In place of the target's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub luns: Option<Luns>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

pub type Luns = BTreeMap<LunNumber, Lun>;

/// What one host gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant<'a> {
    pub luns: &'a Luns,
    /// Whatever each LUN says.
    pub read_only: bool,
}

impl SrpConfig {
    /// A target with no listener, LUN or host.
    pub fn new(name: Name) -> Self {
        let (guid, listen, luns, retired_luns, allow, deny, max_it_iu_size, access, port_group) =
            Default::default();
        Self {
            name,
            guid,
            listen,
            luns,
            retired_luns,
            allow,
            deny,
            max_it_iu_size,
            access,
            port_group,
        }
    }

    pub fn denies(&self, address: Option<IpAddr>, id: InitiatorId) -> bool {
        self.deny.iter().any(|host| host.specificity(address, Some(id)).is_some())
    }

    /// Takes LUNs from every host, and gives their bdevs.
    pub(crate) fn remove_luns(
        &mut self,
        is_it: impl Fn(&LunNumber, &Lun) -> bool,
    ) -> HashSet<Name> {
        let mut removed = Vec::new();
        for luns in self.lun_maps_mut() {
            removed.extend(luns.extract_if(.., |number, lun| is_it(number, lun)));
        }
        self.retire(removed.iter().map(|(number, _)| *number));
        removed.into_iter().map(|(_, lun)| lun.bdev).collect()
    }

    pub(crate) fn retire(&mut self, numbers: impl IntoIterator<Item = LunNumber>) {
        self.retired_luns.extend(numbers);
        self.retired_luns.sort_unstable();
        self.retired_luns.dedup();
    }

    fn lun_maps_mut(&mut self) -> impl Iterator<Item = &mut Luns> {
        [&mut self.luns].into_iter().chain(self.access.iter_mut().flat_map(|it| &mut it.luns))
    }

    pub fn key(index: usize) -> Key {
        Key::new("srp").index(index)
    }

    /// What the entry that names this host most closely gives it. A host with no `address` came
    /// through a `shm:` socket, whose mode has already admitted it.
    pub fn grant(&self, address: Option<IpAddr>, id: InitiatorId) -> Option<Grant<'_>> {
        let general = Grant { luns: &self.luns, read_only: false };
        let own_terms = self.access.iter().map(|access| {
            let luns = access.luns.as_ref().unwrap_or(&self.luns);
            (&access.allow, Grant { luns, read_only: access.read_only })
        });
        let matches = own_terms.chain([(&self.allow, general)]).flat_map(|(allow, grant)| {
            allow.iter().filter_map(move |host| Some((host.specificity(address, Some(id))?, grant)))
        });
        let closest = matches.max_by_key(|&(rank, _)| rank).map(|(_, grant)| grant);
        closest.or(address.is_none().then_some(general)).filter(|_| !self.denies(address, id))
    }

    /// Every LUN that any host may get.
    pub fn all_luns(&self) -> impl Iterator<Item = &Lun> {
        self.luns.values().chain(self.access.iter().flat_map(|it| &it.luns).flat_map(Luns::values))
    }

    fn check(&self, key: &Key, bdevs: &Usable) -> Result<(), Problem> {
        if self.listen.is_empty() {
            let message =
                "the target would listen nowhere; add an address, such as \"192.0.2.1:5555\"";
            return Err(key.field("listen").problem(message));
        }
        if let Some(size) = self.max_it_iu_size {
            check_iu_size(size).map_err(|why| key.field("max_it_iu_size").problem(why))?;
        }
        let own_terms = self.access.iter().enumerate().map(|(index, access)| {
            (key.field("access").index(index), &access.allow, access.luns.as_ref())
        });
        let mut hosts = HashSet::new();
        for (key, allow, luns) in
            [(key.clone(), &self.allow, Some(&self.luns))].into_iter().chain(own_terms)
        {
            if let Some((index, host)) = allow.iter().enumerate().find(|(_, it)| !hosts.insert(*it))
            {
                let message = format!("{host} is allowed twice in target {}; keep one", self.name);
                return Err(key
                    .field("allow")
                    .index(index)
                    .problem(message)
                    .because(Cause::Duplicate));
            }
            let mut mapped = HashSet::new();
            for (number, Lun { bdev, .. }) in luns.into_iter().flatten() {
                let key = key.field("luns").field(number);
                bdevs.check(bdev, &key)?;
                if !mapped.insert(bdev) {
                    let message = format!("{bdev} has two LUN numbers for one host; keep one");
                    return Err(key.problem(message).because(Cause::Duplicate));
                }
            }
        }
        Ok(())
    }
}

fn check_iu_size(size: u32) -> Result<(), String> {
    if !IU_SIZES.contains(&size) {
        return Err(format!(
            "{size} is out of range; use {} to {}",
            IU_SIZES.start(),
            IU_SIZES.end()
        ));
    }
    if IU_SIZES_THAT_LINUX_OVERRUNS.contains(&size) {
        return Err(format!(
            "Linux hosts overrun a limit of {size}; use under 8192, or 8260 or more"
        ));
    }
    Ok(())
}

pub(crate) fn check(targets: &[SrpConfig], bdevs: &Usable) -> Result<(), Problem> {
    let (mut names, mut guids, mut listeners) = (HashSet::new(), HashSet::new(), HashSet::new());
    for (index, target) in targets.iter().enumerate() {
        let key = SrpConfig::key(index);
        target.check(&key, bdevs)?;
        if !names.insert(&target.name) {
            return Err(key.field("name").twice(&target.name));
        }
        if let Some(guid) = target.guid.filter(|&guid| !guids.insert(guid)) {
            return Err(key.field("guid").twice(guid));
        }
        for (index, listen) in target.listen.iter().enumerate() {
            // Targets may share an address, but a socket's path names its target.
            let owner = (!matches!(listen, Listen::Shm(_))).then_some(&target.name);
            if !listeners.insert((listen, owner)) {
                return Err(key.field("listen").index(index).twice(listen));
            }
        }
    }
    Ok(())
}

/// Where a target takes logins.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Listen {
    /// RDMA-CM, on RoCE, iWARP or IPoIB.
    Ip(SocketAddr),
    /// Shared memory, set up through this socket.
    Shm(AbsolutePath),
    /// Native InfiniBand.
    Ib { device: Name, port: u8 },
}

text_type!(Listen, "ADDRESS[:PORT], shm:SOCKET_PATH or ib:DEVICE/PORT.");

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || {
            format!(
                "{text:?} is not a place to listen; write it like 192.0.2.1:5555, \
                 [2001:db8::1]:5555, shm:/run/millrace/store.sock or ib:mlx5_0/1"
            )
        };
        let text = text.trim();
        if let Some(path) = strip_prefix(text, "shm:") {
            return path.parse().map(Self::Shm);
        }
        if let Some(place) = strip_prefix(text, "ib:") {
            let (device, port) = place.split_once('/').unwrap_or((place, "1"));
            let port = port.parse().ok().filter(|&port| port > 0).ok_or_else(malformed)?;
            return Ok(Self::Ib { device: device.parse().map_err(|_| malformed())?, port });
        }
        // Without brackets, the port of an IPv6 address would be read as its last group.
        let address = text.parse().or_else(|_| format!("{text}:{DEFAULT_PORT}").parse());
        address.ok().filter(|it: &SocketAddr| it.port() > 0).map(Self::Ip).ok_or_else(malformed)
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Shm(path) => write!(f, "shm:{path}"),
            Self::Ib { device, port } => write!(f, "ib:{device}/{port}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LunNumber(u16);

text_type!(LunNumber, "0 to 16383.");

impl FromStr for LunNumber {
    type Err = String;

    /// `1` and `01` would be two keys for one LUN, so only the first is read.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|&n: &u16| n <= LAST_LUN && n.to_string() == text);
        number.map(Self).ok_or_else(|| {
            format!("{text:?} is not a LUN number; use 0 to {LAST_LUN}, with no leading zero")
        })
    }
}

impl From<LunNumber> for u16 {
    fn from(number: LunNumber) -> u16 {
        number.0
    }
}

impl fmt::Display for LunNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A bdev's name, or `{ bdev = NAME, read_only = true }`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Lun {
    pub bdev: Name,
    #[serde(default)]
    pub read_only: bool,
}

impl Lun {
    /// As `0=disk0`, or `1=golden(ro)`.
    pub fn describe(&self, number: LunNumber, read_only: bool) -> String {
        format!("{number}={}{}", self.bdev, if read_only || self.read_only { "(ro)" } else { "" })
    }
}

impl Serialize for Lun {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if self.read_only { Lun::serialize(self, output) } else { self.bdev.serialize(output) }
    }
}

impl<'de> Deserialize<'de> for Lun {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(LunVisitor)
    }
}

struct LunVisitor;

impl<'de> de::Visitor<'de> for LunVisitor {
    type Value = Lun;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a bdev's name, or { bdev = \"NAME\", read_only = true }")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Lun, E> {
        Ok(Lun { bdev: name.parse().map_err(E::custom)?, read_only: false })
    }

    fn visit_map<M: de::MapAccess<'de>>(self, table: M) -> Result<Lun, M::Error> {
        Lun::deserialize(MapAccessDeserializer::new(table))
    }
}
