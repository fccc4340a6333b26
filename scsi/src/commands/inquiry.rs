//! INQUIRY and the vital product data pages (SPC-4 6.6 and 7.8, SBC-3 6.6).

use super::compare::{max_atomic_blocks, max_compare_blocks};
use super::provisioning::{MAX_UNMAP_BYTES, MAX_UNMAP_DESCRIPTORS, MAX_WRITE_SAME_BLOCKS};
use super::read_write::MAX_TRANSFER_BYTES;
use crate::context::Context;
use crate::reply::{PAGE_POWER_CUTS, POWER_CUTS_MARK};
use crate::task::Done;
use crate::wire::{be16, flag, put, put_len};
use crate::{Identity, Sense};

/// SAM-5, SPC-4, SBC-3 and SRP.
const STANDARDS: [u16; 4] = [0x00a0, 0x0460, 0x04c0, 0x0940];
const MAX_SERIAL_LEN: usize = 200;

/// Fills in a page after its four-byte header.
type Page = fn(&Context<'_>, &mut Vec<u8>);

const PAGES: &[(u8, Page)] = &[
    (0x00, |_, page| page.extend(PAGES.iter().map(|(code, _)| code))),
    (0x80, |context, page| page.extend(serial(context.unit().identity()))),
    (0x83, identification),
    (0x86, extended),
    (0xb0, block_limits),
    (0xb1, characteristics),
    (0xb2, provisioning),
    (PAGE_POWER_CUTS, power_cuts),
];

fn printable(text: &str) -> impl Iterator<Item = u8> {
    text.bytes().filter(|byte| (b' '..=b'~').contains(byte))
}

fn padded(text: &str, len: usize) -> impl Iterator<Item = u8> {
    printable(text).chain(std::iter::repeat(b' ')).take(len)
}

fn serial(identity: &Identity) -> impl Iterator<Item = u8> {
    printable(&identity.serial).take(MAX_SERIAL_LEN)
}

pub fn standard(identity: &Identity) -> Vec<u8> {
    // SPC-4; hierarchical LUNs; several ports; command queuing.
    let mut data = vec![0, 0, 0x06, 0x12, 0, 0, 0x10, 0x02];
    data.extend(padded(&identity.vendor, 8).chain(padded(&identity.product, 16)));
    data.extend(padded(
        concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR")),
        4,
    ));
    data.resize(58, 0);
    data.extend(STANDARDS.iter().flat_map(|standard| standard.to_be_bytes()));
    data.resize(96, 0);
    put_len::<1>(&mut data, 4);
    data
}

pub async fn inquiry(mut context: Context<'_>) -> Done {
    let data = match (context.bit(1, 0), context.cdb[2]) {
        (false, 0) => {
            let mut data = standard(context.unit().identity());
            // Third-party copy, and both implicit and explicit ALUA.
            data[5] = 0x08 | flag(context.unit().state().ports.is_asymmetric(), 0x30);
            data
        }
        (false, _) => return Err(Sense::bad_cdb(2).into()),
        (true, code) => {
            let (_, fill) = PAGES.iter().find(|page| page.0 == code).ok_or(Sense::bad_cdb(2))?;
            let mut page = vec![0, code, 0, 0];
            fill(&context, &mut page);
            put_len::<2>(&mut page, 2);
            page
        }
    };
    context.port.reply(&data, be16(&context.cdb, 3)).await
}

fn designator(page: &mut Vec<u8>, header: [u8; 2], value: impl IntoIterator<Item = u8>) {
    let start = page.len();
    page.extend(header.into_iter().chain([0, 0]).chain(value));
    put_len::<1>(page, start + 3);
}

fn identification(context: &Context<'_>, page: &mut Vec<u8>) {
    let (identity, nexus) = (context.unit().identity(), context.nexus().id());
    designator(page, [0x01, 0x03], identity.naa);
    designator(page, [0x02, 0x01], padded(&identity.vendor, 8).chain(serial(identity)));
    // These describe the SRP port that the command came through.
    designator(page, [0x41, 0x94], u32::from(context.unit().port_number(nexus.port)).to_be_bytes());
    designator(page, [0x41, 0x92], nexus.target);
    let ports = &context.unit().state().ports;
    if let Some(group) = ports.group_of(nexus.port).filter(|_| ports.is_asymmetric()) {
        designator(page, [0x41, 0x95], u32::from(group.configured.id).to_be_bytes());
    }
}

fn extended(context: &Context<'_>, page: &mut Vec<u8>) {
    page.resize(64, 0);
    // Head-of-queue, ordered and simple task attributes.
    page[5] = 0x07;
    page[6] = flag(context.geometry().write_cache, 0x01);
}

fn block_limits(context: &Context<'_>, page: &mut Vec<u8>) {
    let geometry = context.geometry();
    let blocks = |bytes| bytes / u64::from(geometry.block_len);
    let granule = blocks(context.unit().bdev().granule_len().into());
    page.resize(64, 0);
    // WRITE SAME of no blocks is refused, rather than meaning the rest of the disk.
    page[4] = 0x01;
    page[5] = max_compare_blocks(context);
    put::<2>(page, 6, granule);
    put::<4>(page, 8, blocks(MAX_TRANSFER_BYTES));
    if geometry.can_discard {
        put::<4>(page, 20, blocks(MAX_UNMAP_BYTES));
        put::<4>(page, 24, MAX_UNMAP_DESCRIPTORS);
        put::<4>(page, 28, granule);
        page[32] = 0x80;
    }
    put::<8>(page, 36, MAX_WRITE_SAME_BLOCKS);
    put::<4>(page, 44, max_atomic_blocks(context));
}

fn characteristics(_: &Context<'_>, page: &mut Vec<u8>) {
    page.resize(64, 0);
    // Not rotating: whatever is behind the disk is scheduled on this side.
    page[5] = 0x01;
}

fn provisioning(context: &Context<'_>, page: &mut Vec<u8>) {
    page.resize(8, 0);
    if context.geometry().can_discard {
        // UNMAP always frees blocks. WRITE SAME does so only if they then read as zeroes.
        page[5] = 0x80 | flag(context.unit().bdev().discard_zeroes(), 0x64);
        page[6] = 0x02;
    }
}

fn power_cuts(context: &Context<'_>, page: &mut Vec<u8>) {
    page.extend(POWER_CUTS_MARK.iter().chain(&context.unit().power_cuts.to_be_bytes()));
}
