//! The `[nfs]` table and its exports.

use std::collections::HashSet;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Component, Path};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::strip_prefix;
use crate::{AbsolutePath, Cause, Key, Limits, Network, Problem, is_default};

/// `nobody` and `nogroup`.
const ANONYMOUS_ID: u32 = 65534;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NfsConfig {
    #[serde(skip_serializing_if = "is_default")]
    pub listen: Vec<NfsListen>,
    /// Whether to register with rpcbind or, if none runs and we listen on TCP port 2049, to answer
    /// in its place. By default, yes.
    #[serde(skip_serializing_if = "is_default")]
    pub rpcbind: Option<bool>,
    /// How long a silent version 4 client keeps its opens and locks. By default, 90.
    #[serde(skip_serializing_if = "is_default")]
    pub lease_seconds: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub export: Vec<ExportConfig>,
}

/// Declares a table that has the terms on which hosts are admitted, after its own fields.
macro_rules! with_terms {
    ($(#[$about:meta])* $name:ident { $($own:tt)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// The hosts that are admitted. By default, nobody.
            #[serde(default, skip_serializing_if = "is_default")]
            pub allow: Vec<Network>,
            /// By default, false.
            #[serde(default, skip_serializing_if = "is_default")]
            pub read_only: Option<bool>,
            /// Whether user 0 and group 0 become the anonymous ones. By default, true.
            #[serde(default, skip_serializing_if = "is_default")]
            pub root_squash: Option<bool>,
            /// Whether every caller becomes the anonymous user. By default, false.
            #[serde(default, skip_serializing_if = "is_default")]
            pub all_squash: Option<bool>,
            /// By default, 65534.
            #[serde(default, skip_serializing_if = "is_default")]
            pub anon_uid: Option<u32>,
            /// By default, 65534.
            #[serde(default, skip_serializing_if = "is_default")]
            pub anon_gid: Option<u32>,
            /// Whether a TCP client must call from a port below 1024. By default, true.
            #[serde(default, skip_serializing_if = "is_default")]
            pub reserved_port: Option<bool>,
        }

        impl $name {
            pub(crate) fn terms(&self, unless_given: Terms) -> Terms {
                Terms {
                    read_only: self.read_only.unwrap_or(unless_given.read_only),
                    root_squash: self.root_squash.unwrap_or(unless_given.root_squash),
                    all_squash: self.all_squash.unwrap_or(unless_given.all_squash),
                    anon_uid: self.anon_uid.unwrap_or(unless_given.anon_uid),
                    anon_gid: self.anon_gid.unwrap_or(unless_given.anon_gid),
                    reserved_port: self.reserved_port.unwrap_or(unless_given.reserved_port),
                }
            }
        }
    };
}

with_terms! {
    /// One exported directory.
    ExportConfig {
        /// The directory, which clients mount by the same path.
        pub path: AbsolutePath,
        /// Serve every caller as the user that the daemon runs as, which needs no privilege.
        #[serde(default, skip_serializing_if = "is_default")]
        pub single_user: bool,
        /// For all hosts together.
        #[serde(default, skip_serializing_if = "is_default")]
        pub limits: Limits,
        /// Hosts that get other terms.
        #[serde(default, skip_serializing_if = "is_default")]
        pub access: Vec<ExportAccess>,
    }
}

with_terms! {
    /// Admits some hosts on terms of their own. What it leaves out is as the export has it.
    ExportAccess {}
}

/// What one host gets in one export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub read_only: bool,
    pub root_squash: bool,
    pub all_squash: bool,
    pub anon_uid: u32,
    pub anon_gid: u32,
    pub reserved_port: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            read_only: false,
            root_squash: true,
            all_squash: false,
            anon_uid: ANONYMOUS_ID,
            anon_gid: ANONYMOUS_ID,
            reserved_port: true,
        }
    }
}

impl ExportConfig {
    pub fn key(index: usize) -> Key {
        Key::new("nfs").field("export").index(index)
    }

    /// The export's own `allow` list and terms, then those of each `access` table.
    fn groups(&self) -> impl Iterator<Item = (&[Network], Terms)> {
        let general = self.terms(Terms::default());
        let own = self.access.iter().map(move |access| (&access.allow[..], access.terms(general)));
        [(&self.allow[..], general)].into_iter().chain(own)
    }

    /// Every network that is admitted. A host gets the terms of the smallest one that holds it.
    pub fn rules(&self) -> impl Iterator<Item = (Network, Terms)> {
        self.groups().flat_map(|(allow, terms)| allow.iter().map(move |&hosts| (hosts, terms)))
    }

    fn check(&self, key: &Key) -> Result<(), Problem> {
        if self.path.components().any(|part| part == Component::ParentDir) {
            return Err(key.field("path").problem("clients cannot mount `..`; give the real path"));
        }
        let mut seen = HashSet::new();
        for (index, (allow, terms)) in self.groups().enumerate() {
            let key = index.checked_sub(1).map_or(key.clone(), |at| key.field("access").index(at));
            if let Some((at, hosts)) = allow.iter().enumerate().find(|(_, it)| !seen.insert(*it)) {
                let message = format!("{hosts} is allowed twice in this export; keep one");
                return Err(key
                    .field("allow")
                    .index(at)
                    .problem(message)
                    .because(Cause::Duplicate));
            }
            for (field, id) in [("anon_uid", terms.anon_uid), ("anon_gid", terms.anon_gid)] {
                if id == u32::MAX {
                    let message = format!("{id} is not an ID; use another, such as {ANONYMOUS_ID}");
                    return Err(key.field(field).problem(message));
                }
            }
        }
        Ok(())
    }
}

