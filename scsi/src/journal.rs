//! What makes an atomic write all or nothing, whatever fails in the middle of it.
//!
//! The old and the new blocks are saved before the write, and cleared before any other command
//! may touch them. An entry that is found at a start is undone.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::{Bdev, Channel, IoResult, Request, Stability};
use millrace_reactor::{Buf, DEFAULT_PINNED_BYTES, MAX_BUFFER_LEN, Reactor, buffer};

use crate::Record;
use crate::wire::be64;

/// The offset follows, then the old bytes, then the new.
const HEADER: &[u8] = b"millrace journal 1\n";
const SECTOR_LEN: usize = 512;

pub(crate) struct Entry<'a> {
    pub offset: u64,
    pub old: &'a [u8],
    pub new: &'a [u8],
}

impl<'a> Entry<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [HEADER, &self.offset.to_be_bytes(), self.old, self.new].concat()
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (offset, blocks) = bytes.strip_prefix(HEADER)?.split_at_checked(8)?;
        let (old, new) = blocks.split_at(blocks.len() / 2);
        let is_sound = old.len() == new.len() && old.len() <= MAX_BUFFER_LEN;
        is_sound.then(|| Self { offset: be64(offset, 0), old, new })
    }

    /// Puts back the blocks that the write changed, and no others: those may be holes in a store
    /// that is full. `buf` is as long as the write.
    pub async fn undo(&self, channel: &Rc<dyn Channel>, block_len: usize, buf: &Buf) -> IoResult {
        channel.clone().submit(Request::Read { offset: self.offset, buf: buf.clone() }).await?;
        let found = buf.to_vec();
        let versions = self.old.chunks(SECTOR_LEN).zip(self.new.chunks(SECTOR_LEN));
        // Something else has written there while the disk was not served.
        if found.chunks(SECTOR_LEN).zip(versions).any(|(it, (old, new))| it != old && it != new) {
            return Ok(());
        }
        buf.write(0, self.old);
        for at in (0..found.len()).step_by(block_len) {
            if found[at..][..block_len] != self.old[at..][..block_len] {
                let (offset, buf) = (self.offset + at as u64, buf.slice(at..at + block_len));
                channel
                    .clone()
                    .submit(Request::Write { offset, buf, stability: Stability::Cached })
                    .await?;
            }
        }
        channel.clone().submit(Request::Flush).await
    }
}

/// Undoes the write that was under way when the unit was last served, if there was one. Blocks.
pub(crate) fn recover(journal: &dyn Record, bdev: &Arc<dyn Bdev>) -> io::Result<()> {
    let Some(bytes) = journal.load()?.filter(|bytes| !bytes.is_empty()) else { return Ok(()) };
    let undo = || {
        let entry = Entry::decode(&bytes).ok_or(io::Error::other("it is damaged"))?;
        Reactor::new(DEFAULT_PINNED_BYTES)?.block_on(async {
            let (channel, block_len) = (bdev.clone().open(), bdev.geometry().block_len as usize);
            let buf = buffer(entry.old.len()).await?;
            entry.undo(&channel, block_len, &buf).await.map_err(io::Error::other)
        })
    };
    // The caller's thread may have a reactor already.
    let undone = std::thread::scope(|scope| scope.spawn(undo).join().expect("no panic"));
    undone.map_err(|error| {
        let mend = "mend the disk, or delete that to accept a torn write";
        io::Error::other(format!("cannot undo the atomic write in {journal:?}: {error}; {mend}"))
    })?;
    journal.save(&[])
}
