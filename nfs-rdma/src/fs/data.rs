//! Reading, writing and committing a file's data.

use std::cell::OnceCell;

use millrace_reactor::Buf;
use millrace_reactor::ring::{self, Personality};

use super::export::Credentials;
use super::node::Direction;
use super::volume::Medium;
use super::{Attributes, File, Identity};
use crate::status::{Result, Status};

/// The most that one READ or WRITE moves.
pub const MAX_TRANSFER: usize = 1 << 20;
pub const MAX_FILE_SIZE: u64 = i64::MAX.cast_unsigned();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Stability {
    /// May be lost until a COMMIT.
    Unstable = 0,
    /// Data and metadata are on stable storage.
    Stable = 2,
}

impl Stability {
    /// A request for stable data alone gets stable metadata too.
    pub fn from_wire(number: u32) -> Option<Self> {
        [Self::Unstable, Self::Stable, Self::Stable].get(number as usize).copied()
    }
}

pub struct Read {
    /// `None` if there was nothing to read.
    pub data: Option<Buf>,
    pub at_end: bool,
    pub attributes: Attributes,
}

pub struct Written {
    pub len: usize,
    pub stability: Stability,
    pub verifier: u64,
}

/// The credentials under which one poller writes for callers other than root. With the daemon's
/// own, a write would override quotas, use reserved blocks and leave set-user-ID bits standing.
#[derive(Default)]
pub struct Writer(OnceCell<Personality>);

impl File {
    #[inline]
    async fn personality<'a>(&self, writer: &'a Writer) -> Result<Option<&'a Personality>> {
        if self.grant.identity.is_root() || self.grant.credentials == Credentials::Daemon {
            return Ok(None);
        }
        if writer.0.get().is_none() {
            let record = Personality::recorder();
            let recorded = Box::pin(self.unblock(|_| Ok(Identity::nobody().act(record)?)));
            let _ = writer.0.set(recorded.await?);
        }
        Ok(writer.0.get())
    }

    /// Reads up to `count` bytes into a buffer from `allocate`, which is asked for no more than
    /// the file holds.
    #[inline]
    pub async fn read(
        &self,
        offset: u64,
        count: usize,
        allocate: impl AsyncFnOnce(usize) -> Result<Buf>,
    ) -> Result<Read> {
        let attributes = match self.authorize_at_once(Direction::Read) {
            Some(attributes) => attributes,
            None => Box::pin(self.authorize(Direction::Read)).await?,
        };
        let left = usize::try_from(attributes.size.saturating_sub(offset)).unwrap_or(usize::MAX);
        let wanted = count.min(MAX_TRANSFER).min(left);
        if wanted == 0 {
            return Ok(Read { data: None, at_end: left == 0, attributes });
        }
        let buf = allocate(wanted).await?;
        let fd = self.node.open_channel(Direction::Read).ok_or(Status::ServerFault)?;
        let len = ring::read_cached(fd, &buf, offset).await?;
        let data = (len > 0).then(|| buf.slice(..len));
        Ok(Read { data, at_end: len == left || len == 0, attributes })
    }

    #[inline]
    pub async fn write(
        &self,
        writer: &Writer,
        offset: u64,
        data: Option<Buf>,
        stability: Stability,
    ) -> Result<Written> {
        if self.authorize_at_once(Direction::Write).is_none() {
            Box::pin(self.authorize(Direction::Write)).await?;
        }
        // Both are read first: a failure from here on may have taken this write with it.
        let (verifier, failures) = (self.fs.write_verifier(), self.node.sync_failures());
        let len = match data {
            Some(data) => self.write_all(writer, offset, data).await?,
            None => 0,
        };
        if self.node.volume.medium == Medium::Memory {
            // It is as safe as it can be made, so the client need not ask again.
            return Ok(Written { len, stability: Stability::Stable, verifier });
        }
        if stability == Stability::Stable {
            Box::pin(self.sync_together(failures)).await?;
        }
        Ok(Written { len, stability, verifier })
    }

    /// [`Self::sync_since`] for many writes at once. They wait here and not on a thread each, and
    /// most then find that another's sync has done their work.
    async fn sync_together(&self, failures: u32) -> Result<()> {
        let ticket = self.node.ask_for_sync();
        let _first = self.node.awaiting_sync.lock().await;
        match self.node.outcome_for(ticket, failures) {
            Some(outcome) => outcome,
            None => self.unblock(move |file| file.sync_since(failures)).await,
        }
    }

    /// Syncs, and fails if any sync of this file has failed since it counted `failures`. Blocks.
    pub(super) fn sync_since(&self, failures: u32) -> Result<()> {
        self.fs.sync(&self.node)?;
        if self.node.sync_failures() == failures { Ok(()) } else { Err(Status::Io) }
    }

    /// Short only if the rest would fail, which the client learns when it sends that rest.
    #[inline]
    async fn write_all(&self, writer: &Writer, offset: u64, data: Buf) -> Result<usize> {
        if offset.checked_add(data.len() as u64).is_none_or(|end| end > MAX_FILE_SIZE) {
            return Err(Status::TooBig);
        }
        let fd = self.node.open_channel(Direction::Write).ok_or(Status::ServerFault)?;
        let personality = self.personality(writer).await?;
        let mut done = 0;
        while done < data.len() {
            let (rest, at) = (data.slice(done..), offset + done as u64);
            let outcome = ring::write_cached(personality, fd, &rest, at).await;
            self.node.note_write();
            match outcome {
                Ok(len) if len > 0 => done += len,
                _ if done > 0 => break,
                Ok(_) => return Err(Status::Io),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(done)
    }

    /// Puts every finished write on stable storage, and returns the write verifier.
    pub async fn commit(&self) -> Result<u64> {
        self.require_regular()?;
        if self.node.volume.medium != Medium::Memory {
            self.unblock(|file| file.fs.sync(&file.node)).await?;
        }
        Ok(self.fs.write_verifier())
    }
}
