//! EXTENDED COPY (LID1) and RECEIVE COPY RESULTS (SPC-4 6.4, 6.19 and 6.20).

use millrace_bdev::{Request, Stability};
use millrace_reactor::{Buf, yield_now};

use super::provisioning::{WRITING_STEP, settle};
use super::read_write::{locate, transfer_len};
use super::{READ, WRITE};
use crate::context::Context;
use crate::quiesce::Span;
use crate::state::{CopyStatus, Needs, View};
use crate::task::{Done, Seat, Stop};
use crate::wire::{be16, be32, be64, put, put_len};
use crate::{Code, Sense, SenseKey};

const HEADER_LEN: usize = 16;
const IDENTIFIED_TARGET: u8 = 0xe4;
const TARGET_LEN: usize = 32;
const BLOCK_TO_BLOCK: u8 = 0x02;
const SEGMENT_LEN: usize = 28;
const MAX_TARGETS: usize = 16;
const MAX_SEGMENTS: usize = 32;
const MAX_DESCRIPTORS_LEN: usize = MAX_TARGETS * TARGET_LEN + MAX_SEGMENTS * SEGMENT_LEN;
const MAX_SEGMENT_BYTES: u64 = 32 << 20;
const BAD_LENGTH: Sense = Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR);

fn aborted(code: Code, at: usize) -> Sense {
    Sense::new(SenseKey::COPY_ABORTED, code).at(false, at, None)
}

/// One segment, checked. Its ends are places among the targets.
struct Segment {
    source: (usize, Span),
    destination: (usize, Span),
    at: usize,
}

struct Plan {
    /// A seat at each unit, so that whatever fences the host there stops the copy too.
    targets: Vec<Seat>,
    segments: Vec<Segment>,
}

/// The target and the segment descriptors, if the list is well formed.
fn descriptors(list: &[u8]) -> Result<(&[u8], &[u8]), Sense> {
    let (header, rest) = list.split_at_checked(HEADER_LEN).ok_or(BAD_LENGTH)?;
    let (targets, rest) = rest.split_at_checked(be16(header, 2).into()).ok_or(BAD_LENGTH)?;
    let segments = rest.get(..be32(header, 8) as usize).ok_or(BAD_LENGTH)?;
    let illegal = |code, at| Err(Sense::illegal(code).at(false, at, None));
    if be32(header, 12) != 0 {
        return illegal(Code::INLINE_DATA_LENGTH_EXCEEDED, 12);
    }
    for (target, at) in targets.chunks(TARGET_LEN).zip((HEADER_LEN..).step_by(TARGET_LEN)) {
        if target[0] != IDENTIFIED_TARGET {
            return illegal(Code::UNSUPPORTED_TARGET_DESCRIPTOR, at);
        } else if target.len() < TARGET_LEN {
            return Err(BAD_LENGTH);
        } else if target[7] > 20 {
            return Err(Sense::bad_parameter(at + 7));
        }
    }
    let first = HEADER_LEN + targets.len();
    for (segment, at) in segments.chunks(SEGMENT_LEN).zip((first..).step_by(SEGMENT_LEN)) {
        if segment[0] != BLOCK_TO_BLOCK {
            return illegal(Code::UNSUPPORTED_SEGMENT_DESCRIPTOR, at);
        } else if segment.len() < SEGMENT_LEN {
            return Err(BAD_LENGTH);
        } else if usize::from(be16(segment, 2)) != SEGMENT_LEN - 4 {
            return Err(Sense::bad_parameter(at + 2));
        }
    }
    if targets.len() > MAX_TARGETS * TARGET_LEN {
        return illegal(Code::TOO_MANY_TARGET_DESCRIPTORS, 2);
    } else if segments.len() > MAX_SEGMENTS * SEGMENT_LEN {
        return illegal(Code::TOO_MANY_SEGMENT_DESCRIPTORS, 8);
    }
    Ok((targets, segments))
}

