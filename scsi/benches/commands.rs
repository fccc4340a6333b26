//! The SCSI layer's own cost for a READ or WRITE, on a null disk and with no transport.

use std::hint::black_box;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use millrace_bdev::{NullBdev, Stability};
use millrace_reactor::{Buf, block_on, buffer};
use millrace_scsi::*;

const COMMANDS: u32 = 1_000_000;
const ROUNDS: usize = 15;
const LEN: usize = 4096;

/// Moves no data.
struct Wire(Buf);

impl Transfer for Wire {
    fn data_in_len(&self) -> usize {
        LEN
    }

    fn data_out_len(&self) -> usize {
        LEN
    }

    async fn buffer(&mut self, len: usize) -> Result<Buf, Disconnected> {
        Ok(self.0.slice(..len))
    }

    async fn fetch(&mut self, len: usize) -> Result<Buf, Disconnected> {
        Ok(self.0.slice(..len))
    }

    async fn push(&mut self, buf: Buf) -> Result<(), Disconnected> {
        black_box(buf);
        Ok(())
    }
}

impl Link for Wire {
    fn settled(&self) -> Pin<Box<dyn Future<Output = ()>>> {
        Box::pin(async {})
    }
}

struct Host(Session, Wire);

impl Host {
    async fn new() -> Self {
        let disk = Arc::new(NullBdev::new(1 << 30, 512).unwrap());
        let unit = LogicalUnit::new(disk, Identity::from_random([1; 16]));
        let id = NexusId { initiator: [1; 16], target: [2; 16], port: 1 };
        let nexus = Nexus::new(id, LunMap::from_iter([(0, unit, Access::ReadWrite)]));
        let buf = buffer(LEN).await.unwrap();
        let mut host = Self(Session::open(nexus, Rc::new(Wire(buf.clone()))), Wire(buf));
        assert!(!host.send(&cdb::test_unit_ready()).await, "a login starts with a unit attention");
        host
    }

    async fn send(&mut self, cdb: &[u8]) -> bool {
        let mut task = self.0.begin(Lun::new(0), 0, TaskAttribute::Simple);
        let outcome = task.execute(black_box(cdb), &mut self.1).await;
        matches!(outcome, Outcome::Ended(Ending { status: Status::GOOD, .. }))
    }

    /// Registers, and takes an Exclusive Access, Registrants Only reservation.
    async fn reserve(&mut self) {
        for (action, key_at) in [(0, 15), (1, 7)] {
            self.1.0.fill(0);
            self.1.0.write(key_at, &[1]);
            assert!(self.send(&[0x5f, action, 6, 0, 0, 0, 0, 0, 24, 0]).await);
        }
    }

    async fn nanoseconds_each(&mut self, cdb: &[u8]) -> f64 {
        let start = Instant::now();
        for _ in 0..COMMANDS {
            assert!(self.send(cdb).await);
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(COMMANDS)
    }
}

fn main() {
    block_on(async {
        let mut hosts = [Host::new().await, Host::new().await];
        hosts[1].reserve().await;
        println!("| ns a command | No reservation | Reserved |\n|---|---|---|");
        for (name, cdb) in
            [("READ", cdb::read(8, 8)), ("WRITE", cdb::write(8, 8, Stability::Cached))]
        {
            let mut samples = [Vec::new(), Vec::new()];
            for _ in 0..ROUNDS {
                for (host, samples) in hosts.iter_mut().zip(&mut samples) {
                    samples.push(host.nanoseconds_each(&cdb).await);
                }
            }
            samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
            println!("| {name} | {:.1} | {:.1} |", samples[0][ROUNDS / 2], samples[1][ROUNDS / 2]);
        }
    });
}
