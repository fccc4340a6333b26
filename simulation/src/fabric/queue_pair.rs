//! Making, posting to and destroying queue pairs. [`super::wire`] carries out what is posted.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::time::Duration;

use millrace_transport::LinkKind;
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::memory::{LOCAL_WRITE, Piece, REMOTE_WRITE};
use super::{Fabric, Handle, with};
use crate::chance::{self, Hazard};
use crate::kernel::{self, Topic};
use crate::oracle::Conversation;

/// What a buffer holds while the device owns it.
const RUBBISH: u8 = 0xbd;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    /// It takes receives, and nothing moves.
    #[default]
    New,
    Ready,
    Error,
    Destroyed,
}

#[derive(Default)]
pub(super) struct Pair {
    /// The address of its `ibv_qp`.
    pub handle: usize,
    pub device: usize,
    pub domain: usize,
    pub queue: usize,
    pub id: usize,
    pub state: State,
    pub peer: Option<usize>,
    pub is_passive: bool,
    pub read_depth: usize,
    pub unacknowledged: u32,
    /// On the passive side of SRP.
    pub conversation: Option<Conversation>,

    send_depth: u64,
    max_inline: usize,
    max_send_elements: usize,
    sends_posted: u64,
    pub sends_retired: u64,
    pub unsent: VecDeque<Work>,
    /// Sent, and not yet complete.
    pub sent: VecDeque<Work>,

    receive_depth: usize,
    pub receives_held: usize,
    pub receives: VecDeque<(u64, Piece)>,
    /// Of the messages that have arrived; `None` before the first.
    pub longest_message: Option<usize>,

    pub next_step: Option<Duration>,
    pub stalled_since: Option<Duration>,
    pub never_flushes: bool,
}

pub(super) struct Work {
    pub id: u64,
    pub number: u64,
    pub is_signalled: bool,
    pub operation: Operation,
    /// None if it is inline.
    pub local: Vec<Piece>,
    /// What was to be sent, when it was posted.
    pub payload: Vec<u8>,
    pub moved: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send { invalidate: Option<u32> },
    Write(Piece),
    Read(Piece),
    Bind { window: usize, region: usize, to: Piece, rights: u32 },
    Invalidate(u32),
}

impl Pair {
    pub fn is_alive(&self) -> bool {
        self.state != State::Destroyed
    }

    pub fn may_touch(&self, key: u32) -> bool {
        let lent = self.unsent.iter().chain(&self.sent).flat_map(|work| &work.local);
        let mut lent = lent.chain(self.receives.iter().map(|(_, piece)| piece));
        self.state == State::Ready && lent.any(|piece| piece.key == key)
    }
}

fn pieces(first: *const ibv_sge, count: c_int) -> Vec<Piece> {
    // SAFETY: a request's list is as long as it says.
    let element = |at| unsafe { first.add(at).read() };
    let piece = |it: ibv_sge| Piece { address: it.addr, len: it.length as usize, key: it.lkey };
    (0..count as usize).map(element).map(piece).collect()
}

fn operation(request: &ibv_send_wr, len: usize) -> Operation {
    // SAFETY: the unions hold only integers and pointers, and the product zeroes them.
    let (remote, key, bind) = unsafe {
        let key = request.imm_data_invalidated_rkey_union.invalidated_rkey;
        (request.wr.rdma, key, request.bind_mw_tso_union.bind_mw)
    };
    let remote = Piece { address: remote.remote_addr, len, key: remote.rkey };
    match request.opcode {
        IBV_WR_SEND => Operation::Send { invalidate: None },
        IBV_WR_SEND_WITH_INV => Operation::Send { invalidate: Some(key) },
        IBV_WR_RDMA_WRITE => Operation::Write(remote),
        IBV_WR_RDMA_READ => Operation::Read(remote),
        IBV_WR_LOCAL_INV => Operation::Invalidate(key),
        IBV_WR_BIND_MW => {
            let ibv_mw_bind_info { mr, addr, length, mw_access_flags } = bind.bind_info;
            let (window, region) = (Handle::index_of(bind.mw), Handle::index_of(mr));
            let to = Piece { address: addr, len: length as usize, key: bind.rkey };
            Operation::Bind { window, region, to, rights: mw_access_flags }
        }
        other => panic!("work request {other} is not simulated"),
    }
}

