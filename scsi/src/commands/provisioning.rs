//! UNMAP, WRITE SAME and GET LBA STATUS.

use millrace_bdev::{Request, Stability};
use millrace_reactor::{unblock, yield_now};

use super::read_write::{bad_count, locate, span};
use crate::context::Context;
use crate::quiesce::Span;
use crate::task::{Done, Seat, Stop};
use crate::wire::{be16, be32, be64, put, put_len};
use crate::{Code, Sense};

pub const MAX_UNMAP_BYTES: u64 = 512 << 20;
pub const MAX_UNMAP_DESCRIPTORS: usize = 256;
pub const MAX_WRITE_SAME_BLOCKS: u64 = 0xffff;
const MAX_EXTENTS: usize = 1024;
/// Long jobs go in steps, between which other commands run and an abort takes effect.
const CLEARING_STEP: usize = 32 << 20;
pub const WRITING_STEP: usize = 256 << 10;

async fn clear(seat: &Seat, span: Span, request: fn(u64, u64) -> Request) -> Result<(), Stop> {
    for (offset, len) in span.chunks(CLEARING_STEP) {
        seat.submit(request(offset, len as u64)).await?;
        yield_now().await;
    }
    Ok(())
}

fn discard(offset: u64, len: u64) -> Request {
    Request::Discard { offset, len }
}

/// Ends a command whose writes were cached.
pub async fn settle(seat: &Seat) -> Done {
    if !seat.attachment.view().modes.write_cache {
        seat.flush().await?;
    }
    Ok(0)
}

pub async fn unmap(mut context: Context<'_>) -> Done {
    if !context.geometry().can_discard {
        return Err(Sense::illegal(Code::INVALID_OPERATION_CODE).at(true, 0, None).into());
    }
    let list = match be16(&context.cdb, 7) {
        0 => return Ok(0),
        1..8 => return Err(Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR).into()),
        len => context.port.receive(len.into()).await?,
    };
    let Some(descriptors) = list[8..].get(..be16(&list, 2).into()) else {
        return Err(Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR).into());
    };
    if descriptors.len() / 16 > MAX_UNMAP_DESCRIPTORS {
        return Err(Sense::bad_parameter(2).into());
    }
    let (mut spans, mut total) = (Vec::new(), 0);
    for (index, descriptor) in descriptors.as_chunks::<16>().0.iter().enumerate() {
        let span = locate(be64(descriptor, 0), be32(descriptor, 8), &context.view())?;
        total += span.len();
        if total > MAX_UNMAP_BYTES {
            return Err(Sense::bad_parameter(16 + 16 * index).into());
        }
        spans.push(span);
    }
    for span in spans {
        clear(context.seat, span, discard).await?;
    }
    settle(context.seat).await
}

pub async fn write_same(mut context: Context<'_>) -> Done {
    let (seat, view) = (context.seat, context.view());
    let span = span(&context.cdb, &view)?;
    if !(1..=MAX_WRITE_SAME_BLOCKS).contains(&(span.len() >> view.block_shift)) {
        return Err(bad_count(&context.cdb).into());
    }
    let (may_unmap, no_data_out) = (context.bit(1, 3), context.bit(1, 0));
    let block_len = if no_data_out { 0 } else { 1 << view.block_shift };
    if context.port.0.offered_out() > block_len {
        return Err(Sense::illegal(Code::INVALID_FIELD_IN_COMMAND_IU).into());
    }
    let block = context.port.receive(block_len).await?;
    if block.iter().any(|byte| *byte != 0) {
        let pattern = context.port.0.take(span.chunks(WRITING_STEP).next().map_or(0, |it| it.1));
        let pattern = pattern.await?;
        (0..pattern.len()).step_by(block_len).for_each(|at| pattern.write(at, &block));
        for (offset, len) in span.chunks(WRITING_STEP) {
            let buf = pattern.slice(..len);
            seat.submit(Request::Write { offset, buf, stability: Stability::Cached }).await?;
            yield_now().await;
        }
    } else if may_unmap && context.geometry().can_discard && context.unit().bdev().discard_zeroes()
    {
        clear(seat, span, discard).await?;
    } else {
        clear(seat, span, |offset, len| Request::WriteZeroes { offset, len }).await?;
    }
    settle(seat).await
}

pub async fn lba_status(mut context: Context<'_>) -> Done {
    let (view, allocation_len) = (context.view(), be32(&context.cdb, 10));
    let mut lba = be64(&context.cdb, 2);
    locate(lba, 1, &view)?;
    let wanted = ((allocation_len as usize).saturating_sub(8) / 16).clamp(1, MAX_EXTENTS);
    let (bdev, is_thin) = (context.unit().bdev().clone(), context.geometry().can_discard);
    let survey = move || {
        let mut data = vec![0; 8];
        while lba < view.blocks && data.len() < 8 + 16 * wanted {
            let extent = bdev.extent(lba << view.block_shift);
            let end = (extent.end >> view.block_shift).clamp(lba + 1, view.blocks);
            let (blocks, mut descriptor) = ((end - lba).min(1 << 31), [0; 16]);
            put::<8>(&mut descriptor, 0, lba);
            put::<4>(&mut descriptor, 8, blocks);
            descriptor[12] = (is_thin && !extent.allocated).into();
            data.extend(descriptor);
            lba += blocks;
        }
        put_len::<4>(&mut data, 0);
        data
    };
    context.port.reply(&unblock(survey).await, allocation_len).await
}
