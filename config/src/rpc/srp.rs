//! The methods that change SRP targets. None gives any host more than it names.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Change, DONE, find_or_add, no_such, refusal, take};
use crate::{
    AbsolutePath, Access, BdevConfig, BdevKind, ByteSize, Cause, Config, HostPattern, Listen, Lun,
    LunNumber, Luns, Name, Problem, SrpConfig,
};

const FIRST_TARGET: &str = "store";
const EVERY_ADDRESS: &str = "0.0.0.0:5555";

params! {
    struct Export {
        path: AbsolutePath,
        host: HostPattern,
        /// Creates the file, or grows it.
        size: Option<ByteSize>,
        read_only: Option<bool>,
        /// By default, the host's first number that is neither used nor retired.
        lun: Option<u16>,
        /// For a new bdev. By default, the file's name.
        name: Option<Name>,
        /// By default the only target, or else a new one named `store`.
        target: Option<Name>,
        /// Listeners to add. A new target's default is `0.0.0.0:5555`.
        listen: Option<Vec<Listen>>,
    }

    struct AddLun {
        target: Name,
        bdev: Name,
        /// By default, the first number that is neither used nor retired.
        lun: Option<u16>,
        read_only: Option<bool>,
        /// Only for this host. By default, for all that get the target's own LUNs.
        host: Option<HostPattern>,
    }

    struct RemoveLun {
        target: Name,
        lun: u16,
        /// Only from this host. By default, from all.
        host: Option<HostPattern>,
    }

    struct AllowHost {
        target: Name,
        host: HostPattern,
        read_only: Option<bool>,
    }

    struct RevokeHost {
        target: Name,
        host: HostPattern,
    }

    struct SetListen {
        target: Name,
        listen: Vec<Listen>,
    }

    struct DeleteTarget {
        name: Name,
    }
}

fn find<'a>(config: &'a mut Config, name: &Name) -> Result<&'a mut SrpConfig, Problem> {
    config.srp.iter_mut().find(|target| target.name == *name).ok_or_else(|| no_such("target", name))
}

fn invalid(message: String) -> Problem {
    refusal(Cause::Invalid, message)
}

fn lun_number(number: u16) -> Result<LunNumber, Problem> {
    number.to_string().parse().map_err(invalid)
}

impl SrpConfig {
    /// Each `allow` entry with its table, or `None` for the target's own.
    fn entries(&self) -> impl Iterator<Item = (&HostPattern, Option<&Access>)> {
        let own_terms =
            self.access.iter().flat_map(|it| it.allow.iter().map(move |host| (host, Some(it))));
        self.allow.iter().map(|host| (host, None)).chain(own_terms)
    }

    fn forget(&mut self, is_it: impl Fn(&HostPattern) -> bool) {
        self.allow.retain(|host| !is_it(host));
        self.access.iter_mut().for_each(|access| access.allow.retain(|host| !is_it(host)));
        self.access.retain(|access| !access.allow.is_empty());
    }

    /// For `host` alone, or else to the target's own map. Gives the number.
    fn add_lun(
        &mut self,
        host: Option<&HostPattern>,
        number: Option<u16>,
        lun: Lun,
    ) -> Result<u16, Problem> {
        let mut taken: HashSet<u16> =
            self.retired_luns.iter().map(|&number| number.into()).collect();
        let luns = match host {
            Some(host) => self.own_luns(host)?,
            None => &mut self.luns,
        };
        taken.extend(luns.keys().map(|&number| u16::from(number)));
        let number = number.or_else(|| (0..).find(|free| !taken.contains(free))).unwrap_or(0);
        match luns.insert(lun_number(number)?, lun) {
            Some(old) => Err(refusal(
                Cause::Duplicate,
                format!("LUN {number} is already {}; choose another", old.bdev),
            )),
            None => Ok(number),
        }
    }

    fn undeny(&mut self, host: &HostPattern) -> Result<(), Problem> {
        self.deny.retain(|denied| denied != host);
        match self.deny.iter().find(|denied| denied.covers(host)) {
            Some(wider) => {
                Err(invalid(format!("{wider} is denied, which includes {host}; allow that first")))
            }
            None => Ok(()),
        }
    }

    /// A LUN map for `host` alone, which starts as what it gets now.
    fn own_luns(&mut self, host: &HostPattern) -> Result<&mut Luns, Problem> {
        let was_denied = self.deny.contains(host);
        self.undeny(host)?;
        let covering = self.entries().filter(|(entry, _)| entry.covers(host));
        let closest = covering.reduce(|best, next| if best.0.covers(next.0) { next } else { best });
        let is_id = |pattern: &HostPattern| matches!(pattern, HostPattern::Initiator(_));
        if is_id(host) && closest.is_none() && self.entries().any(|(entry, _)| !is_id(entry)) {
            return Err(invalid(format!(
                "target {} also admits by address, and an entry for this ID would replace what the \
                 host gets that way; name it by address, or allow the ID first",
                self.name
            )));
        }
        let mut luns = Luns::new();
        if let Some((_, access)) = closest.filter(|_| !was_denied) {
            luns.clone_from(access.and_then(|it| it.luns.as_ref()).unwrap_or(&self.luns));
            luns.values_mut()
                .for_each(|lun| lun.read_only |= access.is_some_and(|it| it.read_only));
        }
        if !self.access.iter().any(|access| access.allow == [*host]) {
            self.forget(|entry| entry == host);
        }
        let new = || Access { allow: vec![*host], luns: None, read_only: false };
        let access = find_or_add(&mut self.access, |access| access.allow == [*host], new);
        access.read_only = false;
        Ok(access.luns.insert(luns))
    }
}

