//! Moves the body of a test or benchmark into the guest, by running the same executable there.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use crate::{millrace_path, read};

/// The IPv4 address of the guest's RDMA device.
pub const ADDRESS: &str = "192.0.2.1";
/// The IPv6 address of the guest's RDMA device.
pub const ADDRESS_V6: &str = "2001:db8::1";

/// Left by the guest's copy, so that a body that never ran cannot pass.
const FINISHED: &str = "finished";
/// Left by a guest that is about to lose its power, and wants to be booted again.
pub(crate) const POWER_CUT: &str = "power-cut";
/// A line written here ends the guest.
const FAILURE_PIPE: &str = "/run/failure";
/// For a guest that the emulator has killed.
const SPARE_BOOTS: usize = 2;

/// Runs the rest of the calling `#[test]` in a fresh guest with the default settings.
pub fn in_guest(body: impl FnOnce()) {
    Lab::new().test(body);
}

/// A guest's settings.
#[derive(Default)]
#[must_use]
pub struct Lab {
    settings: Vec<(&'static str, String)>,
}

impl Lab {
    /// Two CPUs, 4 GiB, Soft-RoCE as `rxe0`, and ten minutes to live.
    pub fn new() -> Self {
        Self::default()
    }

    /// Software iWARP as `siw0`, in place of Soft-RoCE.
    pub fn iwarp(self) -> Self {
        self.set("LAB_RDMA", "siw")
    }

    pub fn cpus(self, count: u32) -> Self {
        self.set("LAB_CPUS", count)
    }

    pub fn memory_mib(self, size: u32) -> Self {
        self.set("LAB_MEM", format!("{size}M"))
    }

    pub fn timeout_s(self, seconds: u32) -> Self {
        self.set("LAB_TIMEOUT", seconds)
    }

    /// More arguments for QEMU, split at spaces.
    pub fn qemu_args(self, arguments: &str) -> Self {
        self.set("LAB_QEMU_ARGS", arguments)
    }

    fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.push((name, value.to_string()));
        self
    }

    /// Runs `body` in the guest. Call it once, from a `#[test]`'s own thread; whatever comes
    /// before the call runs on both sides.
    pub fn test(self, body: impl FnOnce()) {
        let (name, arguments) = test_arguments();
        self.enter(&name, arguments, body);
    }

    /// Runs `body` in the guest, from the `main` of a benchmark, which may boot several guests
    /// with different names.
    pub fn benchmark(self, name: &str, body: impl FnOnce()) {
        self.enter(name, env::args().skip(1).collect(), body);
    }

    pub(crate) fn enter(self, name: &str, arguments: Vec<String>, body: impl FnOnce()) {
        if let Ok(wanted) = env::var("LAB_BODY") {
            if wanted == name {
                if let Err(panic) = catch_unwind(AssertUnwindSafe(body)) {
                    // Threads that are stuck in the kernel would keep this process from ending.
                    fs::write(FAILURE_PIPE, "\n").expect("report the failure");
                    resume_unwind(panic);
                }
                fs::write(out_dir().join(FINISHED), "").expect("write to LAB_OUT");
            }
            return;
        }
        let millrace = millrace_path();
        let binaries = millrace.parent().expect("a file has a folder");
        let out = binaries.with_file_name("lab").join(name.replace("::", "."));
        let path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap_or_default());
        let mut boot = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("vm"));
        boot.arg("env")
            .arg(format!("LAB_BODY={name}"))
            .arg(format!("MILLRACE_BIN={}", millrace.display()))
            .args(env::vars().filter(is_passed_on).map(|(name, value)| format!("{name}={value}")))
            .arg(env::current_exe().expect("own path"))
            .args(arguments)
            .env("PATH", path)
            .env("LAB_OUT", &out)
            .envs(counter_khz().map(|khz| ("LAB_TSC_KHZ", khz.to_string())))
            .envs(self.settings);
        let mut spare_boots = 0..SPARE_BOOTS;
        let status = loop {
            let _ = fs::remove_dir_all(&out);
            let status = boot.status().expect("start the lab");
            if has_hit_stale_code(&out) && spare_boots.next().is_some() {
                eprintln!("lab: QEMU ran code that the kernel had replaced; booting again");
            } else if !out.join(POWER_CUT).exists() {
                break status;
            }
        };
        assert!(status.success(), "failed in the guest ({status}); logs: {}", out.display());
        assert!(out.join(FINISHED).exists(), "the guest never ran {name}");
    }
}

/// Linux patches its own code by way of a breakpoint, which QEMU 7.2 sometimes runs on the other
/// CPU after it is gone. Nothing else here makes a kernel die of one.
fn has_hit_stale_code(out: &Path) -> bool {
    let console = fs::read(out.join("console.log")).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    console.lines().find(|line| line.contains("Oops: ")).is_some_and(|line| line.contains("int3"))
}

/// The rate of the time-stamp counter, which an emulated guest shares, and on a busy host misjudges.
#[cfg(target_arch = "x86_64")]
fn counter_khz() -> Option<u128> {
    use std::time::{Duration, Instant};
    let undisturbed = |_| {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has the instruction.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed() < Duration::from_micros(20)).then_some((before, count))
    };
    let (start, first) = (0..100).find_map(undisturbed)?;
    thread::sleep(Duration::from_millis(50));
    let (end, last) = (0..100).find_map(undisturbed)?;
    Some(u128::from(last.checked_sub(first)?) * 1000 / (end - start).as_micros())
}

#[cfg(not(target_arch = "x86_64"))]
fn counter_khz() -> Option<u128> {
    None
}

/// The calling test's name, and the arguments that run it alone.
pub(crate) fn test_arguments() -> (String, Vec<String>) {
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let arguments =
        ["--exact", &name, "--nocapture", "--include-ignored", "--quiet"].map(String::from);
    (name, arguments.to_vec())
}

fn is_passed_on((name, _): &(String, String)) -> bool {
    name.starts_with("MILLRACE_") || name.starts_with("BENCH_")
}

/// In the guest, the one folder whose files outlive it.
pub fn out_dir() -> PathBuf {
    env::var_os("LAB_OUT").expect("this runs only in the guest").into()
}

/// Stops a helper that reconfigures the kernel from running on the developer's own machine.
pub(crate) fn require_guest() {
    assert!(is_guest(), "this helper runs only in the guest: wrap the test in `in_guest`");
}

pub(crate) fn is_guest() -> bool {
    env::var_os("LAB_GUEST").is_some()
}

/// The name of the guest's first RDMA device.
pub fn rdma_device() -> &'static str {
    if Path::new("/sys/class/infiniband/siw0").exists() { "siw0" } else { "rxe0" }
}

/// The first device's GUID as 16 hex digits: the low half of a stock initiator's ID on RoCE.
pub fn node_guid() -> String {
    read(format!("/sys/class/infiniband/{}/node_guid", rdma_device())).replace(':', "")
}
