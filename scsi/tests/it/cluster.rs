//! Comparing, copying, modes and port groups.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use millrace_bdev::{Bdev, FileBdev, FileSettings, IoError, RamBdev};
use millrace_reactor::{PollerSettings, Pollers, block_on, yield_now};
use millrace_scsi::TaskAttribute::Simple;
use millrace_scsi::*;

use crate::host::*;

fn compare_and_write(lba: u64) -> Vec<u8> {
    hex(&format!("89 00 {lba:016x} 000000 01 00 00"))
}

#[test]
fn racing_hosts_lose_no_increment() {
    const EACH: u16 = 300;
    let pollers = Pollers::start(&PollerSettings::on([0, 0, 0])).unwrap();
    let luns = map(&[&unit_on(Slow::new())]);
    let count = async |number, luns| {
        let (host, mut done) = (Host::new(number, luns).await, 0);
        while done < EACH {
            let old = host.read(5, 1).await.unwrap();
            let new = (u16::from_le_bytes([old[0], old[1]]) + 1).to_le_bytes().repeat(256);
            match host.run(&compare_and_write(5), &[old, new].concat()).await {
                Ok(_) => done += 1,
                other => assert_eq!(code(other), Code::MISCOMPARE_DURING_VERIFY),
            }
        }
    };
    block_on(async {
        let start = |(number, poller): (u8, &millrace_reactor::Poller)| {
            let (poller, luns) = (poller.clone(), luns.clone());
            Job::start(async move { poller.call(move || count(number, luns)).await.unwrap() })
        };
        for job in (1..).zip(pollers.all()).map(start).collect::<Vec<_>>() {
            job.end().await;
        }
        let total = Host::new(9, luns.clone()).await.read(5, 1).await;
        assert_eq!(total, Ok((3 * EACH).to_le_bytes().repeat(256)));
    });
}

#[test]
fn compare_and_write_waits_for_a_plain_write_and_holds_later_ones() {
    block_on(async {
        let disk = Slow::new();
        let luns = map(&[&unit_on(disk.clone())]);
        let (one, two) = (Host::new(1, luns.clone()).await, Host::new(2, luns).await);
        disk.stall(true);
        let earlier = one.start_write(0, 1, Simple);
        let data = Data { out: [[1; 512], [2; 512]].concat(), ..Data::default() };
        let mut swap = two.start(1, Simple, &compare_and_write(0), data);
        assert!(swap.is_waiting().await);
        let (mut later, _elsewhere) =
            (one.start_write(0, 3, Simple), one.start_write(1, 4, Simple));
        disk.await_writes(2).await;
        assert!(later.is_waiting().await && disk.writes_begun.load(SeqCst) == 2);
        disk.stall(false);
        assert_eq!([earlier.end().await, swap.end().await, later.end().await], [GOOD; 3]);
        assert_eq!(one.read(0, 1).await, Ok(vec![3; 512]));
    });
}

#[test]
fn miscompares_give_their_offset() {
    block_on(async {
        let host = Host::new(1, map(&[&unit_on(ram())])).await;
        let mut data = pattern(1 << 20);
        assert_eq!(host.run(&hex("2e 02 00000000 00 0800 00"), &data).await, GOOD);
        let verify = hex("8f 02 0000000000000000 00000800 00 00");
        assert_eq!(host.run(&verify, &data).await, GOOD);
        data[700_001] ^= 1;
        assert_eq!(sense(host.run(&verify, &data).await).information, Some(700_001));
        data[77] ^= 1;
        assert_eq!(
            sense(host.run(&compare_and_write(0), &data[..1024]).await).information,
            Some(77)
        );
        assert_eq!(host.read(0, 1).await, Ok(pattern(512)));
        assert_eq!(host.run(&hex("2f 06 00000800 00 0800 00"), &[0; 512]).await, GOOD);
        assert_eq!(
            sense(host.run(&hex("2f 06 000007ff 00 0002 00"), &[0; 512]).await).key,
            SenseKey::MISCOMPARE
        );
        host.run(&hex("8b 00 0000000000000000 00000001 00 00"), &[0x80; 512]).await.unwrap();
        assert_eq!(host.read(0, 1).await, Ok(pattern(512).iter().map(|it| it | 0x80).collect()));
    });
}