impl Change for SrpConfig {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        config.srp.push(self.clone());
        DONE
    }
}

impl Export {
    /// The file's name without its extension, and with a number if that is taken.
    fn bdev_name(&self, config: &Config) -> Name {
        let taken: HashSet<_> = config.bdev.iter().map(|bdev| &bdev.name).collect();
        let stem = Name::like(&self.path.file_stem().unwrap_or_default().to_string_lossy());
        let numbered = (2..).map(|number| Name::like(&format!("{stem:.50}-{number}")));
        [stem.clone()]
            .into_iter()
            .chain(numbered)
            .find(|name| !taken.contains(name))
            .expect("an endless list")
    }

    fn target_name(&self, config: &Config) -> Result<Name, Problem> {
        match (&self.target, &config.srp[..]) {
            (Some(name), _) | (None, [SrpConfig { name, .. }]) => Ok(name.clone()),
            (None, []) => Ok(Name::like(FIRST_TARGET)),
            _ => Err(invalid("there are several targets; say which".into())),
        }
    }
}

impl Change for Export {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let name = self.name.clone().unwrap_or_else(|| self.bdev_name(config));
        let new = || BdevConfig {
            path: Some(self.path.clone()),
            ..BdevConfig::new(name, BdevKind::File)
        };
        let bdev =
            find_or_add(&mut config.bdev, |bdev| bdev.path.as_ref() == Some(&self.path), new);
        bdev.size = self.size.or(bdev.size);
        let bdev = bdev.name.clone();

        let name = self.target_name(config)?;
        let target =
            find_or_add(&mut config.srp, |it| it.name == name, || SrpConfig::new(name.clone()));
        for listen in self.listen.iter().flatten() {
            find_or_add(&mut target.listen, |known| known == listen, || listen.clone());
        }
        if target.listen.is_empty() {
            target.listen.extend(EVERY_ADDRESS.parse());
        }
        let lun = Lun { bdev: bdev.clone(), read_only: self.read_only == Some(true) };
        let lun = target.add_lun(Some(&self.host), self.lun, lun)?;
        Ok(json!({ "target": name, "bdev": bdev, "lun": lun }))
    }
}

impl Change for AddLun {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let target = find(config, &self.target)?;
        let lun = Lun { bdev: self.bdev.clone(), read_only: self.read_only == Some(true) };
        target.add_lun(self.host.as_ref(), self.lun, lun).map(Value::from)
    }
}

impl Change for RemoveLun {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let (target, number) = (find(config, &self.target)?, lun_number(self.lun)?);
        let removed: HashSet<_> = match &self.host {
            Some(host) => {
                target.own_luns(host)?.remove(&number).map(|lun| lun.bdev).into_iter().collect()
            }
            None => target.remove_luns(|own, _| *own == number),
        };
        target.retire([number]);
        match removed.len() {
            0 => Err(no_such("LUN", number)),
            1 => DONE,
            _ => Err(invalid(format!(
                "LUN {number} is not the same disk for every host; say which host"
            ))),
        }
    }
}

impl Change for AllowHost {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let target = find(config, &self.target)?;
        target.undeny(&self.host)?;
        if target
            .entries()
            .any(|(host, access)| *host == self.host && access.is_some_and(|it| it.luns.is_some()))
        {
            return Err(refusal(
                Cause::Duplicate,
                format!("{} has LUNs of its own; revoke it first", self.host),
            ));
        }
        target.forget(|host| *host == self.host);
        match self.read_only {
            Some(true) => {
                target.access.push(Access { allow: vec![self.host], luns: None, read_only: true })
            }
            _ => target.allow.push(self.host),
        }
        DONE
    }
}

impl Change for RevokeHost {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let (target, host) = (find(config, &self.target)?, &self.host);
        let is_shared_memory = |listen: &Listen| matches!(listen, Listen::Shm(_));
        let may_get_in = |target: &SrpConfig| {
            target.entries().any(|(entry, _)| entry.may_overlap(host))
                || matches!(host, HostPattern::Initiator(_))
                    && target.listen.iter().any(is_shared_memory)
        };
        if !may_get_in(target) {
            return Err(refusal(
                Cause::Missing,
                format!("target {} does not admit {host}", self.target),
            ));
        }
        let leaving = target.entries().filter(|(entry, _)| host.covers(entry));
        let own_maps = leaving.filter_map(|(_, access)| access?.luns.as_ref());
        target.retire(own_maps.flat_map(Luns::keys).copied().collect::<Vec<_>>());
        target.forget(|entry| host.covers(entry));
        if may_get_in(target) && !target.deny.contains(host) {
            target.deny.push(*host);
        }
        DONE
    }
}

impl Change for SetListen {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        find(config, &self.target)?.listen.clone_from(&self.listen);
        DONE
    }
}

impl Change for DeleteTarget {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let removed = take(&mut config.srp, |target| target.name == self.name);
        removed.map_or_else(|| Err(no_such("target", &self.name)), |_| DONE)
    }
}
