//! A logged-in channel: takes each IU in order, and starts its task.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use millrace_meter::Gauge;
use millrace_reactor::{WaitList, spawn, spawn_with, timeout, warn_limited};
use millrace_scsi::{Link, Nexus, Session};
use millrace_transport::{Connection, Message, RemoteSegment};

use super::roster::{Order, Seat};
use super::{Counters, SessionInfo, command};
use crate::protocol::{
    Credits, Descriptor, HEAD_LEN, InitiatorIu, Malformed, Response, Terms, target_logout,
};

/// How long a host gets to take the last responses of a target that is stopping.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Dismissal {
    #[error("a newer login has replaced it")]
    Replaced,
    #[error("it is no longer allowed")]
    Revoked,
    #[error("what it has sent to one of its disks may be stale")]
    Stale,
    #[error("the target is stopping")]
    Stopping,
}

pub(super) struct Channel {
    pub connection: Connection,
    pub session: Session,
    pub terms: Terms,
    pub gauge: Gauge,
    pub counters: RefCell<Counters>,
    /// Emptied lists of segments, kept so that indirect descriptors allocate nothing.
    pub spare_tables: RefCell<Vec<Vec<RemoteSegment>>>,
    credits: Credits,
    in_flight: Cell<usize>,
    drained: WaitList,
}

struct Wire(Connection);

impl Link for Wire {
    fn settled(&self) -> Pin<Box<dyn Future<Output = ()>>> {
        let connection = self.0.clone();
        Box::pin(async move { connection.settled().await })
    }

    fn answers(&self) -> Pin<Box<dyn Future<Output = bool>>> {
        let connection = self.0.clone();
        Box::pin(async move { connection.ping().await.is_ok() })
    }
}

impl Channel {
    pub fn new(connection: Connection, nexus: Arc<Nexus>, terms: Terms, gauge: Gauge) -> Rc<Self> {
        Rc::new(Self {
            session: Session::open(nexus, Rc::new(Wire(connection.clone()))),
            connection,
            terms,
            gauge,
            counters: RefCell::new(Counters { logins: 1, ..Counters::default() }),
            spare_tables: RefCell::new(Vec::with_capacity(terms.credits as usize)),
            credits: Credits::new(terms.credits),
            in_flight: Cell::new(0),
            drained: WaitList::default(),
        })
    }

    /// Returns once the connection is gone and all its disk operations have ended.
    pub async fn serve(self: Rc<Self>, seat: &Seat, poller: usize) -> Counters {
        let stopping = Cell::new(false);
        let stop = WaitList::default();
        let obey = async {
            loop {
                match seat.orders.recv().await {
                    Ok(Order::Report(asker)) => drop(asker.send(self.report(seat, poller))),
                    Ok(Order::Leave(Dismissal::Stopping)) => {
                        stopping.set(true);
                        stop.wake_all();
                    }
                    Ok(Order::Leave(why)) => self.connection.close(why),
                    Err(_) => std::future::pending().await,
                }
            }
        };
        let work = async {
            // A task of its own, so that an IU wakes nothing but the loop that takes it.
            let (_keep_taking, stop_taking) = millrace_reactor::oneshot::channel::<()>();
            let channel = self.clone();
            spawn(async move { channel.take_ius().or(async { _ = stop_taking.await }).await });
            let closed = async { _ = self.connection.closing().await };
            closed.or(stop.until(|| stopping.get().then_some(()))).await;
            drop(_keep_taking);
            self.wind_down().await;
        };
        work.or(obey).await;
        self.totals()
    }

    async fn wind_down(&self) {
        let drained = || self.drained.until(|| (self.in_flight.get() == 0).then_some(()));
        drained().or(async { _ = self.connection.closing().await }).await;
        let farewell = async {
            if self.connection.send(&target_logout()).await.is_ok() {
                self.connection.settled().await;
            }
        };
        timeout(FAREWELL_LIMIT, farewell).await;
        self.connection.close(Dismissal::Stopping);
        self.session.abort_all();
        drained().await;
        self.connection.ended().await;
    }

