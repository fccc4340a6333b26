//! Who a caller is, and how a thread acts as that caller.

use std::marker::PhantomData;
use std::sync::LazyLock;

use rustix::io::Result;
use rustix::process::{self, Gid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use smallvec::SmallVec;

use super::sys;

/// AUTH_SYS carries no more supplementary groups than this.
pub const MAX_GROUPS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: SmallVec<u32, 4>,
}

struct Daemon {
    identity: Identity,
    capabilities: CapabilitySets,
}

static DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let none = CapabilitySet::empty();
    let unprivileged = CapabilitySets { effective: none, permitted: none, inheritable: none };
    let groups = process::getgroups().unwrap_or_default().into_iter().map(Gid::as_raw).collect();
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let capabilities = thread::capabilities(None).unwrap_or(unprivileged);
    Daemon { identity: Identity { uid, gid, groups }, capabilities }
});

/// What it takes to open any file by its handle and to act as any caller, root included.
const NEEDED: [(CapabilitySet, &str); 6] = [
    (CapabilitySet::SETUID, "CAP_SETUID"),
    (CapabilitySet::SETGID, "CAP_SETGID"),
    (CapabilitySet::DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH"),
    (CapabilitySet::DAC_OVERRIDE, "CAP_DAC_OVERRIDE"),
    (CapabilitySet::CHOWN, "CAP_CHOWN"),
    (CapabilitySet::FOWNER, "CAP_FOWNER"),
];

pub fn missing_capabilities() -> Vec<&'static str> {
    let held = DAEMON.capabilities.effective;
    NEEDED.iter().filter(|(needed, _)| !held.contains(*needed)).map(|&(_, name)| name).collect()
}

impl Identity {
    /// The user that the daemon runs as.
    pub fn daemon() -> &'static Self {
        &DAEMON.identity
    }

    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, groups: SmallVec::new() }
    }

    pub fn nobody() -> Self {
        Self::new(65534, 65534)
    }

    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Whether this caller is due all of the daemon's capabilities, and would make the same files.
    ///
    /// A namesake of a daemon that is not root is not: it is an ordinary user.
    pub fn is_root_like_daemon(&self) -> bool {
        let daemon = Self::daemon();
        // Root's groups decide nothing.
        self.is_root() && daemon.is_root() && self.gid == daemon.gid
    }

    /// Runs `work` with this thread acting as the caller.
    ///
    /// Only for the NFS pool's threads: the kernel's RDMA descriptors refuse a thread whose
    /// credentials have ever changed, and every thread that it starts.
    pub fn act<T, E: From<rustix::io::Errno>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let _restore = Restore(PhantomData);
        self.assume()?;
        if !self.is_root() {
            // A change of ID alone would keep CAP_SYS_RESOURCE, which overrides quotas, and would
            // keep everything if the daemon is not root.
            let effective = CapabilitySet::empty();
            thread::set_capabilities(None, CapabilitySets { effective, ..DAEMON.capabilities })?;
        }
        work()
    }

    fn assume(&self) -> Result<()> {
        let groups = self.groups.iter().map(|&gid| Gid::from_raw_unchecked(gid));
        thread::set_thread_groups(&groups.collect::<SmallVec<Gid, MAX_GROUPS>>())?;
        sys::set_file_ids(self.uid, self.gid)
    }
}

/// Gives the thread its own credentials back.
struct Restore(PhantomData<*const ()>);

impl Drop for Restore {
    fn drop(&mut self) {
        let regain = || thread::set_capabilities(None, DAEMON.capabilities);
        let daemon = Identity::daemon();
        // Changing IDs takes capabilities, and a change from root to another user drops some.
        let restored = regain()
            .and_then(|()| daemon.assume())
            .and_then(|()| if daemon.is_root() { Ok(()) } else { regain() });
        if let Err(error) = restored {
            // The thread would go on to serve others under this caller's name.
            tracing::error!(%error, "cannot take back the daemon's credentials");
            std::process::abort();
        }
    }
}
