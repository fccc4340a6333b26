//! One logged-in channel: credits, tags, and a command from its sending to its answer.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use millrace_reactor::{Buf, Semaphore, WaitList, now, spawn, warn_limited};
use millrace_scsi::cdb::Cdb;
use millrace_scsi::{Lun, Sense, Status, TaskAttribute, TaskFunction};
use millrace_srp::protocol::{
    Command, Descriptor, IMMEDIATE_OFFSET, LoginRequest, LoginResponse, Malformed, Residual,
    Response, ResponseCode, TargetIu, TaskManagement, credit_answer,
};
use millrace_transport::{Access, Closed, Connection, Limits, Message, QueueShape};

use super::dial::Ticket;

const MAX_COMMANDS: usize = 128;
/// For task management, and for what a target sends of its own accord.
const SPARE_RECEIVES: usize = 4;
/// A response with the longest sense data.
const RESPONSE_LEN: usize = 320;
/// A tag is a count of the slot's uses, above the slot's index.
const INDEX_BITS: u32 = 16;

pub(super) fn shape(limits: &Limits) -> QueueShape {
    let receives = limits.max_receives.min(MAX_COMMANDS + SPARE_RECEIVES);
    QueueShape { receives, message_len: RESPONSE_LEN, align_at: None }
}

#[derive(Clone, Copy)]
pub(super) enum Data<'a> {
    None,
    In(&'a Buf),
    Out(&'a Buf),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub status: Status,
    pub sense: Option<Sense>,
    pub residual: Residual,
}

/// Why a command has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unanswered {
    /// It never left.
    Unsent,
    /// It timed out, and the target has confirmed that it is over.
    Aborted,
    /// The connection ended first, so the target may yet carry it out.
    Lost,
}

#[derive(Clone, Copy)]
enum Reply {
    Command { status: Status, sense: Option<Sense>, data_out: Residual, data_in: Residual },
    Management(ResponseCode),
    Aborted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Command,
    Management,
}

#[derive(Default)]
struct Slot {
    tag: u64,
    /// Present from its sending until its reply.
    sent: Option<(Kind, Instant)>,
    reply: Option<Reply>,
    /// The key that the reply has revoked.
    revoked: Option<u32>,
    waker: Option<Waker>,
}

struct Table {
    slots: Vec<Slot>,
    free: Vec<usize>,
}

pub(super) struct Session {
    pub connection: Connection,
    pub command_timeout: Duration,
    lun: Lun,
    max_immediate_len: usize,
    target_revokes: bool,
    credits: Cell<i64>,
    table: RefCell<Table>,
    /// Lines up the commands beyond the credits granted at login, so that few wait for `capacity`.
    line: Semaphore,
    capacity: WaitList,
}

impl Session {
    /// Its tasks keep it until its connection is closed.
    pub fn start(
        connection: Connection,
        request: &LoginRequest,
        response: &LoginResponse,
        ticket: &Ticket,
    ) -> Rc<Self> {
        let it_iu_len = request.it_iu_len.min(response.max_it_iu_len) as usize;
        let immediate = request.immediate_offset.filter(|_| response.immediate);
        // One slot more than there are commands, for task management.
        let count = shape(&connection.path().limits).receives - SPARE_RECEIVES + 1;
        let slots = (0..count).map(|index| Slot { tag: index as u64, ..Slot::default() }).collect();
        let session = Rc::new(Self {
            connection,
            command_timeout: ticket.command_timeout,
            lun: ticket.lun,
            max_immediate_len: immediate.map_or(0, |at| it_iu_len.saturating_sub(at.into())),
            target_revokes: response.can_revoke,
            credits: Cell::new(response.credits.into()),
            table: RefCell::new(Table { slots, free: (0..count).rev().collect() }),
            line: Semaphore::new(count.min(response.credits as usize) - 1),
            capacity: WaitList::default(),
        });
        spawn(session.clone().take_responses());
        spawn(super::recovery::watch(session.clone()));
        session
    }

    /// Waits for a credit and a slot. Commands leave one of each for task management.
    #[inline]
    fn admit(&self, kind: Kind) -> impl Future<Output = Result<usize, Unanswered>> {
        let kept = u8::from(kind == Kind::Command);
        self.capacity.until(move || {
            let mut table = self.table.borrow_mut();
            if !self.connection.is_open() {
                return Some(Err(Unanswered::Unsent));
            } else if self.credits.get() <= kept.into() || table.free.len() <= kept.into() {
                return None;
            }
            self.credits.set(self.credits.get() - 1);
            table.free.pop().map(Ok)
        })
    }

