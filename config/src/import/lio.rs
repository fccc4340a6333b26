//! targetcli's `saveconfig.json`.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Draft, Flaw};
use crate::{
    Access, BdevConfig, BdevKind, BlockSize, ByteSize, HostPattern, Lun, LunNumber, Luns, Naa,
    Name, SrpConfig,
};

/// NAA 6, and the company ID that LIO uses unless told otherwise.
const LIO_NAA_PREFIX: &str = "6001405";

#[derive(Deserialize)]
struct SaveConfig {
    storage_objects: Vec<StorageObject>,
    #[serde(default)]
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct StorageObject {
    name: String,
    plugin: String,
    dev: Option<String>,
    size: Option<u64>,
    wwn: Option<String>,
    #[serde(default)]
    readonly: Flag,
    #[serde(default)]
    nullio: Flag,
    #[serde(default)]
    attributes: HashMap<String, Value>,
    #[serde(default)]
    alua_tpgs: Vec<Value>,
}

#[derive(Deserialize)]
struct Target {
    fabric: String,
    wwn: String,
    #[serde(default)]
    tpgs: Vec<PortalGroup>,
}

#[derive(Deserialize)]
struct PortalGroup {
    enable: Option<Flag>,
    #[serde(default)]
    luns: Vec<GroupLun>,
    #[serde(default)]
    node_acls: Vec<Acl>,
}

#[derive(Deserialize)]
struct GroupLun {
    index: u32,
    storage_object: String,
}

#[derive(Deserialize)]
struct Acl {
    node_wwn: String,
    #[serde(default)]
    mapped_luns: Vec<MappedLun>,
}

#[derive(Deserialize)]
struct MappedLun {
    index: u32,
    tpg_lun: u32,
    #[serde(default)]
    write_protect: Flag,
}

/// rtslib has written these both as booleans and as numbers.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
struct Flag(bool);

impl TryFrom<Value> for Flag {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let from_number = || value.as_u64().filter(|&number| number <= 1).map(|number| number == 1);
        value.as_bool().or_else(from_number).map(Self).ok_or("expected true or false")
    }
}

pub(super) fn read(text: &str, draft: &mut Draft) -> Result<(), Flaw> {
    let saved: SaveConfig = serde_json::from_str(text).map_err(|error| {
        (Some(error.line()), format!("this is not targetcli's saveconfig.json: {error}"))
    })?;
    let mut bdevs = HashMap::new();
    for object in &saved.storage_objects {
        let path = format!("/backstores/{}/{}", object.plugin, object.name);
        match object.convert() {
            Ok(mut bdev) => {
                // LIO's names are unique only within a plugin.
                if saved
                    .storage_objects
                    .iter()
                    .filter(|it| Name::like(&it.name) == bdev.name)
                    .count()
                    > 1
                {
                    bdev.name = Name::like(&format!("{}-{}", object.plugin, object.name));
                }
                if object.alua_tpgs.len() > 1 {
                    draft
                        .notes
                        .push(format!("left out: the ALUA groups of {path}; see port_group"));
                }
                bdevs.insert(path, bdev.name.clone());
                draft.config.bdev.push(bdev);
            }
            Err(why) => draft.notes.push(format!("left out: {path} and its LUNs: {why}")),
        }
    }
    for Target { fabric, wwn, tpgs } in &saved.targets {
        for group in tpgs {
            if fabric != "srpt" {
                draft.notes.push(format!("left out: target {wwn}: it is {fabric}, not SRP"));
            } else if group.enable.is_some_and(|enabled| !enabled.0) {
                draft.notes.push(format!("left out: target {wwn}: it is disabled"));
            } else {
                add_target(group, &bdevs, draft)
                    .map_err(|why| (None, format!("target {wwn}: {why}")))?;
            }
        }
    }
    Ok(())
}

impl StorageObject {
    fn convert(&self) -> Result<BdevConfig, String> {
        let number = |name| self.attributes.get(name).and_then(Value::as_u64);
        if number("pi_prot_type").is_some_and(|kind| kind != 0) {
            return Err("it has protection information".into());
        }
        let block_size =
            number("block_size").map(|len| BlockSize::try_from(ByteSize(len))).transpose()?;
        let block_len = u64::from(u32::from(block_size.unwrap_or_default()));
        let size = self.size.map(|bytes| ByteSize(bytes - bytes % block_len));
        let blank =
            |kind| BdevConfig { block_size, size, ..BdevConfig::new(Name::like(&self.name), kind) };
        match (self.plugin.as_str(), &self.dev) {
            ("ramdisk", _) => Ok(blank(if self.nullio.0 { BdevKind::Null } else { BdevKind::Ram })),
            ("fileio" | "block", Some(path)) => Ok(BdevConfig {
                path: Some(path.parse()?),
                // LIO serves a block device whole, whatever size it was given.
                size: size.filter(|_| !path.starts_with("/dev/") || path.starts_with("/dev/shm/")),
                read_only: self.readonly.0,
                serial: self.wwn.as_deref().map(str::parse).transpose()?,
                naa: self.wwn.as_deref().map(naa_of).transpose()?,
                ..blank(BdevKind::File)
            }),
            (plugin, _) => Err(format!("Millrace has no back end like {plugin}")),
        }
    }
}

/// LIO fills the identifier with the serial number's first 25 hex digits.
fn naa_of(serial: &str) -> Result<Naa, String> {
    let digits: String = serial.chars().filter(char::is_ascii_hexdigit).take(25).collect();
    format!("{LIO_NAA_PREFIX}{digits:0<25}").parse()
}

fn add_target(
    group: &PortalGroup,
    bdevs: &HashMap<String, Name>,
    draft: &mut Draft,
) -> Result<(), String> {
    let known = |lun: &GroupLun| Some((lun.index, bdevs.get(&lun.storage_object)?));
    let by_index: HashMap<_, _> = group.luns.iter().filter_map(known).collect();
    let entry = |number: u32, bdev: &Name, read_only| {
        Ok((number.to_string().parse::<LunNumber>()?, Lun { bdev: bdev.clone(), read_only }))
    };
    let name = match draft.config.srp.len() {
        0 => "lio".into(),
        earlier => format!("lio-{}", earlier + 1),
    };
    let mut target = SrpConfig::new(Name::like(&name));
    target.luns = by_index
        .iter()
        .map(|(&index, bdev)| entry(index, bdev, false))
        .collect::<Result<_, String>>()?;
    for Acl { node_wwn, mapped_luns } in &group.node_acls {
        let Ok(id) = node_wwn.trim_start_matches("ib.").parse() else {
            draft
                .notes
                .push(format!("left out: host {node_wwn}: it is not a whole initiator port ID"));
            continue;
        };
        let mapped = mapped_luns.iter().filter_map(|lun| {
            Some(entry(lun.index, by_index.get(&lun.tpg_lun)?, lun.write_protect.0))
        });
        let luns: Luns = mapped.collect::<Result<_, String>>()?;
        target.access.push(Access {
            allow: vec![HostPattern::Initiator(id)],
            luns: Some(luns),
            read_only: false,
        });
    }
    // LIO has a target for each port; ports that serve the same are one target here.
    target.access.sort_by_key(|access| access.allow[0].to_string());
    if !draft.config.srp.iter().any(|it| it.luns == target.luns && it.access == target.access) {
        draft.config.srp.push(target);
    }
    Ok(())
}
