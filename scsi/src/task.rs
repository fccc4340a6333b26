//! One command, from its arrival to its response.

use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future;
use millrace_bdev::{Exchange, IoError, Pending, Request, Stability};

use crate::commands::{self, Cdb, Command, Handler, read_write};
use crate::context::{Context, Port};
use crate::quiesce::{Hold, Span};
use crate::state::{Needs, View};
use crate::station::{Attachment, Entry, Fate, Station};
use crate::{Code, Disconnected, Nexus, Sense, SenseData, Status, Transfer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskAttribute {
    Simple,
    HeadOfQueue,
    Ordered,
    Aca,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ended(Ending),
    /// Aborted by its own host, or its channel is gone: send no response.
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub status: Status,
    pub sense: SenseData,
    /// The bytes that the command wanted beyond the host's buffer, in or out.
    pub overflow: usize,
}

/// Why a command did not end with GOOD status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// Boxed, so that the results of the common path fit in registers.
    Check(Box<Sense>),
    Status(Status),
    /// The host offered this much too little data-out.
    Short(usize),
    Silent,
}

impl From<Sense> for Stop {
    #[cold]
    fn from(sense: Sense) -> Self {
        Self::Check(Box::new(sense))
    }
}

impl From<Disconnected> for Stop {
    fn from(_: Disconnected) -> Self {
        Self::Silent
    }
}

/// For a command that ends well, its data-in overflow.
pub(crate) type Done = Result<usize, Stop>;

/// A command counts as in flight until this is dropped.
pub struct Task(Place);

enum Place {
    Unit(Seat),
    Unmapped(Arc<Nexus>),
}

/// A command's entry at a station.
pub(crate) struct Seat {
    pub attachment: Rc<Attachment>,
    key: usize,
    attribute: TaskAttribute,
}

impl Task {
    #[inline]
    pub(crate) fn on(attachment: Rc<Attachment>, tag: u64, attribute: TaskAttribute) -> Self {
        Self(Place::Unit(Seat::new(attachment, tag, attribute)))
    }

    pub(crate) fn unmapped(nexus: Arc<Nexus>) -> Self {
        Self(Place::Unmapped(nexus))
    }

    /// Holds the command back until `event`, or until it is aborted.
    pub async fn defer(&self, event: impl Future<Output = ()>) {
        match &self.0 {
            Place::Unit(seat) => drop(seat.await_or_abort(event).await),
            Place::Unmapped(_) => {}
        }
    }

    /// Runs the command. Poll it to its end: it may have I/O in the back end.
    #[inline]
    pub async fn execute(&mut self, cdb: &[u8], data: &mut impl Transfer) -> Outcome {
        let seat = match &self.0 {
            Place::Unit(seat) => seat,
            Place::Unmapped(nexus) => {
                return outcome(Box::pin(commands::unmapped(nexus, cdb, Port(data))).await, false);
            }
        };
        let (len, cdb) = (cdb.len(), &commands::pad(cdb));
        let done = 'done: {
            let command = match seat.admit_at_once(cdb, len) {
                Some(command) => command,
                None => match Box::pin(seat.admit(cdb, len)).await {
                    Ok(command) => command,
                    Err(stop) => break 'done Err(stop),
                },
            };
            match command.handler {
                Handler::Read => read_write::read(seat, cdb, data).await,
                Handler::Write => read_write::write(seat, cdb, data).await,
                Handler::Flush => read_write::flush(seat, cdb).await,
                Handler::Rare(_) if !command.can_be_shared() && seat.station().unit.is_shared() => {
                    Err(Sense::illegal(Code::INVALID_OPERATION_CODE).at(true, 0, None).into())
                }
                Handler::Rare(run) => run(Context { seat, cdb: *cdb, port: Port(data) }).await,
            }
        };
        match done {
            _ if seat.fate() == Fate::Silenced => Outcome::Silent,
            Ok(overflow) => {
                Outcome::Ended(Ending { status: Status::GOOD, sense: SenseData::NONE, overflow })
            }
            Err(_) => outcome(done, seat.attachment.view().modes.descriptor_sense),
        }
    }
}

