//! Signed file handles.
//!
//! Clients store these, so the layout is a stored format:
//! version (1 byte), export ID (7), locator (up to 44), signature (8).

use std::hash::Hasher;

use siphasher::sip::SipHasher24;

use crate::status::{Result, Status};

const VERSION: u8 = 1;
const PREFIX_LEN: usize = 8;
const SIGNATURE_LEN: usize = 8;

/// NFSv3's limit, which we keep to in version 4 as well.
pub const MAX_HANDLE_LEN: usize = 64;

/// The secret that signs handles.
#[derive(Clone, Copy)]
pub struct Key(pub [u8; 16]);

impl Key {
    pub fn digest(&self, parts: &[&[u8]]) -> u64 {
        let mut hasher = SipHasher24::new_with_key(&self.0);
        for part in parts {
            hasher.write(&(part.len() as u64).to_le_bytes());
            hasher.write(part);
        }
        hasher.finish()
    }
}

/// Names an export, whatever its place in the configuration. 56 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExportId(pub u64);

impl ExportId {
    pub fn of(key: &Key, path: &[u8]) -> Self {
        Self(key.digest(&[b"export", path]) >> 8)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    len: usize,
    bytes: [u8; MAX_HANDLE_LEN],
}

impl std::hash::Hash for Handle {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.signature());
    }
}

impl Handle {
    /// Checks only the shape; [`Signer::verify`] checks the rest.
    pub fn parse(wire: &[u8]) -> Result<Self> {
        let sized = (PREFIX_LEN + SIGNATURE_LEN..=MAX_HANDLE_LEN).contains(&wire.len());
        if !sized || wire[0] != VERSION {
            return Err(Status::BadHandle);
        }
        let mut handle = Self { len: 0, bytes: [0; MAX_HANDLE_LEN] };
        handle.push(wire);
        Ok(handle)
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..self.len + bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    fn word_at(&self, start: usize) -> u64 {
        self.bytes[start..].first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn export(&self) -> ExportId {
        ExportId(self.word_at(0) & (u64::MAX >> 8))
    }

    /// Evenly spread, so it also serves as a hash.
    pub fn signature(&self) -> u64 {
        self.word_at(self.len - SIGNATURE_LEN)
    }

    pub fn locator(&self) -> &[u8] {
        &self.bytes[PREFIX_LEN..self.len - SIGNATURE_LEN]
    }
}

/// Makes and checks the handles of one export.
pub struct Signer {
    key: Key,
    export: ExportId,
    /// Stands for the exported directory itself, so that handles go stale if another takes its path.
    root: [u8; 8],
}

impl Signer {
    pub fn new(key: Key, export: ExportId, root_locator: &[u8]) -> Self {
        Self { key, export, root: key.digest(&[b"root", root_locator]).to_be_bytes() }
    }

    pub fn sign(&self, locator: &[u8]) -> Handle {
        let mut handle = Handle { len: 0, bytes: [0; MAX_HANDLE_LEN] };
        handle.push(&(u64::from(VERSION) << 56 | self.export.0).to_be_bytes());
        handle.push(locator);
        handle.push(&self.key.digest(&[&self.root, handle.as_bytes()]).to_be_bytes());
        handle
    }

    pub fn verify(&self, handle: &Handle) -> Result<()> {
        let signed = &handle.bytes[..handle.len - SIGNATURE_LEN];
        let genuine = self.key.digest(&[&self.root, signed]) == handle.signature();
        genuine.ok_or(Status::Stale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(key: u8, root: &[u8]) -> Signer {
        let key = Key([key; 16]);
        Signer::new(key, ExportId::of(&key, b"/srv/data"), root)
    }

    #[test]
    fn any_altered_bit_is_refused() {
        let signer = signer(1, b"root");
        let handle = signer.sign(b"some locator");
        assert_eq!(signer.verify(&Handle::parse(handle.as_bytes()).unwrap()), Ok(()));
        assert_eq!((handle.locator(), handle.export()), (&b"some locator"[..], signer.export));
        for bit in 0..handle.len * 8 {
            let mut wire = handle.as_bytes().to_vec();
            wire[bit / 8] ^= 1 << (bit % 8);
            assert!(Handle::parse(&wire).and_then(|altered| signer.verify(&altered)).is_err());
        }
    }

    #[test]
    fn a_handle_is_bound_to_its_key_and_its_root() {
        let handle = signer(1, b"root").sign(b"file");
        assert_eq!(signer(2, b"root").verify(&handle), Err(Status::Stale));
        assert_eq!(signer(1, b"other").verify(&handle), Err(Status::Stale));
    }
}