impl Fabric {
    /// Whether one more request of a chain is taken.
    fn admit(&self, index: usize) -> Result<(), c_int> {
        let pair = &self.pairs[index];
        require!(pair.is_alive(), "pair {index} is posted to after its end");
        let is_mute = self.devices[pair.device].profile.is_mute_in_error;
        let refuses = is_mute && pair.state == State::Error;
        if refuses || chance::strikes(Hazard::BrokenChain) { Err(libc::EINVAL) } else { Ok(()) }
    }

    fn post_send(&mut self, index: usize, request: &ibv_send_wr) -> Result<(), c_int> {
        self.admit(index)?;
        let (pair, mut local) = (&self.pairs[index], pieces(request.sg_list, request.num_sge));
        let device = &self.devices[pair.device];
        let len = local.iter().map(|piece| piece.len).sum();
        let operation = operation(request, len);
        let is_inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
        require!(pair.state != State::New, "pair {index} sends before it is connected");
        let has_room = pair.sends_posted - pair.sends_retired < pair.send_depth;
        require!(has_room, "pair {index} overflows its send queue");
        require!(local.len() <= pair.max_send_elements, "pair {index} gathers too many elements");
        require!(local.iter().all(|it| it.len > 0), "an empty element means 2 GiB to some devices");
        require!(!is_inline || len <= pair.max_inline, "pair {index} sends too much inline");
        let mut payload = Vec::new();
        if let Operation::Read(_) = operation {
            require!(pair.read_depth > 0, "pair {index} reads, with a READ depth of 0");
            let most = device.profile.max_read_elements as usize;
            require!(local.len() <= most && !is_inline, "pair {index} scatters a READ too widely");
            let sink = if device.link == LinkKind::Iwarp { REMOTE_WRITE } else { LOCAL_WRITE };
            for piece in &local {
                self.check_local(index, *piece, sink);
                piece.bytes().fill(RUBBISH);
            }
        } else {
            for piece in &local {
                if !is_inline {
                    self.check_local(index, *piece, 0);
                }
                payload.extend_from_slice(piece.bytes());
            }
            local.retain(|_| !is_inline);
        }
        let pair = &mut self.pairs[index];
        pair.sends_posted += 1;
        let (id, number) = (request.wr_id, pair.sends_posted);
        let is_signalled = request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0;
        pair.unsent.push_back(Work {
            id,
            number,
            is_signalled,
            operation,
            local,
            payload,
            moved: 0,
        });
        self.nudge(index);
        Ok(())
    }

    fn post_receive(&mut self, index: usize, request: &ibv_recv_wr) -> Result<(), c_int> {
        self.admit(index)?;
        let [into] = pieces(request.sg_list, request.num_sge)[..] else {
            panic!("only receives of one element are simulated")
        };
        self.check_local(index, into, LOCAL_WRITE);
        let pair = &mut self.pairs[index];
        require!(pair.receives_held < pair.receive_depth, "pair {index} overflows its receives");
        pair.receives_held += 1;
        pair.receives.push_back((request.wr_id, into));
        Piece { len: pair.longest_message.unwrap_or(0), ..into }.bytes().fill(RUBBISH);
        if pair.state == State::Error {
            self.nudge(index);
        }
        Ok(())
    }
}

/// Posts each request of a chain, until one is refused.
fn post_chain<R>(
    mut request: *mut R,
    refused: *mut *mut R,
    mut post: impl FnMut(&mut Fabric, &R) -> Result<*mut R, c_int>,
) -> c_int {
    kernel::preempt();
    // SAFETY: the chain is whole.
    while let Some(this) = unsafe { request.as_ref() } {
        match with(|fabric| post(fabric, this)) {
            Ok(next) => request = next,
            Err(errno) => {
                // SAFETY: the caller gave a place for it.
                unsafe { refused.write(request) };
                return errno;
            }
        }
    }
    0
}

