//! Devices: what they say of themselves, their asynchronous events, and their vanishing.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;

use millrace_transport::LinkKind;
use rdma_sys::*;

use super::machine::Place;
use super::profile::Profile;
use super::{Fabric, Handle, completion, memory, queue_pair, with};
use crate::kernel::{self, Descriptor, Topic};
use crate::{chance, report};

const LINK_LAYER_INFINIBAND: u8 = 1;
const LINK_LAYER_ETHERNET: u8 = 2;

pub(super) struct Device {
    pub place: Place,
    pub link: LinkKind,
    pub profile: Profile,
    /// The address of its `ibv_context`.
    pub context: usize,
    pub is_present: bool,
    /// When its link is down.
    pub cut: Range<Duration>,
    /// Each with the number of its queue pair.
    pub events: VecDeque<(ibv_event_type, usize)>,
}

impl Fabric {
    pub(super) fn plug_in(&mut self, place: Place, link: LinkKind, profile: Profile) {
        let index = self.devices.len();
        trace!("device {index} at {place:?}, on {link:?}: {profile:?}");
        report::count(profile.name);
        let hardware = Handle::<ibv_device>::new(index);
        hardware
            .name
            .iter_mut()
            .zip(place.device_name().bytes())
            .for_each(|(to, it)| *to = it as _);
        if link == LinkKind::Iwarp {
            hardware.transport_type = ibv_transport_type::IBV_TRANSPORT_IWARP;
        }
        let context = Handle::<ibv_context>::new(index);
        (context.device, context.num_comp_vectors) = (hardware.as_ptr(), 2);
        // The product may close both. A read of an event waits, so it need not be announced.
        [context.cmd_fd, context.async_fd] = [(); 2].map(|()| Descriptor::new().give_away());
        kernel::set_readable(context.async_fd, true);
        context.ops.post_send = Some(queue_pair::post_send);
        context.ops.post_recv = Some(queue_pair::post_receive);
        context.ops.poll_cq = Some(completion::poll);
        context.ops.req_notify_cq = Some(completion::arm);
        context.ops.alloc_mw = profile.has_windows.then_some(memory::make_window);
        context.ops.dealloc_mw = Some(memory::free_window);
        self.devices.push(Device {
            place,
            link,
            profile,
            context: context.as_ptr() as usize,
            is_present: true,
            cut: Range::default(),
            events: VecDeque::new(),
        });
    }

    /// Nothing of it completes any more. It comes back as a new device with the same name.
    pub(super) fn pull_out(&mut self, index: usize) {
        trace!("device {index} vanishes");
        self.devices[index].is_present = false;
        self.report_removal(index);
        self.end_connections(|_, device| device == index);
        kernel::wake(Topic::DeviceEvent(index));
        let Device { place, link, profile, .. } = self.devices[index];
        kernel::after(chance::outage(), move || with(|it| it.plug_in(place, link, profile)));
    }

    pub(super) fn device_at(&self, place: Place) -> Option<usize> {
        self.devices.iter().position(|device| device.is_present && device.place == place)
    }

    pub(super) fn raise(&mut self, kind: ibv_event_type, pair: usize) {
        let device = self.pairs[pair].device;
        self.devices[device].events.push_back((kind, pair));
        kernel::wake(Topic::DeviceEvent(device));
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: &mut c_int) -> *mut usize {
    let mut list: Vec<_> =
        with(|it| it.devices.iter().filter(|it| it.is_present).map(|it| it.context).collect());
    *count = list.len() as c_int;
    list.push(0);
    list.leak().as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_: *mut usize) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: &Handle<ibv_context>, out: &mut ibv_device_attr) -> c_int {
    let profile = with(|fabric| fabric.devices[context.index].profile);
    out.max_qp_wr = profile.max_work_requests as c_int;
    out.max_cqe = profile.max_completions as c_int;
    out.max_sge = profile.max_send_elements.min(profile.max_receive_elements) as c_int;
    out.max_sge_rd = profile.max_read_elements as c_int;
    out.max_qp_rd_atom = profile.read_depth.into();
    out.max_qp_init_rd_atom = profile.read_depth.into();
    // Claimed by all, as it is by drivers whose windows only the kernel can have.
    out.max_mw = 1 << 16;
    out.phys_port_cnt = 1;
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(
    context: &Handle<ibv_context>,
    _: u8,
    out: &mut ibv_port_attr,
) -> c_int {
    let is_infiniband = with(|fabric| fabric.devices[context.index].link == LinkKind::InfiniBand);
    out.link_layer = if is_infiniband { LINK_LAYER_INFINIBAND } else { LINK_LAYER_ETHERNET };
    (out.state, out.gid_tbl_len) = (ibv_port_state::IBV_PORT_ACTIVE, 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: &Handle<ibv_context>,
    _port: u8,
    _index: c_int,
    out: &mut [u8; 16],
) -> c_int {
    let device =
        |it: &mut Fabric| (it.devices[context.index].place, it.devices[context.index].link);
    let (place, link) = with(device);
    *out = place.gid(link).octets();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: &Handle<ibv_context>,
    out: *mut ibv_async_event,
) -> c_int {
    let next = |fabric: &mut Fabric| {
        let device = &mut fabric.devices[context.index];
        let Some((event_type, pair)) = device.events.pop_front() else {
            return (!device.is_present).then_some(None);
        };
        fabric.pairs[pair].unacknowledged += 1;
        let element = ibv_async_event_element_t { qp: fabric.pairs[pair].handle as _ };
        Some(Some(ibv_async_event { element, event_type }))
    };
    let Some(event) = kernel::until(Topic::DeviceEvent(context.index), || with(next)) else {
        kernel::set_readable(context.async_fd, false);
        return kernel::fail_with(libc::EIO);
    };
    // SAFETY: the caller gave a place for it.
    unsafe { out.write(event) };
    kernel::preempt();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: all our events are of queue pairs.
    let pair = Handle::index_of(unsafe { event.element.qp });
    with(|fabric| fabric.pairs[pair].unacknowledged -= 1);
    kernel::wake(Topic::Acknowledgement);
}

/// The only queue pairs made this way are for MADs, which are refused as they are without root.
#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(domain: &Handle<ibv_pd>, _: usize) -> super::Made<ibv_qp> {
    let link = with(|fabric| fabric.devices[fabric.domains[domain.index].device].link);
    require!(link != LinkKind::Iwarp, "iWARP has no MADs");
    super::made(Err(libc::EPERM))
}

/// Keeps libibumad away from the devices of the real machine.
#[unsafe(no_mangle)]
extern "C" fn umad_get_cas_names(_: usize, _: c_int) -> c_int {
    0
}
