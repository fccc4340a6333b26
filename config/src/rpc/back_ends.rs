//! SPDK's methods for vhost-user drives and RBD images.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::bdev::next_name;
use super::{Change, Off, refusal};
use crate::{AbsolutePath, BdevConfig, BdevKind, BlockSize, Cause, Config, Name, Problem, Uuid};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VirtioTransport {
    User,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VirtioDevice {
    Blk,
}

params! {
    #[expect(dead_code, reason = "these have one value, or make no difference")]
    struct VirtioAttach {
        name: Name,
        trtype: VirtioTransport,
        /// The socket.
        traddr: AbsolutePath,
        dev_type: VirtioDevice,
        /// Makes no difference: each poller has a queue.
        vq_count: Option<u32>,
        /// Makes no difference.
        vq_size: Option<u32>,
    }

    #[expect(dead_code, reason = "a feature that is off is only read")]
    struct RbdCreate {
        /// By default, the next of `Ceph0`, `Ceph1` and so on.
        name: Option<Name>,
        pool_name: String,
        rbd_name: String,
        block_size: BlockSize,
        user_id: Option<Name>,
        /// Settings of Ceph's, except `key`.
        config: Option<BTreeMap<String, String>>,
        read_only: Option<bool>,
        uuid: Option<Uuid>,
        cluster_name: Option<Off>,
    }
}

impl Change for VirtioAttach {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let blank = BdevConfig::new(self.name.clone(), BdevKind::VhostUser);
        BdevConfig { path: Some(self.traddr.clone()), ..blank }
            .apply(config)
            .map(|name| json!([name]))
    }
}

impl Change for RbdCreate {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let image = format!("{}/{}", self.pool_name, self.rbd_name).parse();
        let name = self.name.clone().map_or_else(|| next_name(config, "Ceph"), Ok)?;
        let bdev = BdevConfig {
            image: Some(image.map_err(|why: String| refusal(Cause::Invalid, why))?),
            block_size: Some(self.block_size).filter(|size| *size != BlockSize::default()),
            ceph_user: self.user_id.clone(),
            ceph_options: self.config.clone().unwrap_or_default(),
            read_only: self.read_only == Some(true),
            uuid: self.uuid,
            ..BdevConfig::new(name, BdevKind::Rbd)
        };
        bdev.apply(config)
    }
}
