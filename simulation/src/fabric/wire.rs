//! Carries out what a queue pair has posted, a few steps at a time.
//!
//! A request is first sent, which is when it acts, and later completes. Anything may break between
//! two steps, so data can arrive in part, and a request that has acted can still fail.

use std::time::Duration;

use millrace_transport::LinkKind;
use rdma_sys::ibv_event_type::*;
use rdma_sys::ibv_wc_status::{self, *};

use super::completion::{Completed, Completion};
use super::memory::{BAD_KEY, LOCAL_WRITE, Piece, REMOTE_READ, REMOTE_WRITE};
use super::queue_pair::{Operation, Pair, State, Work};
use super::{Fabric, with};
use crate::chance::{self, Hazard, Pace};
use crate::oracle::BLOCK_LEN;
use crate::{kernel, report};

/// How long a request is sent again before it fails.
const RETRY_LIMIT: Duration = Duration::from_millis(470);

/// What came of a try to move a request on.
#[derive(PartialEq, Eq)]
enum Progress {
    None,
    Partial,
    Done,
    /// The peer refused access to its memory.
    Refused,
}

impl Fabric {
    pub(super) fn nudge(&mut self, index: usize) {
        let pair = &self.pairs[index];
        if pair.next_step.is_none() || pair.stalled_since.is_some() {
            self.step_after(index, chance::delay(Pace::Wire));
        }
    }

    fn step_after(&mut self, index: usize, delay: Duration) {
        let at = Some(kernel::now() + delay);
        self.pairs[index].next_step = at;
        kernel::after(delay, move || {
            with(|fabric| {
                if fabric.pairs[index].next_step.take_if(|next| Some(*next) == at).is_some() {
                    fabric.step(index);
                }
            });
        });
    }

    /// Moves it to the error state, in which all that it holds is flushed.
    pub(super) fn break_pair(&mut self, index: usize) {
        if matches!(self.pairs[index].state, State::New | State::Ready) {
            trace!("pair {index} is in error");
            self.pairs[index].state = State::Error;
            self.nudge(index);
        }
    }

    fn step(&mut self, index: usize) {
        let device = self.pairs[index].device;
        if self.pairs[index].state == State::Ready {
            self.tempt_fate(device);
        }
        if self.pairs[index].state == State::Ready && chance::strikes(Hazard::PairFault) {
            self.break_pair(index);
            self.raise(IBV_EVENT_QP_FATAL, index);
        }
        let can_flush = self.devices[device].is_present && !self.pairs[index].never_flushes;
        let (state, mut moved) = (self.pairs[index].state, false);
        for _ in 0..chance::spread(1..=if state == State::Error { 255 } else { 7 }) {
            let advanced = match self.pairs[index].state {
                State::Ready if chance::one_in(3) => self.finish_one(index) || self.send_one(index),
                State::Ready => self.send_one(index) || self.finish_one(index),
                State::Error => can_flush && self.flush_one(index),
                State::New | State::Destroyed => false,
            };
            if !advanced {
                break;
            }
            moved = true;
        }
        let pair = &mut self.pairs[index];
        let has_work = !pair.unsent.is_empty() || !pair.sent.is_empty();
        if moved {
            pair.stalled_since = None;
            if has_work || pair.state == State::Error {
                self.nudge(index);
            }
        } else if has_work && pair.state == State::Ready {
            match kernel::now() - *pair.stalled_since.get_or_insert_with(kernel::now) {
                waited if waited >= RETRY_LIMIT => self.fail_first(index, IBV_WC_RETRY_EXC_ERR),
                waited => {
                    let pause = waited.max(chance::delay(Pace::Wire));
                    self.step_after(index, pause.min(RETRY_LIMIT - waited));
                }
            }
        }
    }

    /// The peer, if packets reach its device.
    fn reached_peer(&self, index: usize) -> Option<usize> {
        let is_up = |pair: usize| self.is_up(self.pairs[pair].device);
        self.pairs[index].peer.filter(|peer| is_up(index) && is_up(*peer))
    }

    fn ready_peer(&self, index: usize) -> Option<usize> {
        self.reached_peer(index).filter(|peer| self.pairs[*peer].state == State::Ready)
    }

