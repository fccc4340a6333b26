//! A unit whose store other gateways serve too.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_bdev::{Bdev, Channel, Geometry, IoError, Pending, RamBdev, Stability};
use millrace_reactor::{block_on, oneshot, sleep};
use millrace_scsi::TaskAttribute::Simple;
use millrace_scsi::*;

use crate::host::*;

/// It cannot reach the other gateways.
struct Shared(Arc<RamBdev>);

impl Bdev for Shared {
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        self.0.clone().open()
    }

    fn gateway(&self) -> Option<u16> {
        Some(3)
    }

    fn stop_other_gateways(&self) -> Pending {
        Pending::done(Err(IoError::Offline))
    }
}

struct Cut;

impl Link for Cut {
    fn settled(&self) -> Pin<Box<dyn Future<Output = ()>>> {
        Box::pin(async {})
    }

    fn answers(&self) -> Pin<Box<dyn Future<Output = bool>>> {
        Box::pin(std::future::pending())
    }
}

#[test]
fn nothing_is_promised_that_would_hold_on_one_gateway_alone() {
    block_on(async {
        let host = Host::new(1, map(&[&unit_on(Arc::new(Shared(ram())))])).await;
        let listed = host.ask("a3 0c 00 00 0000 0000ffff 00 00").await.unwrap();
        for opcode in [0x15, 0x16, 0x17, 0x55, 0x56, 0x57, 0x5e, 0x5f, 0x8b, 0x9c] {
            let cdb = [&[opcode][..], &[0; 15]].concat();
            assert_eq!(code(host.run(&cdb, &[]).await), Code::INVALID_OPERATION_CODE);
            assert!(listed[4..].chunks(8).all(|entry| entry[0] != opcode));
        }
        let page = host.ask("12 01 83 00ff 00").await.unwrap();
        assert!(page.windows(8).any(|it| it == hex("41940004 00000c01")));
        let reset = host.session.manage(host.lun, TaskFunction::LogicalUnitReset).await;
        assert_eq!(reset, TaskResponse::Failed);
    });
}

#[test]
fn a_slow_command_goes_on_only_while_its_host_can_be_reached() {
    block_on(async {
        let luns = map(&[&unit_on(Arc::new(Shared(ram())))]);
        let near = Host::new(1, luns.clone()).await;
        let session = Session::open(Nexus::new(nexus_id(2), luns), Rc::new(Cut));
        let far = Host { session, lun: Lun::new(0) };
        far.attentions().await;
        let (release, delay) = oneshot::channel();
        let data = Data { out: vec![1; 512], delay: Some(delay), ..Data::default() };
        let slow = near.start(1, Simple, &cdb::write(0, 1, Stability::Cached), data);

        let mut task = far.session.begin(far.lun, 1, Simple);
        task.defer(sleep(Duration::from_secs(60))).await;
        let mut data = Data { out: vec![2; 512], ..Data::default() };
        let outcome = task.execute(&cdb::write(1, 1, Stability::Cached), &mut data).await;
        assert!(matches!(outcome, Outcome::Ended(Ending { status: Status::TASK_ABORTED, .. })));
        release.send(());
        assert_eq!(slow.end().await, GOOD);
        assert_eq!(near.read(0, 2).await, Ok([[1; 512], [0; 512]].concat()));
    });
}
