//! `millrace config`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use millrace_config::ConfigFile;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a file without touching the machine, so also while its daemon runs.
    Check {
        file: PathBuf,
        /// Print the configuration as it was understood.
        #[arg(long)]
        print: bool,
    },
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Check { file, print } => {
                let file = ConfigFile::load(&file)?;
                match print {
                    true => write!(stdout(), "{}", file.config().to_toml())?,
                    false => writeln!(stdout(), "{} is valid", file.path().display())?,
                }
            }
        }
        Ok(())
    }
}
