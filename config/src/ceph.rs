//! What names an RBD image, and what may be passed on to Ceph.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::{Key, Problem};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RbdImage {
    pub pool: String,
    /// Empty for the pool's default one.
    pub namespace: String,
    pub name: String,
}

text_type!(RbdImage, "POOL/IMAGE, or POOL/NAMESPACE/IMAGE.");

impl FromStr for RbdImage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts: Vec<_> = text.trim().split('/').collect();
        let is_sound = |part: &&str| {
            !part.is_empty() && !part.contains(|it: char| it == '@' || it.is_control())
        };
        let (pool, namespace, name) = match parts[..] {
            [pool, name] if parts.iter().all(is_sound) => (pool, "", name),
            [pool, namespace, name] if parts.iter().all(is_sound) => (pool, namespace, name),
            _ => {
                return Err(format!(
                    "{text:?} is not an image; write POOL/IMAGE or POOL/NAMESPACE/IMAGE, with no snapshot"
                ));
            }
        };
        Ok(Self { pool: pool.into(), namespace: namespace.into(), name: name.into() })
    }
}

impl fmt::Display for RbdImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { pool, namespace, name } if namespace.is_empty() => write!(f, "{pool}/{name}"),
            Self { pool, namespace, name } => write!(f, "{pool}/{namespace}/{name}"),
        }
    }
}

/// The configuration is written to its file and returned over RPC, so it may hold no secret.
pub(crate) fn check_options(options: &BTreeMap<String, String>, key: &Key) -> Result<(), Problem> {
    match options.keys().find(|name| name.trim_matches([' ', '\t', '-', '_']).eq_ignore_ascii_case("key")) {
        Some(name) => Err(key.field(name).problem(
            "a key is not kept in the configuration; put it in a file, and name that with keyring or keyfile",
        )),
        None => Ok(()),
    }
}
