//! Each disk's persistent reservations, in a file named after its identity.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use millrace_scsi::{Identity, Persistence, ReservationStore};

use crate::durable::Staged;
use crate::identities::this_boot;

struct Record(PathBuf);

pub fn persistence(state_dir: &Path, identity: &Identity) -> Persistence {
    let name = format!("reservations-{:032x}.json", u128::from_be_bytes(identity.naa));
    Persistence { store: Arc::new(Record(state_dir.join(name))), boot_id: this_boot() }
}

impl ReservationStore for Record {
    fn load(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    fn save(&self, record: &[u8]) -> io::Result<()> {
        Staged::write(&self.0, record)?.install()
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