#[test]
fn an_atomic_write_is_undone_after_a_failure_or_a_crash() {
    let atomic = hex("9c 00 0000000000000000 0000 0004 00 00");
    block_on(async {
        let (disk, journal) = (Slow::new(), Arc::<Store>::default());
        let start = async |bdev: Arc<dyn Bdev>| {
            Host::new(1, map(&[&stored_unit(bdev, &Arc::default(), &journal, "boot").unwrap()]))
                .await
        };
        let host = start(disk.clone()).await;
        assert_eq!(host.run(&atomic, &[1; 2048]).await, GOOD);
        disk.tear.store(true, SeqCst);
        assert_eq!(code(host.run(&atomic, &[2; 2048]).await), Code::SPACE_ALLOCATION_FAILED);
        *journal.full.lock() = true;
        assert_eq!(code(host.run(&atomic, &[2; 2048]).await), Code::INTERNAL_TARGET_FAILURE);
        *journal.full.lock() = false;
        assert_eq!(host.read(0, 4).await, Ok(vec![1; 2048]));

        // What a crash leaves: the journal's entry, and half of the write.
        let begun = disk.writes_begun.load(SeqCst);
        disk.stall(true);
        let write = host.start(1, Simple, &atomic, Data { out: vec![3; 2048], ..Data::default() });
        disk.await_writes(begun + 1).await;
        Host::new(2, map(&[&unit_on(disk.disk.clone())])).await.write(0, &[3; 1024]).await.unwrap();
        assert_eq!(start(disk.disk.clone()).await.read(0, 4).await, Ok(vec![1; 2048]));

        *journal.full.lock() = true;
        disk.stall(false);
        assert_eq!(code(write.end().await), Code::INTERNAL_TARGET_FAILURE);
        assert_eq!(code(host.write(0, &[4; 512]).await), Code::WRITE_PROTECTED);
    });
}

/// Each segment is a number of blocks, then the source's index and block, then the destination's.
async fn copy(
    host: &Host,
    units: &[&Arc<LogicalUnit>],
    segments: &[(u16, u16, u64, u16, u64)],
) -> Reply {
    let mut list =
        format!("07 00 {:04x} 00000000 {:08x} 00000000", 32 * units.len(), 28 * segments.len());
    for unit in units {
        let naa = u128::from_be_bytes(unit.identity().naa);
        list += &format!(
            "e4 00 0000 01030010 {naa:032x} 00000000 00 {:06x}",
            unit.bdev().geometry().block_len
        );
    }
    for (blocks, source, from, destination, to) in segments {
        list += &format!(
            "02 00 0018 {source:04x} {destination:04x} 0000 {blocks:04x} {from:016x} {to:016x}"
        );
    }
    let list = hex(&list);
    host.run(&hex(&format!("83 00 0000000000000000 {:08x} 00 00", list.len())), &list).await
}

