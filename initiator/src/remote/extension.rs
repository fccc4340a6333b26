//! The stored half of a default initiator ID.
//!
//! An attachment that restarts must present its old ID, so that its login fences the old session;
//! two that run at once must not, or each would throw the other out. So each use of a URL has
//! numbered files, and a process takes the first that no other has locked.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip::SipHasher13;

use crate::LunUrl;

const HEADER: &str = "millrace initiator extension 1";
const MAX_FILE_LEN: u64 = 256;

/// Holds its file's lock until dropped.
pub(super) struct Extension {
    pub value: u64,
    _lock: File,
}

impl Extension {
    pub fn claim(state_dir: &Path, purpose: &str, url: &LunUrl) -> io::Result<Self> {
        let folder = state_dir.join("initiator-ids");
        // Only what names the path: changing a timeout does not make a new attachment.
        let path = LunUrl::new(url.place.clone(), url.lun);
        let name = SipHasher13::new().hash(format!("{purpose} {path}").as_bytes());
        Self::claim_in(&folder, name).map_err(|error| {
            let mend = "mend that, or give initiator_id= in the URL";
            let why = format!("cannot keep an initiator ID in {folder:?}: {error}; {mend}");
            io::Error::new(error.kind(), why)
        })
    }

    fn claim_in(folder: &Path, name: u64) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        for number in 0u32.. {
            let name = format!("{name:016x}.{number}");
            let mut options = File::options();
            let file = options
                .read(true)
                .append(true)
                .create(true)
                .mode(0o600)
                .open(folder.join(&name))?;
            match file.try_lock() {
                Ok(()) => return Ok(Self { value: load(&file, folder, &name)?, _lock: file }),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other("every one is in use"))
    }
}

fn load(mut file: &File, folder: &Path, name: &str) -> io::Result<u64> {
    let mut text = String::new();
    file.take(MAX_FILE_LEN).read_to_string(&mut text)?;
    if text.is_empty() {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        // Zero is the kernel initiator's.
        let value = u64::from_ne_bytes(random).max(1);
        file.write_all(format!("{HEADER}\n{value:016x}\n").as_bytes())?;
        file.sync_all()?;
        File::open(folder)?.sync_all()?;
        return Ok(value);
    }
    let digits = text.strip_prefix(HEADER).and_then(|rest| rest.strip_prefix('\n'));
    let value = digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    value.ok_or_else(|| io::Error::other(format!("{name} is damaged, or from a later release")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extension_is_reused_after_a_restart_and_never_shared() {
        let folder = tempfile::tempdir().unwrap();
        let claim = |purpose, url: &str| {
            Extension::claim(folder.path(), purpose, &url.parse().unwrap()).unwrap()
        };
        let (first, second) = (claim("attach", "srp://a/0"), claim("attach", "srp://a/0"));
        let values = [first.value, second.value];
        assert_ne!(values[0], values[1]);
        drop((first, second));
        assert_eq!(claim("attach", "srp://a:5555/0?command_timeout=5").value, values[0]);
        assert!(!values.contains(&claim("bench", "srp://a/0").value));
        assert!(!values.contains(&claim("attach", "srp://a/1").value));
    }

    #[test]
    fn the_first_format_is_read_and_damage_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let stored = |text: &str| {
            fs::write(folder.path().join("0000000000000007.0"), text).unwrap();
            Extension::claim_in(folder.path(), 7).map(|extension| extension.value)
        };
        assert_eq!(stored("millrace initiator extension 1\n00000000000000ab\n").unwrap(), 0xab);
        assert!(stored("millrace initiator extension 12\nab\n").is_err());
    }
}
