//! One path that works.

use millrace_bdev::{Bdev, IoError, Request, Stability};
use millrace_lab::rig::eventually;
use millrace_reactor::{PollerSettings, Pollers, block_on, stats};

use crate::{Site, read, write};

#[test]
fn every_request_reaches_the_disk() {
    let site = Site::new();
    let _rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    assert_eq!((disk.geometry().bytes(), disk.identity().len()), (128 << 10, 16));
    block_on(async {
        let channel = disk.clone().open();
        let submit = |request| channel.clone().submit(request);
        for block in 0..4 {
            write(&channel, block, 7).await.unwrap();
        }
        submit(Request::Discard { offset: 512, len: 512 }).await.unwrap();
        submit(Request::WriteZeroes { offset: 1024, len: 512 }).await.unwrap();
        submit(Request::Flush).await.unwrap();
        for (block, byte) in (0..).zip([7, 0, 0, 7]) {
            assert_eq!(read(&channel, block).await, Ok(byte));
        }
        assert_eq!(read(&channel, 256).await, Err(IoError::OutOfRange));
        disk.close();
        assert_eq!(read(&channel, 0).await, Err(IoError::Offline));
    });
}

#[test]
fn a_queue_deeper_than_the_credits_allocates_and_registers_nothing_once_warm() {
    let site = Site::new();
    let _rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        let arena = channel.buffers().unwrap().take(128 << 10).await.unwrap();
        let mut pending = Vec::with_capacity(256);
        let mut round = async |byte| {
            arena.fill(byte);
            for reading in [false, true] {
                pending.extend((0..256).map(|block| {
                    let (offset, buf) =
                        (block as u64 * 512, arena.slice(block * 512..).slice(..512));
                    channel.clone().submit(match reading {
                        true => Request::Read { offset, buf },
                        false => Request::Write { offset, buf, stability: Stability::Stable },
                    })
                }));
                for request in pending.drain(..) {
                    request.await.unwrap();
                }
                let mut last = [0];
                arena.read(arena.len() - 1, &mut last);
                assert_eq!(last, [byte]);
                arena.fill(!byte);
            }
        };
        for byte in 0..20 {
            round(byte).await;
        }
        let warm = stats();
        for byte in 20..60 {
            round(byte).await;
        }
        assert_eq!((stats().allocations, stats().cache), (warm.allocations, warm.cache));
    });
}

#[test]
fn each_poller_has_one_channel_of_the_same_login() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    let pollers = Pollers::start(&PollerSettings::on([rustix::thread::sched_getcpu()])).unwrap();
    block_on(async {
        let (first, again) = (disk.open_ready().await.unwrap(), disk.clone().open());
        write(&first, 0, 1).await.unwrap();
        let (disk, target) = (disk.clone(), rig.target.clone());
        let elsewhere = pollers.all()[0].call(|| async move {
            let channel = disk.open();
            (read(&channel, 0).await, target.sessions().await)
        });
        let (byte, sessions) = elsewhere.await.unwrap();
        assert_eq!((byte, read(&again, 0).await), (Ok(1), Ok(1)));
        // The control thread's, and one for each poller.
        assert_eq!(sessions.len(), 3);
        assert!(sessions.iter().all(|session| session.applicant == sessions[0].applicant));
    });
    drop(disk);
    block_on(eventually("the logout", async || rig.target.sessions().await.is_empty()));
}

#[test]
fn a_resize_is_followed() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        rig.disk.ram.grow(256 << 10).unwrap();
        rig.unit.refresh();
        eventually("the new size", async || disk.geometry().bytes() == 256 << 10).await;
        write(&channel, 511, 5).await.unwrap();
        assert_eq!(read(&channel, 511).await, Ok(5));
    });
}

#[test]
fn the_iu_length_steps_down_to_what_the_target_takes() {
    let site = Site::new();
    let rig = site.rig(&["a"]);
    assert_eq!(site.connect(&["a?max_it_iu_size=200"]).unwrap().max_it_iu_size(), 200);
    rig.target.set_max_it_iu_size(128);
    let disk = site.connect(&["a"]).unwrap();
    assert_eq!(disk.max_it_iu_size(), 64);
    assert_eq!(block_on(async { read(&disk.open(), 0).await }), Ok(0));
}

#[test]
fn refusals_name_the_cause_and_the_mend() {
    let site = Site::new();
    let _rig = site.rig(&["a"]);
    let stranger = format!("a?initiator_id={}", "66".repeat(16));
    for (paths, words) in [
        (&["absent"][..], "nothing listens there"),
        (&[&*stranger], "initiator ID 66666666666666666666666666666666: add that ID"),
        (&["a?lun=3"], "no disk at LUN 3 for this host; it has LUN 0"),
        (&["a?guid=0000000000000001"], "it has another GUID"),
        (&["a", "a"], "given twice"),
        (&["a", "a?lun=3"], "no disk at LUN 3"),
    ] {
        let message = site.connect(paths).err().unwrap().to_string();
        assert!(message.contains(words) && !message.contains('\n'), "{message}");
    }
}
