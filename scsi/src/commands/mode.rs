//! The mode pages (SPC-4 7.5, SBC-3 6.5).

use crate::context::Context;
use crate::state::{Modes, Needs};
use crate::task::Done;
use crate::wire::{be16, flag, put, put_len};
use crate::{Code, Sense};

const ALL_PAGES: u8 = 0x3f;
const ERROR_RECOVERY: u8 = 0x01;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const EXCEPTIONS: u8 = 0x1c;
const PAGES: [u8; 4] = [ERROR_RECOVERY, CACHING, CONTROL, EXCEPTIONS];

/// A page with only the bits that `modes` stand for.
fn variable_bits(code: u8, modes: Modes) -> Vec<u8> {
    let mut page = vec![0; if code == CACHING { 20 } else { 12 }];
    page[0] = code;
    put_len::<1>(&mut page, 1);
    match code {
        CACHING => page[2] = flag(modes.write_cache, 0x04),
        CONTROL => {
            page[2] = flag(modes.descriptor_sense, 0x04);
            page[4] = flag(modes.write_protect, 0x08);
        }
        _ => {}
    }
    page
}

fn page(code: u8, modes: Modes) -> Vec<u8> {
    let mut page = variable_bits(code, modes);
    match code {
        CONTROL => {
            // A task set for each nexus, with no implicit saving of logs; free reordering;
            // TASK ABORTED status; no limit to how long BUSY may last.
            page[2] |= 0x22;
            page[3] = 0x10;
            page[5] = 0x40;
            put::<2>(&mut page, 8, u16::MAX);
        }
        // No failure prediction.
        EXCEPTIONS => page[2] = 0x08,
        _ => {}
    }
    page
}

fn changeable(context: &Context<'_>) -> Modes {
    let write_cache = context.geometry().write_cache;
    Modes { write_cache, write_protect: true, descriptor_sense: true }
}

fn block_descriptor(context: &Context<'_>, long: bool) -> Vec<u8> {
    let geometry = context.geometry();
    let mut descriptor = vec![0; if long { 16 } else { 8 }];
    if long {
        put::<8>(&mut descriptor, 0, geometry.blocks);
        put::<4>(&mut descriptor, 12, geometry.block_len);
    } else {
        put::<4>(&mut descriptor, 0, geometry.blocks);
        put::<3>(&mut descriptor, 5, geometry.block_len);
    }
    descriptor
}

pub async fn sense(mut context: Context<'_>) -> Done {
    let (cdb, view) = (context.cdb, context.view());
    let (control, code) = (cdb[2] >> 6, cdb[2] & ALL_PAGES);
    if code != ALL_PAGES && !PAGES.contains(&code) {
        return Err(Sense::bad_cdb_bit(2, 5).into());
    }
    if !matches!(cdb[3], 0x00 | 0xff) {
        return Err(Sense::bad_cdb(3).into());
    }
    let mut pages = Vec::new();
    for code in PAGES.into_iter().filter(|known| code == ALL_PAGES || code == *known) {
        pages.extend(match control {
            0 => page(code, view.modes),
            1 => variable_bits(code, changeable(&context)),
            2 => page(code, Modes::initial(&context.geometry())),
            _ => {
                return Err(Sense::illegal(Code::SAVING_NOT_SUPPORTED).at(true, 2, Some(7)).into());
            }
        });
    }
    let long = context.bit(1, 4);
    let descriptor = if context.bit(1, 3) { Vec::new() } else { block_descriptor(&context, long) };
    // Write protection, and support for DPO and FUA.
    let device = flag(!view.grants.contains(Needs::WRITABLE), 0x80) | 0x10;
    if cdb[0] >> 5 == 0 {
        let mut data = [&[0, 0, device, 0], &descriptor[..], &pages].concat();
        put_len::<1>(&mut data, 0);
        put::<1>(&mut data, 3, descriptor.len());
        context.port.reply(&data, cdb[4]).await
    } else {
        let header = [0, 0, 0, device, flag(descriptor.len() == 16, 0x01), 0, 0, 0];
        let mut data = [&header, &descriptor[..], &pages].concat();
        put_len::<2>(&mut data, 0);
        put::<2>(&mut data, 6, descriptor.len());
        context.port.reply(&data, be16(&cdb, 7)).await
    }
}

