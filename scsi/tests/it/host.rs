//! A host with no transport, and a disk that can be stalled or made to fail.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::Duration;

use millrace_bdev::*;
use millrace_reactor::{Buf, buffer, oneshot, sleep, spawn, timeout, yield_now};
use millrace_scsi::*;
use parking_lot::Mutex;

pub const BLOCKS: u64 = 32 << 10;

pub fn identity() -> Identity {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    Identity::from_random([NEXT.fetch_add(1, SeqCst); 16])
}

pub fn unit_on(bdev: Arc<dyn Bdev>) -> Arc<LogicalUnit> {
    LogicalUnit::new(bdev, identity())
}

pub fn ram() -> Arc<RamBdev> {
    Arc::new(RamBdev::new(BLOCKS * 512, 512).unwrap())
}

pub fn map(units: &[&Arc<LogicalUnit>]) -> LunMap {
    (0..).zip(units).map(|(lun, unit)| (lun, Arc::clone(unit), Access::ReadWrite)).collect()
}

pub fn nexus_id(number: u8) -> NexusId {
    NexusId { initiator: [number; 16], target: [0xee; 16], port: number.into() }
}

/// Bytes from hex, in which spaces mean nothing.
pub fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

#[derive(Default)]
pub struct Data {
    pub out: Vec<u8>,
    pub fetched: usize,
    pub room: usize,
    pub received: Vec<u8>,
    /// Data-out does not arrive until this does.
    pub delay: Option<oneshot::Receiver<()>>,
}

impl Transfer for Data {
    fn data_in_len(&self) -> usize {
        self.room
    }

    fn data_out_len(&self) -> usize {
        self.out.len()
    }

    async fn buffer(&mut self, len: usize) -> Result<Buf, Disconnected> {
        assert!(len > 0);
        let buf = buffer(len).await.unwrap();
        buf.fill(0xdd);
        Ok(buf)
    }

    async fn fetch(&mut self, len: usize) -> Result<Buf, Disconnected> {
        if let Some(delay) = self.delay.take() {
            delay.await;
        }
        let buf = self.buffer(len).await?;
        buf.write(0, &self.out[self.fetched..][..len]);
        self.fetched += len;
        Ok(buf)
    }

    async fn push(&mut self, buf: Buf) -> Result<(), Disconnected> {
        self.received.extend(buf.to_vec());
        assert!(!buf.is_empty() && self.received.len() <= self.room);
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Sense(Sense),
    Status(Status),
    Silent,
}

pub type Reply = Result<Vec<u8>, Failure>;

pub const GOOD: Reply = Ok(Vec::new());
pub const ABORTED: Reply = Err(Failure::Status(Status::TASK_ABORTED));

pub const CONFLICT: Reply = Err(Failure::Status(Status::RESERVATION_CONFLICT));

pub fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

#[track_caller]
pub fn sense(reply: Reply) -> Sense {
    match reply {
        Err(Failure::Sense(sense)) => sense,
        other => panic!("expected sense data, not {other:?}"),
    }
}

/// The byte of the parameter list that the sense data points at.
#[track_caller]
pub fn bad_parameter(reply: Reply) -> u16 {
    let Sense { code, field, .. } = sense(reply);
    assert_eq!(
        (code, field.map(|it| it.in_cdb)),
        (Code::INVALID_FIELD_IN_PARAMETER_LIST, Some(false))
    );
    field.unwrap().byte
}

#[track_caller]
pub fn code(reply: Reply) -> Code {
    sense(reply).code
}

struct Idle;

impl Link for Idle {
    fn settled(&self) -> Pin<Box<dyn Future<Output = ()>>> {
        Box::pin(async {})
    }
}

pub struct Host {
    pub session: Session,
    pub lun: Lun,
}

impl Host {
    pub fn on(nexus: Arc<Nexus>) -> Self {
        Self { session: Session::open(nexus, Rc::new(Idle)), lun: Lun::new(0) }
    }

    /// Logs in, and takes the first unit attention of each LUN.
    pub async fn new(number: u8, luns: LunMap) -> Self {
        let mut host = Self::on(Nexus::new(nexus_id(number), luns.clone()));
        for (lun, ..) in luns.iter() {
            host.lun = Lun::new(lun);
            assert_eq!(host.attentions().await, [Code::NEXUS_LOSS]);
        }
        Self { lun: Lun::new(0), ..host }
    }

    pub async fn attentions(&self) -> Vec<Code> {
        let mut codes = Vec::new();
        while let Err(Failure::Sense(sense)) = self.run(&cdb::test_unit_ready(), &[]).await
            && sense.key == SenseKey::UNIT_ATTENTION
        {
            codes.push(sense.code);
        }
        codes
    }

    pub async fn exchange(&self, cdb: &[u8], data: &mut Data) -> Outcome {
        self.session.begin(self.lun, 0, TaskAttribute::Simple).execute(cdb, data).await
    }

    pub async fn run(&self, cdb: &[u8], out: &[u8]) -> Reply {
        let mut data = Data { out: out.to_vec(), room: 16 << 20, ..Data::default() };
        reply(self.exchange(cdb, &mut data).await, data)
    }

    pub async fn ask(&self, cdb: &str) -> Reply {
        self.run(&hex(cdb), &[]).await
    }

    pub async fn read(&self, lba: u64, blocks: u32) -> Reply {
        self.run(&cdb::read(lba, blocks), &[]).await
    }

