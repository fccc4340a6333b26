//! The methods that name hosts and limit them.

use serde_json::Value;

use super::{Change, DONE, find_or_add, no_such, take};
use crate::{Config, HostConfig, HostPattern, Limits, Name, Problem};

params! {
    struct Set {
        name: Name,
        /// Replaces its addresses and IDs. A new host whose name is an address needs none.
        #[serde(rename = "match")]
        patterns: Option<Vec<HostPattern>>,
        /// 0 removes one, and one that is left out stays.
        limits: Option<Limits>,
    }

    struct Delete {
        name: Name,
    }
}

impl Change for Set {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let host = find_or_add(
            &mut config.host,
            |host| host.name == self.name,
            || HostConfig {
                name: self.name.clone(),
                patterns: self.name.parse().into_iter().collect(),
                limits: Limits::default(),
            },
        );
        if let Some(patterns) = &self.patterns {
            host.patterns.clone_from(patterns);
        }
        host.limits.update(self.limits.unwrap_or_default());
        DONE
    }
}

impl Change for Delete {
    fn apply(&self, config: &mut Config) -> Result<Value, Problem> {
        let removed = take(&mut config.host, |host| host.name == self.name);
        removed.map_or_else(|| Err(no_such("host", &self.name)), |_| DONE)
    }
}
