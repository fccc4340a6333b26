//! `millrace doctor`.

use std::path::PathBuf;

use anyhow::ensure;
use millrace_config::ConfigFile;
use millrace_target_daemon::doctor::{Finding, Verdict, examine};

use crate::manage::{Format, Table};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also look at this configuration's memory, cores and listeners.
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let file = self.config.as_deref().map(ConfigFile::load).transpose()?;
        let findings = examine(file.as_ref().map(ConfigFile::config));
        self.format
            .print(&findings, || Table::new("STATE|TOPIC|FOUND", findings.iter().flat_map(rows)))?;
        let is_fit = findings.iter().all(|finding| finding.verdict != Verdict::Problem);
        ensure!(is_fit, "this machine cannot serve until each PROBLEM is mended");
        Ok(())
    }
}

fn rows(finding: &Finding) -> impl Iterator<Item = Vec<String>> {
    let verdict = match finding.verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Problem => "PROBLEM",
    };
    let mend = finding.mend.iter().map(|mend| vec![" ".into(), " ".into(), format!("-> {mend}")]);
    [vec![verdict.into(), finding.topic.into(), finding.found.clone()]].into_iter().chain(mend)
}