    pub async fn write(&self, lba: u64, bytes: &[u8]) -> Reply {
        let blocks = u32::try_from(bytes.len() / 512).unwrap();
        self.run(&cdb::write(lba, blocks, Stability::Cached), bytes).await
    }

    /// Runs a command in a task of its own.
    pub fn start(
        &self,
        tag: u64,
        attribute: TaskAttribute,
        cdb: &[u8],
        mut data: Data,
    ) -> Job<Reply> {
        let (mut task, cdb) = (self.session.begin(self.lun, tag, attribute), cdb.to_vec());
        Job::start(async move { reply(task.execute(&cdb, &mut data).await, data) })
    }

    /// Starts to fill block `lba` with `byte`, which is also the tag.
    pub fn start_write(&self, lba: u64, byte: u8, attribute: TaskAttribute) -> Job<Reply> {
        let data = Data { out: vec![byte; 512], ..Data::default() };
        self.start(byte.into(), attribute, &cdb::write(lba, 1, Stability::Cached), data)
    }
}

fn reply(outcome: Outcome, data: Data) -> Reply {
    match outcome {
        Outcome::Silent => Err(Failure::Silent),
        Outcome::Ended(Ending { status: Status::GOOD, .. }) => Ok(data.received),
        Outcome::Ended(Ending { status: Status::CHECK_CONDITION, sense, .. }) => {
            Err(Failure::Sense(Sense::parse(sense.as_bytes()).unwrap()))
        }
        Outcome::Ended(ending) => Err(Failure::Status(ending.status)),
    }
}

pub struct Job<T>(oneshot::Receiver<T>);

impl<T: 'static> Job<T> {
    pub fn start(work: impl Future<Output = T> + 'static) -> Self {
        let (sender, receiver) = oneshot::channel();
        spawn(async move { sender.send(work.await) });
        Self(receiver)
    }

    pub async fn is_waiting(&mut self) -> bool {
        timeout(Duration::from_millis(30), &mut self.0).await.is_none()
    }

    pub async fn end(self) -> T {
        timeout(Duration::from_secs(30), self.0).await.expect("it never ended").unwrap()
    }
}

/// A RAM disk that is not read in place, and takes a turn of the poller over each request.
pub struct Slow {
    pub disk: Arc<RamBdev>,
    /// While set, writes wait before they land.
    pub stalled: AtomicBool,
    pub writes_begun: AtomicUsize,
    pub flushes: AtomicUsize,
    pub stable_writes: AtomicUsize,
    pub error: Mutex<Option<IoError>>,
    /// The next write stops half-way, for lack of space.
    pub tear: AtomicBool,
}

impl Slow {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            disk: ram(),
            stalled: false.into(),
            writes_begun: 0.into(),
            flushes: 0.into(),
            stable_writes: 0.into(),
            error: Mutex::default(),
            tear: false.into(),
        })
    }

    pub fn stall(&self, stalled: bool) {
        self.stalled.store(stalled, SeqCst);
    }

    pub async fn await_writes(&self, count: usize) {
        while self.writes_begun.load(SeqCst) < count {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

struct SlowChannel(Arc<Slow>, Rc<dyn Channel>);

impl Bdev for Slow {
    fn geometry(&self) -> Geometry {
        Geometry { write_cache: true, ..self.disk.geometry() }
    }

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        let inner = self.disk.clone().open();
        Rc::new(SlowChannel(self, inner))
    }
}

impl Channel for SlowChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        Pending::spawn(move || async move {
            yield_now().await;
            match request {
                Request::Write { offset, buf, stability } if self.0.tear.swap(false, SeqCst) => {
                    let half =
                        Request::Write { offset, buf: buf.slice(..buf.len() / 2), stability };
                    return self.1.clone().submit(half).await.and(Err(IoError::NoSpace));
                }
                Request::Write { stability, .. } => {
                    self.0.writes_begun.fetch_add(1, SeqCst);
                    self.0.stable_writes.fetch_add((stability == Stability::Stable).into(), SeqCst);
                    while self.0.stalled.load(SeqCst) {
                        sleep(Duration::from_millis(1)).await;
                    }
                }
                Request::Flush => drop(self.0.flushes.fetch_add(1, SeqCst)),
                _ => {}
            }
            let error = *self.0.error.lock();
            match error {
                Some(error) => Err(error),
                None => self.1.clone().submit(request).await,
            }
        })
    }
}

#[derive(Debug, Default)]
pub struct Store {
    pub record: Mutex<Option<Vec<u8>>>,
    pub full: Mutex<bool>,
}

impl Record for Store {
    fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.record.lock().clone())
    }

    fn save(&self, record: &[u8]) -> io::Result<()> {
        if *self.full.lock() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        *self.record.lock() = Some(record.into());
        Ok(())
    }
}

pub fn stored_unit(
    bdev: Arc<dyn Bdev>,
    reservations: &Arc<Store>,
    journal: &Arc<Store>,
    boot: &str,
) -> io::Result<Arc<LogicalUnit>> {
    let persistence = Some(Persistence {
        reservations: reservations.clone(),
        journal: journal.clone(),
        boot_id: boot.into(),
    });
    LogicalUnit::with_settings(
        bdev,
        Identity::new([0x66; 16], "stored"),
        UnitSettings { persistence, ..UnitSettings::default() },
    )
}