/// Checks a MODE SELECT parameter list, and gives the pages in it.
fn selected_pages<'a>(context: &Context<'_>, list: &'a [u8]) -> Result<Vec<&'a [u8]>, Sense> {
    let cut_short = Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR);
    let (mut at, descriptor_len, long) = match (context.cdb[0] >> 5, list) {
        (0, [_, _, _, len, ..]) => (4, usize::from(*len), false),
        (1.., [_, _, _, _, flags, _, _, _, ..]) => (8, be16(list, 6).into(), flags & 1 != 0),
        _ => return Err(cut_short),
    };
    if descriptor_len > 0 {
        let (ours, count_len) = (block_descriptor(context, long), if long { 8 } else { 4 });
        let theirs = list.get(at..at + descriptor_len).ok_or(cut_short)?;
        if theirs.len() != ours.len() {
            return Err(Sense::bad_parameter(if at == 4 { 3 } else { 6 }));
        }
        // A count of zero keeps the capacity.
        if theirs[..count_len] != ours[..count_len] && theirs[..count_len].iter().any(|it| *it != 0)
        {
            return Err(Sense::bad_parameter(at));
        }
        if theirs[count_len..] != ours[count_len..] {
            return Err(Sense::bad_parameter(at + if long { 12 } else { 5 }));
        }
        at += descriptor_len;
    }
    let mut pages = Vec::new();
    while at < list.len() {
        let len = 2 + usize::from(*list.get(at + 1).ok_or(cut_short)?);
        let code = list[at] & 0x7f;
        if !PAGES.contains(&code) {
            return Err(Sense::bad_parameter(at));
        }
        let (ours, free) =
            (page(code, context.view().modes), variable_bits(code, changeable(context)));
        if len != ours.len() {
            return Err(Sense::bad_parameter(at + 1));
        }
        let theirs = list.get(at..at + len).ok_or(cut_short)?;
        for byte in 2..len {
            if let Some(bit) = ((theirs[byte] ^ ours[byte]) & !free[byte]).checked_ilog2() {
                return Err(Sense::bad_parameter_bit(at + byte, bit.to_le_bytes()[0]));
            }
        }
        pages.push(theirs);
        at += len;
    }
    Ok(pages)
}

pub async fn select(mut context: Context<'_>) -> Done {
    let cdb = context.cdb;
    let len = if cdb[0] >> 5 == 0 { cdb[4].into() } else { be16(&cdb, 7).into() };
    if len == 0 {
        return Ok(0);
    }
    if !context.bit(1, 4) {
        return Err(Sense::bad_cdb_bit(1, 4).into());
    }
    let list = context.port.receive(len).await?;
    let pages = selected_pages(&context, &list)?;
    let apply = |modes| {
        pages.iter().fold(modes, |modes, page| match page[0] & ALL_PAGES {
            CACHING => Modes { write_cache: page[2] & 0x04 != 0, ..modes },
            CONTROL => Modes {
                descriptor_sense: page[2] & 0x04 != 0,
                write_protect: page[4] & 0x08 != 0,
                ..modes
            },
            _ => modes,
        })
    };
    // Once the cache is off or the medium protected, no write may be left unflushed.
    let caches = |modes: Modes| modes.write_cache && !modes.write_protect;
    let before = context.view().modes;
    let mut _paused = None;
    if caches(before) && !caches(apply(before)) {
        _paused = Some(context.unit().pause().await);
        context.seat.flush().await?;
    }
    context.seat.proceed()?;
    context.unit().change(|state| {
        let modes = apply(state.modes);
        if std::mem::replace(&mut state.modes, modes) != modes {
            state.alert(Code::MODE_PARAMETERS_CHANGED, Some(context.login()));
        }
    });
    Ok(0)
}
