//! The `[daemon]` table.

use std::collections::HashSet;
use std::env;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{AbsolutePath, ByteSize, Key, Problem};

const DEFAULT_PINNED_MEMORY: ByteSize = ByteSize(256 << 20);
const LEAST_PINNED_MEMORY: ByteSize = ByteSize(16 << 20);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DaemonConfig {
    /// One poller each. By default, the first core that the process may run on.
    pub cores: Option<Vec<usize>>,
    /// The most memory that one poller may pin.
    pub pinned_memory: Option<ByteSize>,
    pub rpc_socket: Option<AbsolutePath>,
    pub state_dir: Option<AbsolutePath>,
    /// Where to serve Prometheus metrics. By default, nowhere.
    pub metrics: Option<SocketAddr>,
    /// Whether changes made over RPC are written back to the file. By default, yes.
    pub persist: Option<bool>,
    /// Whether a listener whose RDMA device is not there waits for it. By default, it is refused.
    pub wait_for_devices: Option<bool>,
}

impl DaemonConfig {
    pub fn key(field: &str) -> Key {
        Key::new("daemon").field(field)
    }

    pub fn pinned_memory(&self) -> ByteSize {
        self.pinned_memory.unwrap_or(DEFAULT_PINNED_MEMORY)
    }

    pub fn rpc_socket(&self) -> PathBuf {
        self.rpc_socket.as_deref().map(Path::to_owned).unwrap_or_else(|| {
            let runtime = if is_root() { Some("/run".into()) } else { xdg_dir("XDG_RUNTIME_DIR") };
            runtime.map_or_else(default_state_dir, |dir| dir.join("millrace")).join("rpc.sock")
        })
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.as_deref().map_or_else(default_state_dir, Path::to_owned)
    }

    pub fn persist(&self) -> bool {
        self.persist.unwrap_or(true)
    }

    /// Fails if going from these settings to `new` takes a restart.
    pub fn check_live_change(&self, new: &Self) -> Result<(), Problem> {
        let fixed = [
            ("cores", self.cores == new.cores),
            ("pinned_memory", self.pinned_memory() == new.pinned_memory()),
            ("rpc_socket", self.rpc_socket() == new.rpc_socket()),
            ("state_dir", self.state_dir() == new.state_dir()),
            ("metrics", self.metrics == new.metrics),
        ];
        match fixed.iter().find(|(_, is_same)| !is_same) {
            Some((field, _)) => {
                Err(Self::key(field)
                    .problem("this cannot change while the daemon runs; restart it"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Problem> {
        if let Some(cores) = &self.cores {
            let (key, mut seen) = (Self::key("cores"), HashSet::new());
            if cores.is_empty() {
                return Err(key.problem("there must be a poller; list a core, such as [0]"));
            }
            if let Some(core) = cores.iter().find(|&core| !seen.insert(core)) {
                return Err(key.problem(format!("core {core} is listed twice; list it once")));
            }
        }
        if self.pinned_memory() < LEAST_PINNED_MEMORY {
            let message =
                format!("this is too little for one host; give {LEAST_PINNED_MEMORY} or more");
            return Err(Self::key("pinned_memory").problem(message));
        }
        Ok(())
    }
}

fn is_root() -> bool {
    Path::new("/proc/self").metadata().is_ok_and(|own| own.uid() == 0)
}

fn xdg_dir(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn default_state_dir() -> PathBuf {
    let own = || xdg_dir("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    let parent = if is_root() { None } else { own() };
    parent.unwrap_or_else(|| "/var/lib".into()).join("millrace")
}
