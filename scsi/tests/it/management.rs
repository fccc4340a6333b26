//! Task management, ordering, and changes to a live unit.

use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::Stability;
use millrace_reactor::{PollerSettings, Pollers, block_on, oneshot};
use millrace_scsi::TaskAttribute::{HeadOfQueue, Ordered, Simple};
use millrace_scsi::*;

use crate::host::*;

fn manage(host: &Rc<Host>, function: TaskFunction) -> Job<TaskResponse> {
    let host = host.clone();
    Job::start(async move { host.session.manage(host.lun, function).await })
}

#[test]
fn task_management_waits_for_the_back_end_on_another_poller() {
    let pollers = Pollers::start(&PollerSettings::on([0])).unwrap();
    for (function, expected) in [
        (TaskFunction::AbortTask(7), Err(Failure::Silent)),
        (TaskFunction::AbortTaskSet, GOOD),
        (TaskFunction::ClearTaskSet, GOOD),
        (TaskFunction::LogicalUnitReset, GOOD),
    ] {
        block_on(async {
            let disk = Slow::new();
            let host = Rc::new(Host::new(1, map(&[&unit_on(disk.clone())])).await);
            disk.stall(true);
            let (nexus, poller) = (host.session.nexus().clone(), pollers.all()[0].clone());
            let write =
                move || async move { Host::on(nexus).start_write(0, 7, Simple).end().await };
            let write = Job::start(async move { poller.call(write).await.unwrap() });
            disk.await_writes(1).await;
            assert_eq!(
                manage(&host, TaskFunction::AbortTask(8)).end().await,
                TaskResponse::Complete
            );
            let mut managing = manage(&host, function);
            assert!(managing.is_waiting().await);
            disk.stall(false);
            assert_eq!(managing.end().await, TaskResponse::Complete);
            assert_eq!(write.end().await, expected);
            assert_eq!(
                host.session.manage(Lun::new(1), function).await,
                TaskResponse::IncorrectLun
            );
        });
    }
}

#[test]
fn a_reset_fences_a_stalled_host_without_waiting_for_it() {
    block_on(async {
        let luns = map(&[&unit_on(ram())]);
        let (host, stalled) = (Rc::new(Host::new(1, luns.clone()).await), Host::new(2, luns).await);
        let (arrive, delay) = oneshot::channel();
        let data = Data { out: vec![1; 512], delay: Some(delay), ..Data::default() };
        let mut write = stalled.start(1, Simple, &cdb::write(0, 1, Stability::Cached), data);
        assert!(write.is_waiting().await);
        manage(&host, TaskFunction::LogicalUnitReset).end().await;
        arrive.send(());
        assert_eq!(write.end().await, ABORTED);
        assert_eq!(stalled.attentions().await, [Code::LUN_RESET]);
        assert_eq!(stalled.read(0, 1).await, Ok(vec![0; 512]));
    });
}

#[test]
fn ordered_commands_wait_and_head_of_queue_does_not() {
    block_on(async {
        let disk = Slow::new();
        let host = Host::new(1, map(&[&unit_on(disk.clone())])).await;
        let read = |attribute| {
            host.start(9, attribute, &cdb::read(0, 1), Data { room: 512, ..Data::default() })
        };
        disk.stall(true);
        let first = host.start_write(0, 1, Simple);
        let (mut ordered, mut later) = (read(Ordered), read(Simple));
        assert!(ordered.is_waiting().await && later.is_waiting().await);
        assert_eq!(read(HeadOfQueue).end().await, Ok(vec![0; 512]));
        disk.stall(false);
        assert_eq!(first.end().await, GOOD);
        assert_eq!([ordered.end().await, later.end().await], [Ok(vec![1; 512]), Ok(vec![1; 512])]);
        assert_eq!(code(read(TaskAttribute::Aca).end().await), Code::INVALID_MESSAGE);
    });
}

#[test]
fn a_pause_holds_commands_and_closing_ends_them() {
    block_on(async {
        let unit = unit_on(ram());
        let (host, closing) =
            (Host::new(1, map(&[&unit])).await, Host::new(2, map(&[&unit])).await);
        let paused = unit.pause().await;
        let (dropped, mut held) =
            (closing.start_write(1, 2, Simple), host.start_write(0, 1, Simple));
        assert!(held.is_waiting().await);
        closing.session.abort_all();
        assert_eq!(dropped.end().await, Err(Failure::Silent));
        drop(paused);
        assert_eq!(held.end().await, GOOD);
        assert_eq!(host.read(0, 2).await, Ok([[1; 512], [0; 512]].concat()));
    });
}

#[test]
fn hosts_hear_of_growth_and_of_new_maps_and_a_removed_unit_is_let_go() {
    block_on(async {
        let (grown, removed) = (ram(), Slow::new());
        let (kept, gone) = (unit_on(grown.clone()), unit_on(removed.clone()));
        let mut host = Host::new(1, map(&[&kept, &gone])).await;
        grown.grow(BLOCKS * 1024).unwrap();
        kept.refresh();
        assert_eq!(host.attentions().await, [Code::CAPACITY_CHANGED]);
        assert_eq!(host.write(BLOCKS, &[1; 512]).await, GOOD);

        host.lun = Lun::new(1);
        removed.stall(true);
        let write = host.start_write(0, 1, Simple);
        removed.await_writes(1).await;
        let nexus = host.session.nexus().clone();
        let luns = LunMap::from_iter([(0, kept, Access::ReadOnly)]);
        let mut remap = Job::start(async move { nexus.remap(luns).await });
        assert!(remap.is_waiting().await);
        removed.stall(false);
        remap.end().await;
        assert_eq!(write.end().await, GOOD);
        assert_eq!(Arc::strong_count(&gone), 1);
        assert_eq!(code(host.read(0, 1).await), Code::LUN_NOT_SUPPORTED);
        host.lun = Lun::new(0);
        let expected = [Code::REPORTED_LUNS_CHANGED, Code::MODE_PARAMETERS_CHANGED];
        assert_eq!(host.attentions().await, expected);
        assert_eq!(code(host.write(0, &[1; 512]).await), Code::WRITE_PROTECTED);
    });
}
