//! Each disk's persistent reservations and atomic-write journal, in files named after its identity.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use millrace_scsi::{Identity, Persistence, Record};

use crate::durable::Staged;
use crate::identities::this_boot;

struct StateFile(PathBuf);

pub fn persistence(state_dir: &Path, identity: &Identity) -> Persistence {
    let naa = u128::from_be_bytes(identity.naa);
    let record = |name: String| Arc::new(StateFile(state_dir.join(name)));
    Persistence {
        reservations: record(format!("reservations-{naa:032x}.json")),
        journal: record(format!("journal-{naa:032x}")),
        boot_id: this_boot(),
    }
}

impl Record for StateFile {
    fn load(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    fn save(&self, content: &[u8]) -> io::Result<()> {
        Staged::write(&self.0, content)?.install()
    }
}

impl fmt::Debug for StateFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
