//! The short way of reads and writes must never go past a check of the long one.

use millrace_bdev::Stability;
use millrace_reactor::{block_on, buffer};
use millrace_scsi::*;

use crate::host::*;

impl Host {
    fn read_at_once(&self, cdb: cdb::Cdb, len: usize) -> Option<Vec<u8>> {
        let mut data = None;
        self.session
            .read_at_once(self.lun, &cdb, len, &mut |buf| data.replace(buf.to_vec()).is_none());
        data
    }

    async fn write_at_once(&self, cdb: cdb::Cdb, bytes: &[u8]) -> bool {
        let buf = buffer(bytes.len()).await.unwrap();
        buf.write(0, bytes);
        self.session.write_at_once(self.lun, &cdb, &buf)
    }

    /// Whether it can read, and write, block 0 at once.
    async fn is_served_at_once(&self) -> [bool; 2] {
        let read = self.read_at_once(cdb::read(0, 1), 512).is_some();
        [read, self.write_at_once(write(0, 1), &[0; 512]).await]
    }
}

fn write(lba: u64, blocks: u32) -> cdb::Cdb {
    cdb::write(lba, blocks, Stability::Cached)
}

#[test]
fn only_a_command_that_matches_its_data_is_served() {
    block_on(async {
        let (host, bytes) = (Host::new(1, map(&[&unit_on(ram())])).await, pattern(1024));
        assert!(host.write_at_once(write(7, 2), &bytes).await);
        assert_eq!(host.read(7, 2).await, Ok(bytes.clone()));
        assert_eq!(host.read_at_once(cdb::read(7, 2), 1024), Some(bytes.clone()));
        for other in [write(7, 1), write(7, 3), write(BLOCKS - 1, 2), cdb::read(7, 2)] {
            assert!(!host.write_at_once(other, &[0; 1024]).await);
        }
        for other in [cdb::read(7, 1), cdb::read(7, 3), cdb::read(BLOCKS - 1, 2), write(7, 2)] {
            assert_eq!(host.read_at_once(other, 1024), None);
        }
        assert_eq!(host.read(7, 2).await, Ok(bytes));
    });
}

#[test]
fn rights_attentions_reservations_and_barriers_are_kept() {
    block_on(async {
        let unit = unit_on(ram());
        let host = Host::on(Nexus::new(nexus_id(1), map(&[&unit])));
        assert_eq!(host.is_served_at_once().await, [false; 2]);
        assert_eq!(host.attentions().await, [Code::NEXUS_LOSS]);
        assert_eq!(host.is_served_at_once().await, [true; 2]);

        let ordered = host.session.begin(host.lun, 1, TaskAttribute::Ordered);
        assert_eq!(host.is_served_at_once().await, [false; 2]);
        drop(ordered);

        let reader = Host::new(2, [(0, unit, Access::ReadOnly)].into_iter().collect()).await;
        assert_eq!(reader.is_served_at_once().await, [true, false]);
        assert_eq!(host.ask("16 00 00 00 00 00").await, GOOD);
        assert_eq!(reader.is_served_at_once().await, [false; 2]);
        assert_eq!(host.is_served_at_once().await, [true; 2]);

        let on_a_disk = Host::new(3, map(&[&unit_on(Slow::new())])).await;
        assert_eq!(on_a_disk.is_served_at_once().await, [false; 2]);
    });
}
