//! Recognises a backing store under another name, and another store under the same name.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

/// Where sysfs keeps a lasting name for each sort of block device.
const LASTING_NAMES: [&str; 6] =
    ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial"];

/// Holds no device number, since those change from boot to boot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if !metadata.file_type().is_block_device() {
            return Ok(Self(of_file(&metadata)));
        }
        let (major, minor) =
            (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
        let folder = fs::canonicalize(format!("/sys/dev/block/{major}:{minor}"));
        let name = folder.ok().and_then(|folder| of_device(&folder));
        Ok(Self(name.unwrap_or_else(|| format!("device at {}", path.display()))))
    }

    /// Whether two paths lead to one file or device right now.
    pub fn same_node(one: &Path, other: &Path) -> bool {
        let node = |path| {
            let it = fs::metadata(path).ok()?;
            Some(if it.file_type().is_block_device() {
                (it.rdev(), 0)
            } else {
                (it.dev(), it.ino())
            })
        };
        node(one).is_some_and(|one| Some(one) == node(other))
    }
}

/// Inode numbers are used again, but not within one tick of the birth time.
fn of_file(metadata: &Metadata) -> String {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("inode {} born {}", metadata.ino(), born.unwrap_or_default().as_nanos())
}

fn of_device(folder: &Path) -> Option<String> {
    let attribute = |name: &str| {
        let text = fs::read_to_string(folder.join(name)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    if attribute("partition").is_some() {
        return Some(format!(
            "{} from sector {}",
            of_device(folder.parent()?)?,
            attribute("start")?
        ));
    }
    if let Some(file) = attribute("loop/backing_file") {
        let file = of_file(&fs::metadata(file).ok()?);
        return Some(format!("loop on {file} from byte {}", attribute("loop/offset")?));
    }
    LASTING_NAMES.into_iter().find_map(attribute).map(|name| format!("device {name}"))
}
