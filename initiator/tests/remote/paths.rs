//! Paths that fail: timeouts, restarts, failover and fencing.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::zip;
use millrace_bdev::{IoError, Request};
use millrace_lab::rig::{Rig, eventually};
use millrace_reactor::{block_on, sleep, spawn, timeout};
use millrace_scsi::UnitSettings;

use crate::{Site, read, write};

async fn bytes_written_on(rig: &Rig, port: u16) -> u64 {
    let sessions = rig.target.sessions().await.into_iter();
    sessions.filter(|it| it.applicant.port == port).map(|it| it.counters.bytes_out).sum()
}

#[test]
fn a_command_that_times_out_is_aborted_and_sent_again() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a?command_timeout=2"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        rig.hold_writes(true);
        let release = async {
            eventually("an abort", async || rig.target.counters().await.task_management > 0).await;
            rig.hold_writes(false);
        };
        assert_eq!(zip(write(&channel, 0, 3), release).await.0, Ok(()));
        assert_eq!(read(&channel, 0).await, Ok(3));
        assert_eq!(rig.disk.writes.load(SeqCst), 2);
        assert_eq!(disk.paths()[0].logins, 1);
    });
}

#[test]
fn io_waits_for_a_target_that_restarts_and_fails_when_none_comes() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a?no_path_timeout=3"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        rig.hold_writes(true);
        let restart = async {
            rig.until_held(1).await;
            drop(rig);
            site.rig(&["a"])
        };
        let (written, rig) = zip(write(&channel, 0, 3), restart).await;
        assert_eq!((written, read(&channel, 0).await), (Ok(()), Ok(3)));
        drop(rig);
        assert_eq!(read(&channel, 0).await, Err(IoError::Offline));
        let _rig = site.rig(&["a"]);
        eventually("the disk's return", async || read(&channel, 0).await.is_ok()).await;
    });
}

#[test]
fn a_loss_of_power_fails_the_next_flush_only_if_writes_were_unflushed() {
    let site = Site::new();
    let power_cycle = |rig: Rig| {
        drop(rig);
        site.rig_with(&["a"], UnitSettings { lost_power: true, ..Default::default() })
    };
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        let flush = || channel.clone().submit(Request::Flush);
        write(&channel, 0, 1).await.unwrap();
        let rig = power_cycle(rig);
        assert_eq!((flush().await, flush().await), (Err(IoError::Failed), Ok(())));
        let rig = power_cycle(rig);
        assert_eq!(flush().await, Ok(()));
        disk.close();

        let _rig = power_cycle(rig);
        let heir = site.connect(&["a"]).unwrap();
        heir.inherit_cached_writes();
        let flushed = heir.open_ready().await.unwrap().submit(Request::Flush).await;
        assert_eq!(flushed, Err(IoError::Failed));
    });
}

#[test]
fn a_loss_of_power_is_seen_though_its_unit_attention_is_not() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        let flush = || channel.clone().submit(Request::Flush);
        write(&channel, 0, 1).await.unwrap();
        drop(rig);
        let _rig = site.rig_with(&["a"], UnitSettings { power_cuts: 1, ..Default::default() });
        assert_eq!((flush().await, flush().await), (Err(IoError::Failed), Ok(())));
    });
}

#[test]
fn a_lost_write_is_fenced_before_failover_and_the_first_path_is_returned_to() {
    let site = Site::new();
    let rig = site.rig(&["a", "b"]);
    let disk = site.connect(&["a", "b"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        eventually("both lanes", async || rig.target.sessions().await.len() == 4).await;
        let on_first_path = async || {
            let before = bytes_written_on(&rig, 1).await;
            write(&channel, 1, 1).await.unwrap();
            bytes_written_on(&rig, 1).await > before
        };
        eventually("the first path in use", on_first_path).await;
        let on_second = bytes_written_on(&rig, 2).await;

        rig.hold_writes(true);
        let cut = async {
            rig.until_held(1).await;
            rig.rules.cut_port.store(1, SeqCst);
            let target = rig.target.clone();
            spawn(async move { target.readmit().await });
            eventually("a reset", async || rig.target.counters().await.task_management == 1).await;
            // Were it sent again now, a second write would be held.
            sleep(Duration::from_millis(200)).await;
            rig.until_held(1).await;
            rig.hold_writes(false);
        };
        assert_eq!(zip(write(&channel, 0, 9), cut).await.0, Ok(()));
        assert_eq!(bytes_written_on(&rig, 2).await, on_second + 512);
        assert_eq!(read(&channel, 0).await, Ok(9));

        rig.rules.cut_port.store(0, SeqCst);
        eventually("failback", on_first_path).await;
    });
}

#[test]
fn a_path_that_is_away_at_the_start_is_fenced_and_joins_later() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["later", "a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        assert_eq!(timeout(Duration::from_secs(30), write(&channel, 0, 1)).await, Some(Ok(())));
        assert_eq!(rig.target.counters().await.task_management, 1);
        std::os::unix::fs::symlink("a", site.0.path().join("later")).unwrap();
        eventually("both paths", async || disk.paths().iter().all(|path| path.is_up)).await;
    });
}
