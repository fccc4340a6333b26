//! What the simulation's own clients share: a connection that is made again when it fails, and
//! memory that is offered in pieces.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use millrace_reactor::{Buf, Semaphore, WaitList, oneshot, sleep, spawn, timeout};
use millrace_transport::{
    Access, Closed, Connection, Destination, Exposure, Path, QueueShape, RemoteSegment, Route,
};

use super::Patience;
use crate::chance;
use crate::fabric::{Place, SERVER};

const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const MAX_CALLS: usize = 16;

/// Makes the private data of a request.
type Greeter = Box<dyn Fn(&Path) -> Vec<u8>>;

/// How a protocol logs in and matches replies to calls.
pub struct Dialect {
    pub port: u16,
    pub reply_len: usize,
    pub greet: Greeter,
    /// How many calls may be in flight, from the acceptance and the latest reply.
    pub credits: fn(&[u8], Option<&[u8]>) -> usize,
    pub tag: fn(&[u8]) -> u64,
}

pub struct Caller {
    machine: usize,
    dialect: Rc<Dialect>,
    line: RefCell<Option<Rc<Line>>>,
    dialling: Semaphore,
}

pub struct Line {
    pub connection: Connection,
    credits: Cell<usize>,
    calls: RefCell<BTreeMap<u64, oneshot::Sender<Vec<u8>>>>,
    answered: WaitList,
}

impl Caller {
    pub fn new(machine: usize, dialect: Dialect) -> Self {
        let (line, dialling) = (RefCell::new(None), Semaphore::new(1));
        Self { machine, dialect: Rc::new(dialect), line, dialling }
    }

    /// Tries on one connection after another.
    pub async fn persist<T>(&self, attempt: impl AsyncFn(&Line) -> Result<T, Closed>) -> T {
        loop {
            let line = self.line().await;
            match attempt(&line).await {
                Ok(outcome) => return outcome,
                Err(Closed) => line.connection.ended().await,
            }
            let why = line.connection.closing().await;
            require!(!chance::is_faultless(), "a connection ends, though nothing failed: {why}");
        }
    }

    async fn line(&self) -> Rc<Line> {
        let (_turn, mut patience) = (self.dialling.acquire(1).await, Patience::new());
        loop {
            if let Some(line) = self.line.borrow().clone().filter(|it| it.connection.is_open()) {
                return line;
            }
            match timeout(ANSWER_LIMIT, self.dial()).await.flatten() {
                Some(line) => drop(self.line.replace(Some(line))),
                None => sleep(patience.pause("a client can never connect again")).await,
            }
        }
    }

    async fn dial(&self) -> Option<Rc<Line>> {
        let address = |machine| Place { machine, network: 0 }.address();
        let to = SocketAddr::from((address(SERVER), self.dialect.port));
        let destination = Destination::Ip { to, from: Some(address(self.machine).into()) };
        let route = Route::resolve(&destination).await.ok()?;
        // One more, for a message that answers nothing.
        let calls = MAX_CALLS.min(route.path.limits.max_receives - 1);
        let dialect = self.dialect.clone();
        let shape =
            QueueShape { receives: calls + 1, message_len: dialect.reply_len, align_at: None };
        let greeting = (dialect.greet)(&route.path);
        let (connection, acceptance) = route.connect(shape, &greeting).await.ok()?;
        let credits = Cell::new(calls.min((dialect.credits)(&acceptance, None)));
        let line = Rc::new(Line {
            connection,
            credits,
            calls: RefCell::default(),
            answered: WaitList::default(),
        });
        let listening = line.clone();
        spawn(async move {
            let line = listening;
            while let Ok(reply) = line.connection.receive().await.map(|it| it.payload().to_vec()) {
                line.credits.set(calls.min((dialect.credits)(&acceptance, Some(&reply))));
                match ((dialect.tag)(&reply), &mut *line.calls.borrow_mut()) {
                    (0, _) => line.connection.close("the server said goodbye"),
                    (tag, calls) => match calls.remove(&tag) {
                        Some(caller) => caller.send(reply),
                        None => violation!("call {tag:x} is answered again"),
                    },
                }
                line.answered.wake_all();
            }
        });
        Some(line)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.line.take().inspect(|line| line.connection.close("closed by this end"));
    }
}

impl Line {
    /// Sends `message` from the start of `room`, and gives the reply. No tag may be 0.
    pub async fn call(&self, tag: u64, room: &Buf, message: &[u8]) -> Result<Vec<u8>, Closed> {
        let exchange = async {
            let has_credit = || (self.calls.borrow().len() < self.credits.get()).then_some(());
            self.answered.until(has_credit).await;
            let (caller, reply) = oneshot::channel();
            self.calls.borrow_mut().insert(tag, caller);
            room.write(0, message);
            self.connection.send_with(&[], Some(room.slice(..message.len())), None).await.ok()?;
            timeout(ANSWER_LIMIT, reply).await?
        };
        let closed = async {
            self.connection.closing().await;
            None
        };
        exchange.or(closed).await.ok_or(Closed).inspect_err(|_| self.connection.close("no answer"))
    }
}

/// Memory that is offered to the server as up to `most` segments, in no order, under one key or
/// one each.
pub struct Offer {
    pub segments: Vec<RemoteSegment>,
    pieces: Vec<Buf>,
    exposures: Vec<Exposure>,
}

impl Offer {
    pub async fn new(
        line: &Line,
        area: Buf,
        access: Access,
        (granule, most): (usize, usize),
    ) -> Result<Self, Closed> {
        let cut = |_| chance::below(area.len().div_ceil(granule)) * granule;
        let mut cuts: Vec<_> = (0..chance::below(most)).map(cut).chain([0, area.len()]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut pieces: Vec<_> = cuts.windows(2).map(|it| area.slice(it[0]..it[1])).collect();
        chance::shuffle(&mut pieces);
        area.fill(0xee);
        let mut exposures = Vec::new();
        for buf in if chance::one_in(2) { std::slice::from_ref(&area) } else { &pieces } {
            exposures.push(line.connection.expose(buf, access).await?);
        }
        let segment = |(piece, exposure): (&Buf, &Exposure)| RemoteSegment {
            address: piece.as_ptr() as u64,
            len: piece.len() as u32,
            ..exposure.segment
        };
        let segments = pieces.iter().zip(exposures.iter().cycle()).map(segment).collect();
        Ok(Self { segments, pieces, exposures })
    }

    pub fn holding(self, mut bytes: &[u8]) -> Self {
        for piece in &self.pieces {
            piece.write(0, bytes.split_off(..piece.len()).expect("as many bytes as were offered"));
        }
        self
    }

    /// Gives what the memory holds.
    pub async fn withdraw(self, line: &Line) -> Vec<u8> {
        for exposure in self.exposures {
            line.connection.revoke(exposure).await;
        }
        self.pieces.iter().map(Buf::to_vec).collect::<Vec<_>>().concat()
    }
}
