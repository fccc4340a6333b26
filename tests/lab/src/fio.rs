//! fio, for verified I/O and for measuring.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{Process, Signal, read, wait_until};

/// Our fio engine, which `./dev test` builds beside the program under test.
#[track_caller]
pub fn fio_engine() -> PathBuf {
    let path = crate::millrace_path().with_file_name("millrace-fio.so");
    assert!(path.exists(), "{} is missing; run fio/build", path.display());
    path
}

/// One run of fio. It takes seconds to start in the guest, so give it many jobs: they run one
/// after another. Options are written as in a job file, with spaces between them, and the
/// later of two wins.
#[must_use]
pub struct Fio {
    target: String,
    arguments: String,
    jobs: usize,
    environment: String,
}

impl Fio {
    /// Direct I/O through io_uring on a file or device.
    #[track_caller]
    pub fn new(target: impl Display) -> Self {
        let target = target.to_string().replace(':', "\\:");
        assert!(!target.is_empty(), "fio would make a file of its own");
        let fio = Self { target, arguments: String::new(), jobs: 0, environment: String::new() };
        fio.options("ioengine=io_uring direct=1 thread=1 clocksource=clock_gettime")
    }

    /// The same, and each job reads back and checks what it writes.
    #[track_caller]
    pub fn verified(target: impl Display) -> Self {
        Self::new(target).options("rw=randwrite verify=crc32c verify_fatal=1 verify_state_save=0")
    }

    /// Options for the last job or, before the first, for all of them.
    pub fn options(mut self, options: impl AsRef<str>) -> Self {
        for option in options.as_ref().split_whitespace() {
            self.arguments += &format!(" '--{option}'");
        }
        self
    }

    /// Sets a variable, written `NAME=VALUE`.
    pub fn environment(self, environment: String) -> Self {
        Self { environment, ..self }
    }

    /// Adds a job, such as `bs=4k iodepth=32 size=8m`. With `filename=`, it has another target.
    pub fn job(mut self, options: impl AsRef<str>) -> Self {
        self.jobs += 1;
        // With a seed of its own, a job cannot pass on the data that an earlier one left.
        let start = format!("name=job{0} stonewall randseed={0}{1}", self.jobs, std::process::id());
        self = self.options(start);
        if !options.as_ref().contains("filename=") {
            self.arguments += &format!(" --filename='{}'", self.target);
        }
        self.options(options)
    }

    /// Runs the jobs, and fails on any error.
    #[track_caller]
    pub fn run(self) -> Vec<FioJob> {
        self.spawn().finish()
    }

    pub fn spawn(self) -> RunningFio {
        assert!(self.jobs > 0, "fio has no job");
        let report = NamedTempFile::with_prefix("fio-").expect("create fio's report");
        let output = format!("--output-format=json --output='{}'", report.path().display());
        RunningFio {
            process: Process::spawn(format!(
                "env {} fio {output} {}",
                self.environment, self.arguments
            )),
            report,
        }
    }

    /// The same as [`Self::background_load`] for a LUN, through our engine, with flushes. It does
    /// not wait.
    #[track_caller]
    pub fn background_load_on(urls: &[&str], size_mib: u32) -> RunningFio {
        let mut fio =
            Self::verified("lun").options(format!("ioengine=external:{}", fio_engine().display()));
        fio.arguments += &format!(" '--url={}'", urls.join(" "));
        let job =
            format!("bsrange=4k-256k iodepth=16 size={size_mib}m verify_backlog=256 fsync=64");
        fio.job(job).options("time_based runtime=10m").spawn()
    }

    /// Starts a verified mixed load that runs until [`RunningFio::stop`], on the first
    /// `size_mib` of a block device, and waits until it flows.
    #[track_caller]
    pub fn background_load(disk: &str, size_mib: u32) -> RunningFio {
        let job = format!("bsrange=4k-64k iodepth=16 size={size_mib}m verify_backlog=64");
        let mut load = Self::verified(disk).job(job).options("time_based runtime=1h").spawn();
        load.wait_for_io(disk);
        load
    }
}

/// fio in the background.
pub struct RunningFio {
    process: Process,
    report: NamedTempFile,
}

impl RunningFio {
    /// Waits until a block device completes 100 more writes.
    #[track_caller]
    pub fn wait_for_io(&mut self, disk: &str) {
        let name = Path::new(disk).file_name().expect("a device").display();
        let writes = || -> u64 {
            let counts = read(format!("/sys/class/block/{name}/stat"));
            counts.split_whitespace().nth(4).and_then(|n| n.parse().ok()).expect("a write count")
        };
        let goal = writes() + 100;
        wait_until("I/O to flow", || {
            assert!(self.process.is_running(), "fio ended early:\n{}", read(self.report.path()));
            writes() >= goal
        });
    }

    /// Waits for the jobs to end, and fails on any error.
    #[track_caller]
    pub fn finish(mut self) -> Vec<FioJob> {
        let status = self.process.join();
        assert!(status.success(), "fio ended with {status}");
        self.jobs()
    }

    /// Ends jobs that are still running, and fails if they met any error.
    #[track_caller]
    pub fn stop(mut self) -> Vec<FioJob> {
        self.process.signal(Signal::INT);
        self.process.wait();
        self.jobs()
    }

    #[track_caller]
    fn jobs(&self) -> Vec<FioJob> {
        let text = read(self.report.path());
        // Notes may precede the JSON.
        let json = text.find('{').and_then(|start| serde_json::from_str(&text[start..]).ok());
        let report: Value = json.unwrap_or_else(|| panic!("fio's report is not JSON:\n{text}"));
        let jobs = report["jobs"].as_array().expect("fio's jobs");
        jobs.iter().map(FioJob::checked).collect()
    }
}

/// What one job did, reads and writes together.
#[derive(Debug)]
pub struct FioJob {
    pub iops: f64,
    pub bytes_per_sec: f64,
    /// fio's whole record of the job.
    pub json: Value,
}

impl FioJob {
    /// A percentile of completion latency, such as `99.9`, in the slower direction.
    pub fn latency_us(&self, percentile: f64) -> f64 {
        let key = format!("{percentile:.6}");
        let of = |kind| self.json[kind]["clat_ns"]["percentile"][&key].as_f64();
        ["read", "write", "trim"].into_iter().filter_map(of).fold(0.0, f64::max) / 1000.0
    }

    fn checked(json: &Value) -> Self {
        let sum = |field: &str| -> f64 {
            ["read", "write", "trim"].iter().filter_map(|kind| json[kind][field].as_f64()).sum()
        };
        assert_eq!(json["error"], 0, "fio's {} failed: {}", json["jobname"], json["job options"]);
        assert!(sum("total_ios") > 0.0, "fio's {} did no I/O", json["jobname"]);
        Self { iops: sum("iops"), bytes_per_sec: sum("bw_bytes"), json: json.clone() }
    }
}