#[cold]
fn outcome(done: Done, descriptor_sense: bool) -> Outcome {
    let (status, sense, overflow) = match done {
        Ok(overflow) => (Status::GOOD, None, overflow),
        Err(Stop::Silent) => return Outcome::Silent,
        Err(Stop::Status(status)) => (status, None, 0),
        Err(Stop::Check(sense)) => (Status::CHECK_CONDITION, Some(*sense), 0),
        Err(Stop::Short(lacking)) => {
            let sense = Sense::illegal(Code::INVALID_FIELD_IN_COMMAND_IU);
            (Status::CHECK_CONDITION, Some(sense), lacking)
        }
    };
    let sense = sense.map_or(SenseData::NONE, |sense| sense.encode(descriptor_sense));
    Outcome::Ended(Ending { status, sense, overflow })
}

impl TaskAttribute {
    /// Whether later simple commands wait for this one.
    #[inline]
    fn is_barrier(self) -> bool {
        matches!(self, Self::Ordered | Self::HeadOfQueue)
    }
}

impl Seat {
    #[inline]
    pub fn new(attachment: Rc<Attachment>, tag: u64, attribute: TaskAttribute) -> Self {
        let station = &attachment.station;
        let key = station.commands.borrow_mut().insert(Entry {
            owner: attachment.number,
            serial: station.next_serial(),
            tag,
            attribute,
            fate: Fate::Run,
            in_back_end: Span::NONE,
        });
        if attribute.is_barrier() {
            attachment.barriers.set(attachment.barriers.get() + 1);
        }
        Self { attachment, key, attribute }
    }

    /// A seat for the same command at another of the session's LUNs.
    pub fn beside(&self, lun: u16) -> Option<Self> {
        let tag = self.station().commands.borrow()[self.key].tag;
        Some(Self::new(
            self.attachment.desk.upgrade()?.attachment(lun)?,
            tag,
            TaskAttribute::Simple,
        ))
    }

    #[inline]
    pub fn station(&self) -> &Station {
        &self.attachment.station
    }

    #[inline]
    fn fate(&self) -> Fate {
        self.station().commands.borrow()[self.key].fate
    }

    /// Fails if the command has been aborted.
    #[inline]
    pub fn proceed(&self) -> Result<(), Stop> {
        match self.fate() {
            Fate::Run => Ok(()),
            Fate::Aborted => Err(Stop::Status(Status::TASK_ABORTED)),
            Fate::Silenced => Err(Stop::Silent),
        }
    }

    /// Waits for `event`, unless the command is aborted first.
    pub async fn await_or_abort(&self, event: impl Future<Output = ()>) -> Result<(), Stop> {
        future::or(self.station().changed.until(|| self.proceed().err().map(drop)), event).await;
        self.proceed()
    }

    /// Waits for the channel's earlier commands, as the task attributes demand (SAM-5 8.9).
    async fn await_turn(&self) -> Result<(), Stop> {
        let serial = self.station().commands.borrow()[self.key].serial;
        let blocks = |earlier: &Entry| {
            earlier.owner == self.attachment.number
                && earlier.serial < serial
                && match self.attribute {
                    TaskAttribute::Ordered => true,
                    TaskAttribute::Simple => earlier.attribute.is_barrier(),
                    TaskAttribute::HeadOfQueue | TaskAttribute::Aca => false,
                }
        };
        self.await_or_abort(self.station().until_none(blocks)).await
    }

