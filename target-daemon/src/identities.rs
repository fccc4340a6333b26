//! The stored identities of disks and targets.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::{fs, io};

use millrace_config::{AbsolutePath, Guid, Listen, Naa, Name, Problem};
use millrace_scsi::Identity;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::durable::Staged;
use crate::fingerprint::Fingerprint;
use crate::state_dir::{self, StateDir};

const VERSION: u32 = 1;

/// The content of `identities.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identities {
    version: u32,
    /// A snapshot of a file system repeats the fingerprints in it, so one may have several.
    disks: BTreeMap<Fingerprint, Vec<KnownDisk>>,
    /// What each path held when it was last served.
    paths: BTreeMap<AbsolutePath, Fingerprint>,
    /// vhost-user drives, by their socket and what the back end calls them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    drives: BTreeMap<AbsolutePath, BTreeMap<String, Naa>>,
    /// What the rosters of RBD images know this daemon by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gateway: Option<Guid>,
    targets: BTreeMap<Name, Guid>,
    /// Relative target port numbers, by target and listener. Reservations name them.
    ports: BTreeMap<String, u16>,
    /// The boot in which disks were served and not flushed at a clean stop.
    unflushed_boot: Option<String>,
    /// How many boots have ended so.
    #[serde(default)]
    power_cuts: u64,
    #[serde(skip)]
    lost_power: bool,
    #[serde(skip)]
    state_dir: PathBuf,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct KnownDisk {
    path: AbsolutePath,
    naa: Naa,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

fn path_in(state: &StateDir) -> PathBuf {
    state.path().join("identities.json")
}

impl Identities {
    pub fn load(state: &StateDir) -> Result<Self, Problem> {
        let path = path_in(state);
        let mut own = Self::read(&path).map_err(|error| state_dir::problem(&path, &error))?;
        own.state_dir = state.path().into();
        own.lost_power = own.unflushed_boot.as_ref().is_some_and(|boot| *boot != this_boot());
        own.power_cuts += u64::from(own.lost_power);
        Ok(own)
    }

    /// Whether the machine went down with writes that hosts had not flushed.
    pub fn lost_power(&self) -> bool {
        self.lost_power
    }

    pub fn power_cuts(&self) -> u64 {
        self.power_cuts
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    pub fn set_flushed(&mut self, flushed: bool) {
        self.unflushed_boot = (!flushed).then(this_boot);
    }

    fn read(path: &Path) -> io::Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self { version: VERSION, ..Self::default() });
            }
            bytes => bytes?,
        };
        match serde_json::from_slice(&bytes)? {
            Header { version: VERSION } => Ok(serde_json::from_slice(&bytes)?),
            Header { version } => Err(io::Error::other(format!(
                "it has version {version}, and this millrace reads version {VERSION}"
            ))),
        }
    }

    pub fn save(&self, state: &StateDir) -> Result<(), Problem> {
        let path = path_in(state);
        let save = || Staged::write(&path, &serde_json::to_vec_pretty(self)?)?.install();
        save().map_err(|error| state_dir::problem(&path, &error))
    }

    pub fn was_served(&self, path: &AbsolutePath) -> bool {
        self.paths.contains_key(path)
    }

    /// The identity of the store that is now at `path`; a new one if it was never seen.
    pub fn disk(&mut self, path: &AbsolutePath) -> io::Result<Naa> {
        let fingerprint = Fingerprint::of(path)?;
        let before = self.paths.insert(path.clone(), fingerprint.clone());
        if before.is_some_and(|before| before != fingerprint) {
            tracing::warn!("{path} is not the file or device that it was; hosts see another disk");
        }
        let known = self.disks.entry(fingerprint.clone()).or_default();
        let has_moved_here = |disk: &KnownDisk| {
            Fingerprint::of(&disk.path).ok().as_ref() != Some(&fingerprint)
                || Fingerprint::same_node(&disk.path, path)
        };
        let same_path = known.iter().position(|disk| disk.path == *path);
        let Some(index) = same_path.or_else(|| known.iter().position(has_moved_here)) else {
            let naa = Naa(random_identity().naa);
            known.push(KnownDisk { path: path.clone(), naa });
            return Ok(naa);
        };
        known[index].path = path.clone();
        Ok(known[index].naa)
    }

    pub fn drive(&mut self, socket: &AbsolutePath, serial: &str) -> Naa {
        let known = self.drives.entry(socket.clone()).or_default();
        *known.entry(serial.into()).or_insert_with(|| Naa(random_identity().naa))
    }

    pub fn gateway(&mut self) -> u64 {
        self.gateway.get_or_insert_with(|| Guid(u64::from_be_bytes(random()) | 1)).0
    }

    pub fn target(&mut self, name: &Name) -> Guid {
        // A locally administered EUI-64, which no maker's device has.
        let new = || Guid(u64::from_be_bytes(random()) & !(1 << 56) | 1 << 57);
        *self.targets.entry(name.clone()).or_insert_with(new)
    }

    /// `None` once all 65,535 are taken.
    pub fn port(&mut self, target: Guid, listen: &Listen) -> Option<u16> {
        let next = u16::try_from(self.ports.len() + 1).ok();
        match self.ports.entry(format!("{target} {listen}")) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(new) => Some(*new.insert(next?)),
        }
    }
}

pub fn this_boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

pub fn random_identity() -> Identity {
    Identity::from_random(random())
}

fn random<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    getrandom(&mut bytes[..], GetRandomFlags::empty()).expect("the kernel's random numbers");
    bytes
}
