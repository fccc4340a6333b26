//! Completion queues and their event channels.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint};

use rdma_sys::*;

use super::queue_pair::State;
use super::{Fabric, Handle, Made, made, with};
use crate::chance;
use crate::kernel::{self, Descriptor};

pub(super) struct Channel {
    /// `None` once destroyed.
    pub descriptor: Option<Descriptor>,
    /// The queues that have an event waiting.
    events: VecDeque<usize>,
}

pub(super) struct Queue {
    pub is_alive: bool,
    handle: usize,
    channel: usize,
    capacity: usize,
    pub entries: VecDeque<Completion>,
    is_armed: bool,
    unacknowledged: u32,
    /// The thread that polls it.
    pub poller: Option<usize>,
    /// The most that one poll takes. A small one stands for a long backlog.
    batch: usize,
}

pub(super) struct Completion {
    pub pair: usize,
    pub id: u64,
    pub status: ibv_wc_status::Type,
    pub of: Completed,
}

pub(super) enum Completed {
    /// With its number in the send queue.
    Send(u64),
    Receive {
        len: usize,
        invalidated: Option<u32>,
    },
}

impl Channel {
    fn announce(&self) {
        let descriptor = self.descriptor.as_ref().expect("its queues go first");
        kernel::set_readable(descriptor.number(), !self.events.is_empty());
    }
}

impl Fabric {
    pub(super) fn complete(&mut self, completion: Completion) {
        let index = self.pairs[completion.pair].queue;
        let queue = &mut self.queues[index];
        require!(queue.entries.len() < queue.capacity, "completion queue {index} overflows");
        queue.entries.push_back(completion);
        if std::mem::take(&mut queue.is_armed) {
            self.channels[queue.channel].events.push_back(index);
            self.channels[queue.channel].announce();
        }
    }

    fn live_queue(&mut self, index: usize) -> &mut Queue {
        require!(self.queues[index].is_alive, "a completion queue is used after its end");
        &mut self.queues[index]
    }

    /// Only now does its request give up its place in the queue pair.
    fn take_completion(&mut self, queue: usize) -> Option<ibv_wc> {
        let Completion { pair, id, status, of } = self.live_queue(queue).entries.pop_front()?;
        // What a completion does not promise is rubbish.
        // SAFETY: the struct is all integers.
        let mut out: ibv_wc = unsafe { std::mem::transmute([0xa5u8; size_of::<ibv_wc>()]) };
        (out.wr_id, out.status, out.qp_num, out.vendor_err) = (id, status, pair as u32, 0);
        let pair = &mut self.pairs[pair];
        match of {
            Completed::Send(number) => pair.sends_retired = pair.sends_retired.max(number),
            Completed::Receive { len, invalidated } => {
                pair.receives_held -= 1;
                if status == ibv_wc_status::IBV_WC_SUCCESS {
                    (out.opcode, out.byte_len) = (ibv_wc_opcode::IBV_WC_RECV, len as u32);
                    out.wc_flags = invalidated.map_or(0, |key| {
                        out.imm_data_invalidated_rkey_union.invalidated_rkey = key;
                        ibv_wc_flags::IBV_WC_WITH_INV.0
                    });
                }
            }
        }
        Some(out)
    }
}

/// The calling thread is about to sleep. A timer would hide a lost wake-up, so it is looked for.
pub fn check_sleeper() {
    with(|fabric| {
        for pair in fabric.pairs.iter().filter(|pair| pair.state == State::Ready) {
            let queue = &fabric.queues[pair.queue];
            if queue.poller == kernel::this_thread() {
                require!(queue.is_armed, "a poller sleeps with a completion queue not armed");
                require!(queue.entries.is_empty(), "a poller sleeps while completions wait");
            }
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &Handle<ibv_context>) -> Made<ibv_comp_channel> {
    made(with(|fabric| {
        fabric.grant(context.index)?;
        let (channel, descriptor) =
            (Handle::<ibv_comp_channel>::new(fabric.channels.len()), Descriptor::new());
        (channel.context, channel.fd) = (context.as_ptr(), descriptor.number());
        fabric.channels.push(Channel { descriptor: Some(descriptor), events: VecDeque::new() });
        Ok(channel)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: &Handle<ibv_comp_channel>) -> c_int {
    with(|fabric| {
        let is_used = fabric.queues.iter().any(|it| it.is_alive && it.channel == channel.index);
        require!(!is_used, "a completion channel is destroyed before its queue");
        fabric.channels[channel.index].descriptor = None;
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: &Handle<ibv_context>,
    entries: u32,
    _: usize,
    channel: &Handle<ibv_comp_channel>,
    vector: c_int,
) -> Made<ibv_cq> {
    kernel::preempt();
    made(with(|fabric| {
        let most = fabric.devices[context.index].profile.max_completions;
        require!(entries <= most, "a completion queue is longer than its device allows");
        require!(vector < context.num_comp_vectors, "a completion vector does not exist");
        fabric.grant(context.index)?;
        let queue = Handle::<ibv_cq>::new(fabric.queues.len());
        (queue.context, queue.channel) = (context.as_ptr(), channel.as_ptr());
        fabric.queues.push(Queue {
            is_alive: true,
            handle: queue.as_ptr() as usize,
            channel: channel.index,
            capacity: entries as usize,
            entries: VecDeque::new(),
            is_armed: false,
            unacknowledged: 0,
            poller: None,
            batch: chance::pick(&[1, 2, usize::MAX]),
        });
        Ok(queue)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(handle: &Handle<ibv_cq>) -> c_int {
    with(|fabric| {
        let is_used = fabric.pairs.iter().any(|it| it.is_alive() && it.queue == handle.index);
        require!(!is_used, "a completion queue is destroyed before its queue pairs");
        let queue = fabric.live_queue(handle.index);
        require!(queue.unacknowledged == 0, "an unacknowledged event blocks a destroy for ever");
        queue.is_alive = false;
        let channel = queue.channel;
        fabric.channels[channel].events.retain(|queue| *queue != handle.index);
        fabric.channels[channel].announce();
    });
    0
}

pub(super) extern "C" fn poll(queue: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let index = Handle::index_of(queue);
    let found = with(|fabric| {
        let queue = fabric.live_queue(index);
        queue.poller = kernel::this_thread();
        let most = queue.batch.min(room as usize);
        let taken = std::iter::from_fn(|| fabric.take_completion(index)).take(most);
        // SAFETY: the caller has room for that many.
        taken.enumerate().map(|(at, it)| unsafe { out.add(at).write(it) }).count()
    });
    kernel::preempt();
    found as c_int
}

/// What is already queued makes no event.
pub(super) extern "C" fn arm(queue: *mut ibv_cq, _: c_int) -> c_int {
    kernel::preempt();
    with(|fabric| fabric.live_queue(Handle::index_of(queue)).is_armed = true);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &Handle<ibv_comp_channel>,
    queue: &mut usize,
    _: usize,
) -> c_int {
    with(|fabric| {
        let channel = &mut fabric.channels[channel.index];
        let Some(index) = channel.events.pop_front() else {
            return kernel::fail_with(libc::EAGAIN);
        };
        if channel.events.is_empty() {
            channel.announce();
        }
        fabric.queues[index].unacknowledged += 1;
        *queue = fabric.queues[index].handle;
        0
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(queue: &Handle<ibv_cq>, count: c_uint) {
    with(|fabric| fabric.live_queue(queue.index).unacknowledged -= count);
}
