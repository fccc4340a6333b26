//! RDMA-CM identifiers, and the one thread that reads their events.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::{io, mem};

use async_channel::{Receiver, Sender};
use futures_lite::FutureExt;
use millrace_reactor::HOUSEKEEPING;
use parking_lot::Mutex;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;

use super::device::{Device, none_found};
use super::presence::REMOVED;
use super::sockaddr::Sockaddr;
use super::{checked, made};
use crate::{Gid, Limits, LinkKind, Path, Peer};

/// Connection requests that may wait for one listener; more are refused.
pub(super) const BACKLOG: u16 = 1024;
const EVENTS_PER_CONNECTION: usize = 16;

static CHANNEL: Mutex<Option<usize>> = Mutex::new(None);
/// Held while the library reads an event.
static READING: Mutex<()> = Mutex::new(());
/// By the address of the identifier.
static MAILBOXES: Mutex<BTreeMap<usize, Sender<Event>>> = Mutex::new(BTreeMap::new());

pub(super) enum Event {
    Request {
        id: Id,
        private_data: Vec<u8>,
        peer_serves: u8,
    },
    /// An address or route is resolved.
    Resolved,
    Established(Vec<u8>),
    Rejected {
        status: i32,
        private_data: Vec<u8>,
    },
    Unreachable {
        status: i32,
    },
    Ended(String),
}

/// An `rdma_cm_id`, destroyed off the poller when dropped.
pub(super) struct Id {
    handle: NonNull<rdma_cm_id>,
    events: Receiver<Event>,
    device: OnceLock<&'static Device>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

fn channel() -> io::Result<*mut rdma_event_channel> {
    let mut known = CHANNEL.lock();
    if let Some(address) = *known {
        return Ok(address as _);
    }
    // SAFETY: takes no arguments.
    let channel = made(unsafe { rdma_create_event_channel() }).map_err(|error| {
        if error.kind() == io::ErrorKind::PermissionDenied { error } else { none_found() }
    })?;
    let address = channel.as_ptr() as usize;
    std::thread::Builder::new().name("rdma-cm".into()).spawn(move || dispatch(address as _))?;
    Ok(*known.insert(address) as _)
}

fn dispatch(channel: *mut rdma_event_channel) {
    // SAFETY: the channel is never destroyed.
    let fd = unsafe { BorrowedFd::borrow_raw((*channel).fd) };
    let _ = rustix::io::ioctl_fionbio(fd, true);
    loop {
        let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // Through libc, where the simulation can see it.
        // SAFETY: there is one entry.
        unsafe { libc::poll(&raw mut watched, 1, -1) };
        let mut event = ptr::null_mut();
        let reading = READING.lock();
        // SAFETY: the channel is never destroyed.
        let code = unsafe { rdma_get_cm_event(channel, &raw mut event) };
        drop(reading);
        if code != 0 {
            continue;
        }
        // SAFETY: an event and its identifiers are valid until it is acknowledged, and
        // destroying an identifier waits for that.
        unsafe {
            if let Some((addressee, translated)) = translate(&*event) {
                deliver(addressee, translated);
            }
            rdma_ack_cm_event(event);
        }
    }
}

/// # Safety
/// `event` must not have been acknowledged.
unsafe fn translate(event: &rdma_cm_event) -> Option<(*mut rdma_cm_id, Event)> {
    // SAFETY: all our identifiers are for connections, and the data is as long as it says.
    let (parameters, private_data) = unsafe {
        let parameters = &event.param.conn;
        let data = NonNull::new(parameters.private_data.cast_mut().cast::<u8>());
        let len = parameters.private_data_len.into();
        (parameters, data.map(|data| std::slice::from_raw_parts(data.as_ptr(), len).to_vec()))
    };
    let (private_data, status) = (private_data.unwrap_or_default(), event.status);
    let translated = match event.event {
        RDMA_CM_EVENT_CONNECT_REQUEST => {
            let id = Id::own(NonNull::new(event.id)?, EVENTS_PER_CONNECTION);
            let peer_serves = parameters.initiator_depth;
            return Some((event.listen_id, Event::Request { id, private_data, peer_serves }));
        }
        RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED => Event::Resolved,
        RDMA_CM_EVENT_ESTABLISHED => Event::Established(private_data),
        RDMA_CM_EVENT_REJECTED => Event::Rejected { status, private_data },
        RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_UNREACHABLE => {
            Event::Unreachable { status }
        }
        RDMA_CM_EVENT_DISCONNECTED => Event::Ended("the peer disconnected".into()),
        RDMA_CM_EVENT_DEVICE_REMOVAL => Event::Ended(REMOVED.into()),
        RDMA_CM_EVENT_CONNECT_ERROR => {
            // SAFETY: the library returns a static string for any value.
            let name = unsafe { CStr::from_ptr(rdma_event_str(event.event)) };
            Event::Ended(format!("{} ({status})", name.to_string_lossy()))
        }
        _ => return None,
    };
    Some((event.id, translated))
}

fn deliver(id: *mut rdma_cm_id, event: Event) {
    let mailbox = MAILBOXES.lock().get(&(id as usize)).cloned();
    // A request that finds no room is dropped, which refuses it.
    drop(mailbox.map(|mailbox| mailbox.try_send(event)));
}

/// Ends the connection of `id`, if there still is one.
pub(super) fn report_fault(id: *mut rdma_cm_id, why: &str) {
    deliver(id, Event::Ended(why.into()));
}

impl Id {
    pub fn new(space: rdma_port_space::Type) -> io::Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the channel is open, and `handle` is a valid place.
        checked(unsafe { rdma_create_id(channel()?, &raw mut handle, ptr::null_mut(), space) })?;
        Ok(Self::own(made(handle)?, BACKLOG.into()))
    }

