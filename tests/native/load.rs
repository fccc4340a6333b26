//! `bench`, `demo` and the fio engine, over shared memory.

use std::cell::Cell;
use std::rc::Rc;

use millrace_bdev::{Bdev, Request};
use millrace_lab::*;
use millrace_reactor::{block_on, oneshot, spawn};
use serde_json::Value;

fn target() -> (Daemon, String) {
    let daemon = Daemon::start(
        r#"
        [[bdev]]
        name = "file"
        kind = "file"
        path = "$DIR/disk.img"
        size = "32MiB"

        [[bdev]]
        name = "null"
        kind = "null"
        size = "32MiB"

        [[srp]]
        name = "store"
        listen = ["shm:$DIR/srp.sock"]
        luns = { 0 = "file", 1 = "null" }
        "#,
    );
    let url = format!("shm:{}/srp.sock?lun=", daemon.dir().display());
    (daemon, url)
}

#[test]
fn bench_measures_verifies_and_refuses() {
    let (mut daemon, url) = target();
    let bench =
        |lun, options: &str| format!("millrace bench '{url}{lun}' --runtime 200ms {options}");
    let mixed = "--rw randrw --rwmixread 70 --bs 12k --numjobs 2 --verify --overwrite --json";
    let report: Value = serde_json::from_str(&sh(bench(0, mixed))).unwrap();
    for field in [
        "/iops",
        "/bytes_per_sec",
        "/max_it_iu_size",
        "/verified_bytes",
        "/write/ios",
        "/latency_ns/mean",
    ] {
        assert!(report.pointer(field).unwrap().as_f64().unwrap() > 0.0, "{field} in {report}");
    }
    let latency = ["p50", "p99", "p999"].map(|it| report["latency_ns"][it].as_u64().unwrap());
    assert!(latency.is_sorted() && report["errors"] == 0, "{report}");
    let large = sh(bench(0, "--rw write --bs 8MiB --iodepth 2 --verify --overwrite 2>&1"));
    assert!(large.ends_with("errors:   0") && !large.contains("is down"), "{large}");

    for (lun, options, cause) in [
        (0, "--rw randwrite", "add --overwrite"),
        (0, "--bs 1000", "512-byte blocks"),
        (0, "--size 1G", "past the end"),
        (7, "", "LUN 7"),
        (1, "--rw write --verify --overwrite", "not what was written"),
    ] {
        let refusal = sh_fails(bench(lun, options));
        assert!(refusal.contains(cause), "{refusal}");
    }
    daemon.stop();
}

#[test]
fn the_demo_needs_no_root_and_little_locked_memory() {
    let demo = sh(r#"
        folder=$(mktemp -d) && trap 'rm -r "$folder"' EXIT
        chmod 755 "$folder" && cp "$(command -v millrace)" "$folder/"
        ulimit -l 8192
        ((EUID)) || nobody='setpriv --reuid 65534 --regid 65534 --clear-groups'
        timeout -k 5 120 ${nobody:-} env -i "$folder/millrace" demo"#);
    assert!(demo.contains("verified, 0 errors") && demo.matches("IOPS").count() == 4, "{demo}");
}

#[test]
fn the_fio_engine_runs_its_examples_and_reports_failure() {
    let (mut daemon, url) = target();
    let engine = fio_engine();
    let fio = |lun, arguments: &str| {
        let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/fio/examples");
        format!(
            "cd {examples:?}; ENGINE={engine:?} URL='{url}{lun}' timeout -k 5 120 fio {arguments}"
        )
    };
    sh(fio(0, "verify.fio"));
    sh(fio(0, "<(sed s/runtime=5/runtime=200ms/ randread.fio)"));
    assert!(sh_fails(fio(1, "verify.fio")).contains("verify"));
    assert!(sh_fails(fio(7, "verify.fio")).contains("LUN 7"));

    let jobs = Fio::verified(format!("{url}0"))
        .options(format!("ioengine=external:{}", engine.display()))
        .job("bs=8m iodepth=2 sync=1")
        .job("bs=512 iodepth=64 size=1m offset_increment=1m numjobs=2 fsync=100")
        .job("rw=trim bs=1m verify=0");
    assert_eq!(jobs.run().len(), 4);
    assert_eq!(
        sh(format!("stat -c %b {:?}", daemon.dir().join("disk.img"))).parse::<u32>().unwrap() / 64,
        0
    );
    daemon.stop();
}

/// What a NIC would be asked to do. At depth 1 nothing is batched, so the counts are exact.
#[test]
fn each_io_costs_the_target_a_fixed_number_of_verbs() {
    let (mut daemon, url) = target();
    let mut cost = |lun, rw, requests, doorbells| {
        let before = daemon.counters();
        let options = format!("--rw {rw} --iodepth 1 --runtime 300ms --overwrite --json");
        let report = sh(format!("millrace bench '{url}{lun}' {options}"));
        let ios = serde_json::from_str::<Value>(&report).unwrap()["ios"].as_u64().unwrap();
        wait_until("the logout", || daemon.counters().get("queue_pairs") == 0);
        let after = daemon.counters();
        let grown = |name| after.get(name) - before.get(name);
        // The rest are the commands that follow a login.
        let others = grown("commands") - ios;
        assert!(ios > 0 && grown("copies") == 0);
        let per_io = |name, each: u64| {
            let count = grown(name);
            assert!(
                (each * ios..=each * ios + 2 * others).contains(&count),
                "{count} {name} in {ios}"
            );
        };
        per_io("work_requests", requests);
        per_io("doorbells", doorbells);
    };
    cost(0, "randread", 2, 1);
    cost(0, "randwrite", 2, 2);
    cost(1, "randread", 2, 1);
    // A disk in memory takes the data from where it lies, as it does immediate data.
    cost(1, "randwrite", 1, 1);
}

/// The target is kept copying, so that it is often stopped in the middle of a copy.
#[test]
fn a_target_that_wakes_after_it_was_given_up_cannot_reach_the_buffers() {
    const LEN: usize = 1 << 20;
    let (mut daemon, url) = target();
    let disk = load::connect(&[format!("{url}1&command_timeout=1&no_path_timeout=0")]);
    block_on(async {
        let (channel, reads) = (disk.clone().open(), Rc::new(Cell::new(0)));
        channel.clone().submit(Request::Flush).await.unwrap();
        let mut given_up = Vec::new();
        for _ in 0..32 {
            let buf = channel.buffers().unwrap().arena(LEN).await.unwrap();
            let (channel, reads, (sender, receiver)) =
                (channel.clone(), reads.clone(), oneshot::channel());
            spawn(async move {
                let read = || channel.clone().submit(Request::Read { offset: 0, buf: buf.clone() });
                while read().await.is_ok() {
                    reads.set(reads.get() + 1);
                }
                buf.fill(7);
                sender.send(buf);
            });
            given_up.push(receiver);
        }
        let goal = reads.get() + 200;
        rig::eventually("reads", async || reads.get() > goal).await;
        daemon.signal(Signal::STOP);
        let mut buffers = Vec::new();
        for receiver in given_up {
            buffers.push(receiver.await.unwrap());
        }
        daemon.signal(Signal::CONT);
        daemon.stop();
        assert!(buffers.iter().all(|buf| buf.to_vec() == vec![7; LEN]));
    });
    disk.close();
}
