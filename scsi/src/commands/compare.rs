//! Commands that read the disk in order to check it or to change it.
//!
//! Each takes its data from the host before it holds a range, so a slow host holds up nobody.

use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::{Exchange, Request, Stability};
use millrace_reactor::{Buf, unblock, warn_limited, yield_now};

use super::provisioning::WRITING_STEP;
use super::read_write::{decode, locate, stability, transfer_len};
use crate::context::Context;
use crate::journal::Entry;
use crate::quiesce::{Hold, Span};
use crate::state::Needs;
use crate::task::{Done, Seat, Stop};
use crate::transfer::CHUNK_LEN;
use crate::wire::be64;
use crate::{Code, Record, Sense, SenseKey};

/// Fails with the place of the first difference in the data-out, of which `before` bytes precede
/// `expected`.
fn compare(found: &[u8], expected: &[u8], before: u64) -> Result<(), Sense> {
    if found == expected {
        return Ok(());
    }
    let same = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
    Err(miscompare(before + same as u64))
}

fn miscompare(at: u64) -> Sense {
    Sense {
        information: Some(at),
        ..Sense::new(SenseKey::MISCOMPARE, Code::MISCOMPARE_DURING_VERIFY)
    }
}

/// Some blocks that no other command can touch.
struct Exclusive<'a> {
    seat: &'a Seat,
    offset: u64,
    buf: Buf,
    _hold: Hold,
}

impl<'a> Exclusive<'a> {
    /// `buf` is as long as the blocks, and is used to move them.
    async fn take(seat: &'a Seat, offset: u64, buf: Buf) -> Result<Self, Stop> {
        let span = Span { start: offset, end: offset + buf.len() as u64 };
        let hold = Hold::queue(&seat.station().unit, span);
        seat.await_or_abort(hold.quiesce()).await?;
        Ok(Self { seat, offset, buf, _hold: hold })
    }

    async fn read(&self) -> Result<Vec<u8>, Stop> {
        self.seat.submit_now(Request::Read { offset: self.offset, buf: self.buf.clone() })?.await?;
        Ok(self.buf.to_vec())
    }

    async fn write(&self, bytes: &[u8], stability: Stability) -> Result<(), Stop> {
        self.buf.write(0, bytes);
        let (offset, buf) = (self.offset, self.buf.clone());
        self.seat.submit_now(Request::Write { offset, buf, stability })?.await
    }
}

pub async fn compare_and_write(context: Context<'_>) -> Done {
    let span = locate(be64(&context.cdb, 2), context.cdb[13].into(), &context.view())?;
    let len = transfer_len(span);
    if context.port.0.offered_out() != 2 * len || context.cdb[13] > max_compare_blocks(&context) {
        return Err(Sense::bad_cdb(13).into());
    }
    if len == 0 {
        return Ok(0);
    }
    let buf = context.port.0.receive(2 * len).await?;
    let data = buf.to_vec();
    let blocks = Exclusive::take(context.seat, span.start, buf.slice(..len)).await?;
    if context.unit().is_shared() {
        let (expected, new, mismatch) = (buf.slice(..len), buf.slice(len..), Rc::default());
        context
            .seat
            .exchange(Exchange {
                offset: span.start,
                expected,
                new,
                mismatch: Rc::clone(&mismatch),
            })
            .await?;
        return mismatch.get().map_or(Ok(0), |at| Err(miscompare(at).into()));
    }
    compare(&blocks.read().await?, &data[..len], 0)?;
    blocks.write(&data[len..], stability(context.bit(1, 3), &context.view())).await.map(|()| 0)
}

pub fn max_compare_blocks(context: &Context<'_>) -> u8 {
    if context.unit().is_shared() {
        return 1;
    }
    (CHUNK_LEN >> context.view().block_shift).try_into().unwrap_or(u8::MAX)
}

pub fn max_atomic_blocks(context: &Context<'_>) -> u64 {
    let most = (CHUNK_LEN as u64 >> context.view().block_shift).min(256);
    context.unit().persistence.as_ref().map_or(0, |_| most)
}

