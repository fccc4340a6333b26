//! A real target, for those who have NICs: our initiator beside the kernel's.
//!
//! `BENCH_URL` is the LUN, and `BENCH_DEVICE` the same LUN as ib_srp has attached it, if it has.
//! Nothing is written.

use std::env;

use millrace_lab::Fio;
use millrace_lab::bench::{Comparison, as_options, fio_iops, report};

const WORKLOADS: [(&str, &str); 5] = [
    ("4 KiB read, depth 1", "rw=randread bs=4k iodepth=1"),
    ("4 KiB read, depth 32", "rw=randread bs=4k iodepth=32"),
    ("4 KiB read, depth 128", "rw=randread bs=4k iodepth=128"),
    ("256 KiB read, depth 8", "rw=randread bs=256k iodepth=8"),
    ("1 MiB read, depth 8", "rw=randread bs=1m iodepth=8"),
];

fn main() {
    let Ok(url) = env::var("BENCH_URL") else {
        return println!("To measure a real target, set BENCH_URL to a LUN's URL.");
    };
    let ours = |(_, job)| report(&url, &as_options(job))["iops"].as_f64().expect("a figure");
    let mut table = Comparison::new("IOPS", WORKLOADS.map(|(name, _)| name));
    if let Ok(device) = env::var("BENCH_DEVICE") {
        let fio = move || Fio::new(&device).options("readonly allow_file_create=0");
        table = table.contender("ib_srp", move || fio_iops(fio(), WORKLOADS.map(|(_, job)| job)));
    }
    table.contender("Millrace", || WORKLOADS.map(ours).into()).run();
}
