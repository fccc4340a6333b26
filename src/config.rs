//! `millrace config`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use millrace_config::import::{Given, Listener, import};
use millrace_config::{BdevConfig, Config, ConfigError, ConfigFile, Guid};
use millrace_target_daemon::parse_urls;
use serde_json::json;

use crate::manage::Client;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a file without touching the machine, so also while its daemon runs.
    Check {
        file: PathBuf,
        /// Print the configuration as it was understood.
        #[arg(long)]
        print: bool,
    },
    /// Print targetcli's saveconfig.json, or exports files, as our TOML.
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// ADDRESS[:PORT] for SRP, with NFS on its usual ports there; or rdma:// or tcp:// for
        /// NFS alone. May be repeated.
        #[arg(long)]
        listen: Vec<Listener>,
        /// The ioc_guid that hosts log in to.
        #[arg(long)]
        guid: Option<Guid>,
    },
    /// Make the daemon read its file again, and report any error.
    Reload,
    /// Print the daemon's running configuration.
    Show,
}

impl Command {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        let text = match self {
            Self::Check { file, print: true } => check(&file)?.config().to_toml(),
            Self::Check { file, .. } => {
                format!("{} is valid\n", check(&file)?.path().display())
            }
            Self::Import { files, listen, guid } => {
                let imported = import(&files, &Given { listen, guid })?;
                imported.notes.iter().for_each(|note| eprintln!("millrace: {note}"));
                imported.toml
            }
            Self::Reload => return client.command("config_reload", json!({})),
            Self::Show => client.call::<Config>("config_get", json!({}))?.to_toml(),
        };
        Ok(write!(stdout(), "{text}")?)
    }
}

/// The initiator, which reads URLs, lies above the crate that reads the rest.
fn check(path: &Path) -> Result<ConfigFile, ConfigError> {
    let file = ConfigFile::load(path)?;
    for (index, bdev) in file.config().bdev.iter().enumerate() {
        parse_urls(&bdev.urls, &BdevConfig::key(index)).map_err(|problem| file.locate(problem))?;
    }
    Ok(file)
}
