//! The one way to act on a logical unit across pollers: hold new commands, tell every poller,
//! wait for each to drain, act, release.
//!
//! What holds new commands is a change to the unit's state: a [`Hold`] on a range, a unit
//! attention, a reservation or a new LUN map. A poller that has received an [`Order`] has seen
//! that change, so whatever it starts afterwards obeys it, and the order covers the rest.
//!
//! An order waits for another host's commands only while they are in the back end. So a host that
//! stops answering in the middle of a transfer holds up nobody else.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures_channel::oneshot;

use crate::LogicalUnit;
use crate::nexus::Login;
use crate::reservations::Path;

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const NONE: Self = Self { start: 0, end: 0 };
    pub const ALL: Self = Self { start: 0, end: u64::MAX };

    #[inline]
    pub fn len(self) -> u64 {
        self.end - self.start
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The offset and length of each piece of at most `step` bytes.
    #[inline]
    pub fn chunks(self, step: usize) -> Chunks {
        Chunks { rest: self, step }
    }
}

pub(crate) struct Chunks {
    rest: Span,
    step: usize,
}

impl Iterator for Chunks {
    type Item = (u64, usize);

    #[inline]
    fn next(&mut self) -> Option<(u64, usize)> {
        let offset = self.rest.start;
        let len = usize::try_from(self.rest.len()).map_or(self.step, |left| left.min(self.step));
        self.rest.start += len as u64;
        (len > 0).then_some((offset, len))
    }
}

/// What each poller is to wait for, among the commands that it has begun.
#[derive(Clone, Debug)]
pub(crate) enum Order {
    /// Back-end I/O within the span has ended.
    Range(Span),
    /// These hosts' commands are aborted, with TASK ABORTED, and have left the back end.
    Fence(Vec<Path>),
    /// The same for every host but this one, if the reset came from one.
    FenceOthers(Option<Login>),
    /// The same for one host's commands at one LUN, which no longer leads to this unit.
    Unmap(Login, u16),
    /// The host's commands have ended in their own way, and so have their transfers.
    Finish(Login),
    /// The host's command with this tag has ended with no response, and so have its transfers.
    Abort(Login, u64),
}

pub(crate) struct Letter {
    pub order: Order,
    /// Dropped once the order is carried out.
    pub _done: oneshot::Sender<()>,
}

pub(crate) type Mailbox = async_channel::Sender<Letter>;

impl LogicalUnit {
    /// Sends `order` to every poller at once; the future waits until all have carried it out.
    pub(crate) fn drain(&self, order: &Order) -> impl Future<Output = ()> + Send + use<> {
        let mut replies = Vec::new();
        self.state().stations.retain(|mailbox| {
            let (_done, reply) = oneshot::channel();
            replies.push(reply);
            mailbox.try_send(Letter { order: order.clone(), _done }).is_ok()
        });
        async {
            for reply in replies {
                let _ = reply.await;
            }
        }
    }
}

/// The ranges that are held or waited for, in order of arrival.
#[derive(Default)]
pub(crate) struct Holds {
    line: Vec<Claim>,
    tickets: u64,
}

struct Claim {
    ticket: u64,
    span: Span,
    waker: Option<Waker>,
}

impl Holds {
    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub fn cover(&self, span: Span) -> bool {
        self.line.iter().any(|claim| claim.span.overlaps(span))
    }

    fn place_of(&self, ticket: u64) -> usize {
        self.line.partition_point(|claim| claim.ticket < ticket)
    }
}

/// A place in the line for a range. Back-end I/O that overlaps it waits until it is dropped.
pub(crate) struct Hold {
    unit: Arc<LogicalUnit>,
    ticket: u64,
    span: Span,
}

impl Hold {
    pub fn queue(unit: &Arc<LogicalUnit>, span: Span) -> Self {
        let ticket = unit.change(|state| {
            let holds = &mut state.holds;
            holds.tickets += 1;
            holds.line.push(Claim { ticket: holds.tickets, span, waker: None });
            holds.tickets
        });
        Self { unit: unit.clone(), ticket, span }
    }

    /// Waits for the overlapping holds that came earlier.
    pub async fn turn(&self) {
        poll_fn(|context| {
            let holds = &mut self.unit.state().holds;
            let at = holds.place_of(self.ticket);
            if !holds.line[..at].iter().any(|earlier| earlier.span.overlaps(self.span)) {
                return Poll::Ready(());
            }
            holds.line[at].waker = Some(context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Waits until nothing else is using the range.
    pub async fn quiesce(&self) {
        self.turn().await;
        self.unit.drain(&Order::Range(self.span)).await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.unit.change(|state| {
            let at = state.holds.place_of(self.ticket);
            state.holds.line.remove(at);
            for later in state.holds.line[at..].iter_mut().filter(|it| it.span.overlaps(self.span))
            {
                later.waker.take().into_iter().for_each(Waker::wake);
                // Whatever else waited for this hold overlaps that one too, and must wait on.
                if later.span.start <= self.span.start && self.span.end <= later.span.end {
                    break;
                }
            }
        });
    }
}