/// Finds the unit that a target descriptor names, among those that the host may reach.
fn find_target(context: &Context<'_>, descriptor: &[u8], at: usize) -> Result<Seat, Sense> {
    let designator = &descriptor[8..][..descriptor[7].into()];
    let is_naa = descriptor[4] & 0x0f == 0x01 && descriptor[5] & 0x3f == 0x03;
    let luns = context.nexus().luns();
    let found = luns.iter().find(|(_, unit, _)| is_naa && unit.identity().naa == designator);
    let seat = found.and_then(|(lun, ..)| context.seat.beside(lun));
    let seat = seat.filter(|seat| seat.station().unit.identity().naa == designator);
    let seat = seat.ok_or(aborted(Code::COPY_TARGET_NOT_REACHABLE, at))?;
    let block_len = be32(descriptor, 28) & 0xff_ffff;
    if descriptor[1] & 0x1f != 0 {
        Err(aborted(Code::INCORRECT_COPY_TARGET_TYPE, at + 1))
    } else if block_len != 0 && block_len != 1 << seat.attachment.view().block_shift {
        Err(Sense::bad_parameter(at + 29))
    } else {
        Ok(seat)
    }
}

/// What becomes of a copy when one of its targets refuses or fails. Only the addressed unit's
/// write protection and lack of space keep their own sense key, since hosts act on that.
fn blame(context: &Context<'_>, seat: &Seat, at: usize, stop: Stop) -> Stop {
    let is_addressed = seat.station().unit == *context.unit();
    match stop {
        Stop::Check(sense) if !(is_addressed && sense.key == SenseKey::DATA_PROTECT) => {
            aborted(sense.code, at).into()
        }
        other => other,
    }
}

/// Checks all of the list, so that a copy which cannot be done is not begun.
fn plan(context: &Context<'_>, list: &[u8]) -> Result<Plan, Stop> {
    let (targets, segments) = descriptors(list)?;
    let first = HEADER_LEN + targets.len();
    let targets = targets.chunks(TARGET_LEN).zip((HEADER_LEN..).step_by(TARGET_LEN));
    let targets: Vec<_> =
        targets.map(|(it, at)| find_target(context, it, at)).collect::<Result<_, _>>()?;
    let check = |(segment, at): (&[u8], usize)| -> Result<Segment, Stop> {
        let end = |field, needs: Needs| {
            let index = usize::from(be16(segment, field));
            let seat =
                targets.get(index).ok_or(aborted(Code::UNREACHABLE_COPY_TARGET, at + field))?;
            let view = seat.require(needs - Needs::ATTENTION);
            view.map(|view| (index, view)).map_err(|stop| blame(context, seat, at + field, stop))
        };
        let (source, destination) = (end(4, READ)?, end(6, WRITE)?);
        let counted_in = if segment[1] & 0x02 != 0 { destination.1 } else { source.1 };
        let bytes = u64::from(be16(segment, 10)) << counted_in.block_shift;
        if bytes > MAX_SEGMENT_BYTES {
            return Err(Sense::bad_parameter(at + 10).into());
        }
        let place = |(index, view): (usize, View), field| {
            let blocks = u32::try_from(bytes >> view.block_shift).expect("a segment is short");
            match locate(be64(segment, field), blocks, &view) {
                Ok(span) if span.len() == bytes => Ok((index, span)),
                Ok(_) => Err(aborted(Code::UNEXPECTED_INEXACT_SEGMENT, at + 10)),
                Err(_) => Err(aborted(Code::NO_ADDITIONAL_SENSE, at + field)),
            }
        };
        Ok(Segment { source: place(source, 12)?, destination: place(destination, 20)?, at })
    };
    let segments = segments.chunks(SEGMENT_LEN).zip((first..).step_by(SEGMENT_LEN));
    Ok(Plan { segments: segments.map(check).collect::<Result<_, _>>()?, targets })
}

impl Plan {
    async fn run(&self, context: &Context<'_>, buf: &Buf, report: impl Fn(usize, usize)) -> Done {
        for (index, Segment { source, destination, at }) in self.segments.iter().enumerate() {
            let (reader, writer) = (&self.targets[source.0], &self.targets[destination.0]);
            let mut steps: Vec<_> = source.1.chunks(WRITING_STEP).collect();
            // Where the two overlap, no block may be written before it is read.
            if destination.1.start > source.1.start && destination.1.overlaps(source.1) {
                steps.reverse();
            }
            for (offset, len) in steps {
                let read = Request::Read { offset, buf: buf.slice(..len) };
                reader.submit(read).await.map_err(|stop| blame(context, reader, *at, stop))?;
                context.seat.proceed()?;
                let offset = offset - source.1.start + destination.1.start;
                let write =
                    Request::Write { offset, buf: buf.slice(..len), stability: Stability::Cached };
                writer.submit(write).await.map_err(|stop| blame(context, writer, *at, stop))?;
                report(index + 1, len);
                yield_now().await;
            }
            settle(writer).await.map_err(|stop| blame(context, writer, *at, stop))?;
        }
        Ok(0)
    }
}

