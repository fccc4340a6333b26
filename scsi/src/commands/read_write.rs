//! READ and WRITE. They take no lock and allocate nothing.

use millrace_bdev::{Request, Stability};

use super::Cdb;
use crate::quiesce::Span;
use crate::state::{Needs, View};
use crate::task::{Done, Seat, Stop};
use crate::transfer::CHUNK_LEN;
use crate::wire::{be16, be32, be64};
use crate::{Code, Sense, Transfer};

pub const MAX_TRANSFER_BYTES: u64 = 1 << 30;

/// The first block and the number of blocks, which lie alike in all CDBs of one length.
#[inline]
pub fn blocks(cdb: &Cdb) -> (u64, u32) {
    match cdb[0] >> 5 {
        0 => ((be32(cdb, 0) & 0x1f_ffff).into(), if cdb[4] == 0 { 256 } else { cdb[4].into() }),
        4 => (be64(cdb, 2), be32(cdb, 10)),
        5 => (be32(cdb, 2).into(), be32(cdb, 6)),
        _ => (be32(cdb, 2).into(), be16(cdb, 7).into()),
    }
}

/// Points at the field that [`blocks`] takes the number from.
#[cold]
pub fn bad_count(cdb: &Cdb) -> Sense {
    Sense::bad_cdb([4, 7, 7, 7, 10, 6, 7, 7][usize::from(cdb[0] >> 5)])
}

/// The bytes of `count` blocks from `lba`, if they are all on the disk.
#[inline]
pub fn locate(lba: u64, count: u32, view: &View) -> Result<Span, Sense> {
    match lba.checked_add(count.into()) {
        Some(end) if end <= view.blocks => {
            Ok(Span { start: lba << view.block_shift, end: end << view.block_shift })
        }
        _ => Err(Sense::illegal(Code::LBA_OUT_OF_RANGE)),
    }
}

#[inline]
pub fn span(cdb: &Cdb, view: &View) -> Result<Span, Sense> {
    let (lba, count) = blocks(cdb);
    locate(lba, count, view)
}

/// The bytes to transfer, and whether the cache is to be bypassed (FUA).
#[inline(always)]
pub fn decode(cdb: &Cdb, view: &View) -> Result<(Span, bool), Sense> {
    let span = span(cdb, view)?;
    if span.len() > MAX_TRANSFER_BYTES {
        return Err(bad_count(cdb));
    }
    Ok((span, cdb[0] >> 5 != 0 && cdb[1] & 0x08 != 0))
}

/// The length of a span that [`decode`] has let through.
#[inline]
pub fn transfer_len(span: Span) -> usize {
    usize::try_from(span.len()).unwrap_or(usize::MAX)
}

#[inline]
pub fn stability(force: bool, view: &View) -> Stability {
    if force || !view.modes.write_cache { Stability::Stable } else { Stability::Cached }
}

#[inline]
pub async fn read(seat: &Seat, cdb: &Cdb, data: &mut impl Transfer) -> Done {
    let (span, force) = decode(cdb, &seat.attachment.view())?;
    if force {
        seat.flush().await?;
    }
    let overflow = transfer_len(span).saturating_sub(data.data_in_len());
    for (offset, len) in (Span { end: span.end - overflow as u64, ..span }).chunks(CHUNK_LEN) {
        seat.proceed()?;
        let View { held, block_shift, .. } = seat.attachment.view();
        if !held && let Some(in_place) = seat.station().channel.view(offset, len) {
            data.push(in_place).await?;
            continue;
        }
        seat.station().arena.iter().for_each(|arena| data.prefer(arena));
        let buf = data.buffer(len.next_multiple_of(1 << block_shift)).await?;
        let wanted = buf.slice(..len);
        match seat.attachment.view().held {
            true => Box::pin(seat.submit(Request::Read { offset, buf })).await?,
            false => seat.submit_now(Request::Read { offset, buf })?.await?,
        }
        data.push(wanted).await?;
    }
    Ok(overflow)
}

#[inline]
pub async fn write(seat: &Seat, cdb: &Cdb, data: &mut impl Transfer) -> Done {
    let (span, force) = decode(cdb, &seat.attachment.view())?;
    if transfer_len(span) > data.data_out_len() {
        return Err(Stop::Short(transfer_len(span) - data.data_out_len()));
    }
    seat.station().arena.iter().for_each(|arena| data.prefer(arena));
    for (offset, len) in span.chunks(CHUNK_LEN) {
        let buf = data.fetch(len).await?;
        let view = seat.attachment.view();
        let stability = stability(force, &view);
        if view.held || !view.grants.contains(Needs::WRITABLE) {
            Box::pin(seat.submit(Request::Write { offset, buf, stability })).await?;
        } else {
            seat.submit_now(Request::Write { offset, buf, stability })?.await?;
        }
    }
    Ok(0)
}

#[inline]
pub async fn flush(seat: &Seat, cdb: &Cdb) -> Done {
    span(cdb, &seat.attachment.view())?;
    seat.flush().await.map(|()| 0)
}
