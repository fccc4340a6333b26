//! One poller's virtqueue: what is in flight on it, and sending that again after a restart.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_lite::future;
use millrace_reactor::{
    Arena, Buf, Idling, Source, WaitList, now, oneshot, sleep, spawn, warn_limited, watch,
};

use super::link::{Link, Standing};
use super::ring::{self, Command, Ring};
use super::session::Session;
use crate::overdue::Late;
use crate::{IoError, IoResult, Pending};

const PATROL_PERIOD: Duration = Duration::from_millis(250);

thread_local! {
    static QUEUES: RefCell<Vec<Weak<Queue>>> = const { RefCell::new(Vec::new()) };
}

struct Job {
    command: Command,
    /// Where the data of a read is wanted, if the back end cannot reach that.
    copy_to: Option<Buf>,
    since: Instant,
    caller: Caller,
}

enum Caller {
    Waiting(oneshot::Sender<IoResult>),
    /// It has been told of a failure. The slot and the buffer are kept for the back end.
    Gone {
        _late: Late,
    },
}

struct State {
    /// While there is a back end that can be believed.
    live: Option<(Ring, Arc<Session>)>,
    jobs: Vec<Option<Job>>,
    free: Vec<u16>,
}

pub struct Queue {
    pub link: Arc<Link>,
    pub lending: Rc<Arena>,
    pub reserve: Arena,
    /// Woken when a slot comes free, and when requests have been given up.
    pub room: WaitList,
    busy: WaitList,
    index: usize,
    state: RefCell<State>,
}

impl Queue {
    /// `None` if other threads have all the queues. A thread keeps its own while the disk lives,
    /// since a fabric may hold its buffers for longer than any channel.
    pub fn of_this_poller(link: &Arc<Link>) -> Option<Rc<Self>> {
        let known = QUEUES.with_borrow_mut(|queues| {
            queues.retain(|queue| queue.strong_count() > 0);
            queues.iter().filter_map(Weak::upgrade).find(|queue| Arc::ptr_eq(&queue.link, link))
        });
        known.or_else(|| Some(Self::new(link, link.free_queues.lock().pop()?)))
    }

    fn new(link: &Arc<Link>, index: usize) -> Rc<Self> {
        let arena =
            |offset, classes| Arena::new(&link.memory, index * ring::QUEUE_LEN + offset, classes);
        let queue = Rc::new(Self {
            link: link.clone(),
            lending: Rc::new(arena(ring::LENDING, &ring::LENDING_BUFFERS[..])),
            reserve: arena(ring::RESERVE, &[ring::RESERVE_BUFFERS]),
            room: WaitList::default(),
            busy: WaitList::default(),
            index,
            state: RefCell::new(State {
                live: None,
                jobs: (0..ring::SLOTS).map(|_| None).collect(),
                free: (0..ring::SLOTS).rev().collect(),
            }),
        });
        QUEUES.with_borrow_mut(|queues| queues.push(Rc::downgrade(&queue)));
        watch(&queue);
        let kept = queue.clone();
        spawn(async move { future::or(kept.follow_link(), kept.patrol()).await });
        queue
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.state.borrow().free.is_empty()
    }

    #[inline]
    pub fn count_copy(&self, len: u64) {
        let count = &self.link.copied[self.index].0;
        count.store(count.load(Relaxed) + len, Relaxed);
    }

    fn is_idle(&self) -> bool {
        self.state.borrow().free.len() == usize::from(ring::SLOTS)
    }

    /// There must be room.
    #[inline]
    pub fn start(&self, command: Command, copy_to: Option<Buf>) -> Pending {
        let (state, (sender, pending)) = (&mut *self.state.borrow_mut(), Pending::later());
        let slot = state.free.pop().expect("a free slot");
        if let Some((ring, _)) = &mut state.live {
            ring.push(slot, &command);
        }
        let caller = Caller::Waiting(sender);
        state.jobs[usize::from(slot)] = Some(Job { command, copy_to, since: now(), caller });
        self.busy.wake_all();
        pending
    }

    /// Ends when the disk is closed.
    async fn follow_link(&self) {
        loop {
            let changed = self.link.changed.listen();
            match self.link.standing() {
                Standing::Closed => return,
                Standing::Away => changed.await,
                Standing::Connected(session) => {
                    self.resume(&session);
                    let alarm = async {
                        let error =
                            millrace_reactor::ring::alarm(session.doorbells[self.index].call())
                                .await;
                        warn_limited!("cannot wait for a vhost-user back end: {error}");
                        session.hang_up();
                        future::pending().await
                    };
                    future::or(self.until_replaced(&session), alarm).await;
                    self.poll();
                    self.state.borrow_mut().live = None;
                }
            }
        }
    }