#[test]
fn copies_go_only_where_the_host_may() {
    block_on(async {
        let large = unit_on(Arc::new(RamBdev::new(4 << 20, 4096).unwrap()));
        let (own, read_only, hidden) = (unit_on(Slow::new()), unit_on(ram()), unit_on(ram()));
        let mut luns = map(&[&own, &large]);
        luns.insert(2, read_only.clone(), Access::ReadOnly);
        let mut host = Host::new(1, luns).await;
        let data = pattern(1 << 20);
        host.write(0, &data).await.unwrap();
        let overlapping = [(2048, 0, 0, 0, 3), (2048, 0, 3, 0, 1), (2048, 0, 1, 1, 2)];
        assert_eq!(copy(&host, &[&own, &large], &overlapping).await, GOOD);
        let status = "84 00 07 00000000000000 000000ff 00 00";
        assert_eq!(host.ask(status).await, Ok(hex("00000008 01 0003 00 00300000")));
        assert_eq!(code(host.ask(status).await), Code::INVALID_FIELD_IN_CDB);

        let wipe = (8, 0, 9000, 0, 1);
        for (other, segment, expected) in [
            (&hidden, (8, 1, 0, 0, 0), Code::COPY_TARGET_NOT_REACHABLE),
            (&read_only, (8, 0, 0, 1, 0), Code::WRITE_PROTECTED),
            (&large, (7, 0, 0, 1, 0), Code::UNEXPECTED_INEXACT_SEGMENT),
            (&large, (8, 0, u64::MAX, 1, 0), Code::NO_ADDITIONAL_SENSE),
        ] {
            let refusal = sense(copy(&host, &[&own, other], &[wipe, segment]).await);
            assert_eq!((refusal.key, refusal.code), (SenseKey::COPY_ABORTED, expected));
        }
        let rival = Host::new(2, map(&[&large])).await;
        rival.ask("16 00000000 00").await.unwrap();
        assert_eq!(copy(&host, &[&own, &large], &[wipe, (1, 1, 0, 0, 0)]).await, CONFLICT);
        rival.ask("17 00000000 00").await.unwrap();
        assert!(host.read(1, 2048).await == Ok(data.clone()));
        host.lun = Lun::new(1);
        assert!(host.read(2, 256).await == Ok(data));
    });
}

#[test]
fn long_commands_leave_room_for_other_hosts() {
    block_on(async {
        let unit = unit_on(ram());
        let (busy, other) =
            (Rc::new(Host::new(1, map(&[&unit])).await), Host::new(2, map(&[&unit])).await);
        for kind in 0..3 {
            let (busy, unit, ended) = (busy.clone(), unit.clone(), Rc::new(Cell::new(false)));
            let has_ended = ended.clone();
            let job = Job::start(async move {
                let (unmap, list) = cdb::unmap(0, 32768);
                let reply = match kind {
                    0 => busy.run(&cdb::write_same(0, 32768, false), &[1; 512]).await,
                    1 => busy.run(&unmap, &list).await,
                    _ => copy(&busy, &[&unit], &[(32767, 0, 1, 0, 0)]).await,
                };
                ended.set(true);
                reply
            });
            let mut reads = 0;
            while !has_ended.get() {
                other.read(0, 1).await.unwrap();
                reads += 1;
                yield_now().await;
            }
            assert_eq!(job.end().await, GOOD);
            assert!(reads >= 60, "{reads} turns during 16 MiB of work");
        }
    });
}

#[test]
fn block_status_shows_the_files_holes() {
    let folder = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file =
        FileBdev::create(&folder.path().join("disk"), 4 << 20, FileSettings::default()).unwrap();
    block_on(async {
        let host = Host::new(1, map(&[&unit_on(Arc::new(file))])).await;
        host.write(2048, &pattern(2 << 20)).await.unwrap();
        host.run(&cdb::write_same(4096, 4096, true), &[0; 512]).await.unwrap();
        let extents = "0000000000000001 000007ff 01000000 0000000000000800 00000800 00000000 \
                       0000000000001000 00001000 01000000";
        let status = host.ask("9e 12 0000000000000001 00001000 00 00").await;
        assert_eq!(status, Ok(hex(&format!("00000034 00000000 {extents}"))));
    });
}

