//! The control thread: a task for each path that logs in, keeps watch, and fences the others.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use futures_lite::FutureExt;
use millrace_reactor::{
    DEFAULT_PINNED_BYTES, Reactor, Semaphore, info_limited, now, oneshot, sleep, spawn, timeout,
};
use millrace_scsi::TaskFunction;
use millrace_transport::{DialError, Redundancy};

use super::ConnectSettings;
use super::board::{Board, Life};
use super::dial::Dialer;
use super::error::{ConnectError, PathError};
use super::extension::Extension;
use super::probe::Prober;
use super::recovery::MANAGEMENT_LIMIT;
use super::session::Session;
use crate::LunUrl;

const FIRST_LOGIN_LIMIT: Duration = Duration::from_secs(4);
/// A request that was sent while the target's machine was away is repeated only after seconds, so
/// most tries are cut short. Every few wait longer, for a target that is slow to fence.
const HASTY_LIMIT: Duration = Duration::from_millis(700);
pub(super) const PATIENT_LIMIT: Duration = Duration::from_secs(10);
const HASTY_TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A login that lasts this long resets the back-off.
const STEADY: Duration = Duration::from_secs(2);

/// A cut shows only when something is sent, so with a path to go to, something always is.
const MULTIPATH_PULSE: Duration = Duration::from_millis(100);
const SINGLE_PATH_PULSE: Duration = Duration::from_secs(1);
/// With another path to go to, a target that is frozen is not waited for any longer.
const MULTIPATH_PULSE_LIMIT: Duration = Duration::from_secs(5);
/// Some targets grow a disk without telling.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
/// A new login on the lost path fences it without disturbing other hosts, so it gets a head start.
const RESET_DELAY: Duration = Duration::from_millis(50);

type Verdict = Result<(), ConnectError>;

pub(super) fn start(
    urls: &[LunUrl],
    settings: ConnectSettings,
) -> Result<(Arc<Board>, JoinHandle<()>), ConnectError> {
    if urls.is_empty() {
        return Err(ConnectError::NoUrl);
    }
    let redundancy = if urls.len() > 1 { Redundancy::OneOfSeveral } else { Redundancy::OnlyPath };
    let mut dialers = Vec::new();
    for (index, url) in urls.iter().enumerate() {
        if urls[..index].contains(url) {
            return Err(ConnectError::Repeated(url.to_string()));
        }
        let claim = || Extension::claim(&settings.state_dir, &settings.purpose, url);
        let extension = url.initiator_id.is_none().then(claim).transpose()?;
        let command_timeout = url.command_timeout.unwrap_or(settings.command_timeout);
        dialers.push(Dialer::new(url.clone(), extension, command_timeout, redundancy));
    }
    let no_path_timeout = urls.iter().filter_map(|url| url.no_path_timeout).max();
    let board = Arc::new(Board::new(urls, no_path_timeout.unwrap_or(settings.no_path_timeout)));
    let (report, verdict) = mpsc::channel();
    let shared = board.clone();
    let body = move || match Reactor::new(DEFAULT_PINNED_BYTES) {
        Ok(mut reactor) => reactor.block_on(control(shared, dialers, report)),
        Err(error) => drop(report.send(Err(error.into()))),
    };
    let thread = std::thread::Builder::new().name("srp-paths".into()).spawn(body)?;
    verdict.recv().map_err(std::io::Error::other)??;
    Ok((board, thread))
}

async fn control(board: Arc<Board>, dialers: Vec<Dialer>, report: mpsc::Sender<Verdict>) {
    let resetting = Semaphore::new(1);
    let (mut firsts, mut ends) = (Vec::new(), Vec::new());
    for (index, dialer) in dialers.into_iter().enumerate() {
        let ((first, first_result), (end, ended)) = (oneshot::channel(), oneshot::channel::<()>());
        let supervisor = Supervisor { board: board.clone(), index, resetting: resetting.clone() };
        spawn(async move {
            supervisor.run(dialer, first).await;
            drop(end);
        });
        firsts.push(first_result);
        ends.push(ended);
    }
    let mut failures = Vec::new();
    for (first, status) in firsts.into_iter().zip(board.statuses()) {
        failures.extend(first.await.and_then(Result::err).map(|cause| (status.url, cause)));
    }
    let all_failed = failures.len() == ends.len();
    failures.sort_by_key(|(_, cause)| cause.is_passing());
    match failures.first() {
        Some((_, cause)) if all_failed || !cause.is_passing() => {
            let (url, cause) = failures.swap_remove(0);
            board.close();
            drop(report.send(Err(ConnectError::Path { url, cause })));
        }
        _ => {
            for (index, status) in board.statuses().iter().enumerate() {
                if let Some((_, cause)) = failures.iter().find(|(url, _)| *url == status.url) {
                    board.note_trouble(index, cause);
                    // This attachment may have died there, with writes in flight.
                    board.doubt(Life { path: index, login: 0 });
                }
            }
            drop(report.send(Ok(())));
        }
    }
    for ended in ends {
        ended.await;
    }
}