    async fn until_replaced(&self, session: &Arc<Session>) {
        loop {
            let changed = self.link.changed.listen();
            if !matches!(self.link.standing(), Standing::Connected(now) if Arc::ptr_eq(&now, session))
            {
                return;
            }
            changed.await;
        }
    }

    /// A back end takes a new connection only when it is done with the old one's requests.
    fn resume(&self, session: &Arc<Session>) {
        let State { live, jobs, free } = &mut *self.state.borrow_mut();
        let mut ring = Ring::adopt(&self.link.memory, self.index);
        for (slot, job) in (0..).zip(jobs) {
            if job.take_if(|job| matches!(job.caller, Caller::Gone { .. })).is_some() {
                free.push(slot);
            }
            job.iter().for_each(|job| ring.push(slot, &job.command));
        }
        *live = Some((ring, session.clone()));
        self.room.wake_all();
    }

    async fn patrol(&self) {
        loop {
            self.busy.until(|| (!self.is_idle()).then_some(())).await;
            sleep(PATROL_PERIOD).await;
            // After a stall of this thread, answers may be waiting.
            self.poll();
            let is_overdue = |job: &Job| now() - job.since >= self.link.settings.timeout;
            if self.give_up(is_overdue) {
                let name = self.link.settings.socket.display();
                warn_limited!(
                    "the back end at {name} does not answer; requests fail until it does"
                );
            }
        }
    }

    /// True if there were any to give up.
    fn give_up(&self, is_hopeless: impl Fn(&Job) -> bool) -> bool {
        let (mut state, mut any) = (self.state.borrow_mut(), false);
        let jobs = state.jobs.iter_mut().flatten().filter(|job| is_hopeless(job));
        for job in jobs.filter(|job| matches!(job.caller, Caller::Waiting(_))) {
            // Dropping the sender reports the disk as offline.
            (job.caller, job.copy_to) = (Caller::Gone { _late: self.link.overdue.add() }, None);
            any = true;
        }
        self.room.wake_all();
        any
    }

    /// True if any request had ended.
    #[inline]
    fn reap(&self) -> Result<bool, &'static str> {
        let State { live: Some((ring, _)), jobs, free } = &mut *self.state.borrow_mut() else {
            return Ok(false);
        };
        let before = free.len();
        while free.len() < usize::from(ring::SLOTS)
            && let Some((slot, status)) = ring.pop()?
        {
            let job = jobs[usize::from(slot)].take().ok_or("it has answered a request twice")?;
            free.push(slot);
            if let (Command::Read { into, .. }, Some(wanted), 0) =
                (&job.command, &job.copy_to, status)
            {
                wanted.copy_from(into);
            }
            if let Caller::Waiting(sender) = job.caller {
                sender.send(match status {
                    0 => Ok(()),
                    2 => Err(IoError::Unsupported),
                    _ => Err(IoError::Failed),
                });
            }
        }
        Ok(free.len() > before)
    }

    #[cold]
    fn distrust(&self, why: &str) {
        warn_limited!("dropping the back end at {}: {why}", self.link.settings.socket.display());
        self.give_up(|_| true);
        self.state.borrow_mut().live.take().inspect(|(_, session)| session.hang_up());
    }

    fn want_signal(&self, wanted: bool) {
        self.state.borrow().live.iter().for_each(|(ring, _)| ring.want_signal(wanted));
    }
}

impl Source for Queue {
    fn poll(&self) -> bool {
        let found = self.reap().unwrap_or_else(|why| {
            self.distrust(why);
            true
        });
        if found {
            self.room.wake_all();
        }
        found
    }

    fn flush(&self) {
        if let Some((ring, session)) = &mut self.state.borrow_mut().live
            && ring.publish()
        {
            session.doorbells[self.index].kick();
        }
    }

    fn arm(&self) {
        self.want_signal(true);
    }

    fn disarm(&self) {
        self.want_signal(false);
    }

    fn idling(&self) -> Idling {
        Idling::Spin
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.is_idle() {
            self.link.free_queues.lock().push(self.index);
        }
    }
}
