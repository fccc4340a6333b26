//! `millrace discover`.

use std::io::{Write, stdout};

use anyhow::{Context, bail};
use millrace_initiator::{Discovered, TargetUrl, discover, discover_subnets};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Arguments {
    /// srp://HOST[:PORT] or srp+ib://[GID]. Without it, every target on the InfiniBand subnet.
    url: Option<String>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let (found, place) = match &self.url {
            Some(url) => {
                let TargetUrl(place) = url.parse()?;
                (discover(&place), place.to_string())
            }
            None => (discover_subnets(), "the InfiniBand subnet".into()),
        };
        let found = found.with_context(|| format!("cannot discover {place}"))?;
        if found.is_empty() {
            bail!("no SRP target is listed at {place}; check the port, and that the target runs");
        }
        let text = if self.json {
            format!("{:#}\n", Value::from_iter(found.iter().map(as_json)))
        } else {
            found.iter().map(as_text).collect::<Vec<_>>().join("\n")
        };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

fn as_json(found: &Discovered) -> Value {
    let profile = &found.profile;
    json!({
        "name": profile.name,
        "guid": format!("{:016x}", profile.guid),
        "id_ext": format!("{:016x}", found.service.id_ext),
        "service_id": format!("{:016x}", found.service.id),
        "vendor_id": profile.vendor_id,
        "device_id": profile.device_id,
        "max_it_iu_size": profile.max_it_iu_size,
        "send_queue_depth": profile.send_queue_depth,
        "rdma_read_depth": profile.rdma_read_depth,
        "max_rdma_size": profile.max_rdma_size,
        "url": found.url(0).to_string(),
        "add_target": found.add_target_line(),
    })
}

fn as_text(found: &Discovered) -> String {
    let fields = as_json(found);
    let line = |name| match &fields[name] {
        Value::String(text) => format!("  {name:<17} {text}\n"),
        other => format!("  {name:<17} {other}\n"),
    };
    let shown = [
        "guid",
        "max_it_iu_size",
        "send_queue_depth",
        "rdma_read_depth",
        "max_rdma_size",
        "url",
        "add_target",
    ];
    format!("{}\n{}", found.profile.name.escape_debug(), shown.map(line).concat())
}
