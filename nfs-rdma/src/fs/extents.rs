//! Holes, reserved space, and copies that stay on the server.

use std::num::NonZeroU64;
use std::os::fd::BorrowedFd;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::node::Direction;
use super::{File, MAX_FILE_SIZE, Stability, Written, sys};
use crate::status::{Result, Status};

/// The most that one request copies, so that it holds a thread and a slot only briefly.
pub const MAX_COPY_LEN: u64 = 16 << 20;

#[derive(Debug, Clone, Copy)]
pub enum Content {
    Data,
    Hole,
}

#[derive(Debug, Clone, Copy)]
pub enum Provision {
    Allocate,
    Deallocate,
}

pub struct Transfer {
    pub source: File,
    pub from: u64,
    pub to: u64,
    /// `None` for all the rest of the source.
    pub len: Option<NonZeroU64>,
}

impl File {
    /// Where `content` next starts, and whether that is the end of the file.
    pub async fn seek(&self, offset: u64, content: Content) -> Result<(u64, bool)> {
        let size = self.authorize(Direction::Read).await?.size;
        let from = match content {
            _ if offset >= size => return Err(Status::NoDevice),
            Content::Data => SeekFrom::Data(offset),
            Content::Hole => SeekFrom::Hole(offset),
        };
        let seek =
            move |file: &Self| Ok(rustix::fs::seek(file.node.channel(Direction::Read)?, from)?);
        self.unblock(seek).await.map(|found| (found, found >= size))
    }

    /// Changes the data as the caller, and makes that stable if `stability` says so.
    async fn rewrite<T: Send + 'static>(
        &self,
        stability: Stability,
        work: impl FnOnce(BorrowedFd) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.authorize(Direction::Write).await?;
        self.unblock(move |file| {
            let (fd, failures) = (file.node.channel(Direction::Write)?, file.node.sync_failures());
            let outcome = file.act(|| work(fd));
            file.node.note_write();
            let value = outcome?;
            if stability == Stability::Stable {
                file.sync_since(failures)?;
            }
            Ok(value)
        })
        .await
    }

    pub async fn provision(&self, how: Provision, offset: u64, len: u64) -> Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > MAX_FILE_SIZE) {
            return Err(Status::TooBig);
        }
        let mode = match how {
            Provision::Allocate => FallocateFlags::empty(),
            Provision::Deallocate => FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        };
        self.rewrite(Stability::Stable, move |fd| Ok(rustix::fs::fallocate(fd, mode, offset, len)?))
            .await
    }

    pub async fn copy_from(
        &self,
        Transfer { source, mut from, mut to, len }: Transfer,
    ) -> Result<Written> {
        let size = source.authorize(Direction::Read).await?.size;
        let rest = size.checked_sub(from).ok_or(Status::Invalid)?;
        let len = len.map_or(rest, NonZeroU64::get).min(MAX_COPY_LEN);
        let verifier = self.fs.write_verifier();
        let copy = move |target: BorrowedFd| {
            let (source, len) =
                (source.node.channel(Direction::Read)?, usize::try_from(len).unwrap_or(0));
            match rustix::fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), len) {
                // The client then copies by itself.
                Err(Errno::XDEV) => Err(Status::NotSupported),
                other => Ok(other?),
            }
        };
        let len = self.rewrite(Stability::Unstable, copy).await?;
        Ok(Written { len, stability: Stability::Unstable, verifier })
    }

    /// A copy that takes no space, where the file system can make one.
    pub async fn share_blocks(&self, Transfer { source, from, to, len }: Transfer) -> Result<()> {
        source.authorize(Direction::Read).await?;
        self.rewrite(Stability::Stable, move |target| {
            let (source, len) =
                (source.node.channel(Direction::Read)?, len.map_or(0, NonZeroU64::get));
            Ok(sys::clone_range(source, from, target, to, len)?)
        })
        .await
    }
}