/// Acts on what is kept about the host's copy with this list identifier.
fn with_status<T>(
    context: &Context<'_>,
    id: u8,
    act: impl FnOnce(&mut Option<CopyStatus>) -> T,
) -> Option<T> {
    let mut state = context.unit().state();
    Some(act(state.hosts.get_mut(&context.login())?.copies.entry(id).or_default()))
}

pub async fn extended_copy(mut context: Context<'_>) -> Done {
    let list = match be32(&context.cdb, 10) as usize {
        0 => return Ok(0),
        len if !(HEADER_LEN..=HEADER_LEN + MAX_DESCRIPTORS_LEN).contains(&len) => {
            return Err(BAD_LENGTH.into());
        }
        len => context.port.receive(len).await?,
    };
    let id = match list[1] >> 3 & 3 {
        1 => return Err(Sense::bad_parameter_bit(1, 4).into()),
        3 => None,
        _ => Some(list[0]),
    };
    let plan = plan(&context, &list);
    let longest =
        plan.iter().flat_map(|plan| &plan.segments).map(|it| transfer_len(it.source.1)).max();
    let buf = context.port.0.take(longest.unwrap_or(0).clamp(1, WRITING_STEP)).await?;
    let update = |act: &dyn Fn(&mut CopyStatus)| {
        id.and_then(|id| with_status(&context, id, |status| status.as_mut().map(act)));
    };
    let begin = |status: &mut Option<CopyStatus>| match status {
        Some(CopyStatus { succeeded: None, .. }) => {
            Err(Sense::illegal(Code::OPERATION_IN_PROGRESS))
        }
        _ => {
            *status = plan.is_ok().then(CopyStatus::default);
            Ok(())
        }
    };
    id.and_then(|id| with_status(&context, id, begin)).transpose()?;
    let report = |segments, len| {
        update(&|status| (status.segments, status.bytes) = (segments, status.bytes + len));
    };
    let done = plan?.run(&context, &buf, report).await;
    update(&|status| status.succeeded = Some(done.is_ok()));
    done
}

pub async fn copy_status(mut context: Context<'_>) -> Done {
    // What has ended is reported once.
    let fetch = |kept: &mut Option<CopyStatus>| kept.take_if(|it| it.succeeded.is_some()).or(*kept);
    let status = with_status(&context, context.cdb[2], fetch).flatten().ok_or(Sense::bad_cdb(2))?;
    let mut data = [0; 12];
    put_len::<4>(&mut data, 0);
    data[4] = status.succeeded.map_or(0, |succeeded| if succeeded { 1 } else { 2 });
    put::<2>(&mut data, 5, status.segments);
    put::<4>(&mut data, 8, status.bytes);
    context.port.reply(&data, be32(&context.cdb, 10)).await
}

pub async fn operating_parameters(mut context: Context<'_>) -> Done {
    let mut data = vec![0; 43];
    // A copy needs no list identifier.
    data[4] = 0x01;
    put::<2>(&mut data, 8, MAX_TARGETS);
    put::<2>(&mut data, 10, MAX_SEGMENTS);
    put::<4>(&mut data, 12, MAX_DESCRIPTORS_LEN);
    put::<4>(&mut data, 16, MAX_SEGMENT_BYTES);
    put::<2>(&mut data, 34, u16::MAX);
    data[36] = u8::MAX;
    put::<1>(&mut data, 37, context.view().block_shift);
    data.extend([2, BLOCK_TO_BLOCK, IDENTIFIED_TARGET]);
    put_len::<4>(&mut data, 0);
    context.port.reply(&data, be32(&context.cdb, 10)).await
}
