//! Remembers which mount each export was on, so that the bare directory under a missing mount is
//! never served in its place.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use crate::error::ExportError;
use crate::store::Record;

pub struct Mounts {
    record: Record,
    /// Mount points by export path.
    known: Mutex<BTreeMap<PathBuf, PathBuf>>,
}

fn is_mount_point(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

impl Mounts {
    pub fn load(state_folder: &Path) -> io::Result<Self> {
        let record = Record::new(state_folder, "mounts.json");
        let known = record.load()?.unwrap_or_default();
        Ok(Self { record, known: Mutex::new(known) })
    }

    /// Fails if the mount that `export` was last seen on is gone; otherwise notes the present one.
    pub fn confirm(&self, export: &Path) -> Result<(), ExportError> {
        let before = self.known.lock().get(export).cloned();
        if let Some(before) = before.clone().filter(|before| !is_mount_point(before)) {
            return Err(ExportError::NotMounted(before));
        }
        let real = export.canonicalize()?;
        let now = real.ancestors().find(|path| is_mount_point(path));
        if let Some(now) = now.filter(|&now| before.as_deref() != Some(now)) {
            self.update(|known| drop(known.insert(export.into(), now.into())))?;
        }
        Ok(())
    }

    /// Forgets the exports that `keep` refuses.
    pub fn retain(&self, keep: impl Fn(&Path) -> bool) {
        if let Err(error) = self.update(|known| known.retain(|export, _| keep(export))) {
            tracing::warn!("{error}");
        }
    }

    fn update(&self, change: impl FnOnce(&mut BTreeMap<PathBuf, PathBuf>)) -> io::Result<()> {
        let mut known = self.known.lock();
        let mut changed = known.clone();
        change(&mut changed);
        if changed != *known {
            self.record.save(&changed)?;
            *known = changed;
        }
        Ok(())
    }
}