    async fn take_ius(self: &Rc<Self>) {
        let mut whole = vec![0; InitiatorIu::MAX_PARSED_LEN.min(self.terms.it_iu_len as usize)];
        while let Ok(message) = self.connection.receive().await {
            self.connection.watch_for_crowd();
            if let Err(why) = self.take(message, &mut whole) {
                self.expel(why);
            }
        }
    }

    #[inline]
    fn take(self: &Rc<Self>, message: Message, whole: &mut [u8]) -> Result<(), Malformed> {
        // Most IUs parse from their first cache line, which spares copying their data or tables.
        let iu = InitiatorIu::parse(message.copy_start(&mut [0; HEAD_LEN]))
            .or_else(|_| InitiatorIu::parse(message.copy_start(whole)))?;
        if !matches!(iu, InitiatorIu::Logout) && !self.credits.spend() {
            return Err(Malformed("it was sent with no credit left"));
        }
        match iu {
            InitiatorIu::Command(command) if command::at_once(self, &command, &message) => {
                // The receive goes back ahead of its credit.
                drop(message);
                let good = self.with_credits(Response { tag: command.tag, ..Response::default() });
                self.connection.send_at_once(
                    good.encode(&mut [0; Response::MAX_SENT_LEN]),
                    command.key_to_revoke(),
                );
            }
            InitiatorIu::Command(command) => {
                let in_iu = |descriptor| {
                    matches!(descriptor, Descriptor::Listed { .. } | Descriptor::Immediate { .. })
                };
                let needed = in_iu(command.data_out) || in_iu(command.data_in);
                let task = self.session.begin(command.lun, command.tag, command.attribute);
                let (request, message) = (self.request(), needed.then_some(message));
                spawn_with(|| command::execute(request, command, task, message));
            }
            InitiatorIu::TaskManagement(iu) => spawn(command::manage(self.request(), iu)),
            InitiatorIu::Logout => self.connection.close("it sent a logout"),
        }
        Ok(())
    }

    #[cold]
    pub fn expel(&self, why: Malformed) {
        warn_limited!("disconnecting {}: {why}", self.connection.path().peer);
        self.connection.close(why);
    }

    #[inline]
    fn request(self: &Rc<Self>) -> InFlight {
        self.in_flight.set(self.in_flight.get() + 1);
        InFlight(self.clone())
    }

    /// Ends a request that gets no response. Its credit goes back with the next one.
    #[inline]
    pub fn end_silently(&self) {
        self.credits.release();
    }

    #[inline]
    fn with_credits<'a>(&self, response: Response<'a>) -> Response<'a> {
        self.credits.release();
        Response { credits: self.credits.grant().cast_signed(), ..response }
    }

    #[inline]
    pub async fn respond(&self, response: Response<'_>, revoke: Option<u32>) {
        let response = self.with_credits(response);
        let iu = &mut [0; Response::MAX_SENT_LEN];
        let _ = self.connection.send_revoking(response.encode(iu), revoke).await;
    }

    fn totals(&self) -> Counters {
        let traffic = self.connection.traffic();
        Counters {
            doorbells: traffic.doorbells,
            work_requests: traffic.work_requests,
            completions: traffic.completions,
            copies: traffic.copies,
            waits_for_send_queue: traffic.waits_for_send_queue,
            waits_for_buffer: traffic.waits_for_buffer,
            ..*self.counters.borrow()
        }
    }

    fn report(&self, seat: &Seat, poller: usize) -> SessionInfo {
        SessionInfo {
            applicant: seat.member.applicant.clone(),
            poller,
            it_iu_len: self.terms.it_iu_len,
            commands_in_flight: self.in_flight.get(),
            counters: self.totals(),
        }
    }
}

/// Counts a request against its channel until dropped.
pub(super) struct InFlight(pub Rc<Channel>);

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        self.0.in_flight.set(self.0.in_flight.get() - 1);
        if self.0.in_flight.get() == 0 {
            self.0.drained.wake_all();
        }
    }
}
