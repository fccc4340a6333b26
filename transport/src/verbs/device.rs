//! RDMA devices: their facts, read once, and their asynchronous events.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fs, io, mem};

use millrace_reactor::warn_limited;
use parking_lot::Mutex;
use rdma_sys::ibv_event_type as Async;
use rdma_sys::*;

use super::domain::ProtectionDomain;
use super::presence::Presence;
use super::{checked, cm, context, made};
use crate::mkey_cache::Domain;
use crate::{DeviceFacts, Gid, LinkKind, LocalPort};

const LINK_LAYER_ETHERNET: u8 = 2;
const REMOVAL_CHECK_PERIOD_MS: i32 = 500;

static DEVICES: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

/// The soft drivers work in kernel threads, and each has a quirk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Driver {
    Hardware,
    SoftRoce,
    SoftIwarp,
}

/// Its context is never closed, so whatever was made in it may outlive a removal. A device that
/// comes back is another.
pub(super) struct Device {
    context: NonNull<ibv_context>,
    pub name: String,
    pub facts: DeviceFacts,
    pub ports: Vec<LocalPort>,
    pub driver: Driver,
    pub completion_vectors: usize,
    pub presence: Presence,
    shared_domain: Mutex<Weak<ProtectionDomain>>,
}

// SAFETY: libibverbs is thread-safe, and the context is never closed.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A port of an RDMA device as it is now.
#[derive(Clone, Debug)]
pub struct PortInfo {
    pub port: LocalPort,
    pub active: bool,
    /// Each with its index in the port's table.
    pub gids: Vec<(u8, Gid)>,
    pub facts: DeviceFacts,
}

/// Every RDMA port of this machine.
pub fn ports() -> io::Result<Vec<PortInfo>> {
    let describe = |device: &'static Device| device.ports.iter().map(|port| device.port_info(port));
    Device::all()?.into_iter().flat_map(describe).collect()
}

pub(super) fn none_found() -> io::Error {
    io::Error::new(
        io::ErrorKind::NotFound,
        "this machine has no RDMA device; load its driver and rdma_ucm, or make a soft one with \
         `rdma link add rxe0 type rxe netdev INTERFACE`",
    )
}

fn count(value: i32) -> usize {
    usize::try_from(value).unwrap_or(0)
}

