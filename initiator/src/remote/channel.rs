//! One poller's channel to a remote disk: picks a path, and sees a command through its failures.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use millrace_bdev::{Channel, IoError, IoResult, Pending, Request};
use millrace_reactor::{BufferCache, now, oneshot, sleep, sleep_until, spawn, warn_limited};
use millrace_scsi::cdb::Cdb;
use millrace_scsi::{Code, SenseKey, Status};
use millrace_srp::protocol::Residual;

use super::board::Board;
use super::error::{ConnectError, PathError};
use super::lane::{Lane, Lanes};
use super::probe::{DiskLimits, Prober};
use super::session::{Answer, Data, Unanswered};
use super::supervisor::PATIENT_LIMIT;
use super::{RemoteDisk, requests};

const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// Retries that are made however short the time for them is: each event costs a command one.
const FREE_RETRIES: u32 = 8;

thread_local! {
    static CHANNELS: RefCell<Vec<Weak<DiskChannel>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct DiskChannel {
    disk: Arc<RemoteDisk>,
    lanes: Rc<Lanes>,
    /// The board as of `seen`: the lane to use, and the disk's limits.
    seen: Cell<u64>,
    chosen: RefCell<Option<Lane>>,
    limits: Cell<DiskLimits>,
    no_path_since: Cell<Option<Instant>>,
    _stop_following: Vec<oneshot::Sender<()>>,
}

impl DiskChannel {
    pub fn of_this_poller(disk: &Arc<RemoteDisk>) -> Rc<Self> {
        CHANNELS.with_borrow_mut(|channels| {
            channels.retain(|channel| channel.strong_count() > 0);
            let is_it = |channel: &Rc<Self>| Arc::ptr_eq(&channel.disk, disk);
            channels.iter().filter_map(Weak::upgrade).find(is_it).unwrap_or_else(|| {
                let channel = Rc::new(Self::new(disk.clone()));
                channels.push(Rc::downgrade(&channel));
                channel
            })
        })
    }

    fn new(disk: Arc<RemoteDisk>) -> Self {
        let paths = disk.board.lun_of.len();
        let lanes = Lanes::new(paths);
        let follow = |path| {
            let (stop, stopped) = oneshot::channel();
            let (lanes, board) = (lanes.clone(), disk.board.clone());
            spawn(async move { async { _ = stopped.await }.or(lanes.follow(&board, path)).await });
            stop
        };
        Self {
            _stop_following: (0..paths).map(follow).collect(),
            seen: Cell::new(disk.board.version()),
            limits: Cell::new(disk.board.limits()),
            chosen: RefCell::new(None),
            no_path_since: Cell::new(None),
            disk,
            lanes,
        }
    }

    #[inline]
    pub fn board(&self) -> &Board {
        &self.disk.board
    }

    #[inline]
    pub fn limits(&self) -> DiskLimits {
        if self.seen.get() != self.board().version() {
            self.choose();
        }
        self.limits.get()
    }

    #[inline]
    fn lane(&self) -> Option<Lane> {
        let current = |lane: &Lane| {
            self.seen.get() == self.board().version() && lane.session.connection.is_open()
        };
        let chosen = self.chosen.borrow().clone();
        chosen.filter(current).or_else(|| self.choose())
    }

    /// The first path that is up and joined, unless a lost command has yet to be fenced.
    #[cold]
    fn choose(&self) -> Option<Lane> {
        let board = self.board();
        let lane = board.read(|state| {
            self.seen.set(board.version());
            self.limits.set(state.limits());
            let joined = self.lanes.joined.borrow();
            let usable = |lane: &&Lane| {
                state.ticket(lane.life).is_some() && lane.session.connection.is_open()
            };
            let lane = joined.iter().flatten().find(usable).filter(|_| !state.in_doubt())?;
            // A better path that is still being joined changes nothing on the board when it is.
            let best = state.paths.iter().position(|path| path.ticket.is_some());
            Some((lane.clone(), best == Some(lane.life.path)))
        });
        self.chosen.replace(lane.clone().filter(|(_, best)| *best).map(|(lane, _)| lane));
        if lane.is_some() {
            self.no_path_since.set(None);
        }
        lane.map(|(lane, _)| lane)
    }

    /// `None` if the disk is closed.
    async fn next_lane(&self) -> Option<Lane> {
        let board = self.board();
        loop {
            if let Some(lane) = self.choose() {
                return Some(lane);
            }
            let seen = self.seen.get();
            let changed = board
                .until(|state| (state.closed || board.version() != seen).then_some(state.closed));
            let mut waited = false;
            let joined =
                self.lanes.changed.until(|| std::mem::replace(&mut waited, true).then_some(false));
            if changed.or(joined).await {
                return None;
            }
        }
    }

    async fn wait_for_lane(&self) -> Result<Lane, IoError> {
        let since = self.no_path_since.get().unwrap_or_else(now);
        self.no_path_since.set(Some(since));
        let board = self.board();
        let expiry = async {
            sleep_until(since + board.no_path_timeout).await;
            // A path that is up is only moments from being joined or fenced.
            let is_up =
                |state: &super::board::State| state.paths.iter().any(|it| it.ticket.is_some());
            let all_down = board.until(|state| (!is_up(state)).then_some(()));
            all_down.or(sleep_until(since + PATIENT_LIMIT)).await;
            None
        };
        self.next_lane().or(expiry).await.ok_or(IoError::Offline)
    }

    pub async fn ready(&self) -> Result<(), ConnectError> {
        let failed = self.lanes.changed.until(|| self.lanes.failure.take());
        let lane = async {
            self.wait_for_lane().await.map(drop).map_err(|error| {
                let statuses = self.board().statuses();
                statuses.into_iter().find_map(|path| path.trouble).unwrap_or(error.to_string())
            })
        };
        lane.or(async { Err(failed.await) }).await.map_err(ConnectError::Offline)
    }

    /// Sends a command until it has moved all its data, or has failed for good.
    #[inline]
    pub async fn run(&self, cdb: Cdb, data: Data<'_>) -> IoResult {
        let mut retries = Retries::default();
        loop {
            let lane = match self.lane() {
                Some(lane) => lane,
                None => Box::pin(self.wait_for_lane()).await?,
            };
            match lane.session.execute(cdb, data).await {
                Ok(Answer { status: Status::GOOD, residual: Residual::None, .. }) => return Ok(()),
                setback => {
                    if Box::pin(self.weigh(setback, &lane)).await? == Next::Done {
                        return Ok(());
                    }
                }
            }
            retries.spend(self.board().no_path_timeout)?;
        }
    }

    async fn weigh(
        &self,
        setback: Result<Answer, Unanswered>,
        lane: &Lane,
    ) -> Result<Next, IoError> {
        let board = self.board();
        let Answer { status, sense, residual } = match setback {
            Ok(answer) => answer,
            Err(Unanswered::Unsent | Unanswered::Aborted) => return Ok(Next::Retry),
            Err(Unanswered::Lost) => {
                board.doubt(lane.life);
                return Ok(Next::Retry);
            }
        };
        let sense = sense.filter(|_| status == Status::CHECK_CONDITION);
        let whole = matches!(residual, Residual::None | Residual::Under(0) | Residual::Over(0));
        match (status, sense.map(|sense| (sense.key, sense.code))) {
            (Status::GOOD, _) | (_, Some((SenseKey::RECOVERED_ERROR, _))) if whole => {
                return Ok(Next::Done);
            }
            (_, Some((SenseKey::UNIT_ATTENTION, code))) => {
                board.note_attention(code);
                // Another disk may have been put at this LUN.
                let prober =
                    Prober { session: &lane.session, board, lun: board.lun_of[lane.life.path] };
                if let Err(why) = prober.confirm_identity().await {
                    board.path_down(lane.life, &why);
                }
            }
            (
                _,
                Some((
                    _,
                    code @ (Code::PORT_IN_STANDBY
                    | Code::PORT_UNAVAILABLE
                    | Code::LUN_NOT_SUPPORTED),
                )),
            ) => {
                board.path_down(lane.life, &PathError::NotReady(code.to_string()));
            }
            (Status::TASK_ABORTED, _) => {}
            (Status::BUSY | Status::TASK_SET_FULL, _)
            | (
                _,
                Some(
                    (SenseKey::ABORTED_COMMAND, _)
                    | (_, Code::BECOMING_READY | Code::PORT_IN_TRANSITION),
                ),
            ) => {
                sleep(BUSY_PAUSE).await;
            }
            _ => {
                let error = sense.map_or(IoError::Failed, |sense| sense.io_error());
                match sense {
                    _ if error == IoError::Unsupported => {}
                    Some(sense) => warn_limited!("a command failed: {}, {}", sense.key, sense.code),
                    None => {
                        warn_limited!("a command failed: status {status}, residual {residual:?}")
                    }
                }
                return Err(error);
            }
        }
        Ok(Next::Retry)
    }
}

#[derive(PartialEq, Eq)]
enum Next {
    Done,
    Retry,
}

#[derive(Default)]
struct Retries {
    count: u32,
    since: Option<Instant>,
}

impl Retries {
    fn spend(&mut self, allowance: Duration) -> IoResult {
        self.count = self.count.saturating_add(1);
        let spent = now() - *self.since.get_or_insert_with(now);
        if self.count > FREE_RETRIES && spent > allowance { Err(IoError::Failed) } else { Ok(()) }
    }
}

impl Channel for DiskChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let limits = self.limits();
        match limits.geometry.check(&request) {
            Ok(()) => Pending::spawn(move || requests::carry_out(self, request)),
            refusal => Pending::done(refusal),
        }
    }

    fn buffers(&self) -> Option<Rc<BufferCache>> {
        self.lane().map(|lane| lane.session.connection.buffers().clone())
    }
}