    fn own(handle: NonNull<rdma_cm_id>, capacity: usize) -> Self {
        let (mailbox, events) = async_channel::bounded(capacity);
        MAILBOXES.lock().insert(handle.as_ptr() as usize, mailbox);
        Self { handle, events, device: OnceLock::new() }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.handle.as_ptr()
    }

    pub async fn next_event(&self) -> Event {
        let event =
            async { self.events.recv().await.expect("the sender lives as long as the identifier") };
        let Some(device) = self.device.get() else { return event.await };
        let removal = async {
            device.presence.ended().await;
            Event::Ended(REMOVED.into())
        };
        event.or(removal).await
    }

    /// Runs `act` while the library is not reading an event, for any identifier.
    pub fn between_events(&self, act: impl FnOnce()) {
        let _reading = READING.lock();
        act();
    }

    pub fn set_option<T>(&self, name: i32, mut value: T) -> io::Result<()> {
        const LEVEL_ID: i32 = 0;
        let place = (&raw mut value).cast();
        // SAFETY: the identifier is alive, and the value is as long as is said.
        checked(unsafe { rdma_set_option(self.as_ptr(), LEVEL_ID, name, place, size_of::<T>()) })
    }

    /// Only after a request, a bind or a resolved address.
    fn context(&self) -> *mut ibv_context {
        // SAFETY: the identifier is alive, and the library no longer changes this field.
        unsafe { (*self.as_ptr()).verbs }
    }

    pub fn has_device(&self) -> bool {
        !self.context().is_null()
    }

    /// Only after a request, a bind or a resolved address. From now on, the device's removal ends
    /// the identifier.
    pub fn device(&self) -> io::Result<&'static Device> {
        Device::of(self.context()).inspect(|device| _ = self.device.set(device))
    }

    /// Only after a request or a resolved route.
    pub fn path(&self, limits: impl FnOnce(&Device, LinkKind) -> Limits) -> io::Result<Path> {
        let device = self.device()?;
        // SAFETY: the identifier is alive, the library no longer changes its route, and addresses
        // are plain bytes.
        let (number, claimed, gids) = unsafe {
            let route = &(*self.as_ptr()).route;
            let record = route.path_rec.as_ref().filter(|_| route.num_paths > 0);
            (
                (*self.as_ptr()).port_num,
                (&raw const route.addr.dst_addr_union).cast::<Sockaddr>().read().to_ip(),
                record.map(|record| (Gid::from(record.sgid.raw), Gid::from(record.dgid.raw))),
            )
        };
        let port = device.port(number)?.clone();
        let (local_gid, gid) = gids.filter(|_| port.link != LinkKind::Iwarp).unzip();
        let address = match port.link {
            LinkKind::Roce => gid.map(|gid| gid.to_canonical()),
            _ => claimed,
        };
        Ok(Path {
            peer: Peer::Rdma { gid, address },
            local_gid: local_gid.unwrap_or(Gid::UNSPECIFIED),
            limits: limits(device, port.link),
            port,
        })
    }

    /// Destroys the identifier on this thread, so that its address is free on return.
    pub fn destroy_now(self) {
        let this = mem::ManuallyDrop::new(self);
        this.destroyer()();
        // SAFETY: `this` is never used or dropped again.
        drop(unsafe { ptr::read(&raw const this.events) });
    }

    fn destroyer(&self) -> impl FnOnce() + Send + use<> {
        let address = self.as_ptr() as usize;
        let mailbox = MAILBOXES.lock().remove(&address);
        drop(mailbox);
        // SAFETY: the identifier is ours, is not used again, and its queue pair kept it alive.
        move || _ = unsafe { rdma_destroy_id(address as _) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        HOUSEKEEPING.detach(self.destroyer());
    }
}
