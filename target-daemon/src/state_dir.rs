//! The folder for what must outlive the daemon.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use millrace_config::{Cause, DaemonConfig, Problem};
use rustix::fs::{FlockOperation, flock};

/// Held by one daemon at a time.
pub struct StateDir {
    path: PathBuf,
    /// Folders that this start made, innermost first, to be removed if it fails.
    made: Vec<PathBuf>,
    _lock: File,
}

impl StateDir {
    pub fn open(path: PathBuf) -> Result<Self, Problem> {
        let made = path.ancestors().take_while(|it| !it.exists()).map(Path::to_owned).collect();
        let locked = create_private_dir(&path).and_then(|()| {
            let folder = File::open(&path)?;
            flock(&folder, FlockOperation::NonBlockingLockExclusive)?;
            Ok(folder)
        });
        match locked {
            Ok(lock) => Ok(Self { path, made, _lock: lock }),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let message = format!(
                    "another millrace is using {}; stop it, or give this one its own state_dir",
                    path.display()
                );
                Err(DaemonConfig::key("state_dir").problem(message).because(Cause::Busy))
            }
            Err(error) => Err(problem(&path, &error)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The start has succeeded.
    pub fn keep(&mut self) {
        self.made.clear();
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        if let [own, parents @ ..] = &self.made[..] {
            drop(fs::remove_dir_all(own));
            parents.iter().for_each(|parent| drop(fs::remove_dir(parent)));
        }
    }
}

fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn problem(path: &Path, error: &io::Error) -> Problem {
    let message =
        format!("cannot use {}: {error}; mend it, or set another state_dir", path.display());
    DaemonConfig::key("state_dir").problem(message).because(error.into())
}

/// /run is empty after a boot. If this fails, binding the socket says why.
pub fn create_socket_dir(socket: &Path) {
    drop(socket.parent().map(create_private_dir));
}
