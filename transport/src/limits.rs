//! From a device's facts to queue sizes and access rights, by pure functions.

use std::io;

use millrace_reactor::PAGE_LEN;

use crate::{LinkKind, SMALL_MESSAGE_LEN};

/// Four work requests for each of 128 requests in flight. Running out is back-pressure.
const SEND_DEPTH: usize = 512;
/// More RDMA READs in flight than this gain nothing.
const READ_DEPTH: u8 = 16;

/// Each receive buffer is whole cache lines.
pub(crate) const RECEIVE_UNIT: usize = 64;

/// What a device says of itself, read once when it is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceFacts {
    pub max_work_requests: usize,
    pub max_completions: usize,
    pub max_reads_issued: u8,
    pub max_reads_served: u8,
    pub has_windows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_receives: usize,
    pub max_message_len: usize,
    pub send_depth: usize,
    /// RDMA READs that this end may have in flight.
    pub reads_issued: u8,
    /// RDMA READs that the peer may have in flight.
    pub reads_served: u8,
    pub memory: MemoryModel,
}

/// How a connection keeps its peer to the memory of its own requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryModel {
    /// The poller's shared pool, to which the peer has no access.
    Closed,
    /// The poller's shared pool, with a window opened for each request.
    Windows,
    /// A domain and pool of its own, which the peer may write: iWARP needs that of READ sinks.
    OwnSinks,
    /// A domain and pool of its own, which the peer may read and write.
    OwnExposed,
}

impl MemoryModel {
    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Closed | Self::Windows)
    }
}

impl Limits {
    /// For the side that listens, which reads and writes its peer's memory and offers none.
    /// `peer_serves` is how many READs the peer allows at once.
    pub(crate) fn listening(device: &DeviceFacts, link: LinkKind, peer_serves: u8) -> Self {
        let reads_issued = peer_serves.min(device.max_reads_issued).min(READ_DEPTH);
        let iwarp = link == LinkKind::Iwarp;
        let memory = if iwarp { MemoryModel::OwnSinks } else { MemoryModel::Closed };
        Self { reads_issued, memory, ..Self::common(device) }
    }

    /// For the side that connects, which offers its memory and never reaches into its peer's.
    pub(crate) fn connecting(device: &DeviceFacts) -> Self {
        let memory =
            if device.has_windows { MemoryModel::Windows } else { MemoryModel::OwnExposed };
        Self {
            reads_served: device.max_reads_served.min(READ_DEPTH),
            memory,
            ..Self::common(device)
        }
    }

    fn common(device: &DeviceFacts) -> Self {
        // Both queues of a connection must fit into one completion queue.
        let most = device.max_work_requests.min(device.max_completions / 2);
        Self {
            max_receives: most,
            max_message_len: 1 << 20,
            send_depth: most.min(SEND_DEPTH),
            reads_issued: 0,
            reads_served: 0,
            memory: MemoryModel::Closed,
        }
    }
}

/// The receive queue that a protocol needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueShape {
    /// Messages that the peer may have outstanding; at most [`Limits::max_receives`].
    pub receives: usize,
    /// The longest of them; at most [`Limits::max_message_len`].
    pub message_len: usize,
    /// An offset in every message that should fall on a page boundary, for O_DIRECT.
    pub align_at: Option<usize>,
}

/// Where things lie in a connection's own memory: small sends first, then the receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub first_receive: usize,
    pub stride: usize,
    pub len: usize,
}

impl QueueShape {
    pub(crate) fn layout(&self, limits: &Limits) -> io::Result<Layout> {
        if self.receives > limits.max_receives || self.message_len > limits.max_message_len {
            return Err(io::Error::other(format!(
                "the device cannot queue {} messages of {} bytes",
                self.receives, self.message_len
            )));
        }
        let sends = (limits.send_depth * SMALL_MESSAGE_LEN).next_multiple_of(PAGE_LEN);
        let (lead, unit) = match self.align_at {
            Some(offset) => (offset.next_multiple_of(PAGE_LEN) - offset, PAGE_LEN),
            None => (0, RECEIVE_UNIT),
        };
        let (first_receive, stride) =
            (sends + lead, self.message_len.max(1).next_multiple_of(unit));
        let len = (first_receive + self.receives * stride).next_multiple_of(PAGE_LEN);
        Ok(Layout { first_receive, stride, len })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEST: DeviceFacts = DeviceFacts {
        max_work_requests: 4096,
        max_completions: 512,
        max_reads_issued: 8,
        max_reads_served: 1,
        has_windows: false,
    };

    #[test]
    fn read_depth_is_the_least_of_the_peers_the_devices_and_ours() {
        let depth = |device, peer| Limits::listening(device, LinkKind::Roce, peer).reads_issued;
        let large = DeviceFacts { max_reads_issued: 128, ..MODEST };
        assert_eq!([depth(&MODEST, 4), depth(&MODEST, 255), depth(&large, 255)], [4, 8, 16]);
        assert_eq!(Limits::connecting(&MODEST).reads_served, 1);
    }

    #[test]
    fn memory_open_to_a_peer_is_never_shared() {
        let listening = |link| Limits::listening(&MODEST, link, 4).memory;
        assert_eq!(listening(LinkKind::Iwarp), MemoryModel::OwnSinks);
        assert_eq!(listening(LinkKind::InfiniBand), MemoryModel::Closed);
        assert_eq!(Limits::connecting(&MODEST).memory, MemoryModel::OwnExposed);
        let windows = DeviceFacts { has_windows: true, ..MODEST };
        assert_eq!(Limits::connecting(&windows).memory, MemoryModel::Windows);
    }

    #[test]
    fn queues_fit_the_device_and_data_is_aligned() {
        let limits = Limits::connecting(&MODEST);
        assert!(limits.send_depth + limits.max_receives <= MODEST.max_completions);
        let shape = QueueShape { receives: 129, message_len: 8276, align_at: Some(68) };
        let layout = shape.layout(&limits).unwrap();
        assert_eq!((layout.first_receive + 7 * layout.stride + 68) % PAGE_LEN, 0);
        assert!(layout.first_receive + 128 * layout.stride + 8276 <= layout.len);
        assert!(QueueShape { receives: 257, ..shape }.layout(&limits).is_err());
    }
}
