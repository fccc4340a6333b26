//! Requests, cut to what the back end takes and moved into memory that it can reach.

use std::rc::Rc;
use std::sync::Arc;

use millrace_reactor::{Arena, Buf, warn_limited};

use super::VhostDisk;
use super::queue::Queue;
use super::ring::{Command, RESERVE_BUFFERS};
use crate::{Channel, IoError, IoResult, Pending, Request, Stability};

pub struct VhostChannel {
    queue: Option<Rc<Queue>>,
    _disk: Arc<VhostDisk>,
}

impl VhostChannel {
    pub fn new(disk: Arc<VhostDisk>) -> Self {
        let queue = Queue::of_this_poller(&disk.0);
        if queue.is_none() {
            warn_limited!("{} has no queue left for this thread", disk.0.settings.socket.display());
        }
        Self { queue, _disk: disk }
    }
}

impl Channel for VhostChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let Some(queue) = self.queue.as_ref().filter(|queue| !queue.link.overdue.any()) else {
            return Pending::done(Err(IoError::Offline));
        };
        let geometry = queue.link.geometry();
        if let Err(error) = geometry.check(&request) {
            return Pending::done(Err(error));
        }
        let (offset, len) = request.range();
        let needs_flush = geometry.write_cache
            && matches!(
                request,
                Request::Flush | Request::Write { stability: Stability::Stable, .. }
            );
        if !needs_flush
            && (1..=queue.link.drive.max_data_len).contains(&len)
            && let Some(pending) = queue.try_piece(&request, offset, len, &queue.lending)
        {
            return pending;
        }
        Pending::spawn(move || async move {
            let queue = self.queue.as_ref().expect("checked above");
            queue.in_pieces(&request).await?;
            if !needs_flush {
                return Ok(());
            }
            queue
                .when_possible(|| queue.has_room().then(|| queue.start(Command::Flush, None)))
                .await?
                .await
        })
    }

    fn arena(&self) -> Option<Rc<Arena>> {
        self.queue.as_ref().map(|queue| queue.lending.clone())
    }
}

impl Queue {
    #[inline]
    fn can_reach(&self, buf: &Buf) -> bool {
        Arc::ptr_eq(buf.region(), &self.link.memory)
    }

    /// Starts `len` bytes of `request`, from `offset` on the disk, if that takes no waiting. Data
    /// that the back end cannot reach goes through a buffer from `arena`.
    #[inline]
    fn try_piece(
        &self,
        request: &Request,
        offset: u64,
        len: u64,
        arena: &Arena,
    ) -> Option<Pending> {
        let drive = &self.link.drive;
        let size = usize::try_from(len).ok().filter(|_| self.has_room())?;
        let at = usize::try_from(offset - request.range().0).ok()?;
        let (command, copy_to) = match request {
            Request::Read { buf, .. } if self.can_reach(buf) => {
                (Command::Read { offset, into: buf.slice(at..at + size) }, None)
            }
            Request::Read { buf, .. } => (
                Command::Read { offset, into: arena.try_take(size)? },
                Some(buf.slice(at..at + size)),
            ),
            Request::Write { buf, .. } if self.can_reach(buf) => {
                (Command::Write { offset, from: buf.slice(at..at + size) }, None)
            }
            Request::Write { buf, .. } => {
                let from = arena.try_take(size)?;
                from.copy_from(&buf.slice(at..at + size));
                (Command::Write { offset, from }, None)
            }
            Request::Discard { .. } if len <= drive.max_discard_len => {
                (Command::Discard { offset, len }, None)
            }
            Request::WriteZeroes { .. } if len <= drive.max_zeroes_len => {
                (Command::Zero { offset, len }, None)
            }
            Request::WriteZeroes { .. } if drive.max_zeroes_len == 0 => {
                let from = arena.try_take(size).inspect(|zeroes| zeroes.fill(0))?;
                (Command::Write { offset, from }, None)
            }
            _ => return None,
        };
        if matches!(request, Request::Read { buf, .. } | Request::Write { buf, .. } if !self.can_reach(buf))
        {
            self.count_copy(len);
        }
        Some(self.start(command, copy_to))
    }

    fn piece_len(&self, request: &Request) -> u64 {
        let drive = &self.link.drive;
        match request {
            Request::Read { buf, .. } | Request::Write { buf, .. } if self.can_reach(buf) => {
                drive.max_data_len
            }
            Request::Discard { .. } => drive.max_discard_len,
            Request::WriteZeroes { .. } if drive.max_zeroes_len > 0 => drive.max_zeroes_len,
            _ => drive.max_data_len.min(RESERVE_BUFFERS.0 as u64),
        }
    }

    async fn when_possible(
        &self,
        mut start: impl FnMut() -> Option<Pending>,
    ) -> Result<Pending, IoError> {
        let attempt = || match self.link.overdue.any() {
            true => Some(Err(IoError::Offline)),
            false => start().map(Ok),
        };
        self.room.until(attempt).await
    }

    /// Returns only when every piece that was started has ended, or been given up.
    async fn in_pieces(&self, request: &Request) -> IoResult {
        const AT_ONCE: usize = 16;
        let ((mut offset, len), step) = (request.range(), self.piece_len(request));
        let (end, mut result) = (offset + len, Ok(()));
        let mut flying = [const { None::<Pending> }; AT_ONCE];
        for place in (0..AT_ONCE).cycle() {
            if let Some(piece) = flying[place].take() {
                result = result.and(piece.await);
            }
            if offset < end && result.is_ok() {
                let len = step.min(end - offset);
                let start = || {
                    [&*self.lending, &self.reserve]
                        .into_iter()
                        .find_map(|it| self.try_piece(request, offset, len, it))
                };
                flying[place] =
                    self.when_possible(start).await.inspect_err(|error| result = Err(*error)).ok();
                offset += len;
            } else if flying.iter().all(Option::is_none) {
                break;
            }
        }
        result
    }
}
