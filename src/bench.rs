//! `millrace bench`.

use std::io::{Write, stdout};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use indicatif::{BinaryBytes, HumanCount, ProgressBar, ProgressStyle};
use millrace_config::ByteSize;
use millrace_initiator::ConnectSettings;
use millrace_initiator::load::{self, Figures, Pattern, Progress, Report, Workload};

use crate::connect::{self, Connection, Interruptions};

const NO_PATH_TIMEOUT: Duration = Duration::from_secs(10);
const REDRAW_PERIOD: Duration = Duration::from_millis(500);
const MAX_SECONDS: f64 = 365.0 * 86400.0;

#[derive(clap::Args)]
pub struct Arguments {
    /// The LUN. Several are paths to one LUN.
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// read, write, rw or trim, or randread, randwrite, randrw or randtrim.
    #[arg(long, alias = "readwrite", default_value = "randread")]
    rw: Pattern,
    /// The percentage of reads in rw and randrw.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u8).range(..=100))]
    rwmixread: u8,
    /// The size of each I/O.
    #[arg(long, alias = "blocksize", default_value = "4k")]
    bs: ByteSize,
    /// The I/Os that each job keeps in flight.
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=4096))]
    iodepth: u16,
    /// Each job gets a core of its own, as far as there are cores.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    numjobs: u16,
    /// In seconds, or with a unit: ms, s, m or h.
    #[arg(long, default_value = "5", value_parser = duration)]
    runtime: Duration,
    /// Run this long before measuring.
    #[arg(long = "ramp_time", alias = "ramp-time", default_value = "0", value_parser = duration)]
    ramp_time: Duration,
    /// Where the range starts.
    #[arg(long, default_value = "0")]
    offset: ByteSize,
    /// The length of the range. By default, the rest of the disk.
    #[arg(long)]
    size: Option<ByteSize>,
    /// Flush after this many writes.
    #[arg(long, default_value_t = 0, value_name = "WRITES")]
    fsync: u32,
    /// Write with FUA.
    #[arg(long)]
    sync: bool,
    /// The cores to poll on, such as 2,3. By default, the last ones.
    #[arg(long = "cpus_allowed", aliases = ["cpus-allowed", "cores"], value_delimiter = ',', value_name = "CORES")]
    cpus_allowed: Vec<usize>,
    /// Check what is read, and read back all that is written.
    #[arg(long)]
    verify: bool,
    /// Allow a pattern that destroys the data in the range.
    #[arg(long)]
    overwrite: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let units = [("", 1.0), ("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let unit = units.iter().find(|(name, _)| *name == &text[number.len()..]);
    let seconds = number.trim().parse::<f64>().ok().zip(unit).map(|(count, unit)| count * unit.1);
    let seconds = seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("write it like 5, 0.5, 500ms or 2m, up to a year".into())
}

impl Arguments {
    fn workload(&self) -> Workload {
        Workload {
            pattern: self.rw,
            read_percent: self.rwmixread,
            block_len: self.bs.0,
            depth: self.iodepth.into(),
            jobs: self.numjobs.into(),
            runtime: self.runtime,
            ramp_time: self.ramp_time,
            offset: self.offset.0,
            size: self.size.map(|size| size.0),
            writes_per_flush: self.fsync,
            sync: self.sync,
            verify: self.verify,
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        let (urls, workload) = (connect::parse_urls(&self.urls)?, self.workload());
        ensure!(!self.runtime.is_zero(), "--runtime must be above zero");
        if self.rw.changes_data() && !self.overwrite {
            bail!(
                "--rw {} destroys the data on the disk; add --overwrite if you mean that",
                self.rw
            );
        }
        connect::log_to_stderr(tracing::Level::WARN);
        let mut cores = self.cpus_allowed.clone();
        cores.truncate(workload.jobs);
        if cores.is_empty() {
            cores = connect::last_cores(workload.jobs);
        }
        let (report, max_it_iu_size) = connect::block_on(async {
            let connection = Connection::open(&urls, settings(), cores).await?;
            let report = measure(&connection, &workload, &mut Interruptions::catch()?).await;
            let max_it_iu_size = connection.disk.max_it_iu_size();
            connection.close();
            Ok((report?.0, max_it_iu_size))
        })?;
        if self.json {
            let mut json = serde_json::to_value(&report)?;
            json["max_it_iu_size"] = max_it_iu_size.into();
            json["rw"] = self.rw.to_string().into();
            json["bs"] = self.bs.0.into();
            json["iodepth"] = self.iodepth.into();
            json["numjobs"] = self.numjobs.into();
            writeln!(stdout(), "{json:#}")?;
        } else {
            write!(stdout(), "{}", as_text(&workload, &report, max_it_iu_size))?;
        }
        faultless(&report)
    }
}

pub fn settings() -> ConnectSettings {
    ConnectSettings {
        purpose: "bench".into(),
        no_path_timeout: NO_PATH_TIMEOUT,
        ..Default::default()
    }
}

pub fn faultless(report: &Report) -> anyhow::Result<()> {
    match report.first_fault {
        Some(first) => bail!("there were {} errors; the first was {first}", report.errors),
        None => Ok(()),
    }
}

#[derive(PartialEq, Eq)]
pub enum Ended {
    OnTime,
    ByInterruption,
}

/// Runs the load, and shows its progress on a terminal. An interruption ends it early; a second
/// gives up on its report.
pub async fn measure(
    connection: &Connection,
    workload: &Workload,
    interruptions: &mut Interruptions,
) -> anyhow::Result<(Report, Ended)> {
    let progress = Arc::<Progress>::default();
    let mut run = std::pin::pin!(load::run(
        connection.disk.clone(),
        &connection.pollers,
        workload,
        &progress
    ));
    let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
    let bar = ProgressBar::new(milliseconds(workload.ramp_time + workload.runtime))
        .with_style(ProgressStyle::with_template("{bar:30} {elapsed:>4} {msg}")?)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let (begun, mut last, mut ended) = (Instant::now(), (Instant::now(), 0), Ended::OnTime);
    loop {
        tokio::select! {
            report = &mut run => return Ok((report?, ended)),
            () = interruptions.next() => {
                ensure!(ended == Ended::OnTime, "interrupted");
                ended = Ended::ByInterruption;
                progress.stop();
            }
            () = tokio::time::sleep(REDRAW_PERIOD), if !bar.is_hidden() => {
                let (then, before) = std::mem::replace(&mut last, (Instant::now(), progress.ios()));
                let iops = (last.1 - before) as f64 / then.elapsed().as_secs_f64();
                bar.set_message(rates(iops, iops * workload.block_len as f64));
                bar.set_position(milliseconds(begun.elapsed()));
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "rates, for show")]
fn rates(iops: f64, bytes_per_sec: f64) -> String {
    format!("{} IOPS, {}/s", HumanCount(iops as u64), BinaryBytes(bytes_per_sec as u64))
}

fn time(nanoseconds: f64) -> String {
    format!("{:.1?}", Duration::from_secs_f64(nanoseconds / 1e9))
}

pub fn summary(figures: &Figures) -> String {
    let latency = figures.latency_ns;
    let [p50, p99, p999] = [latency.p50, latency.p99, latency.p999].map(|it| time(it as f64));
    let (rates, mean) = (rates(figures.iops, figures.bytes_per_sec), time(latency.mean));
    format!("{rates}; latency mean {mean}, p50 {p50}, p99 {p99}, p99.9 {p999}")
}

fn as_text(workload: &Workload, report: &Report, max_it_iu_size: u32) -> String {
    let Workload { pattern, depth, jobs, block_len, .. } = *workload;
    let mut text = format!(
        "{pattern}, bs {}, iodepth {depth}, numjobs {jobs}, max_it_iu_size {max_it_iu_size}, {:.1} s\n",
        ByteSize(block_len),
        report.runtime_sec
    );
    let second = if pattern.mix == load::Mix::Trim { "trim:" } else { "write:" };
    for (name, figures) in [("read:", &report.read), (second, &report.write)] {
        if figures.ios > 0 {
            text += &format!("{name:<9} {}\n", summary(figures));
        }
    }
    if workload.verify {
        let note = match report.verified_bytes + report.errors {
            0 => " (only what a --verify run wrote can be checked)",
            _ => "",
        };
        text += &format!("verified: {}{note}\n", BinaryBytes(report.verified_bytes));
    }
    text + &format!("errors:   {}\n", report.errors)
}
