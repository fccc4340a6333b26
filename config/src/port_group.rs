//! The `[[srp.port_group]]` tables, for ALUA.

use std::collections::HashSet;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Cause, Listen, Problem, SrpConfig, is_default};

/// Some of a target's listeners, which hosts are to favour or avoid together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PortGroupConfig {
    /// Unique in the file. Listeners that are in no group form group 0, which is optimized.
    pub id: NonZeroU16,
    pub listen: Vec<Listen>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub state: PortState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub preferred: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PortState {
    #[default]
    Optimized,
    NonOptimized,
    Standby,
    Unavailable,
}

pub(crate) fn check(targets: &[SrpConfig]) -> Result<(), Problem> {
    let mut ids = HashSet::new();
    for (index, target) in targets.iter().enumerate() {
        let mut grouped = HashSet::new();
        for (position, PortGroupConfig { id, listen, .. }) in target.port_group.iter().enumerate() {
            let key = SrpConfig::key(index).field("port_group").index(position);
            if !ids.insert(id) {
                let message = format!("another port group has the id {id}; give each its own");
                return Err(key.field("id").problem(message).because(Cause::Duplicate));
            }
            if listen.is_empty() {
                let message = "the group has no port; name one of the target's listeners";
                return Err(key.field("listen").problem(message));
            }
            for (position, listen) in listen.iter().enumerate() {
                let problem = |message| key.field("listen").index(position).problem(message);
                if !target.listen.contains(listen) {
                    let message = format!(
                        "the target does not listen on {listen}; add it to the target's listen"
                    );
                    return Err(problem(message).because(Cause::Missing));
                }
                if !grouped.insert(listen) {
                    let message = format!("{listen} is in a port group already; keep it in one");
                    return Err(problem(message).because(Cause::Duplicate));
                }
            }
        }
    }
    Ok(())
}