struct Supervisor {
    board: Arc<Board>,
    index: usize,
    /// One path's reset serves for all.
    resetting: Semaphore,
}

/// Closes the connection when dropped, as it is if a try is cut short.
pub(super) struct Held(pub Rc<Session>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.connection.close("closed by this end");
    }
}

impl Supervisor {
    async fn run(&self, mut dialer: Dialer, first: oneshot::Sender<Result<(), PathError>>) {
        let closed = || self.board.until(|state| state.closed.then_some(()));
        let attempt = timeout(FIRST_LOGIN_LIMIT, self.bring_up(&mut dialer, PATIENT_LIMIT)).await;
        let (mut live, result) = match attempt.unwrap_or(Err(DialError::Unreachable.into())) {
            Ok(live) => (Some(live), Ok(())),
            Err(error) => (None, Err(error)),
        };
        first.send(result);
        let mut failures = 0;
        loop {
            if let Some((session, life)) = live {
                let since = now();
                self.keep(&session.0, life).await;
                session.0.connection.close("closed by this end");
                session.0.connection.ended().await;
                failures = if now() - since >= STEADY { 0 } else { failures + 1 };
            }
            let again = async { Some(self.reconnect(&mut dialer, &mut failures).await) };
            live = async {
                closed().await;
                None
            }
            .or(again)
            .await;
            if live.is_none() {
                return;
            }
        }
    }

    async fn reconnect(&self, dialer: &mut Dialer, failures: &mut u32) -> (Held, Life) {
        let mut unanswered = 0;
        loop {
            if *failures > 0 {
                sleep((FIRST_PAUSE * (1 << (*failures - 1).min(8))).min(LONGEST_PAUSE)).await;
            }
            // Patience is only for a target that was there a moment ago, or now and then.
            let patient = unanswered % (8 * HASTY_TRIES) == HASTY_TRIES;
            match self.bring_up(dialer, if patient { PATIENT_LIMIT } else { HASTY_LIMIT }).await {
                Ok(live) => {
                    info_limited!("{} is up", self.board.statuses()[self.index].url);
                    return live;
                }
                Err(why) => {
                    unanswered += u32::from(matches!(why, PathError::Dial(DialError::Unreachable)));
                    self.board.note_trouble(self.index, &why);
                }
            }
            *failures = failures.saturating_add(1);
        }
    }

    fn prober<'a>(&'a self, session: &'a Session) -> Prober<'a> {
        Prober { session, board: &self.board, lun: self.board.lun_of[self.index] }
    }

    async fn bring_up(
        &self,
        dialer: &mut Dialer,
        limit: Duration,
    ) -> Result<(Held, Life), PathError> {
        let (session, ticket) = dialer.dial(limit).await?;
        let session = Held(session);
        self.board.learn(self.prober(&session.0).survey().await?)?;
        Ok((session, self.board.path_up(self.index, ticket)))
    }

    /// Returns once the path is down, or the disk is closed.
    async fn keep(&self, session: &Session, life: Life) {
        let taken_down = self.board.until(|state| state.ticket(life).is_none().then_some(()));
        let lost = async { Err(PathError::Lost(session.connection.closing().await.into())) };
        let watch = async {
            let Err(why) =
                lost.or(self.take_pulse(session)).or(self.fence_others(session, life)).await;
            self.board.path_down(life, &why);
        };
        taken_down.or(watch).await;
    }

    async fn take_pulse(&self, session: &Session) -> Result<!, PathError> {
        let (period, limit) = match self.board.lun_of.len() {
            1 => (SINGLE_PATH_PULSE, session.command_timeout),
            _ => (MULTIPATH_PULSE, MULTIPATH_PULSE_LIMIT.min(session.command_timeout)),
        };
        let prober = self.prober(session);
        let (mut surveyed, mut heeded) = (now(), self.board.read(|state| state.attentions));
        loop {
            sleep(period).await;
            let attentions = self.board.read(|state| state.attentions);
            let pulse = async {
                if attentions == heeded && now() - surveyed < SURVEY_PERIOD {
                    return prober.check_ready().await;
                }
                (surveyed, heeded) = (now(), attentions);
                self.board.learn(prober.survey().await?)
            };
            let silent = || PathError::Lost("the target has stopped answering".into());
            timeout(limit, pulse).await.ok_or_else(silent)??;
        }
    }

    /// Ends, by LUN RESET, the commands that were lost on other paths.
    async fn fence_others(&self, session: &Session, life: Life) -> Result<!, PathError> {
        let needed = |state: &super::board::State| {
            (state.in_doubt() && state.paths[life.path].doubt.is_none()).then_some(())
        };
        loop {
            self.board.until(needed).await;
            sleep(RESET_DELAY).await;
            let _turn = self.resetting.acquire(1).await;
            let newest = self.board.doubts();
            if self.board.read(needed).is_some() {
                let reset = session.manage(TaskFunction::LogicalUnitReset);
                if timeout(MANAGEMENT_LIMIT, reset).await != Some(true) {
                    return Err(PathError::Lost("a LUN RESET to fence another path failed".into()));
                }
                self.board.settle_doubts(newest);
            }
        }
    }
}
