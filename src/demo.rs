//! `millrace demo`: a target and an initiator, as two processes over shared memory.

use std::io::{BufRead, BufReader, Write, stdout};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, bail, ensure};
use indicatif::BinaryBytes;
use millrace_initiator::load::Workload;
use millrace_initiator::{ConnectSettings, LunUrl, Place};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::bench::{self, Ended};
use crate::connect::{self, Connection, Interruptions};

/// Ended when dropped.
struct Target(Child);

impl Drop for Target {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start_target(folder: &Path, socket: &Path) -> anyhow::Result<Target> {
    let quoted = |text: String| toml_edit::Value::from(text);
    let inside = |name| quoted(folder.join(name).display().to_string());
    let (state, rpc, listen) =
        (inside("state"), inside("rpc.sock"), quoted(format!("shm:{}", socket.display())));
    let config = format!(
        "daemon = {{ state_dir = {state}, rpc_socket = {rpc} }}\n\
         bdev = [{{ name = 'disk', kind = 'ram', size = '256MiB' }}]\n\
         srp = [{{ name = 'demo', listen = [{listen}], luns = {{ 0 = 'disk' }} }}]\n"
    );
    let (config_path, log) = (folder.join("millrace.toml"), folder.join("log"));
    fs::write(&config_path, config)?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["serve", "--config"]).arg(config_path).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(fs::File::create(&log)?);
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let mut target = Target(command.spawn().context("cannot start the target")?);
    let mut lines = BufReader::new(target.0.stdout.take().context("no output")?).lines();
    if !lines.any(|line| line.is_ok_and(|line| line.ends_with("is ready"))) {
        bail!("the target did not start: {}", fs::read_to_string(log)?.trim());
    }
    Ok(target)
}

fn workload(rw: &str, block_len: u64, depth: usize) -> Workload {
    let pattern = rw.parse().expect("a known pattern");
    Workload { pattern, block_len, depth, runtime: Duration::from_secs(1), ..Workload::default() }
}

pub fn run() -> anyhow::Result<()> {
    connect::block_on(async {
        let mut interruptions = Interruptions::catch()?;
        let folder =
            tempfile::TempDir::with_prefix("millrace-demo-").context("cannot make a folder")?;
        let socket = folder.path().join("srp.sock");
        let target = start_target(folder.path(), &socket)?;
        let settings = ConnectSettings { state_dir: folder.path().into(), ..bench::settings() };
        let urls = [LunUrl::new(Place::Shm(socket), 0)];
        let connection = Connection::open(&urls, settings, connect::last_cores(1)).await?;
        writeln!(
            stdout(),
            "An SRP target (process {}) serves a 256 MiB RAM disk to this initiator (process {}),\n\
             over shared memory, with one polling thread on each side.\n",
            target.0.id(),
            std::process::id()
        )?;
        let steps = [
            (
                "Verified reads and writes",
                Workload { verify: true, ..workload("randrw", 16 << 10, 16) },
            ),
            ("4 KiB reads, depth 1", workload("randread", 4 << 10, 1)),
            ("4 KiB reads, depth 32", workload("randread", 4 << 10, 32)),
            ("4 KiB writes, depth 32", workload("randwrite", 4 << 10, 32)),
            ("256 KiB reads, depth 8", workload("randread", 256 << 10, 8)),
        ];
        for (title, workload) in steps {
            let (report, ended) =
                bench::measure(&connection, &workload, &mut interruptions).await?;
            ensure!(ended == Ended::OnTime, "interrupted");
            bench::faultless(&report)?;
            let result = match workload.verify {
                true => format!("{} verified, 0 errors", BinaryBytes(report.verified_bytes)),
                false => bench::summary(&report.all),
            };
            writeln!(stdout(), "{title:<26} {result}")?;
        }
        connection.close();
        Ok(())
    })
}
