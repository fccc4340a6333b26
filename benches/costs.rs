//! What one I/O costs each end, in counts that do not depend on the machine. Over shared memory.
//!
//! Instructions are callgrind's, and need a valgrind newer than 3.19, which hangs on io_uring.

use millrace_lab::bench::report;
use millrace_lab::{Daemon, Process, Signal, read, sh};

const CONFIG: &str = "
    [daemon]
    cores = [0]
    [[bdev]]
    name = 'null'
    kind = 'null'
    size = '256MiB'
    [[bdev]]
    name = 'file'
    kind = 'file'
    path = '$DIR/disk.img'
    size = '16MiB'
    [[srp]]
    name = 'store'
    listen = ['shm:$DIR/store.sock']
    luns = { 0 = 'null', 1 = 'file' }";
/// A name, a LUN and options. The blocks are small, since over shared memory the CPU copies them.
const WORKLOADS: [(&str, u16, &str); 4] = [
    ("Read from memory", 0, "--rw randread --bs 512"),
    ("Write to memory", 0, "--rw randwrite --bs 512 --overwrite"),
    ("Read from a file", 1, "--rw randread --bs 512"),
    ("Write to a file", 1, "--rw randwrite --bs 512 --overwrite"),
];
const COUNTERS: [&str; 4] = ["doorbells", "work_requests", "completions", "copies"];

fn main() {
    println!(
        "\n| Each I/O, depth 32 | Doorbells | Work requests | Completions | Copies | System calls | Instructions | The initiator's |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (name, lun, options) in WORKLOADS {
        let mut daemon = Daemon::start(CONFIG);
        let url =
            format!("shm:{}/store.sock?lun={lun}&initiator_id={:032x}", daemon.dir().display(), 1);
        let load = || report(&url, options);
        load();
        let counters = daemon.counters();
        print!("| {name} |");
        for counter in COUNTERS {
            print!(" {:.2} |", counters.get(counter) as f64 / counters.get("commands") as f64);
        }
        let calls = system_calls(&mut daemon, load);
        let initiator = initiator_instructions(&daemon, &url, options);
        let target = target_instructions(daemon, load);
        println!(" {calls:.2} | {target:.0} | {initiator:.0} |");
    }
}

fn system_calls<T>(daemon: &mut Daemon, load: impl Fn() -> T) -> f64 {
    let (out, before) = (daemon.dir().join("strace"), daemon.counters().get("commands"));
    let mut strace =
        Process::spawn(format!("strace -f -c -U calls -o {out:?} -p {}", daemon.pid()));
    strace.wait_for_line("attached");
    load();
    strace.signal(Signal::INT);
    strace.wait();
    let calls: f64 = sh(format!("awk '/total/ {{ print $1 }}' {out:?}")).parse().expect("a count");
    calls / (daemon.counters().get("commands") - before) as f64
}

fn callgrind(daemon: &Daemon) -> String {
    format!("valgrind -q --tool=callgrind --callgrind-out-file={:?}", daemon.dir().join("profile"))
}

fn instructions(daemon: &Daemon) -> f64 {
    let profile = read(daemon.dir().join("profile"));
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    total.and_then(|total| total.parse().ok()).expect("a total")
}

/// From two runs of different lengths, each its instructions and I/Os, so that starting is left out.
fn slope([(short, few), (long, many)]: [(f64, f64); 2]) -> f64 {
    (long - short) / (many - few)
}

fn initiator_instructions(daemon: &Daemon, url: &str, options: &str) -> f64 {
    slope([1, 3].map(|seconds| {
        let bench = format!("millrace bench '{url}' {options} --runtime {seconds} --json");
        let json = sh(format!("timeout -k 5 60 {} {bench}", callgrind(daemon)));
        let report: serde_json::Value = serde_json::from_str(&json).expect("a report");
        (instructions(daemon), report["ios"].as_f64().expect("a count"))
    }))
}

fn target_instructions<T>(mut daemon: Daemon, load: impl Fn() -> T) -> f64 {
    daemon.stop();
    slope([1, 3].map(|rounds| {
        let serve = format!("millrace serve --config {:?}", daemon.config_path());
        let mut target = Process::spawn(format!("{} {serve}", callgrind(&daemon)));
        target.wait_for_line("millrace is ready");
        (0..rounds).for_each(|_| drop(load()));
        let log = target.stop();
        let commands = log.split([' ', ';']).find_map(|pair| pair.strip_prefix("commands="));
        (instructions(&daemon), commands.and_then(|count| count.parse().ok()).expect("a count"))
    }))
}