    fn is_iwarp(&self, index: usize) -> bool {
        self.devices[self.pairs[index].device].link == LinkKind::Iwarp
    }

    fn send_one(&mut self, index: usize) -> bool {
        let Some(mut work) = self.pairs[index].unsent.pop_front() else { return false };
        let progress = self.act(index, &mut work);
        let pair = &mut self.pairs[index];
        match progress {
            Progress::Done => pair.sent.push_back(work),
            _ => pair.unsent.push_front(work),
        }
        self.heed(index, progress)
    }

    fn heed(&mut self, index: usize, progress: Progress) -> bool {
        if let (Progress::Refused, Some(peer)) = (&progress, self.pairs[index].peer) {
            self.fail_first(index, IBV_WC_REM_ACCESS_ERR);
            self.break_pair(peer);
            self.raise(IBV_EVENT_QP_ACCESS_ERR, peer);
        }
        progress != Progress::None
    }

    fn act(&mut self, index: usize, work: &mut Work) -> Progress {
        let pair = &self.pairs[index];
        let is_early = pair.is_passive && pair.longest_message.is_none() && self.is_iwarp(index);
        require!(!is_early, "pair {index} sends first, which on iWARP the connecting side must");
        match (work.operation, self.ready_peer(index)) {
            (Operation::Bind { window, region, to, rights }, _) => {
                self.bind(index, window, region, to, rights);
            }
            (Operation::Invalidate(key), _) => self.invalidate(index, key),
            (_, None) => return Progress::None,
            (Operation::Send { invalidate }, Some(peer)) => {
                self.read_payload(index, work);
                self.deliver(index, peer, &work.payload, invalidate);
            }
            (Operation::Write(to), Some(peer)) => {
                self.read_payload(index, work);
                let Some(to) = self.reach(index, peer, to, REMOTE_WRITE) else {
                    return Progress::Refused;
                };
                return move_some(&work.payload, to, &mut work.moved);
            }
            (Operation::Read(_), Some(_)) => {
                let reads =
                    pair.sent.iter().filter(|it| matches!(it.operation, Operation::Read(_)));
                if reads.count() >= pair.read_depth {
                    return Progress::None;
                }
            }
        }
        Progress::Done
    }

    /// The device reads a buffer only now, so it must still hold what was posted.
    fn read_payload(&self, index: usize, work: &mut Work) {
        let mut rest = &mut work.payload[..];
        for piece in &work.local {
            self.check_local(index, *piece, 0);
            let posted = rest.split_off_mut(..piece.len).expect("the payload is its pieces");
            if self.changing.iter().any(|range| piece.lies_in(range)) {
                posted.copy_from_slice(piece.bytes());
            }
            require!(
                posted == piece.bytes(),
                "a buffer of pair {index} changed before it was sent"
            );
        }
    }

    /// The peer's memory, unless the key is one that was meant to fail.
    fn reach<'a>(&self, index: usize, peer: usize, it: Piece, rights: u32) -> Option<&'a mut [u8]> {
        if it.len > 0 {
            (it.key != BAD_KEY).then(|| self.check_remote(peer, it, rights))?;
            let conversation = self.pairs[index].conversation.as_ref();
            conversation.inspect(|conversation| conversation.check_access(it.address, it.len));
        }
        Some(it.bytes())
    }

    fn deliver(&mut self, index: usize, peer: usize, message: &[u8], invalidated: Option<u32>) {
        let Some((id, into)) = self.pairs[peer].receives.pop_front() else {
            violation!("pair {peer} has no receive posted for a message")
        };
        require!(message.len() <= into.len, "a message is longer than pair {peer} can receive");
        self.check_local(peer, into, LOCAL_WRITE);
        into.bytes()[..message.len()].copy_from_slice(message);
        if let Some(conversation) = &mut self.pairs[peer].conversation {
            conversation.hear_request(peer, message);
        } else if let Some(conversation) = &mut self.pairs[index].conversation {
            conversation.hear_response(index, message);
        } else {
            trace!("pair {index} sends {} bytes to pair {peer}", message.len());
        }
        // A host's backlog is only of answers, so its pollers are left to stall as any thread may.
        let Pair { queue, device, is_passive, .. } = self.pairs[peer];
        if let Some(poller) = self.queues[queue].poller.filter(|_| is_passive) {
            self.tempt_freeze(poller, device);
        }
        let longest = &mut self.pairs[peer].longest_message;
        let is_first = longest.replace(longest.unwrap_or(0).max(message.len())).is_none();
        if is_first && self.awaits_establishment(peer) {
            report::count("messages that came before ESTABLISHED");
            self.raise(IBV_EVENT_COMM_EST, peer);
        }
        if let Some(key) = invalidated {
            report::count("keys that the peer invalidated");
            self.invalidate(peer, key);
        }
        let of = Completed::Receive { len: message.len(), invalidated };
        self.complete(Completion { pair: peer, id, status: IBV_WC_SUCCESS, of });
    }

