//! What the server keeps across restarts: small versioned JSON files in its state folder.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// One stored value.
pub struct Record(PathBuf);

impl Record {
    pub fn new(folder: &Path, name: &str) -> Self {
        Self(folder.join(name))
    }

    pub fn load<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.read().map_err(|cause| self.error("read", &cause))
    }

    /// Replaces the value atomically and durably.
    pub fn save(&self, content: &impl Serialize) -> io::Result<()> {
        self.write(content).map_err(|cause| self.error("write", &cause))
    }

    /// Durably; it need not exist.
    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.0).and_then(|()| File::open(self.folder())?.sync_all()) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.error("remove", &cause))
            }
            _ => Ok(()),
        }
    }

    fn read<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let damaged = |error| io::Error::other(format!("the file is damaged: {error}"));
        let stored: Versioned<serde_json::Value> =
            serde_json::from_slice(&bytes).map_err(damaged)?;
        if stored.version != VERSION {
            let found = stored.version;
            return Err(io::Error::other(format!("its format is version {found}, not {VERSION}")));
        }
        serde_json::from_value(stored.content).map(Some).map_err(damaged)
    }

    fn write(&self, content: &impl Serialize) -> io::Result<()> {
        let folder = self.folder();
        if !folder.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let made = folder.ancestors().skip(1).filter_map(|above| File::open(above).ok());
            // An ancestor may be on a file system that cannot sync; it then gained no entry.
            made.for_each(|above| drop(above.sync_all()));
        }
        let draft = self.0.with_extension("new");
        let mut options = File::options();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, content })?)?;
        file.sync_all()?;
        fs::rename(draft, &self.0)?;
        File::open(folder)?.sync_all()
    }

    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(Path::new("."))
    }

    fn error(&self, verb: &str, cause: &io::Error) -> io::Error {
        io::Error::new(cause.kind(), format!("cannot {verb} {:?}: {cause}", self.0))
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // Up to 256 bytes come whole, and only an interruption before the pool is ready can fail.
    while rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()) != Ok(N) {}
    bytes
}