    #[inline]
    fn tag(&self, index: usize, kind: Kind) -> u64 {
        let slot = &mut self.table.borrow_mut().slots[index];
        slot.tag = slot.tag.wrapping_add(1 << INDEX_BITS);
        slot.sent = Some((kind, now()));
        slot.tag
    }

    /// `None` if the connection closes first. The slot is free afterwards.
    #[inline]
    fn reply(&self, index: usize) -> impl Future<Output = Option<Reply>> {
        poll_fn(move |context| {
            let table = &mut *self.table.borrow_mut();
            let slot = &mut table.slots[index];
            if slot.reply.is_none() && self.connection.is_open() {
                slot.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            table.free.push(index);
            self.capacity.wake_all();
            Poll::Ready(slot.reply.take())
        })
    }

    /// When this returns, the target's key to the data no longer works. Poll it to its end.
    #[inline]
    pub async fn execute(&self, cdb: Cdb, data: Data<'_>) -> Result<Answer, Unanswered> {
        let connection = &self.connection;
        let _turn = match self.line.try_acquire(1) {
            Some(turn) => turn,
            None => self.line.acquire(1).await,
        };
        let (buf, access) = match data {
            Data::None => (None, Access::Read),
            Data::In(buf) => (Some(buf), Access::Write),
            Data::Out(buf) => (Some(buf), Access::Read),
        };
        let len = buf.map_or(0, Buf::len);
        let immediate = buf.filter(|_| access == Access::Read && len <= self.max_immediate_len);
        let copy = match buf {
            Some(buf) if immediate.is_none() && !connection.can_expose(buf) => {
                Some(self.stand_in(buf, access).await?)
            }
            _ => None,
        };
        let index = self.admit(Kind::Command).await?;
        let exposure = match copy.as_ref().or(buf).filter(|_| immediate.is_none()) {
            Some(buf) => Some(connection.expose(buf, access).await.map_err(unsent)?),
            None => None,
        };
        let direct =
            exposure.as_ref().map_or(Descriptor::None, |it| Descriptor::Direct(it.segment));
        let (data_out, data_in) = match (immediate, access) {
            (Some(_), _) => {
                (Descriptor::Immediate { len: len.try_into().expect("small") }, Descriptor::None)
            }
            (None, Access::Read) => (direct, Descriptor::None),
            (None, Access::Write) => (Descriptor::None, direct),
        };
        let (tag, attribute) = (self.tag(index, Kind::Command), TaskAttribute::Simple);
        let mut iu = [0; IMMEDIATE_OFFSET as usize];
        let revoke = self.target_revokes && exposure.as_ref().is_some_and(|it| it.is_window);
        let iu = Command { tag, lun: self.lun, attribute, cdb, data_out, data_in, revoke }
            .encode(&mut iu);
        match immediate {
            Some(buf) => connection.send_with(iu, Some(buf.clone()), None).await,
            None => connection.send(iu).await,
        }
        .map_err(unsent)?;

        let reply = self.reply(index).await;
        let revoked = self.table.borrow_mut().slots[index].revoked.take();
        if let Some(Err(exposure)) = exposure.map(|it| connection.try_revoke(it, revoked)) {
            connection.revoke(exposure).await;
        }
        let (status, sense, residual) = match (reply, access) {
            (Some(Reply::Command { status, sense, data_out, .. }), Access::Read) => {
                (status, sense, data_out)
            }
            (Some(Reply::Command { status, sense, data_in, .. }), Access::Write) => {
                (status, sense, data_in)
            }
            (Some(_), _) => return Err(Unanswered::Aborted),
            (None, _) => {
                connection.ended().await;
                return Err(Unanswered::Lost);
            }
        };
        if let (Data::In(buf), Some(copy)) = (data, &copy) {
            buf.copy_from(copy);
        }
        Ok(Answer { status, sense, residual })
    }

    /// A buffer that the target can be given, in place of one that it cannot.
    async fn stand_in(&self, buf: &Buf, access: Access) -> Result<Buf, Unanswered> {
        let copy = self.connection.buffer(buf.len()).await.map_err(unsent)?;
        if access == Access::Read {
            copy.copy_from(buf);
        }
        Ok(copy)
    }

    /// Whether the target carried `function` out. If this is dropped, close the connection.
    pub async fn manage(&self, function: TaskFunction) -> bool {
        let Ok(index) = self.admit(Kind::Management).await else { return false };
        let iu = TaskManagement::encode(self.tag(index, Kind::Management), self.lun, function);
        self.connection.send(&iu).await.is_ok()
            && matches!(self.reply(index).await, Some(Reply::Management(ResponseCode::COMPLETE)))
    }

    /// The commands that await an answer, and when each was sent.
    pub fn each_outstanding(&self, mut visit: impl FnMut(u64, Instant)) {
        for slot in &self.table.borrow().slots {
            if let Some((Kind::Command, sent)) = slot.sent {
                visit(slot.tag, sent);
            }
        }
    }

    /// Ends a command that the target has aborted, unless its answer came first.
    pub fn mark_aborted(&self, tag: u64) {
        let _ = self.settle(tag, None, |_| Ok(Reply::Aborted));
    }

    #[inline]
    fn settle(
        &self,
        tag: u64,
        key: Option<u32>,
        reply: impl FnOnce(Kind) -> Result<Reply, Malformed>,
    ) -> Result<(), Malformed> {
        let mut table = self.table.borrow_mut();
        let slot = table.slots.get_mut((tag & 0xffff) as usize).filter(|slot| slot.tag == tag);
        let Some(Slot { sent: sent @ Some(_), reply: place, revoked, waker, .. }) = slot else {
            return Err(Malformed("its tag is that of no request"));
        };
        *place = sent.take().map(|(kind, _)| reply(kind)).transpose()?;
        *revoked = key;
        waker.take().into_iter().for_each(Waker::wake);
        Ok(())
    }

    async fn take_responses(self: Rc<Self>) {
        let mut bytes = [0; RESPONSE_LEN];
        while let Ok(message) = self.connection.receive().await {
            self.connection.watch_for_crowd();
            match self.take(message, &mut bytes) {
                Ok(None) => {}
                Ok(Some(answer)) => _ = self.connection.send(&answer).await,
                Err(why) => {
                    warn_limited!("disconnecting from {}: {why}", self.connection.path().peer);
                    self.connection.close(why);
                }
            }
        }
        self.capacity.wake_all();
        let mut table = self.table.borrow_mut();
        table.slots.iter_mut().filter_map(|slot| slot.waker.take()).for_each(Waker::wake);
    }

    /// Gives what to send back, if anything.
    #[inline]
    fn take(&self, message: Message, bytes: &mut [u8]) -> Result<Option<[u8; 16]>, Malformed> {
        let (credits, answer) = match TargetIu::parse(message.copy_start(bytes))? {
            TargetIu::Response(response) => {
                self.settle(response.tag, message.revoked_key(), |kind| reply_in(&response, kind))?;
                (response.credits, None)
            }
            TargetIu::Request { opcode, tag, credits } => {
                (credits, Some(credit_answer(opcode, tag)))
            }
            TargetIu::Logout => {
                self.connection.close("the target logged us out");
                return Ok(None);
            }
        };
        self.credits.set(self.credits.get().saturating_add(credits.into()));
        self.capacity.wake_all();
        Ok(answer)
    }

    /// Whether commands can never be sent again: there is no credit, and no answer to bring any.
    pub fn is_starved(&self) -> bool {
        let table = self.table.borrow();
        self.credits.get() <= 1 && table.free.len() == table.slots.len()
    }
}

#[inline]
fn reply_in(response: &Response<'_>, kind: Kind) -> Result<Reply, Malformed> {
    let &Response { data_out, data_in, .. } = response;
    match (kind, response.code) {
        (Kind::Management, Some(code)) => Ok(Reply::Management(code)),
        (Kind::Management, None) => Err(Malformed("it answers task management with no result")),
        // With response data, the status means nothing.
        (Kind::Command, Some(_)) => Err(Malformed("it says that our command was invalid")),
        (Kind::Command, None) => {
            let sense = if response.sense.is_empty() { None } else { Sense::parse(response.sense) };
            Ok(Reply::Command { status: Status(response.status), sense, data_out, data_in })
        }
    }
}

fn unsent(_: Closed) -> Unanswered {
    Unanswered::Unsent
}