pub(super) extern "C" fn post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let pair = Handle::index_of(pair);
    post_chain(first, refused, |fabric, it| fabric.post_send(pair, it).map(|()| it.next))
}

pub(super) extern "C" fn post_receive(
    pair: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    let pair = Handle::index_of(pair);
    post_chain(first, refused, |fabric, it| fabric.post_receive(pair, it).map(|()| it.next))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(
    id: &mut Handle<rdma_cm_id>,
    domain: &Handle<ibv_pd>,
    wish: &ibv_qp_init_attr,
) -> c_int {
    kernel::preempt();
    let outcome = with(|fabric| {
        let (device, index, cap) =
            (fabric.domains[domain.index].device, fabric.pairs.len(), &wish.cap);
        let profile = fabric.devices[device].profile;
        assert!(wish.send_cq == wish.recv_cq && wish.sq_sig_all == 0, "only that is simulated");
        require!(id.verbs == domain.context, "a queue pair is made in another device's domain");
        let fits = cap.max_send_wr.max(cap.max_recv_wr) <= profile.max_work_requests
            && cap.max_send_sge <= profile.max_send_elements
            && cap.max_recv_sge <= profile.max_receive_elements;
        require!(fits, "a queue pair is larger than its device allows");
        if cap.max_inline_data > profile.max_inline {
            return Err(libc::EINVAL);
        }
        fabric.grant(device)?;
        fabric.domains[domain.index].queue_pairs += 1;
        fabric.domains[domain.index].check_confinement();
        let handle = Handle::<ibv_qp>::new(index);
        (handle.context, handle.qp_context, handle.qp_num) =
            (id.verbs, wish.qp_context, index as u32);
        id.qp = handle.as_ptr();
        fabric.ids[id.index].pair = Some(index);
        trace!("pair {index} is made for id {} on device {device}", id.index);
        fabric.pairs.push(Pair {
            handle: handle.as_ptr() as usize,
            device,
            domain: domain.index,
            queue: Handle::index_of(wish.send_cq),
            id: id.index,
            send_depth: cap.max_send_wr.into(),
            max_inline: cap.max_inline_data as usize,
            max_send_elements: cap.max_send_sge as usize,
            receive_depth: cap.max_recv_wr as usize,
            never_flushes: profile.is_mute_in_error && chance::one_in(4),
            ..Pair::default()
        });
        Ok(0)
    });
    outcome.unwrap_or_else(kernel::fail_with)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(pair: &Handle<ibv_qp>, to: &ibv_qp_attr, _: c_int) -> c_int {
    assert_eq!(to.qp_state, ibv_qp_state::IBV_QPS_ERR, "only that is simulated");
    with(|fabric| {
        require!(fabric.pairs[pair.index].is_alive(), "a queue pair is modified after its end");
        fabric.break_pair(pair.index);
        if fabric.devices[fabric.pairs[pair.index].device].is_present { 0 } else { libc::EIO }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(handle: &Handle<ibv_qp>) -> c_int {
    let index = handle.index;
    kernel::preempt();
    with(|fabric| {
        trace!("pair {index} is destroyed");
        let Pair { device, queue, .. } = fabric.pairs[index];
        require!(fabric.pairs[index].is_alive(), "pair {index} is destroyed twice");
        let is_bound = fabric.keys.iter().any(|it| it.binding().is_some_and(|(to, _)| to == index));
        require!(!is_bound, "pair {index} is destroyed with a window bound to it");
        let pair = &mut fabric.pairs[index];
        (pair.state, pair.unsent, pair.sent) = (State::Destroyed, VecDeque::new(), VecDeque::new());
        pair.receives.clear();
        fabric.devices[device].events.retain(|(_, pair)| *pair != index);
        if fabric.devices[device].profile.purges_completions {
            fabric.queues[queue].entries.retain(|completion| completion.pair != index);
        }
    });
    let is_acknowledged = || with(|it| it.pairs[index].unacknowledged == 0).then_some(0);
    kernel::until(Topic::Acknowledgement, is_acknowledged)
}
