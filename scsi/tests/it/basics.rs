//! The commands that Linux and multipath send.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use millrace_bdev::{Bdev, IoError, NullBdev, Stability};
use millrace_reactor::block_on;
use millrace_scsi::reply::{self, BlockLimits, Caching, Capacity};
use millrace_scsi::*;

use crate::host::*;

#[test]
fn every_form_of_read_and_write_reaches_the_same_blocks() {
    for bdev in [ram() as Arc<dyn Bdev>, Slow::new()] {
        block_on(async {
            let host = Host::new(1, map(&[&unit_on(bdev)])).await;
            let forms = [
                ("0a 000102 02 00", "08 000102 02 00"),
                ("2a 00 00000102 00 0002 00", "28 00 00000102 00 0002 00"),
                ("aa 08 00000102 00000002 00 00", "a8 18 00000102 00000002 00 00"),
            ];
            for (byte, (write, read)) in (1..).zip(forms) {
                assert_eq!(host.run(&hex(write), &[byte; 1024]).await, GOOD);
                assert_eq!(host.ask(read).await, Ok(vec![byte; 1024]));
                assert_eq!(host.read(0x102, 2).await, Ok(vec![byte; 1024]));
            }
            assert_eq!(host.ask("08 000000 00 00").await.unwrap().len(), 256 * 512);
            let large = pattern((8 << 20) + 512);
            assert_eq!(host.write(3, &large).await, GOOD);
            assert!(host.read(3, 16385).await == Ok(large));
            assert_eq!(host.read(BLOCKS, 0).await, GOOD);
            for (lba, blocks) in [(BLOCKS, 1), (BLOCKS + 1, 0), (u64::MAX, 2), (1 << 55, 1)] {
                assert_eq!(code(host.read(lba, blocks).await), Code::LBA_OUT_OF_RANGE);
            }
        });
    }
}

#[test]
fn a_short_buffer_cuts_a_read_and_refuses_a_write() {
    block_on(async {
        let host = Host::new(1, map(&[&unit_on(Slow::new())])).await;
        host.write(0, &pattern(1024)).await.unwrap();
        let mut data = Data { out: vec![9; 700], room: 700, ..Data::default() };
        for (cdb, status) in [
            (cdb::write(0, 2, Stability::Cached), Status::CHECK_CONDITION),
            (cdb::read(0, 2), Status::GOOD),
        ] {
            let Outcome::Ended(ending) = host.exchange(&cdb, &mut data).await else { panic!() };
            assert_eq!((ending.status, ending.overflow), (status, 324));
        }
        assert_eq!(data.received, pattern(700));
    });
}

#[test]
fn a_huge_disk_describes_itself() {
    block_on(async {
        let unit = unit_on(Arc::new(NullBdev::new(1 << 45, 4096).unwrap()));
        let luns = [0, 300, 20000].map(|lun| (lun, unit.clone(), Access::ReadOnly));
        let mut host = Host::on(Nexus::new(nexus_id(1), luns.into_iter().collect()));
        host.lun = Lun::new(20000);
        assert_eq!(host.attentions().await, [Code::NEXUS_LOSS]);
        let ask = async |cdb: cdb::Cdb| host.run(&cdb, &[]).await.unwrap();
        assert_eq!(&ask(cdb::inquiry(None, 36)).await[8..20], b"MILLRACEDisk");
        let page = ask(cdb::inquiry(Some(0x83), 255)).await;
        assert_eq!(reply::unit_designator(&page), Some(&unit.identity().naa[..]));
        for code in &ask(cdb::inquiry(Some(0), 255)).await[4..] {
            let page = ask(cdb::inquiry(Some(*code), 255)).await;
            assert_eq!((page[1], usize::from(page[3]) + 4), (*code, page.len()));
        }
        let limits = BlockLimits::parse(&ask(cdb::inquiry(Some(0xb0), 64)).await).unwrap();
        assert_eq!((limits.max_transfer, limits.max_unmap), (1 << 18, 1 << 17));
        let capacity = Capacity::parse(&ask(cdb::read_capacity()).await).unwrap();
        assert_eq!((capacity.blocks, capacity.block_len), (1 << 33, 4096));
        assert!(Caching::parse(&ask(cdb::mode_sense_caching(64)).await).unwrap().write_protected);
        let listed = reply::luns(&ask(cdb::report_luns(4096)).await).unwrap();
        assert_eq!(listed, [0, 300, 20000].map(Lun::new));
        assert_eq!(host.ask("25 00 00000000 0000 00 00").await, Ok(hex("ffffffff 00001000")));
        assert_eq!(host.read((1 << 33) - 1, 1).await, Ok(vec![0; 4096]));
        assert_eq!(code(host.write(0, &[1; 4096]).await), Code::WRITE_PROTECTED);

        host.lun = Lun::new(7);
        assert_eq!(host.run(&cdb::inquiry(None, 1), &[]).await, Ok(vec![0x7f]));
        assert_eq!(host.run(&cdb::report_luns(4), &[]).await, Ok(vec![0, 0, 0, 24]));
        assert_eq!(code(host.read(0, 1).await), Code::LUN_NOT_SUPPORTED);
    });
}

#[test]
fn unmap_and_write_same_change_just_their_blocks() {
    block_on(async {
        let host = Host::new(1, map(&[&unit_on(ram())])).await;
        assert_eq!(host.run(&cdb::write_same(1, 1000, true), &pattern(512)).await, GOOD);
        let (unmap, list) = cdb::unmap(2, 1);
        assert_eq!(host.run(&unmap, &list).await, GOOD);
        assert_eq!(host.run(&cdb::write_same(4, 996, false), &[0; 512]).await, GOOD);
        let mut expected = vec![0; 1002 * 512];
        for lba in [1, 3, 1000] {
            expected[lba * 512..][..512].copy_from_slice(&pattern(512));
        }
        assert!(host.read(0, 1002).await == Ok(expected));
    });
}

#[test]
fn the_store_is_flushed_and_its_failures_are_named() {
    block_on(async {
        let disk = Slow::new();
        let host = Host::new(1, map(&[&unit_on(disk.clone())])).await;
        host.write(0, &[1; 512]).await.unwrap();
        host.run(&cdb::write(0, 1, Stability::Stable), &[1; 512]).await.unwrap();
        host.run(&cdb::synchronize_cache(), &[]).await.unwrap();
        assert_eq!((disk.stable_writes.load(SeqCst), disk.flushes.load(SeqCst)), (1, 1));
        *disk.error.lock() = Some(IoError::NoSpace);
        assert_eq!(code(host.write(0, &[1; 512]).await), Code::SPACE_ALLOCATION_FAILED);
        *disk.error.lock() = Some(IoError::Failed);
        assert_eq!(code(host.read(0, 1).await), Code::UNRECOVERED_READ_ERROR);
        assert_eq!(code(host.run(&cdb::synchronize_cache(), &[]).await), Code::WRITE_ERROR);
    });
}

#[test]
fn a_loss_of_power_is_reported_once_to_each_host() {
    block_on(async {
        let settings = UnitSettings { lost_power: true, ..UnitSettings::default() };
        let unit = LogicalUnit::with_settings(ram(), identity(), settings).unwrap();
        for (number, expected) in [(1, Code::POWER_ON), (1, Code::NEXUS_LOSS), (2, Code::POWER_ON)]
        {
            let host = Host::on(Nexus::new(nexus_id(number), map(&[&unit])));
            assert_eq!(host.attentions().await, [expected]);
        }
    });
}
