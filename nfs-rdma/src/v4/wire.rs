//! The types that version 4's operations share.

use super::state::StateId;
use crate::fs::{Name, Transition};
use crate::status::{Result, Status};
use crate::xdr::{self, Decoder, Encoder};

/// The longest client or owner name.
pub const MAX_OWNER_LEN: usize = 1024;
const MAX_BITMAP_WORDS: usize = 8;

/// A set of attributes, by number.
pub type Bitmap = u128;

/// All attributes past the type's width, none of which we know, show as its last bit.
pub fn bitmap(args: &mut Decoder) -> xdr::Result<Bitmap> {
    (0..args.count(MAX_BITMAP_WORDS)?).try_fold(0, |bits, index| {
        let word = Bitmap::from(args.u32()?);
        Ok(bits | if index < 4 { word << (32 * index) } else { Bitmap::from(word != 0) << 127 })
    })
}

pub fn put_bitmap(out: &mut Encoder, bits: Bitmap) -> &mut Encoder {
    let words = (Bitmap::BITS - bits.leading_zeros()).div_ceil(32);
    out.u32(words);
    for word in bits.to_be_bytes().rchunks(4).take(words as usize) {
        out.raw(word);
    }
    out
}

pub fn stateid(args: &mut Decoder) -> xdr::Result<StateId> {
    Ok(StateId { version: args.u32()?, prefix: args.u32()?, serial: args.u64()? })
}

pub fn put_stateid(out: &mut Encoder, id: StateId) {
    out.u32(id.version).u32(id.prefix).u64(id.serial);
}

/// In this version `.` and `..` are not names.
pub fn name(args: &mut Decoder) -> Result<Name> {
    let bytes = args.opaque()?;
    match Name::new(bytes) {
        _ if bytes.is_empty() => Err(Status::Invalid),
        Ok(name) if !name.is_dots() => Ok(name),
        Err(Status::NameTooLong) => Err(Status::NameTooLong),
        _ => Err(Status::BadName),
    }
}

/// The change attribute on both sides of a change, if it is known.
pub fn put_change(out: &mut Encoder, change: Option<Transition>) {
    let [before, after] = change.map_or([0; 2], |it| [it.before.version, it.after.version]);
    out.bool(change.is_some()).u64(before).u64(after);
}
