//! vhost-user drives: QEMU's, and one that has SPDK's kind of limits and can lie.

use std::path::PathBuf;
use std::sync::Arc;

use millrace_bdev::*;
use millrace_lab::rig::eventually;
use millrace_lab::{StorageDaemon, sh};
use millrace_reactor::block_on;

use crate::mock_vhost::{FLUSH, Manner, Mock, WRITE};
use crate::{Disk, SIZE, conforms, pattern};

fn connect(socket: PathBuf) -> VhostDisk {
    let settings = VhostSettings { socket, queues: 1, read_only: false, timeout: DEFAULT_TIMEOUT };
    VhostDisk::connect(settings).unwrap()
}

#[test]
fn vhost_user_drives_conform() {
    for options in ["", ",logical-block-size=4096"] {
        let mut daemon = StorageDaemon::start("raw", SIZE, options);
        conforms(connect(daemon.socket()), true, |_, size| {
            sh(format!("truncate -s {size} {}", daemon.image().display()));
            daemon.restart(options);
        });
    }
    let mock = Mock::start(SIZE);
    conforms(connect(mock.socket()), true, |_, size| {
        mock.drive.lock().data.resize(size.try_into().unwrap(), 0)
    });
}

#[test]
fn a_stable_write_is_its_pieces_and_then_a_flush() {
    let mock = Mock::start(SIZE);
    let drive = Arc::new(connect(mock.socket()));
    assert_eq!((drive.serial(), drive.geometry().write_cache), ("Malloc0", true));
    block_on(async {
        let disk = Disk::on(drive.clone());
        let buf = disk.channel.arena().unwrap().try_take(20 << 10).unwrap();
        buf.write(0, &pattern(buf.len()));
        mock.drive.lock().history.clear();
        disk.run(Request::Write { offset: 0, buf, stability: Stability::Stable }).await.unwrap();
        assert_eq!(mock.drive.lock().history, [WRITE, WRITE, WRITE, FLUSH]);
        assert_eq!(drive.copied_bytes(), 0);
        assert_eq!(disk.read(0, 20 << 10).await, Ok(pattern(20 << 10)));
    });
}

#[test]
fn nonsense_fails_its_request_and_another_drive_is_not_taken_for_the_first() {
    let mock = Mock::start(SIZE);
    block_on(async {
        let disk = Disk::on(Arc::new(connect(mock.socket())));
        mock.drive.lock().manner = Manner::NoStatus;
        assert_eq!(disk.read(0, 512).await, Err(IoError::Failed));
        for manner in [Manner::UnknownRequest, Manner::IdleRequest, Manner::TooManyAnswers] {
            mock.drive.lock().manner = manner;
            assert_eq!(disk.read(0, 512).await, Err(IoError::Offline), "{manner:?}");
            eventually("a new connection", async || disk.read(0, 512).await.is_ok()).await;
        }

        mock.drive.lock().serial = "Malloc1";
        mock.drive.lock().manner = Manner::IdleRequest;
        assert_eq!(disk.read(0, 512).await, Err(IoError::Offline));
        mock.drive.lock().history.clear();
        eventually("two more tries", async || mock.drive.lock().history.len() >= 2).await;
        assert_eq!(disk.write(0, &[1; 512], Stability::Cached).await, Err(IoError::Offline));
        assert!(!mock.drive.lock().history.contains(&WRITE));
        mock.drive.lock().serial = "Malloc0";
        eventually("the first drive", async || disk.read(0, 512).await.is_ok()).await;
    });
}