impl Device {
    pub fn all() -> io::Result<Vec<&'static Self>> {
        let mut len = 0;
        // SAFETY: `len` is a valid place for the count.
        let list = made(unsafe { rdma_get_devices(&raw mut len) }).map_err(|_| none_found())?;
        // SAFETY: the list holds `len` contexts.
        let contexts = unsafe { std::slice::from_raw_parts(list.as_ptr(), count(len)) };
        let mut known = DEVICES.lock();
        let is_new = |context| !known.iter().any(|device| device.context() == context);
        let new: Vec<_> = contexts.iter().copied().filter(|&context| is_new(context)).collect();
        let before = known.len();
        let opened = new.into_iter().try_for_each(|context| {
            let device = &*Box::leak(Box::new(Self::open(made(context)?)?));
            known.push(device);
            std::thread::Builder::new().name("rdma-events".into()).spawn(|| device.watch())?;
            io::Result::Ok(())
        });
        let is_there = |device: &&Self| {
            contexts.contains(&device.context()) && device.presence.lease().is_ok()
        };
        let found = known.iter().copied().filter(is_there).collect();
        // A list that brought new devices is kept, since it is what holds their contexts open.
        if known.len() == before {
            // SAFETY: the list came from `rdma_get_devices` and is not used again.
            unsafe { rdma_free_devices(list.as_ptr()) };
        }
        opened.map(|()| found)
    }

    pub fn of(context: *mut ibv_context) -> io::Result<&'static Self> {
        let is_it = |device: &&Self| device.context() == context;
        let known = DEVICES.lock().iter().copied().find(is_it);
        match known {
            Some(device) => device.presence.lease().map(|_| device),
            None => Self::all()?.into_iter().find(is_it).ok_or_else(none_found),
        }
    }

    pub fn named(name: &str) -> io::Result<&'static Self> {
        let all = Self::all()?;
        all.iter().copied().find(|device| device.name == name).ok_or_else(|| {
            let names: Vec<_> = all.iter().map(|device| device.name.as_str()).collect();
            let why = format!("there is no RDMA device {name:?}; there are {names:?}");
            io::Error::new(io::ErrorKind::NotFound, why)
        })
    }

    fn open(handle: NonNull<ibv_context>) -> io::Result<Self> {
        // SAFETY: all zeroes is a valid value of this C struct.
        let mut attributes: ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `attributes` is a valid place.
        checked(unsafe { ibv_query_device(handle.as_ptr(), &raw mut attributes) })
            .map_err(context("query an RDMA device"))?;
        // SAFETY: an open context points to its device, whose name ends in a zero.
        let (open, hardware, name) = unsafe {
            let hardware = &*handle.as_ref().device;
            (handle.as_ref(), hardware, CStr::from_ptr(hardware.name.as_ptr()))
        };
        let name = name.to_string_lossy().into_owned();
        let depth = |value| u8::try_from(count(value)).unwrap_or(u8::MAX - 1);
        let sysfs = format!("/sys/class/infiniband/{name}");
        // Soft devices name the interface that they run on.
        let is_soft = fs::exists(format!("{sysfs}/parent")).unwrap_or(false)
            || fs::canonicalize(&sysfs).is_ok_and(|path| path.starts_with("/sys/devices/virtual"));
        let numa_node = fs::read_to_string(format!("{sysfs}/device/numa_node")).ok();
        // SAFETY: the path ends in a zero, and the caller keeps the context open for ever.
        let presence = unsafe {
            let entry = CStr::from_ptr(hardware.dev_path.as_ptr()).to_string_lossy();
            Presence::new(entry.into_owned().into(), open.cmd_fd, open.async_fd)?
        };
        let mut device = Self {
            context: handle,
            presence,
            facts: DeviceFacts {
                max_work_requests: count(attributes.max_qp_wr),
                max_completions: count(attributes.max_cqe),
                max_reads_issued: depth(attributes.max_qp_init_rd_atom),
                max_reads_served: depth(attributes.max_qp_rd_atom),
                has_windows: false,
            },
            name,
            ports: Vec::new(),
            driver: match (is_soft, hardware.transport_type) {
                (false, _) => Driver::Hardware,
                (true, ibv_transport_type::IBV_TRANSPORT_IWARP) => Driver::SoftIwarp,
                (true, _) => Driver::SoftRoce,
            },
            completion_vectors: count(open.num_comp_vectors).max(1),
            shared_domain: Mutex::default(),
        };
        // Tried, since some drivers claim windows that only the kernel can have.
        device.facts.has_windows = ProtectionDomain::new(&device)?.window().is_ok();
        for number in 1..=attributes.phys_port_cnt {
            let link = if hardware.transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP {
                LinkKind::Iwarp
            } else if device.query_port(number)?.link_layer == LINK_LAYER_ETHERNET {
                LinkKind::Roce
            } else {
                LinkKind::InfiniBand
            };
            let guid = device.gid(number, 0).map_or(0, |gid| gid.to_bits() & u128::from(u64::MAX));
            device.ports.push(LocalPort {
                device: device.name.clone(),
                number,
                link,
                guid: u64::try_from(guid).expect("masked"),
                numa_node: numa_node.as_ref().and_then(|text| text.trim().parse().ok()),
            });
        }
        Ok(device)
    }

    pub fn context(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    pub fn port(&self, number: u8) -> io::Result<&LocalPort> {
        self.ports.iter().find(|port| port.number == number).ok_or_else(|| {
            let why = format!("{} has ports 1 to {}, not {number}", self.name, self.ports.len());
            io::Error::new(io::ErrorKind::NotFound, why)
        })
    }

    fn query_port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: all zeroes is a valid value of this C struct.
        let mut attributes: ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `attributes` is a valid place.
        checked(unsafe { ___ibv_query_port(self.context(), number, &raw mut attributes) })?;
        Ok(attributes)
    }

    pub fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and `gid` is a valid place of plain bytes.
        let (code, raw) =
            unsafe { (ibv_query_gid(self.context(), port, index.into(), &raw mut gid), gid.raw) };
        Some(Gid::from(raw)).filter(|gid| code == 0 && !gid.is_unspecified())
    }

    pub fn port_info(&self, port: &LocalPort) -> io::Result<PortInfo> {
        let attributes = self.query_port(port.number)?;
        let indexes = (0..=u8::MAX).take(count(attributes.gid_tbl_len));
        Ok(PortInfo {
            port: port.clone(),
            active: attributes.state == ibv_port_state::IBV_PORT_ACTIVE,
            gids: indexes.filter_map(|at| Some((at, self.gid(port.number, at)?))).collect(),
            facts: self.facts,
        })
    }

    /// The domain of all connections that need none of their own, on every poller, so that a RAM
    /// disk is registered once.
    pub fn shared_domain(&'static self) -> io::Result<Arc<ProtectionDomain>> {
        let mut shared = self.shared_domain.lock();
        if let Some(domain) = shared.upgrade() {
            return Ok(domain);
        }
        ProtectionDomain::new(self).inspect(|domain| *shared = Arc::downgrade(domain))
    }

    fn watch(&self) {
        self.take_events();
        tracing::warn!("{} was removed; its connections will close", self.name);
        self.presence.end();
    }

    /// Returns when the device is removed.
    fn take_events(&self) {
        // SAFETY: the descriptor stays open until the presence has ended.
        let events = unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) };
        let _ = rustix::io::ioctl_fionbio(events, true);
        let mut event = mem::MaybeUninit::<ibv_async_event>::zeroed();
        while !self.presence.is_withdrawn() {
            let mut watched =
                libc::pollfd { fd: events.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry.
            unsafe { libc::poll(&raw mut watched, 1, REMOVAL_CHECK_PERIOD_MS) };
            // SAFETY: the context is open, and `event` is a valid place.
            match checked(unsafe { ibv_get_async_event(self.context(), event.as_mut_ptr()) }) {
                Ok(()) => {}
                // The driver has cut us off.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => return,
                Err(_) => continue,
            }
            // SAFETY: the event is filled in, and what it names cannot be destroyed until it is
            // acknowledged.
            unsafe {
                self.handle(event.as_ptr());
                ibv_ack_async_event(event.as_mut_ptr());
            }
        }
    }

    /// # Safety
    /// `event` must be filled in and not yet acknowledged.
    unsafe fn handle(&self, event: *const ibv_async_event) {
        // SAFETY: read as a number, since a newer library may know more kinds than our enum.
        let kind = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
        // SAFETY: used only for events of queue pairs, whose context is their CM ID, or null.
        let id = || unsafe { (*(*event).element.qp).qp_context.cast::<rdma_cm_id>() };
        // SAFETY: used only for events of ports.
        let port = || unsafe { (*event).element.port_num };
        let is = |known: Async| kind == known as u32;
        if is(Async::IBV_EVENT_QP_FATAL) || is(Async::IBV_EVENT_QP_REQ_ERR) {
            cm::report_fault(id(), "the queue pair failed");
        } else if is(Async::IBV_EVENT_QP_ACCESS_ERR) {
            cm::report_fault(id(), "the peer used memory that is not open to it");
        } else if is(Async::IBV_EVENT_COMM_EST) && !id().is_null() {
            // SAFETY: an ID outlives its queue pair. Data came before the handshake's last step.
            unsafe { rdma_notify(id(), Async::IBV_EVENT_COMM_EST) };
        } else if is(Async::IBV_EVENT_PORT_ERR) {
            warn_limited!("{} port {} is down", self.name, port());
        } else if is(Async::IBV_EVENT_PORT_ACTIVE) {
            millrace_reactor::info_limited!("{} port {} is up", self.name, port());
        } else if is(Async::IBV_EVENT_CQ_ERR) || is(Async::IBV_EVENT_DEVICE_FATAL) {
            warn_limited!("{} has failed; its connections will close", self.name);
        }
    }
}
