//! What every back end must do, and what files must do besides.

mod mock_vhost;
mod rbd;
mod vhost;

use std::assert_matches;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::*;
use millrace_lab::rig::eventually;
use millrace_lab::{in_guest, sh};
use millrace_reactor::{block_on, buffer};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const SIZE: u64 = 4 * MIB;

/// Buffers start `skew` bytes into a page.
struct Disk {
    channel: Rc<dyn Channel>,
    skew: usize,
}

impl Disk {
    fn on(bdev: Arc<dyn Bdev>) -> Self {
        Self { channel: bdev.open(), skew: 0 }
    }

    async fn run(&self, request: Request) -> IoResult {
        self.channel.clone().submit(request).await
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let buf = buffer(len + self.skew).await.unwrap().slice(self.skew..);
        buf.fill(0xee);
        self.run(Request::Read { offset, buf: buf.clone() }).await?;
        if let Some(view) = self.channel.view(offset, len) {
            assert_eq!(view.to_vec(), buf.to_vec());
        }
        Ok(buf.to_vec())
    }

    async fn write(&self, offset: u64, bytes: &[u8], stability: Stability) -> IoResult {
        let buf = buffer(bytes.len() + self.skew).await.unwrap().slice(self.skew..);
        buf.write(0, bytes);
        self.run(Request::Write { offset, buf, stability }).await
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

fn conforms<B: Bdev + 'static>(bdev: B, keeps_data: bool, grow: impl FnOnce(&B, u64)) {
    let bdev = Arc::new(bdev);
    let block = u64::from(bdev.geometry().block_len);
    let block_len = usize::try_from(block).unwrap();
    let kept = |bytes: &[u8]| Ok(if keeps_data { bytes.to_vec() } else { vec![0; bytes.len()] });
    assert_eq!(bdev.geometry().bytes(), SIZE);
    block_on(async {
        let mut disk = Disk::on(bdev.clone());
        assert_eq!(disk.read(0, 1 << 20).await, Ok(vec![0; 1 << 20]));
        for (skew, stability) in [(0, Stability::Cached), (68, Stability::Stable)] {
            disk.skew = skew;
            for (offset, len) in [(block, block_len), (SIZE - MIB, 1 << 20), (3 * block, 0)] {
                let bytes = &pattern(len + skew)[skew..];
                assert_eq!(disk.write(offset, bytes, stability).await, Ok(()));
                assert_eq!(disk.read(offset, len).await, kept(bytes));
            }
        }
        assert_eq!(disk.run(Request::Flush).await, Ok(()));

        let (offset, len) = (block, MIB + block);
        for request in [Request::WriteZeroes { offset, len }, Request::Discard { offset, len }] {
            let mut bytes = pattern((1 << 20) + 3 * block_len);
            disk.write(0, &bytes, Stability::Cached).await.unwrap();
            let zeroes = bdev.discard_zeroes() || matches!(request, Request::WriteZeroes { .. });
            assert_eq!(disk.run(request).await, Ok(()));
            let (mut found, range) =
                (disk.read(0, bytes.len()).await.unwrap(), block_len..(1 << 20) + 2 * block_len);
            if !zeroes {
                found[range.clone()].fill(0);
            }
            bytes[range].fill(0);
            assert!(Ok(found) == kept(&bytes));
        }

        for (offset, len) in [(SIZE, block_len), (1, block_len), (0, 100), (!4095, 8192)] {
            assert_eq!(disk.read(offset, len).await, Err(IoError::OutOfRange));
            let written = disk.write(offset, &pattern(len), Stability::Cached).await;
            assert_eq!(written, Err(IoError::OutOfRange));
            let discard = Request::Discard { offset, len: len as u64 };
            assert_eq!(disk.run(discard).await, Err(IoError::OutOfRange));
        }
        assert!(disk.channel.view(SIZE, block_len).is_none());

        grow(&bdev, 2 * SIZE);
        eventually("the disk to grow", async || bdev.geometry().bytes() == 2 * SIZE).await;
        let across = pattern(2 * block_len);
        disk.write(SIZE - block, &across, Stability::Cached).await.unwrap();
        assert_eq!(disk.read(SIZE - block, across.len()).await, kept(&across));
    });
}

/// tmpfs has neither direct I/O for small blocks nor ZERO_RANGE; the build folder's disk has.
fn places() -> [(TempDir, PathBuf); 2] {
    [env!("CARGO_TARGET_TMPDIR"), "/dev/shm"].map(|parent| {
        let folder = TempDir::new_in(parent).unwrap();
        let path = folder.path().join("disk");
        (folder, path)
    })
}

fn create(path: &Path) -> FileBdev {
    FileBdev::create(path, SIZE, FileSettings::default()).unwrap()
}

#[test]
fn every_back_end_conforms() {
    for block_len in [512, 4096] {
        conforms(RamBdev::new(SIZE, block_len).unwrap(), true, |it, to| it.grow(to).unwrap());
        conforms(NullBdev::new(SIZE, block_len).unwrap(), false, |it, to| it.grow(to).unwrap());
        for (_folder, path) in places() {
            let file = FileBdev::create(&path, SIZE, FileSettings { block_len, read_only: false });
            conforms(file.unwrap(), true, |it, to| it.grow(to).unwrap());
        }
    }
}

#[test]
fn impossible_sizes_are_refused() {
    assert_eq!(RamBdev::new(SIZE, 520).err(), Some(SizeError::BlockLen(520)));
    assert_eq!(RamBdev::new(1 << 60, 512).err(), Some(SizeError::NoMemory(1 << 60)));
    assert!(matches!(NullBdev::new(1000, 512), Err(SizeError::NotWholeBlocks { .. })));
    let [(_folder, path), _] = places();
    assert!(FileBdev::create(&path, 0, FileSettings::default()).is_err() && !path.exists());
    let error = create(&path).grow(MIB).unwrap_err();
    assert_matches!(error.problem, Problem::Size(SizeError::Shrink { .. }));
}

#[test]
fn a_file_is_served_once_and_never_made_by_opening() {
    let [(folder, path), _] = places();
    let problem =
        |path: &Path| FileBdev::open(path, FileSettings::default()).err().unwrap().problem;
    assert_matches!(problem(&path), Problem::Missing);
    assert_matches!(problem(folder.path()), Problem::WrongKind);
    let first = create(&path);
    assert!(FileBdev::create(&path, SIZE, FileSettings::default()).is_err() && path.exists());
    let alias = folder.path().join("alias");
    std::fs::hard_link(&path, &alias).unwrap();
    assert_matches!(problem(&alias), Problem::FileInUse);
    assert_eq!(Store::inspect(&alias).unwrap(), first.store().unwrap());
    drop(first);
    assert_eq!(FileBdev::check(&alias, FileSettings::default()).unwrap().bytes, SIZE);
}

#[test]
fn a_read_only_file_cannot_be_changed() {
    let [(_folder, path), _] = places();
    drop(create(&path));
    let file = FileBdev::open(&path, FileSettings { block_len: 512, read_only: true }).unwrap();
    block_on(async {
        let disk = Disk::on(Arc::new(file));
        assert_eq!(disk.write(0, &[1; 512], Stability::Cached).await, Err(IoError::ReadOnly));
        assert_eq!(
            disk.run(Request::Discard { offset: 0, len: 512 }).await,
            Err(IoError::ReadOnly)
        );
        assert_eq!(disk.read(0, 512).await, Ok(vec![0; 512]));
    });
}

#[test]
fn holes_are_real_and_a_cut_file_reads_as_zeroes() {
    for (_folder, path) in places() {
        let file = Arc::new(create(&path));
        block_on(async {
            let disk = Disk::on(file.clone());
            disk.write(MIB, &pattern(2 << 20), Stability::Stable).await.unwrap();
            let before = path.metadata().unwrap().blocks();
            disk.run(Request::Discard { offset: 2 * MIB, len: MIB }).await.unwrap();
            assert!(path.metadata().unwrap().blocks() <= before - MIB / 512);
            let extents =
                [0, MIB, 2 * MIB].map(|at| file.extent(at)).map(|it| (it.end, it.allocated));
            assert_eq!(extents, [(MIB, false), (2 * MIB, true), (SIZE, false)]);

            file.file().set_len(MIB + 700).unwrap();
            let mut expected = pattern(700);
            expected.resize(8192, 0);
            assert_eq!(disk.read(MIB, 8192).await, Ok(expected));
        });
    }
}

#[test]
fn in_guest_block_devices_conform_and_a_failed_sync_stands() {
    let open = |path: &str| FileBdev::open(Path::new(path), FileSettings::default());
    in_guest(|| {
        sh("modprobe -a loop dm_mod");
        for (number, sector) in [(0, 512), (1, 4096)] {
            let (file, device) = (format!("/run/{number}"), format!("/dev/loop{number}"));
            sh(format!(
                "truncate -s {SIZE} {file}; losetup --sector-size {sector} {device} {file}"
            ));
            assert_matches!(open(&file).err().unwrap().problem, Problem::LoopedBack(_));
            let disk = open(&device).unwrap();
            assert_eq!(
                (disk.is_direct(), disk.geometry().physical_block_len),
                (sector == 512, sector)
            );
            conforms(disk, true, |disk, size| {
                sh(format!("truncate -s {size} {file}; losetup --set-capacity {device}"));
                disk.rescan().unwrap();
            });
        }

        // Its sectors are larger than the disk's blocks, so writes wait in the page cache.
        sh(
            "printf '0 2048 linear /dev/loop1 0\n2048 2048 error' | DM_DISABLE_UDEV=1 dmsetup create bad",
        );
        block_on(async {
            let disk = Disk::on(Arc::new(open("/dev/dm-0").unwrap()));
            assert_eq!(disk.write(MIB, &[1; 4096], Stability::Cached).await, Ok(()));
            for _ in 0..2 {
                assert_eq!(disk.run(Request::Flush).await, Err(IoError::Failed));
            }
            assert_eq!(disk.write(0, &[1; 512], Stability::Stable).await, Err(IoError::Failed));
        });
    });
}
