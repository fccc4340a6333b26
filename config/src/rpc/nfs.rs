//! The methods that change NFS exports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::Value;

use super::{Change, DONE, find_or_add, no_such, refusal, take};
use crate::{
    AbsolutePath, Cause, Config, ExportAccess, ExportConfig, Limits, Network, NfsListen, Problem,
    Terms,
};

params! {
    /// Terms that are left out are the export's.
    struct AllowHost {
        path: AbsolutePath,
        host: Network,
        read_only: Option<bool>,
        root_squash: Option<bool>,
        /// Listeners to add. If there would be none, RDMA and TCP on every IPv4 address.
        listen: Option<Vec<NfsListen>>,
    }

    struct RevokeHost {
        path: AbsolutePath,
        host: Network,
    }

    struct SetLimits {
        path: AbsolutePath,
        /// 0 removes one, and one that is left out stays.
        limits: Limits,
    }

    struct SetListen {
        listen: Vec<NfsListen>,
        /// Whether to register with rpcbind. Stays as it is if left out.
        rpcbind: Option<bool>,
        /// The version 4 lease. Stays as it is if left out.
        lease_seconds: Option<u64>,
    }

    struct DeleteExport {
        path: AbsolutePath,
    }
}

fn find<'a>(config: &'a mut Config, path: &AbsolutePath) -> Result<&'a mut ExportConfig, Problem> {
    config
        .nfs
        .export
        .iter_mut()
        .find(|export| export.path == *path)
        .ok_or_else(|| no_such("export", path))
}

/// A term is written only where it differs from what would hold anyway.
fn unless<T: PartialEq>(general: T, own: T) -> Option<T> {
    (own != general).then_some(own)
}

fn difference(general: Terms, terms: Terms) -> ExportAccess {
    ExportAccess {
        allow: Vec::new(),
        read_only: unless(general.read_only, terms.read_only),
        root_squash: unless(general.root_squash, terms.root_squash),
        all_squash: unless(general.all_squash, terms.all_squash),
        anon_uid: unless(general.anon_uid, terms.anon_uid),
        anon_gid: unless(general.anon_gid, terms.anon_gid),
        reserved_port: unless(general.reserved_port, terms.reserved_port),
    }
}

impl NfsListen {
    /// Both transports, on their usual ports.
    pub(crate) fn usual(address: IpAddr) -> [Self; 2] {
        [
            Self::Rdma(SocketAddr::new(address, Self::RDMA_PORT)),
            Self::Tcp(SocketAddr::new(address, Self::TCP_PORT)),
        ]
    }
}

impl ExportConfig {
    pub(crate) fn set_terms(&mut self, terms: Terms) {
        ExportAccess {
            allow: _,
            read_only: self.read_only,
            root_squash: self.root_squash,
            all_squash: self.all_squash,
            anon_uid: self.anon_uid,
            anon_gid: self.anon_gid,
            reserved_port: self.reserved_port,
        } = difference(Terms::default(), terms);
    }

    /// An export that admits nobody, with every term at its default.
    pub fn new(path: AbsolutePath) -> Self {
        serde_json::from_value(serde_json::json!({ "path": path }))
            .expect("only the path is required")
    }

    /// Adds hosts, to the table that has their terms if there is one.
    pub(crate) fn admit(&mut self, hosts: Network, terms: Terms) {
        let general = self.terms(Terms::default());
        if terms == general {
            return self.allow.push(hosts);
        }
        let access = find_or_add(
            &mut self.access,
            |it| it.terms(general) == terms,
            || difference(general, terms),
        );
        access.allow.push(hosts);
    }

    fn forget(&mut self, is_it: impl Fn(&Network) -> bool) {
        self.allow.retain(|hosts| !is_it(hosts));
        self.access.iter_mut().for_each(|access| access.allow.retain(|hosts| !is_it(hosts)));
        self.access.retain(|access| !access.allow.is_empty());
    }
}

impl Change for ExportConfig {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.nfs.export.push(self.clone());
        DONE
    }
}

impl Change for AllowHost {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        for listen in self.listen.iter().flatten() {
            find_or_add(&mut config.nfs.listen, |known| known == listen, || *listen);
        }
        if config.nfs.listen.is_empty() {
            config.nfs.listen.extend(NfsListen::usual(Ipv4Addr::UNSPECIFIED.into()));
        }
        let new = || ExportConfig::new(self.path.clone());
        let export = find_or_add(&mut config.nfs.export, |export| export.path == self.path, new);
        let general = export.terms(Terms::default());
        let terms = Terms {
            read_only: self.read_only.unwrap_or(general.read_only),
            root_squash: self.root_squash.unwrap_or(general.root_squash),
            ..general
        };
        export.forget(|hosts| *hosts == self.host);
        export.admit(self.host, terms);
        DONE
    }
}

impl Change for RevokeHost {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let (export, host) = (find(config, &self.path)?, self.host);
        if let Some((wider, _)) =
            export.rules().find(|(hosts, _)| *hosts != host && hosts.covers(&host))
        {
            let message = format!(
                "{wider} would still admit {host}; revoke that, and allow the hosts that stay"
            );
            return Err(refusal(Cause::Invalid, message));
        }
        if !export.rules().any(|(hosts, _)| host.covers(&hosts)) {
            return Err(refusal(Cause::Missing, format!("{} does not admit {host}", self.path)));
        }
        export.forget(|hosts| host.covers(hosts));
        DONE
    }
}

impl Change for SetLimits {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find(config, &self.path)?.limits.update(self.limits);
        DONE
    }
}

impl Change for SetListen {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.nfs.listen.clone_from(&self.listen);
        config.nfs.rpcbind = self.rpcbind.or(config.nfs.rpcbind);
        config.nfs.lease_seconds = self.lease_seconds.or(config.nfs.lease_seconds);
        DONE
    }
}

impl Change for DeleteExport {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let removed = take(&mut config.nfs.export, |export| export.path == self.path);
        removed.map_or_else(|| Err(no_such("export", &self.path)), |_| DONE)
    }
}