#[test]
fn selected_modes_take_effect_for_every_host() {
    block_on(async {
        let disk = Slow::new();
        let luns = map(&[&unit_on(disk.clone())]);
        let (host, other) = (Host::new(1, luns.clone()).await, Host::new(2, luns).await);
        let select = async |changes: &[(usize, u8)]| {
            let mut list = host.ask("5a 10 3f 00 000000 00ff 00").await.unwrap();
            changes.iter().for_each(|(at, bits)| list[*at] ^= bits);
            host.run(&hex(&format!("55 10 0000000000 {:04x} 00", list.len())), &list).await
        };
        let (write_cache, descriptors, protect) = ((38, 0x04), (58, 0x04), (60, 0x08));
        assert_eq!(bad_parameter(select(&[write_cache, (61, 0x40)]).await), 61);
        assert_eq!(bad_parameter(select(&[(22, 0x10)]).await), 20);
        assert_eq!((other.attentions().await, disk.flushes.load(SeqCst)), (vec![], 0));
        assert_eq!(select(&[write_cache]).await, GOOD);
        assert_eq!(other.attentions().await, [Code::MODE_PARAMETERS_CHANGED]);
        other.write(0, &[1; 512]).await.unwrap();
        assert_eq!((disk.flushes.load(SeqCst), disk.stable_writes.load(SeqCst)), (1, 1));
        assert_eq!(select(&[descriptors, protect]).await, GOOD);
        let Outcome::Ended(ending) =
            host.exchange(&hex("0a 000000 01 00"), &mut Data::default()).await
        else {
            panic!()
        };
        assert_eq!(ending.sense.as_bytes(), hex("72 07 2702 00000000"));

        assert_eq!(host.ask("1b 00 00 00 00 00").await, GOOD);
        assert_eq!(code(host.read(0, 1).await), Code::START_REQUIRED);
        other.attentions().await;
        *disk.error.lock() = Some(IoError::Failed);
        assert_eq!(code(other.read(0, 1).await), Code::UNRECOVERED_READ_ERROR);
        let errors = host.ask("4d 00 43 00 00 0000 00ff 00").await;
        assert_eq!(errors, Ok(hex("83 00 000c 0006 00 08 0000000000000001")));
    });
}

#[test]
fn port_groups_change_by_command_and_by_configuration() {
    block_on(async {
        let unit = unit_on(ram());
        let groups = |second| {
            let group = |id, state| PortGroup { id, ports: vec![id], state, preferred: id == 1 };
            vec![group(1, AccessState::Optimized), group(2, second)]
        };
        unit.set_ports(groups(AccessState::Standby));
        let (one, two) = (Host::new(1, map(&[&unit])).await, Host::new(2, map(&[&unit])).await);
        assert_eq!(code(two.read(0, 1).await), Code::PORT_IN_STANDBY);
        let set =
            async |list: &str| two.run(&hex("a4 0a 00000000 0000000c 00 00"), &hex(list)).await;
        assert_eq!(bad_parameter(set("00000000 03000001 00000007").await), 10);
        assert_eq!(set("00000000 03000001 00000002").await, GOOD);
        assert_eq!(one.attentions().await, [Code::ACCESS_STATE_CHANGED]);
        assert_eq!(
            (code(one.read(0, 1).await), two.read(0, 0).await),
            (Code::PORT_UNAVAILABLE, GOOD)
        );
        unit.set_ports(groups(AccessState::Standby));
        assert_eq!(two.attentions().await, []);
        unit.set_ports(groups(AccessState::NonOptimized));
        assert_eq!(one.attentions().await, [Code::ACCESS_STATE_CHANGED]);
        let expected = "00000018 83 0f 0001 00 01 00 01 00000001 01 0f 0002 00 02 00 01 00000002";
        assert_eq!(one.ask("a3 0a 00000000 000000ff 00 00").await, Ok(hex(expected)));

        unit.set_ports(groups(AccessState::Unavailable));
        two.attentions().await;
        assert_eq!(bad_parameter(set("00000000 00000001 00000002").await), 8);
        assert_eq!(code(two.read(0, 1).await), Code::PORT_UNAVAILABLE);
        assert_eq!(set("00000000 00000001 03000002").await, GOOD);
    });
}