    /// A READ fetches its data only now, so requests sent after it have already acted.
    fn finish_one(&mut self, index: usize) -> bool {
        let is_read = |work: &Work| matches!(work.operation, Operation::Read(_));
        let sent = &self.pairs[index].sent;
        let overtaker = sent.iter().position(|work| !is_read(work));
        let at = overtaker.filter(|at| *at > 0 && self.is_iwarp(index) && chance::one_in(2));
        let at = at.inspect(|_| report::count("requests that overtook a READ")).unwrap_or(0);
        let Some(mut work) = self.pairs[index].sent.remove(at) else { return false };
        work.local.iter().for_each(|piece| self.check_local(index, *piece, 0));
        let progress = match (work.operation, self.ready_peer(index)) {
            (Operation::Read(_), None) => Progress::None,
            (Operation::Read(from), Some(peer)) => match self.reach(index, peer, from, REMOTE_READ)
            {
                Some(from) => move_some(from, work.local[0].bytes(), &mut work.moved),
                None => Progress::Refused,
            },
            (Operation::Send { .. } | Operation::Write(_), _) => {
                self.reached_peer(index).map_or(Progress::None, |_| Progress::Done)
            }
            (Operation::Bind { .. } | Operation::Invalidate(_), _) => Progress::Done,
        };
        match progress {
            Progress::Done if work.is_signalled => self.report(index, &work, IBV_WC_SUCCESS),
            Progress::Done => {}
            _ => self.pairs[index].sent.insert(at, work),
        }
        self.heed(index, progress)
    }

    fn report(&mut self, pair: usize, work: &Work, status: ibv_wc_status::Type) {
        self.complete(Completion { pair, id: work.id, status, of: Completed::Send(work.number) });
    }

    fn take_first(&mut self, index: usize) -> Option<Work> {
        let pair = &mut self.pairs[index];
        pair.sent.pop_front().or_else(|| pair.unsent.pop_front())
    }

    fn fail_first(&mut self, index: usize, status: ibv_wc_status::Type) {
        trace!("pair {index} fails a request with status {status}");
        self.take_first(index).inspect(|work| self.report(index, work, status));
        self.break_pair(index);
    }

    /// Whether signalled or not, and the two queues in any order.
    fn flush_one(&mut self, pair: usize) -> bool {
        let sends_first = self.pairs[pair].receives.is_empty() || chance::one_in(2);
        if let Some(work) = sends_first.then(|| self.take_first(pair)).flatten() {
            self.report(pair, &work, IBV_WC_WR_FLUSH_ERR);
            return true;
        }
        let Some((id, _)) = self.pairs[pair].receives.pop_front() else { return false };
        let of = Completed::Receive { len: 0, invalidated: None };
        self.complete(Completion { pair, id, status: IBV_WC_WR_FLUSH_ERR, of });
        true
    }
}

/// Moves the rest, or at times only some whole blocks of it.
fn move_some(from: &[u8], to: &mut [u8], moved: &mut usize) -> Progress {
    let blocks = (from.len() - *moved) / BLOCK_LEN;
    let is_partial = blocks > 1 && chance::one_in(4);
    let end = if is_partial { *moved + blocks / 2 * BLOCK_LEN } else { from.len() };
    to[*moved..end].copy_from_slice(&from[*moved..end]);
    *moved = end;
    if is_partial { Progress::Partial } else { Progress::Done }
}
