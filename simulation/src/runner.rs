//! Gives each seed a process of its own, so that it starts from nothing and may end in any way.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::process::ExitCode;

use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::{Options, chance, kernel, report, scenario};

/// For a loop that never calls the simulated kernel.
const CPU_LIMIT_SECONDS: u64 = 20;
/// For a wait that bypasses it.
const REAL_LIMIT_SECONDS: u32 = 240;
const HEAP_LEN: usize = 64 << 20;

pub fn run(options: &Options) -> io::Result<ExitCode> {
    // In memory, so that NFS has nothing to sync.
    let folder = tempfile::tempdir_in("/dev/shm")?;
    prepare_heap();
    let (mut totals, mut ran, mut failed) = (BTreeMap::<String, u64>::new(), 0, 0);
    for seed in (options.first..).take(options.seeds as usize) {
        ran += 1;
        let Some(summary) = run_apart(seed, options.trace, folder.path())? else {
            println!("seed {seed} failed; replay it with: simulation/run --first {seed} --trace");
            failed += 1;
            if failed == options.failures {
                break;
            }
            continue;
        };
        let mut lines = summary.lines();
        if let Some(digest) = lines.next().filter(|_| options.digests) {
            println!("seed {seed}: {digest}");
        }
        for (count, name) in lines.filter_map(|line| line.split_once(' ')) {
            *totals.entry(name.into()).or_default() += count.parse::<u64>().expect("a count");
        }
    }
    for (name, count) in totals {
        println!("{count:>12}  {name}");
    }
    println!("{failed} of {ran} seeds failed");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Page faults would be most of a seed's cost, so all threads share one heap of huge pages.
fn prepare_heap() {
    // SAFETY: these only tune the allocator, and the advice covers a live block.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        let block = std::hint::black_box(libc::memalign(2 << 20, HEAP_LEN));
        libc::madvise(block, HEAP_LEN, libc::MADV_HUGEPAGE);
        libc::free(block);
    }
}

/// The seed's summary, if it passed.
fn run_apart(seed: u64, trace: bool, folder: &Path) -> io::Result<Option<String>> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: this process has one thread.
    let child = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        0 => {
            report::begin(seed, trace);
            confine();
            chance::begin(seed);
            kernel::begin();
            scenario::play(folder);
            report::pass(writer)
        }
        child => Pid::from_raw(child),
    };
    drop(writer);
    let mut summary = String::new();
    reader.read_to_string(&mut summary)?;
    let (_, status) = process::waitpid(child, WaitOptions::empty())?.expect("it has ended");
    if let Some(signal) = status.terminating_signal() {
        println!("seed {seed}: ended by signal {signal}");
    }
    Ok((status.exit_status() == Some(0)).then_some(summary))
}

/// One thread runs at a time, and hands over fastest on one core.
fn confine() {
    let mut cores = CpuSet::new();
    cores.set(sched_getcpu());
    sched_setaffinity(None, &cores).expect("a core that it is running on");
    let limit = Some(CPU_LIMIT_SECONDS);
    process::setrlimit(Resource::Cpu, Rlimit { current: limit, maximum: limit }).expect("a limit");
    // SAFETY: the parameter outlives the call, and neither call touches other memory.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 });
        libc::alarm(REAL_LIMIT_SECONDS);
    }
}
