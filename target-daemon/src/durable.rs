//! Replaces a file so that a crash leaves either the old content or the new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

/// New content that is on disk beside its file, and is removed unless installed.
pub struct Staged {
    path: PathBuf,
    temporary: PathBuf,
}

impl Staged {
    /// Keeps the owner and mode of a file that exists, and a symbolic link to it.
    pub fn write(path: &Path, content: &[u8]) -> io::Result<Self> {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let name = path.file_name().unwrap_or_default().display();
        let staged = Self { temporary: path.with_file_name(format!(".{name}.new")), path };
        // A crash may have left one.
        drop(fs::remove_file(&staged.temporary));
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(&staged.temporary)?;
        if let Ok(old) = fs::metadata(&staged.path) {
            // Only root may give a file away; for others, owning it is no harm.
            drop(fchown(&file, Some(old.uid()), Some(old.gid())));
            file.set_permissions(old.permissions())?;
        }
        file.write_all(content)?;
        file.sync_all()?;
        Ok(staged)
    }

    pub fn install(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.path)?;
        sync_parent(&self.path)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.temporary));
    }
}

/// Makes a new name in a folder survive a power cut.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}
