//! The load generator, on local disks.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;
use millrace_bdev::{Bdev, NullBdev, RamBdev, Request, Stability};
use millrace_initiator::load::{self, Fault, LoadError, Report, Workload};
use millrace_reactor::{PollerSettings, Pollers, block_on, buffer};

const SIZE: u64 = 16 << 20;

fn run(disk: &Arc<impl Bdev + 'static>, rw: &str, workload: Workload) -> Result<Report, LoadError> {
    let pollers = Pollers::start(&PollerSettings::on([0, 0])).unwrap();
    let workload =
        Workload { pattern: rw.parse().unwrap(), runtime: Duration::from_millis(50), ..workload };
    future::block_on(load::run(disk.clone(), &pollers, &workload, &Arc::default()))
}

fn verified() -> Workload {
    Workload { verify: true, ..Workload::default() }
}

#[test]
fn every_pattern_verifies_on_a_good_disk() {
    let disk = Arc::new(RamBdev::new(SIZE, 512).unwrap());
    for (rw, block_len, jobs) in [("randrw", 512, 3), ("write", 12 << 10, 2), ("RW", 5 << 20, 1)] {
        let workload =
            Workload { block_len, jobs, read_percent: 1, writes_per_flush: 5, ..verified() };
        let report = run(&disk, rw, workload).unwrap();
        assert_eq!((report.errors, report.all.ios), (0, report.read.ios + report.write.ios));
        assert!(report.write.ios > 0 && report.verified_bytes >= block_len, "{report:?}");
    }
}

#[test]
fn lost_writes_and_later_damage_are_found() {
    let report =
        run(&Arc::new(NullBdev::new(SIZE, 512).unwrap()), "randwrite", verified()).unwrap();
    assert!(report.errors > 0 && report.verified_bytes == 0);

    let disk = Arc::new(RamBdev::new(SIZE, 512).unwrap());
    let one_block = Workload { offset: 8192, size: Some(4096), ..verified() };
    assert_eq!(run(&disk, "write", one_block.clone()).unwrap().errors, 0);
    assert!(run(&disk, "read", one_block.clone()).unwrap().verified_bytes > 0);
    block_on(async {
        let (channel, buf) = (disk.clone().open(), buffer(512).await.unwrap());
        buf.copy_from(&channel.view(8704, 512).unwrap());
        buf.write(300, b"damage");
        let write = Request::Write { offset: 8704, buf, stability: Stability::Cached };
        channel.submit(write).await.unwrap();
    });
    let fault = run(&disk, "read", one_block).unwrap().first_fault;
    assert_eq!(fault, Some(Fault::Mismatch { offset: 8704 }));
}

#[test]
fn a_workload_that_does_not_fit_is_refused() {
    let disk = Arc::new(NullBdev::new(SIZE, 4096).unwrap());
    let refusal = |workload| run(&disk, "read", workload).unwrap_err().to_string();
    assert!(refusal(Workload { block_len: 512, ..verified() }).contains("4096-byte blocks"));
    assert!(refusal(Workload { block_len: 0, ..verified() }).contains("bs must be"));
    assert!(refusal(Workload { size: Some(SIZE + 1), ..verified() }).contains("past the end"));
    assert!(refusal(Workload { offset: SIZE, ..verified() }).contains("less than one bs"));
    assert!(
        refusal(Workload { depth: usize::MAX, ..Workload::default() }).contains("lower iodepth")
    );
}