impl NfsConfig {
    pub const LEASE_SECONDS: u64 = 90;
    /// Linux renews at most every 5 s.
    pub const LEASE_RANGE: std::ops::RangeInclusive<u64> = 10..=3600;

    pub fn lease_seconds(&self) -> u64 {
        self.lease_seconds.unwrap_or(Self::LEASE_SECONDS)
    }

    pub fn listen_key(index: usize) -> Key {
        Key::new("nfs").field("listen").index(index)
    }

    pub(crate) fn check(&self) -> Result<(), Problem> {
        if !Self::LEASE_RANGE.contains(&self.lease_seconds()) {
            let (least, most) = Self::LEASE_RANGE.into_inner();
            let message = format!("this is out of range; use {least} to {most}");
            return Err(Key::new("nfs").field("lease_seconds").problem(message));
        }
        let twice = |key: Key, what: &dyn fmt::Debug| {
            Err(key
                .problem(format!("{what:?} is listed twice; keep one"))
                .because(Cause::Duplicate))
        };
        let (mut listeners, mut paths) = (HashSet::new(), HashSet::<&Path>::new());
        if let Some(index) = self.listen.iter().position(|listen| !listeners.insert(listen)) {
            return twice(Self::listen_key(index), &self.listen[index].to_string());
        }
        for (index, export) in self.export.iter().enumerate() {
            let (key, path): (_, &Path) = (ExportConfig::key(index), &export.path);
            if self.listen.is_empty() {
                return Err(key.problem(
                    "NFS would listen nowhere; under [nfs], add \
                     listen = [\"rdma://192.0.2.1\", \"tcp://192.0.2.1\"] with your address",
                ));
            }
            export.check(&key)?;
            export.limits.check(&key)?;
            if !paths.insert(path) {
                return twice(key.field("path"), &path);
            }
        }
        Ok(())
    }
}

/// Where NFS takes connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NfsListen {
    Rdma(SocketAddr),
    /// MOUNT is served here too.
    Tcp(SocketAddr),
}

text_type!(NfsListen, "rdma://ADDRESS[:PORT] or tcp://ADDRESS[:PORT].");

impl NfsListen {
    pub const RDMA_PORT: u16 = 20049;
    pub const TCP_PORT: u16 = 2049;

    pub fn rdma(self) -> Option<SocketAddr> {
        if let Self::Rdma(address) = self { Some(address) } else { None }
    }

    pub fn tcp(self) -> Option<SocketAddr> {
        if let Self::Tcp(address) = self { Some(address) } else { None }
    }
}

impl FromStr for NfsListen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = |scheme, port: u16| {
            let rest = strip_prefix(text.trim(), scheme)?.trim_end_matches('/');
            let address = rest.parse().or_else(|_| format!("{rest}:{port}").parse());
            address.ok().filter(|it: &SocketAddr| it.port() > 0)
        };
        let rdma = address("rdma://", Self::RDMA_PORT).map(Self::Rdma);
        rdma.or_else(|| address("tcp://", Self::TCP_PORT).map(Self::Tcp)).ok_or_else(|| {
            format!(
                "{text:?} is not a place to listen; write it like rdma://192.0.2.1:20049, \
                 tcp://192.0.2.1:2049 or tcp://[2001:db8::1]:2049"
            )
        })
    }
}

impl fmt::Display for NfsListen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rdma(address) => write!(f, "rdma://{address}"),
            Self::Tcp(address) => write!(f, "tcp://{address}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> NfsConfig {
        toml_edit::de::from_str(&format!("listen = ['TCP://192.0.2.1']\n{text}")).unwrap()
    }

    #[test]
    fn access_tables_inherit_from_their_export() {
        let config = parse(
            "[[export]]\npath = '/srv'\nallow = ['any']\nread_only = true\n\
             [[export.access]]\nallow = ['192.0.2.7']\nroot_squash = false",
        );
        assert_eq!(config.listen[0].to_string(), "tcp://192.0.2.1:2049");
        let terms: Vec<_> = config.export[0].rules().map(|(_, terms)| terms).collect();
        let general = Terms { read_only: true, ..Terms::default() };
        assert_eq!(terms, [general, Terms { root_squash: false, ..general }]);
    }

    #[test]
    fn doubtful_exports_are_refused_by_key() {
        let key = |text| parse(text).check().unwrap_err().key.to_string();
        let twice = "[[export]]\npath = '/srv'\n[[export]]\npath = '/srv/'";
        assert_eq!(key(twice), "nfs.export[1].path");
        assert_eq!(key("[[export]]\npath = '/srv/../etc'"), "nfs.export[0].path");
        let anonymous = "[[export]]\npath = '/srv'\nanon_uid = 4294967295";
        assert_eq!(key(anonymous), "nfs.export[0].anon_uid");
        let both = "[[export]]\npath = '/srv'\nallow = ['any']\naccess = [{ allow = ['any'] }]";
        assert_eq!(key(both), "nfs.export[0].access[0].allow[0]");
    }
}
