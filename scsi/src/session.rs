//! One channel of a login: where commands begin, and task management.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use crate::quiesce::Order;
use crate::state::State;
use crate::station::{Attachment, Fate};
use crate::{Lun, Nexus, Task, TaskAttribute};

/// The transport's side of a session.
pub trait Link {
    /// Ends once every transfer that has been queued on the channel so far has ended.
    fn settled(&self) -> Pin<Box<dyn Future<Output = ()>>>;

    /// Whether the host can still be reached. If it cannot, this may take long.
    fn answers(&self) -> Pin<Box<dyn Future<Output = bool>>> {
        Box::pin(async { true })
    }
}

/// Each nexus has a task set of its own, so the two task-set functions do the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskFunction {
    AbortTask(u64),
    AbortTaskSet,
    ClearTaskSet,
    LogicalUnitReset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskResponse {
    Complete,
    IncorrectLun,
    /// The unit's other gateways could not be reached.
    Failed,
}

/// Stays on the poller that opened it.
pub struct Session(pub(crate) Rc<Desk>);

/// The part of a session that stations can reach.
pub(crate) struct Desk {
    pub nexus: Arc<Nexus>,
    pub link: Rc<dyn Link>,
    /// By LUN, made at first use.
    attachments: RefCell<Vec<Option<Rc<Attachment>>>>,
}

impl Desk {
    #[inline]
    pub fn attachment(self: &Rc<Self>, lun: u16) -> Option<Rc<Attachment>> {
        let known = self.attachments.borrow().get(usize::from(lun)).and_then(Clone::clone);
        known.or_else(|| self.attach(lun))
    }

    #[cold]
    fn attach(self: &Rc<Self>, lun: u16) -> Option<Rc<Attachment>> {
        let new =
            self.nexus.with_unit(lun, |unit, access| Attachment::new(self, lun, unit, access))?;
        let (mut attachments, at) = (self.attachments.borrow_mut(), usize::from(lun));
        if attachments.len() <= at {
            attachments.resize(at + 1, None);
        }
        Some(attachments[at].insert(new).clone())
    }

    pub fn detach(&self, attachment: &Rc<Attachment>) {
        let slot = &mut self.attachments.borrow_mut()[usize::from(attachment.lun)];
        slot.take_if(|known| Rc::ptr_eq(known, attachment));
    }
}

impl Session {
    pub fn open(nexus: Arc<Nexus>, link: Rc<dyn Link>) -> Self {
        Self(Rc::new(Desk { nexus, link, attachments: RefCell::default() }))
    }

    pub fn nexus(&self) -> &Arc<Nexus> {
        &self.0.nexus
    }

    /// Call this as each command arrives, so that ordering and task management see it.
    #[inline]
    pub fn begin(&self, lun: Lun, tag: u64, attribute: TaskAttribute) -> Task {
        match lun.number().and_then(|lun| self.0.attachment(lun)) {
            Some(attachment) => Task::on(attachment, tag, attribute),
            None => Task::unmapped(self.0.nexus.clone()),
        }
    }

    /// Returns once the host's affected commands have been dropped on every poller, and their
    /// transfers have ended. Only ABORT TASK keeps a command from responding: Linux waits for
    /// the others' responses even after a reset. A reset also ends other hosts' commands with
    /// TASK ABORTED, and none of them reaches the disk after it returns.
    pub async fn manage(&self, lun: Lun, function: TaskFunction) -> TaskResponse {
        let Some(lun) = lun.number() else { return TaskResponse::IncorrectLun };
        let (nexus, login) = (&self.0.nexus, self.0.nexus.login());
        let unit = nexus.with_unit(lun, |unit, _| unit.clone());
        let own = match function {
            TaskFunction::AbortTask(tag) => Order::Abort(login, tag),
            _ => Order::Finish(login),
        };
        let (mut drains, mut elsewhere) = (Vec::new(), None);
        if let (TaskFunction::LogicalUnitReset, Some(unit)) = (function, &unit) {
            unit.change(State::reset);
            drains.push(unit.drain(&Order::FenceOthers(Some(login))));
            elsewhere = Some(unit.bdev().stop_other_gateways());
        }
        drains.extend(unit.iter().chain(&nexus.former_units(lun)).map(|unit| unit.drain(&own)));
        for drained in drains {
            drained.await;
        }
        self.0.link.settled().await;
        if let Some(stopped) = elsewhere
            && stopped.await.is_err()
        {
            return TaskResponse::Failed;
        }
        unit.map_or(TaskResponse::IncorrectLun, |_| TaskResponse::Complete)
    }

    /// The channel is closing. Its commands start no more I/O, and end with no response as soon
    /// as they are out of the back end: keep polling them until then.
    pub fn abort_all(&self) {
        for attachment in self.0.attachments.borrow().iter().flatten() {
            attachment.station.condemn(Fate::Silenced, |entry| entry.owner == attachment.number);
        }
    }
}
