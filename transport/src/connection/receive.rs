//! The receive queue.

use std::io;

use millrace_reactor::{Buf, note_crowd};

use super::{Closed, Connection, Shared};
use crate::fabric::{Arrival, Outcome, ReceiveRequest, Span};
use crate::limits::RECEIVE_UNIT;

/// So many messages behind the one that is being taken make a crowd.
const CROWD_BEHIND: usize = 12;

/// A message, in the receive buffer where it arrived. Dropping it posts the buffer again, ahead of
/// this turn's sends: drop it before granting the credit for it.
pub struct Message {
    connection: Connection,
    index: u32,
    arrival: Arrival,
}

impl Message {
    #[inline]
    pub fn len(&self) -> usize {
        self.arrival.len as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.arrival.len == 0
    }

    /// The key that the peer had this end's device revoke, for [`Connection::try_revoke`].
    #[inline]
    pub fn revoked_key(&self) -> Option<u32> {
        self.arrival.revoked
    }

    /// Copies as much of the message as fits into `bytes`, and returns that part.
    #[inline]
    pub fn copy_start<'a>(&self, bytes: &'a mut [u8]) -> &'a [u8] {
        let (shared, len) = (&self.connection.0, self.len().min(bytes.len()));
        let offset = shared.receive_offset(self.index);
        match bytes.first_chunk_mut::<RECEIVE_UNIT>() {
            // A copy of a fixed length needs no call.
            Some(line) if len <= RECEIVE_UNIT => shared.memory.read(offset, line),
            _ => shared.memory.read(offset, &mut bytes[..len]),
        }
        &bytes[..len]
    }

    /// The message in place. The next one overwrites it once this `Message` is dropped.
    #[inline]
    pub fn payload(&self) -> Buf {
        let shared = &self.connection.0;
        let start = shared.receive_offset(self.index);
        shared.memory.slice(start..start + self.len())
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        self.connection.0.queue_receive(self.index);
    }
}

impl Connection {
    /// The next message. Cancelling the wait loses none.
    #[inline]
    pub fn receive(&self) -> impl Future<Output = Result<Message, Closed>> {
        self.0.arrival.until(|| self.try_receive().transpose())
    }

    #[inline]
    pub fn try_receive(&self) -> Result<Option<Message>, Closed> {
        self.0.check_open()?;
        Ok(self.next_arrived())
    }

    /// Lets the poller know if a great many messages have come together; see [`note_crowd`]. That
    /// pays for a protocol that does little work for each.
    #[inline]
    pub fn watch_for_crowd(&self) {
        if self.0.arrived.borrow().len() == CROWD_BEHIND {
            note_crowd();
        }
    }

    /// The next message that has come, even if the connection has closed since.
    #[inline]
    pub fn next_arrived(&self) -> Option<Message> {
        let next = self.0.arrived.borrow_mut().pop_front();
        next.map(|(index, arrival)| Message { connection: self.clone(), index, arrival })
    }
}

impl Shared {
    #[inline]
    fn receive_offset(&self, index: u32) -> usize {
        self.layout.first_receive + index as usize * self.layout.stride
    }

    #[inline]
    pub(super) fn queue_receive(&self, index: u32) {
        let start = self.memory.as_ptr().wrapping_add(self.receive_offset(index));
        let into = Span { start, len: self.message_len, key: self.memory_key };
        self.reposts.borrow_mut().push(ReceiveRequest { id: self.address.receive_id(index), into });
        self.post_this_turn();
    }

    pub(super) fn post_receives(&self) -> io::Result<()> {
        let mut reposts = self.reposts.borrow_mut();
        if reposts.is_empty() {
            return Ok(());
        }
        self.receives_posted.set(self.receives_posted.get() + reposts.len());
        // SAFETY: the requests point into `memory`, which outlives the queue pair.
        let posted = unsafe { self.queue_pair.post_receives(&reposts) };
        reposts.clear();
        posted
    }

    #[inline]
    pub(super) fn receive_completed(&self, index: u32, outcome: Outcome) {
        self.receives_posted.set(self.receives_posted.get() - 1);
        self.traffic.borrow_mut().completions += 1;
        match outcome {
            Ok(arrival) => {
                let len = arrival.len.min(self.message_len);
                self.arrived.borrow_mut().push_back((index, Arrival { len, ..arrival }));
                self.arrival.wake_all();
            }
            Err(fault) => self.note_fault(fault),
        }
    }
}
