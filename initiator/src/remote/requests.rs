//! Block requests as SCSI commands, within the disk's limits.

use std::rc::Rc;

use millrace_bdev::{IoError, IoResult, Request, Stability};
use millrace_reactor::{Buf, buffer};
use millrace_scsi::cdb;

use super::channel::DiskChannel;
use super::session::Data;

#[inline]
pub(super) async fn carry_out(channel: Rc<DiskChannel>, request: Request) -> IoResult {
    let channel = &*channel;
    let (offset, buf, write) = match request {
        Request::Read { offset, buf } => (offset, buf, None),
        Request::Write { offset, buf, stability } => (offset, buf, Some(stability)),
        Request::Flush => return Box::pin(flush(channel)).await,
        Request::Discard { offset, len } => return Box::pin(discard(channel, offset, len)).await,
        Request::WriteZeroes { offset, len } => {
            return Box::pin(write_zeroes(channel, offset, len)).await;
        }
    };
    transfer(channel, offset, &buf, write).await
}

/// A range of bytes as first block and count, in pieces of `most` bytes.
#[inline]
fn pieces(offset: u64, len: u64, most: u64, block_len: u32) -> impl Iterator<Item = (u64, u32)> {
    let shift = block_len.trailing_zeros();
    let (mut next, end) = (offset >> shift, (offset + len) >> shift);
    std::iter::from_fn(move || {
        let (first, count) = (next, (end - next).min(most >> shift));
        next += count;
        (count > 0).then(|| (first, u32::try_from(count).expect("limits are at most 1 GiB")))
    })
}

/// A read or, with a stability, a write.
#[inline]
async fn transfer(
    channel: &DiskChannel,
    offset: u64,
    buf: &Buf,
    write: Option<Stability>,
) -> IoResult {
    let limits = channel.limits();
    let (block_len, has_fua) = (limits.geometry.block_len, limits.has_fua);
    let sent = write.map(|wanted| if has_fua { wanted } else { Stability::Cached });
    loop {
        let (era, mut done) = (channel.board().era(), 0);
        let most = limits.max_transfer as u64;
        for (lba, blocks) in pieces(offset, buf.len() as u64, most, block_len) {
            let piece = buf.slice(done..done + blocks as usize * block_len as usize);
            done += piece.len();
            let (cdb, data) = match sent {
                None => (cdb::read(lba, blocks), Data::In(&piece)),
                Some(stability) => (cdb::write(lba, blocks, stability), Data::Out(&piece)),
            };
            channel.run(cdb, data).await?;
        }
        if sent != Some(Stability::Cached) || channel.board().note_cached_write(era) {
            break;
        }
    }
    if sent == write { Ok(()) } else { Box::pin(flush(channel)).await }
}

async fn flush(channel: &DiskChannel) -> IoResult {
    let flush = channel.board().begin_flush();
    let result = match channel.run(cdb::synchronize_cache(), Data::None).await {
        Err(IoError::Unsupported) if !channel.limits().geometry.write_cache => Ok(()),
        result => result,
    };
    let intact = channel.board().end_flush(&flush, result.is_ok());
    result.and(intact.ok_or(IoError::Failed))
}

async fn scratch(len: usize) -> Result<Buf, IoError> {
    buffer(len).await.inspect(|buf| buf.fill(0)).map_err(|_| IoError::Failed)
}

async fn discard(channel: &DiskChannel, offset: u64, len: u64) -> IoResult {
    let limits = channel.limits();
    for (lba, blocks) in pieces(offset, len, limits.max_unmap, limits.geometry.block_len) {
        let (cdb, list) = cdb::unmap(lba, blocks);
        let buf = scratch(list.len()).await?;
        buf.write(0, &list);
        channel.run(cdb, Data::Out(&buf)).await?;
    }
    Ok(())
}

async fn write_zeroes(channel: &DiskChannel, offset: u64, len: u64) -> IoResult {
    loop {
        let era = channel.board().era();
        send_zeroes(channel, offset, len).await?;
        if channel.board().note_cached_write(era) {
            return Ok(());
        }
    }
}

async fn send_zeroes(channel: &DiskChannel, offset: u64, len: u64) -> IoResult {
    let limits = channel.limits();
    let block_len = limits.geometry.block_len;
    let same = async {
        let block = scratch(block_len as usize).await?;
        for (lba, blocks) in pieces(offset, len, limits.max_write_same, block_len) {
            channel.run(cdb::write_same(lba, blocks, false), Data::Out(&block)).await?;
        }
        Ok(())
    };
    match same.await {
        Err(IoError::Unsupported) => {
            let zeroes = scratch(limits.max_transfer).await?;
            for (lba, blocks) in pieces(offset, len, limits.max_transfer as u64, block_len) {
                let piece = zeroes.slice(..blocks as usize * block_len as usize);
                channel.run(cdb::write(lba, blocks, Stability::Cached), Data::Out(&piece)).await?;
            }
            Ok(())
        }
        result => result,
    }
}
