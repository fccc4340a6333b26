//! Reliable queue pairs: making them, posting to them and destroying them.

use std::cell::RefCell;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::{io, mem};

use futures_lite::future::BoxedLocal;
use millrace_reactor::{HOUSEKEEPING, PAGE_LEN, note_crowd};
use rdma_sys::*;

use super::cm::{Event, Id};
use super::completion_queue::{RawQueue, Reservation};
use super::device::Driver;
use super::domain::ProtectionDomain;
use super::{checked, context, made};
use crate::census::{self, Counted};
use crate::fabric::{QueuePair, Queues, ReceiveRequest, SendRequest, Span, Work};
use crate::mkey_cache::{LocalKeys, MkeyCache};
use crate::{Access, Limits};

/// Devices do not say how much they take inline, and refuse a queue pair that asks for more.
const INLINE_LENS: [u32; 6] = [256, 128, 96, 64, 48, 0];
/// Sending this much at once keeps a soft device's threads busy for long.
const CROWD_LEN: usize = 512 << 10;

/// Keeps alive all that the queue pair refers to. Dropping it can block.
struct RawPair {
    handle: Option<NonNull<ibv_qp>>,
    max_inline: u32,
    id: Arc<Id>,
    _queue: Arc<RawQueue>,
    _domain: Arc<ProtectionDomain>,
    _counted: Counted,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for RawPair {}

impl RawPair {
    fn new(
        id: Arc<Id>,
        domain: Arc<ProtectionDomain>,
        queue: Arc<RawQueue>,
        (sends, receives): (usize, usize),
    ) -> io::Result<Self> {
        let number = |value: usize| u32::try_from(value).map_err(io::Error::other);
        let mut outcome = Ok(0);
        for max_inline_data in INLINE_LENS {
            let mut attributes = ibv_qp_init_attr {
                qp_context: id.as_ptr().cast(),
                send_cq: queue.as_ptr(),
                recv_cq: queue.as_ptr(),
                srq: ptr::null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr: number(sends)?,
                    max_recv_wr: number(receives)?,
                    max_send_sge: 2,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the identifier, domain and queue are alive, and the result keeps them so.
            let code = unsafe { rdma_create_qp(id.as_ptr(), domain.as_ptr(), &raw mut attributes) };
            outcome = checked(code).map(|()| max_inline_data);
            if outcome.is_ok() {
                break;
            }
        }
        Ok(Self {
            max_inline: outcome.map_err(context("make a queue pair"))?,
            // SAFETY: the identifier is alive, and now has its queue pair.
            handle: Some(made(unsafe { (*id.as_ptr()).qp })?),
            id,
            _queue: queue,
            _domain: domain,
            _counted: Counted::new(&census::QUEUE_PAIRS),
        })
    }

    fn destroy(&mut self) -> io::Result<()> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        // The library moves an identifier's queue pair between states as it reads events.
        self.id.between_events(|| {
            // SAFETY: the identifier is alive, and no other thread is using this field.
            unsafe { (*self.id.as_ptr()).qp = ptr::null_mut() };
        });
        // SAFETY: the queue pair is ours, and nothing points to it any more.
        match unsafe { ibv_destroy_qp(handle.as_ptr()) } {
            // The driver destroyed it when its device was removed.
            libc::EIO => Ok(()),
            // One that lives on can still raise events, and those lead to its identifier.
            code => checked(code).inspect_err(|_| mem::forget(self.id.clone())),
        }
    }
}

impl Drop for RawPair {
    fn drop(&mut self) {
        drop(self.destroy());
    }
}

struct Pair {
    /// `None` once destroyed.
    raw: RefCell<Option<RawPair>>,
    id: Arc<Id>,
    sends: RefCell<Vec<(ibv_send_wr, [ibv_sge; 2])>>,
    receives: RefCell<Vec<(ibv_recv_wr, ibv_sge)>>,
    reservation: RefCell<Option<Reservation>>,
    /// siw lends the pages of an unsignalled request to TCP, which may read them after a later
    /// request has completed and they are in use again. It copies those of a signalled one.
    signals_pages: bool,
}

pub(super) async fn open(id: Arc<Id>, limits: Limits, receives: usize) -> io::Result<Queues> {
    let device = id.device()?;
    let reservation = Reservation::new(device, limits.send_depth + receives).await?;
    let (queue, job_id) = (reservation.queue(), id.clone());
    let make = move || {
        let shared = limits.memory.is_shared();
        let domain = if shared { device.shared_domain() } else { ProtectionDomain::new(device) }?;
        let raw = RawPair::new(job_id, domain.clone(), queue, (limits.send_depth, receives))?;
        io::Result::Ok((domain, raw))
    };
    let (domain, raw) = HOUSEKEEPING.run(make).await?;
    let queue_pair = Rc::new(Pair {
        raw: RefCell::new(Some(raw)),
        id,
        sends: RefCell::new(Vec::with_capacity(limits.send_depth)),
        receives: RefCell::new(Vec::with_capacity(receives)),
        reservation: RefCell::new(Some(reservation)),
        signals_pages: device.driver == Driver::SoftIwarp,
    });
    Ok(Queues { queue_pair, cache: MkeyCache::get(domain, limits.memory, LocalKeys::Needed)? })
}

fn element(span: Span) -> ibv_sge {
    ibv_sge { addr: span.start as u64, length: span.len, lkey: span.key }
}

/// Leaves the pointers to the elements and to the next request unset.
fn translate(request: &SendRequest, max_inline: u32) -> (ibv_send_wr, [ibv_sge; 2]) {
    use ibv_wr_opcode::*;
    // SAFETY: all zeroes is a valid value of this C struct.
    let mut wr: ibv_send_wr = unsafe { mem::zeroed() };
    let mut spans = [Span::EMPTY; 2];
    wr.wr_id = request.id;
    if request.signalled {
        wr.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
    }
    wr.opcode = match request.work {
        Work::Send { head, body, invalidate } => {
            spans = if head.len == 0 { [body, head] } else { [head, body] };
            if head.len + body.len <= max_inline {
                wr.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
            invalidate.map_or(IBV_WR_SEND, |key| {
                wr.imm_data_invalidated_rkey_union.invalidated_rkey = key;
                // Where siw's provider looks for it.
                wr.wr.rdma = rdma_t { remote_addr: 0, rkey: key };
                IBV_WR_SEND_WITH_INV
            })
        }
        Work::Write { local, address, key } | Work::Read { local, address, key } => {
            spans[0] = local;
            wr.wr.rdma = rdma_t { remote_addr: address, rkey: key };
            let reads = matches!(request.work, Work::Read { .. });
            if reads { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE }
        }
        Work::Bind { window, registration, local, access } => {
            let rights = match access {
                Access::Read => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
                Access::Write => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
            };
            let bind_info = ibv_mw_bind_info {
                mr: registration as _,
                addr: local.start as u64,
                length: local.len.into(),
                mw_access_flags: rights.0,
            };
            wr.bind_mw_tso_union.bind_mw =
                bind_mw_t { mw: window as _, rkey: local.key, bind_info };
            IBV_WR_BIND_MW
        }
        Work::Invalidate { key } => {
            wr.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            IBV_WR_LOCAL_INV
        }
    };
    wr.num_sge = spans.iter().map(|span| i32::from(span.len > 0)).sum();
    (wr, spans.map(element))
}

impl Pair {
    /// The queue pair, and how much it takes inline.
    fn handle(&self) -> io::Result<(*mut ibv_qp, u32)> {
        let raw = self.raw.borrow();
        let live = raw.as_ref().and_then(|raw| Some((raw.handle?.as_ptr(), raw.max_inline)));
        live.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl QueuePair for Pair {
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()> {
        let (handle, max_inline) = self.handle()?;
        let mut chain = self.sends.borrow_mut();
        chain.clear();
        chain.extend(requests.iter().map(|request| translate(request, max_inline)));
        let (mut first, mut sent_len) = (ptr::null_mut(), 0);
        for (wr, elements) in chain.iter_mut().rev() {
            let len = elements.iter().map(|element| element.length as usize).sum::<usize>();
            if self.signals_pages && len >= PAGE_LEN {
                wr.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            if wr.opcode != ibv_wr_opcode::IBV_WR_RDMA_READ {
                sent_len += len;
            }
            (wr.sg_list, wr.next) = (elements.as_mut_ptr(), first);
            first = wr;
        }
        if sent_len >= CROWD_LEN {
            note_crowd();
        }
        // SAFETY: the chain is whole and outlives the call; what it names is the caller's promise.
        let posted = checked(unsafe { ibv_post_send(handle, first, &mut ptr::null_mut()) });
        for request in requests {
            if let Work::Bind { window, local, .. } = request.work {
                // SAFETY: the window is alive. Providers read its present key at the next bind.
                unsafe { (*(window as *mut ibv_mw)).rkey = local.key };
            }
        }
        posted
    }

    unsafe fn post_receives(&self, requests: &[ReceiveRequest]) -> io::Result<()> {
        let (handle, _) = self.handle()?;
        let mut chain = self.receives.borrow_mut();
        chain.clear();
        chain.extend(requests.iter().map(|request| {
            let (next, sg_list) = (ptr::null_mut(), ptr::null_mut());
            (ibv_recv_wr { wr_id: request.id, next, sg_list, num_sge: 1 }, element(request.into))
        }));
        let mut first = ptr::null_mut();
        for (wr, element) in chain.iter_mut().rev() {
            (wr.sg_list, wr.next) = (element, first);
            first = wr;
        }
        // SAFETY: the chain is whole and outlives the call; what it names is the caller's promise.
        checked(unsafe { ibv_post_recv(handle, first, &mut ptr::null_mut()) })
    }

    fn attend(self: Rc<Self>) -> BoxedLocal<String> {
        Box::pin(async move {
            loop {
                match self.id.next_event().await {
                    Event::Ended(why) => return why,
                    Event::Rejected { .. } | Event::Unreachable { .. } => {
                        return "the peer did not finish connecting".into();
                    }
                    _ => {}
                }
            }
        })
    }

    fn disconnect(self: Rc<Self>) -> BoxedLocal<bool> {
        Box::pin(async move {
            // The job holds the queue pair, so that it cannot be destroyed meanwhile.
            let Some(raw) = self.raw.take() else { return false };
            let job = move || {
                // SAFETY: the identifier and its queue pair are alive, and all zeroes is a valid
                // set of attributes.
                let code = unsafe {
                    rdma_disconnect(raw.id.as_ptr());
                    let mut attributes: ibv_qp_attr = mem::zeroed();
                    attributes.qp_state = ibv_qp_state::IBV_QPS_ERR;
                    let mask = ibv_qp_attr_mask::IBV_QP_STATE.0.cast_signed();
                    raw.handle.map(|it| ibv_modify_qp(it.as_ptr(), &raw mut attributes, mask))
                };
                (raw, code == Some(0))
            };
            let (raw, flushing) = HOUSEKEEPING.run(job).await;
            self.raw.replace(Some(raw));
            flushing
        })
    }

    fn destroy(self: Rc<Self>) -> BoxedLocal<io::Result<()>> {
        Box::pin(async move {
            let raw = self.raw.take();
            let destroyed = HOUSEKEEPING.run(|| raw.map_or(Ok(()), |mut raw| raw.destroy())).await;
            self.reservation.take();
            destroyed
        })
    }
}
