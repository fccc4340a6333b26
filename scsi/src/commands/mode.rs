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
            1 => {
                let fixed =
                    Modes { write_cache: false, write_protect: false, descriptor_sense: false };
                variable_bits(code, fixed)
            }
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