pub async fn write_atomic(context: Context<'_>) -> Done {
    let (unit, view) = (context.unit(), context.view());
    let unsupported = Sense::illegal(Code::INVALID_OPERATION_CODE).at(true, 0, None);
    let journal = &unit.persistence.as_ref().ok_or(unsupported)?.journal;
    let (span, _) = decode(&context.cdb, &view)?;
    if span.len() >> view.block_shift > max_atomic_blocks(&context) {
        return Err(Sense::bad_cdb(12).into());
    } else if span.len() == 0 {
        return Ok(0);
    }
    context.port.expect(transfer_len(span))?;
    let buf = context.port.0.receive(transfer_len(span)).await?;
    let new = buf.to_vec();
    let blocks = Exclusive::take(context.seat, span.start, buf).await?;
    let entry = Entry { offset: span.start, old: &blocks.read().await?, new: &new };
    let save = async |content: Vec<u8>| {
        let journal = journal.clone();
        let saved = unblock(move || journal.save(&content)).await;
        saved
            .inspect_err(|error| warn_limited!("cannot save the journal of {unit:?}: {error}"))
            .is_ok()
    };
    let _turn = unit.journalling.lock().await;
    // The journal may hold an entry that has to stay.
    context.seat.require(Needs::WRITABLE)?;
    let broken = Sense::new(SenseKey::HARDWARE_ERROR, Code::INTERNAL_TARGET_FAILURE);
    let (written, is_whole) = if save(entry.encode()).await {
        let written = blocks.write(&new, Stability::Stable).await;
        let undo = entry.undo(&context.seat.station().channel, 1 << view.block_shift, &blocks.buf);
        let is_whole = !matches!(written, Err(Stop::Check(_))) || undo.await.is_ok();
        (written, is_whole)
    } else if journal_is_empty(journal).await {
        return Err(broken.into());
    } else {
        (Err(broken.into()), true)
    };
    if !is_whole || !save(Vec::new()).await {
        warn_limited!("{unit:?} is read-only until it is opened again and an atomic write undone");
        unit.change(|state| state.awaits_undo = true);
        written?;
        return Err(broken.into());
    }
    written.map(|()| 0)
}

async fn journal_is_empty(journal: &Arc<dyn Record>) -> bool {
    let journal = journal.clone();
    unblock(move || journal.load().is_ok_and(|content| content.is_none_or(|it| it.is_empty())))
        .await
}

pub async fn or_write(context: Context<'_>) -> Done {
    let (span, force) = decode(&context.cdb, &context.view())?;
    context.port.expect(transfer_len(span))?;
    for (offset, len) in span.chunks(WRITING_STEP) {
        let buf = context.port.0.receive(len).await?;
        let mut data = buf.to_vec();
        let blocks = Exclusive::take(context.seat, offset, buf).await?;
        data.iter_mut().zip(blocks.read().await?).for_each(|(new, old)| *new |= old);
        blocks.write(&data, stability(force, &context.view())).await?;
    }
    Ok(0)
}

/// It compares whether or not BYTCHK asks it to.
pub async fn write_and_verify(context: Context<'_>) -> Done {
    let (span, _) = decode(&context.cdb, &context.view())?;
    context.port.expect(transfer_len(span))?;
    for (offset, len) in span.chunks(WRITING_STEP) {
        let buf = context.port.0.receive(len).await?;
        let data = buf.to_vec();
        let blocks = Exclusive::take(context.seat, offset, buf).await?;
        blocks.write(&data, Stability::Stable).await?;
        compare(&blocks.read().await?, &data, offset - span.start)?;
    }
    Ok(0)
}

pub async fn verify(mut context: Context<'_>) -> Done {
    const READ_ONLY: u8 = 0;
    const EVERY_BLOCK: u8 = 1;
    const ONE_BLOCK: u8 = 3;
    let check = context.cdb[1] >> 1 & 3;
    if !matches!(check, READ_ONLY | EVERY_BLOCK | ONE_BLOCK) {
        return Err(Sense::bad_cdb_bit(1, 2).into());
    }
    let ((span, _), block_len) =
        (decode(&context.cdb, &context.view())?, 1 << context.view().block_shift);
    let mut block = Vec::new();
    match check {
        EVERY_BLOCK => context.port.expect(transfer_len(span))?,
        ONE_BLOCK if span.len() > 0 => block = context.port.receive(block_len).await?,
        _ => {}
    }
    for (offset, len) in span.chunks(WRITING_STEP) {
        let port = &mut context.port.0;
        let buf = if check == EVERY_BLOCK { port.receive(len) } else { port.take(len) }.await?;
        let expected = (check == EVERY_BLOCK).then(|| buf.to_vec());
        context.seat.submit(Request::Read { offset, buf: buf.clone() }).await?;
        if let Some(expected) = expected {
            compare(&buf.to_vec(), &expected, offset - span.start)?;
        } else if check == ONE_BLOCK {
            buf.to_vec().chunks(block_len).try_for_each(|found| compare(found, &block, 0))?;
        }
        yield_now().await;
    }
    Ok(0)
}