    /// The command, if there is plainly nothing in its way.
    #[inline(always)]
    fn admit_at_once(&self, cdb: &Cdb, len: usize) -> Option<&'static Command> {
        let is_plain = self.attribute == TaskAttribute::Simple && self.fate() == Fate::Run;
        self.attachment.admits(&self.attachment.view(), cdb, len).filter(|_| is_plain)
    }

    async fn admit(&self, cdb: &Cdb, len: usize) -> Result<&'static Command, Stop> {
        self.await_turn().await?;
        if self.attribute == TaskAttribute::Aca {
            return Err(Sense::illegal(Code::INVALID_MESSAGE).into());
        }
        let command = commands::find(cdb);
        self.require(command.map_or(Needs::ATTENTION, |command| command.needs))?;
        Ok(command.and_then(|command| command.check(cdb, len).map(|()| command))?)
    }

    /// Fails, as the command then must, unless the host is granted all of `needs`.
    #[inline]
    pub fn require(&self, needs: Needs) -> Result<View, Stop> {
        let view = self.attachment.view();
        if view.grants.contains(needs) { Ok(view) } else { self.refusal(needs) }
    }

    #[cold]
    fn refusal(&self, needs: Needs) -> Result<View, Stop> {
        let Attachment { station, nexus, access, .. } = &*self.attachment;
        station.unit.change(|state| state.admit(nexus.login(), *access, needs))?;
        Ok(self.attachment.view())
    }

    /// Carries out `request` once no hold covers it.
    pub async fn submit(&self, mut request: Request) -> Result<(), Stop> {
        let (start, len) = request.range();
        let _hold = self.queue_behind_holds(Span { start, end: start + len }).await?;
        // Since the command began, the medium may have been protected or the cache turned off.
        if !matches!(request, Request::Read { .. }) {
            self.require(Needs::WRITABLE)?;
        }
        if let Request::Write { stability, .. } = &mut request
            && !self.attachment.view().modes.write_cache
        {
            *stability = Stability::Stable;
        }
        self.submit_now(request)?.await
    }

    /// Takes a place in the line, rather than waiting for it to empty, so as not to starve.
    async fn queue_behind_holds(&self, span: Span) -> Result<Option<Hold>, Stop> {
        let unit = &self.station().unit;
        if !self.attachment.view().held || !unit.state().holds.cover(span) {
            return Ok(None);
        }
        let hold = Hold::queue(unit, span);
        self.await_or_abort(hold.turn()).await?;
        Ok(Some(hold))
    }

    /// Starts `request` whatever is held: for the holder of its range, or when none is.
    #[inline(always)]
    pub fn submit_now(&self, request: Request) -> Result<InBackEnd<'_>, Stop> {
        self.proceed()?;
        let (start, len) = request.range();
        let reading = matches!(request, Request::Read { .. });
        let station = self.station();
        station.commands.borrow_mut()[self.key].in_back_end = Span { start, end: start + len };
        Ok(InBackEnd { seat: self, reading, pending: station.channel.clone().submit(request) })
    }

    /// Has a shared store compare and write, for the holder of the range.
    pub async fn exchange(&self, exchange: Exchange) -> Result<(), Stop> {
        self.proceed()?;
        let (station, start) = (self.station(), exchange.offset);
        let end = start + exchange.new.len() as u64;
        station.commands.borrow_mut()[self.key].in_back_end = Span { start, end };
        let pending = station.channel.clone().compare_and_write(exchange);
        InBackEnd { seat: self, reading: false, pending }.await
    }

    #[inline]
    pub async fn flush(&self) -> Result<(), Stop> {
        self.submit_now(Request::Flush)?.await
    }
}

/// A request that the back end is working on.
pub(crate) struct InBackEnd<'a> {
    seat: &'a Seat,
    reading: bool,
    pending: Pending,
}

impl Future for InBackEnd<'_> {
    type Output = Result<(), Stop>;

    #[inline(always)]
    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        let result = std::task::ready!(future::FutureExt::poll(&mut self.pending, context));
        let station = self.seat.station();
        station.commands.borrow_mut()[self.seat.key].in_back_end = Span::NONE;
        station.changed.wake_all();
        result.map_err(|error| self.failed(error)).into()
    }
}

impl InBackEnd<'_> {
    #[cold]
    fn failed(&self, error: IoError) -> Stop {
        if error == IoError::Failed {
            let failures = &mut self.seat.station().unit.state().failures;
            *(if self.reading { &mut failures.reads } else { &mut failures.writes }) += 1;
        }
        Sense::of(error, self.reading).into()
    }
}

impl Drop for Seat {
    #[inline]
    fn drop(&mut self) {
        self.station().commands.borrow_mut().remove(self.key);
        if self.attribute.is_barrier() {
            self.attachment.barriers.set(self.attachment.barriers.get() - 1);
        }
        self.station().changed.wake_all();
    }
}
