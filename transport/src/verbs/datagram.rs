//! A private datagram queue pair, for asking a RoCE port's management agents.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use millrace_reactor::Region;
use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::completion_queue::RawQueue;
use super::device::Device;
use super::domain::ProtectionDomain;
use super::{checked, context, made};
use crate::mad::{GENERAL_QKEY, MAD_LEN, Mad, TRIES, TRY_LIMIT, no_answer};
use crate::mkey_cache::Domain;
use crate::{Gid, LocalPort, MemoryModel};

/// A datagram lands behind the room for its route header.
const ROUTE_HEADER_LEN: usize = 40;
const SLOT_LEN: u16 = 512;
/// Answers to earlier tries take a receive each. The slot after them holds the request.
const RECEIVES: u8 = 7;
const SENDS: u8 = 16;
const SEND_ID: u64 = u64::MAX;
const POLL_PAUSE: Duration = Duration::from_micros(200);

pub(crate) struct DatagramPair {
    pair: NonNull<ibv_qp>,
    destination: *mut ibv_ah,
    key: u32,
    memory: Region,
    queue: RawQueue,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for DatagramPair {}

/// An address has an entry for each version of RoCE; connections prefer the routable one.
fn gid_index(device: &Device, port: &LocalPort, gid: Gid) -> io::Result<u8> {
    let is_v2 = |index: &u8| {
        let (name, number) = (&port.device, port.number);
        let path = format!("/sys/class/infiniband/{name}/ports/{number}/gid_attrs/types/{index}");
        fs::read_to_string(path).is_ok_and(|kind| kind.contains("v2"))
    };
    let entries = device.port_info(port)?.gids.into_iter().filter(|(_, own)| *own == gid);
    let best = entries.map(|(index, _)| index).max_by_key(is_v2);
    best.ok_or_else(|| io::Error::other("the port no longer has its address"))
}

impl DatagramPair {
    pub fn open(port: &LocalPort, from: Gid, to: Gid) -> io::Result<Self> {
        let device = Device::named(&port.device)?;
        let sgid_index = gid_index(device, port, from)?;
        let domain = ProtectionDomain::new(device)?;
        let queue = RawQueue::new(device, usize::from(RECEIVES + SENDS), 0)?;
        let memory = Region::pool(usize::from(RECEIVES + 1) * usize::from(SLOT_LEN))?;
        let key = domain.register(&memory, MemoryModel::Closed)?.local;
        // SAFETY: all zeroes is a valid value of these C structs.
        let (mut wish, mut state, mut route): (ibv_qp_init_attr, ibv_qp_attr, ibv_ah_attr) =
            unsafe { mem::zeroed() };
        (wish.send_cq, wish.recv_cq) = (queue.as_ptr(), queue.as_ptr());
        (wish.cap.max_send_wr, wish.cap.max_recv_wr) = (SENDS.into(), RECEIVES.into());
        (wish.cap.max_send_sge, wish.cap.max_recv_sge) = (1, 1);
        (wish.qp_type, wish.sq_sig_all) = (ibv_qp_type::IBV_QPT_UD, 1);
        let pd = domain.as_ptr();
        // SAFETY: the domain and the queue are alive, and the result keeps them so.
        let pair = made(unsafe { ibv_create_qp(pd, &raw mut wish) })
            .map_err(context("make a datagram queue pair"))?;
        let destination = ptr::null_mut();
        let mut this = Self { pair, destination, key, memory, queue, _domain: domain };

        (state.port_num, state.qkey) = (port.number, GENERAL_QKEY);
        let first = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        for (next, fields) in [
            (ibv_qp_state::IBV_QPS_INIT, first),
            (ibv_qp_state::IBV_QPS_RTR, Mask(0)),
            (ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
        ] {
            state.qp_state = next;
            let mask = (fields | Mask::IBV_QP_STATE).0.cast_signed();
            // SAFETY: the queue pair is alive.
            checked(unsafe { ibv_modify_qp(pair.as_ptr(), &raw mut state, mask) }).map_err(
                |error| match error.kind() {
                    kind @ io::ErrorKind::PermissionDenied => {
                        io::Error::new(kind, "sending MADs over RoCE takes root (CAP_NET_RAW)")
                    }
                    _ => error,
                },
            )?;
        }
        (route.is_global, route.port_num) = (1, port.number);
        (route.grh.dgid.raw, route.grh.sgid_index, route.grh.hop_limit) =
            (to.octets(), sgid_index, 64);
        // SAFETY: the domain is alive.
        this.destination = made(unsafe { ibv_create_ah(pd, &raw mut route) })?.as_ptr();
        (0..RECEIVES).try_for_each(|slot| this.post_receive(slot))?;
        Ok(this)
    }

    fn slot(&self, slot: u8) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(usize::from(slot) * usize::from(SLOT_LEN))
    }

    fn post_receive(&self, slot: u8) -> io::Result<()> {
        let mut into =
            ibv_sge { addr: self.slot(slot) as u64, length: SLOT_LEN.into(), lkey: self.key };
        let (wr_id, next) = (slot.into(), ptr::null_mut());
        let mut request = ibv_recv_wr { wr_id, next, sg_list: &raw mut into, num_sge: 1 };
        // SAFETY: the slot is in registered memory that outlives the queue pair.
        checked(unsafe {
            ibv_post_recv(self.pair.as_ptr(), &raw mut request, &mut ptr::null_mut())
        })
    }

    fn send(&self, mad: &Mad) -> io::Result<()> {
        let (start, length) = (self.slot(RECEIVES), MAD_LEN.try_into().expect("small"));
        let mut from = ibv_sge { addr: start as u64, length, lkey: self.key };
        // SAFETY: all zeroes is a valid request, and the slot is in registered memory that has
        // room for a datagram and outlives the queue pair.
        unsafe {
            start.cast::<[u8; MAD_LEN]>().write(mad.0);
            let mut request: ibv_send_wr = mem::zeroed();
            (request.wr_id, request.sg_list, request.num_sge) = (SEND_ID, &raw mut from, 1);
            request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            request.wr.ud = ud_t { ah: self.destination, remote_qpn: 1, remote_qkey: GENERAL_QKEY };
            checked(ibv_post_send(self.pair.as_ptr(), &raw mut request, &mut ptr::null_mut()))
        }
    }

    pub fn ask(&self, request: &Mad) -> io::Result<Mad> {
        for _ in 0..TRIES {
            self.send(request)?;
            let deadline = Instant::now() + TRY_LIMIT;
            while Instant::now() < deadline {
                std::thread::sleep(POLL_PAUSE);
                let mut answer = None;
                self.queue.poll(|completion| {
                    let arrived = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
                    if let (Ok(slot @ ..RECEIVES), true) = (u8::try_from(completion.wr_id), arrived)
                    {
                        // SAFETY: the slot has room for a route header and a datagram.
                        let mad = Mad(unsafe {
                            self.slot(slot).add(ROUTE_HEADER_LEN).cast::<[u8; MAD_LEN]>().read()
                        });
                        answer = Some(mad).filter(|mad| mad.answers(request)).or(answer.take());
                        drop(self.post_receive(slot));
                    }
                });
                if let Some(answer) = answer {
                    return Ok(answer);
                }
            }
        }
        Err(no_answer())
    }
}

impl Drop for DatagramPair {
    fn drop(&mut self) {
        // SAFETY: both are ours, and go before the memory, queue and domain that they use.
        unsafe {
            ibv_destroy_qp(self.pair.as_ptr());
            NonNull::new(self.destination).map(|destination| ibv_destroy_ah(destination.as_ptr()));
        }
    }
}
