//! Counts the cache lines that one poller writes and another uses, while both serve one disk.
//!
//! valgrind's lackey traces every access. It must be newer than 3.19, which hangs on io_uring.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use millrace_initiator::load::Workload;
use millrace_lab::crowd::Crowd;
use millrace_lab::{Daemon, Process, sh};

const CONFIG: &str = "
    bdev = [
        { name = 'null', kind = 'null', size = '16MiB' },
        { name = 'file', kind = 'file', path = '$DIR/disk.img', size = '16MiB' },
    ]
    srp = [{ name = 'store', listen = ['shm:$DIR/store.sock'], luns = { 0 = 'null', 1 = 'file' } }]
    [daemon]
    cores = [0, 1]";
const LINE_LEN: u64 = 64;

/// For each thread, how often it wrote each cache line that it used.
type Trace = HashMap<u32, HashMap<u64, u64>>;

fn main() {
    println!(
        "\n| Two pollers, 70% reads | I/Os | Lines written | Of those, used by both | Writes to those |"
    );
    println!("|---|---|---|---|---|");
    for (lun, name) in ["Memory", "A file"].into_iter().enumerate() {
        let (ios, trace) = trace(lun);
        let mut threads: Vec<_> = trace.into_values().collect();
        threads.sort_by_key(HashMap::len);
        let [.., one, other] = &threads[..] else { panic!("the pollers did not run") };
        assert!(one.len() * 2 > other.len(), "one poller did all the work");
        let written = [(one, other), (other, one)].into_iter().flat_map(|(own, others)| {
            let written = own.iter().filter(|(_, writes)| **writes > 0);
            written.map(|(line, writes)| (*line, *writes, others.contains_key(line)))
        });
        let (mut all, mut shared) = (HashMap::new(), HashMap::new());
        for (line, writes, is_shared) in written {
            *all.entry(line).or_insert(0) += writes;
            if is_shared {
                *shared.entry(line).or_insert(0) += writes;
            }
        }
        eprintln!("writes to shared lines: {shared:x?}");
        let writes: u64 = shared.values().sum();
        println!("| {name} | {ios} | {} | {} | {writes} |", all.len(), shared.len());
    }
}

fn trace(lun: usize) -> (u64, Trace) {
    let mut daemon = Daemon::start(CONFIG);
    daemon.stop();
    let (pipe, socket) = (daemon.dir().join("trace"), daemon.dir().join("store.sock"));
    sh(format!("mkfifo {pipe:?}"));
    let mut target = Process::spawn(format!(
        "valgrind --tool=lackey --trace-mem=yes --trace-sched=yes --fair-sched=yes \
         --log-file={pipe:?} millrace serve --config {:?}",
        daemon.config_path()
    ));
    let counting = AtomicBool::new(false);
    thread::scope(|scope| {
        let reader = scope.spawn(|| tally(File::open(&pipe).expect("the trace"), &counting));
        target.wait_for_line("millrace is ready");
        let mut crowd = Crowd::new(&format!("shm:{}?lun={lun}", socket.display()));
        crowd.add(2);
        let pattern = "randrw".parse().expect("a pattern");
        let workload =
            Workload { pattern, read_percent: 70, block_len: 512, ..Workload::default() };
        let loads = crowd.load(|_| workload.clone());
        loads.wait_for_io(300);
        counting.store(true, Relaxed);
        let shares = loads.shares(Duration::from_secs(5));
        counting.store(false, Relaxed);
        assert!(shares.iter().all(|ios| *ios > 0), "a poller was idle");
        loads.finish();
        crowd.leave();
        target.kill();
        (shares.iter().sum(), reader.join().expect("the trace"))
    })
}

fn tally(pipe: File, counting: &AtomicBool) -> Trace {
    let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
    let (mut trace, mut thread) = (Trace::new(), 0);
    while pipe.read_line(&mut line).expect("a line") > 0 {
        if let Some((_, rest)) =
            line.split_once("SCHED[").filter(|_| line.contains("acquired lock"))
        {
            thread = rest.split(']').next().and_then(|it| it.parse().ok()).expect("a thread");
        } else if counting.load(Relaxed)
            && let Some((kind, rest)) = line.strip_prefix(' ').and_then(|it| it.split_once(' '))
            && let Some(Ok(address)) = rest.split(',').next().map(|it| u64::from_str_radix(it, 16))
        {
            let writes = trace.entry(thread).or_default().entry(address / LINE_LEN).or_default();
            *writes += u64::from(kind != "L");
        }
        line.clear();
    }
    trace
}
