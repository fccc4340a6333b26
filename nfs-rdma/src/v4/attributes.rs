//! File attributes on the wire (RFC 8881, section 5).

use super::wire::{self, Bitmap};
use crate::fs::{Attributes, Changes, MAX_FILE_SIZE, MAX_LINKS, MAX_NAME_LEN, MAX_TRANSFER};
use crate::fs::{NewTime, Space, Time};
use crate::status::{Result, Status};
use crate::xdr::{Decoder, Encoder};

/// Declares each attribute's number, and `ALL`.
macro_rules! attributes {
    ($($name:ident = $number:literal,)*) => {
        $(const $name: u32 = $number;)*
        const ALL: Bitmap = set(&[$($name),*]);
    };
}

attributes! {
    SUPPORTED = 0, TYPE = 1, HANDLE_EXPIRY = 2, CHANGE = 3, SIZE = 4, LINK_SUPPORT = 5,
    SYMLINK_SUPPORT = 6, NAMED_ATTRIBUTES = 7, FSID = 8, UNIQUE_HANDLES = 9, LEASE_TIME = 10,
    READDIR_ERROR = 11, CAN_SET_TIME = 15, IGNORES_CASE = 16, PRESERVES_CASE = 17,
    CHOWN_RESTRICTED = 18, HANDLE = 19, FILE_ID = 20, FILES_AVAILABLE = 21, FILES_FREE = 22,
    FILES_TOTAL = 23, HOMOGENEOUS = 26, MAX_SIZE = 27, MAX_LINK = 28, MAX_NAME = 29, MAX_READ = 30,
    MAX_WRITE = 31, MODE = 33, NO_TRUNCATION = 34, LINKS = 35, OWNER = 36, GROUP = 37, DEVICE = 41,
    SPACE_AVAILABLE = 42, SPACE_FREE = 43, SPACE_TOTAL = 44, SPACE_USED = 45, ACCESSED = 47,
    SET_ACCESSED = 48, TIME_DELTA = 51, CHANGED = 52, MODIFIED = 53, SET_MODIFIED = 54,
    MOUNTED_ON_ID = 55, EXCLUSIVE_CREATE = 75, XATTR_SUPPORT = 82,
}

const fn set(numbers: &[u32]) -> Bitmap {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | set(rest),
    }
}

pub const ONLY_SIZE: Bitmap = set(&[SIZE]);
/// Those that need the file system's own figures.
pub const OF_SPACE: Bitmap =
    set(&[FILES_AVAILABLE, FILES_FREE, FILES_TOTAL, SPACE_AVAILABLE, SPACE_FREE, SPACE_TOTAL]);
/// Those that a directory itself tells of its entries.
pub const IN_LISTING: Bitmap = set(&[TYPE, READDIR_ERROR, FILE_ID, MOUNTED_ON_ID]);
pub const OF_TYPE: Bitmap = set(&[TYPE]);
/// Where an exclusive create keeps its verifier.
pub const OF_VERIFIER: Bitmap = set(&[ACCESSED, MODIFIED]);
pub const WITH_EXCLUSIVE_CREATE: Bitmap = set(&[SIZE, MODE, OWNER, GROUP]);
const WRITE_ONLY: Bitmap = set(&[SET_ACCESSED, SET_MODIFIED]);
const WRITABLE: Bitmap = WITH_EXCLUSIVE_CREATE | WRITE_ONLY;

fn supported(minor_version: u32) -> Bitmap {
    if minor_version == 1 { ALL & !set(&[XATTR_SUPPORT]) } else { ALL }
}

fn members(mut bits: Bitmap) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(lowest)
    })
}

/// What a client asks to be told, less what we do not know.
pub fn wanted(args: &mut Decoder, minor_version: u32) -> Result<Bitmap> {
    let bits = wire::bitmap(args)?;
    if bits & WRITE_ONLY != 0 { Err(Status::Invalid) } else { Ok(bits & supported(minor_version)) }
}

/// Attributes with their values still encoded, all of them known to us and among `allowed`.
fn given<'a>(
    args: &mut Decoder<'a>,
    minor_version: u32,
    allowed: Bitmap,
) -> Result<(Bitmap, &'a [u8])> {
    let (bits, values) = (wire::bitmap(args)?, args.opaque()?);
    if bits & !supported(minor_version) != 0 {
        return Err(Status::AttributeNotSupported);
    }
    if bits & !allowed != 0 { Err(Status::Invalid) } else { Ok((bits, values)) }
}

/// For VERIFY and NVERIFY.
pub fn comparable<'a>(args: &mut Decoder<'a>, minor_version: u32) -> Result<(Bitmap, &'a [u8])> {
    given(args, minor_version, !(WRITE_ONLY | set(&[READDIR_ERROR])))
}

/// Owners are decimal IDs, as Linux sends them under AUTH_SYS.
fn id(values: &mut Decoder) -> Result<u32> {
    let text = str::from_utf8(values.opaque()?).map_err(|_| Status::Invalid)?;
    text.parse().map_err(|_| if text.is_empty() { Status::Invalid } else { Status::BadOwner })
}

fn new_time(values: &mut Decoder) -> Result<NewTime> {
    let at =
        values.optional(|it| Ok(Time { seconds: it.u64()?.cast_signed(), nanoseconds: it.u32()? }));
    Ok(at?.map_or(NewTime::Now, NewTime::At))
}

/// Attributes to set, and which they are.
pub fn changes(args: &mut Decoder, minor_version: u32) -> Result<(Changes, Bitmap)> {
    let (bits, values) = given(args, minor_version, WRITABLE)?;
    let (mut changes, values) = (Changes::default(), &mut Decoder::new(values));
    for attribute in members(bits) {
        match attribute {
            SIZE => changes.size = Some(values.u64()?),
            MODE => changes.mode = Some(values.u32()?),
            OWNER => changes.uid = Some(id(values)?),
            GROUP => changes.gid = Some(id(values)?),
            SET_ACCESSED => changes.accessed = Some(new_time(values)?),
            _ => changes.modified = Some(new_time(values)?),
        }
    }
    if values.rest().is_empty() { Ok((changes, bits)) } else { Err(Status::BadXdr) }
}

/// What is the same for every file of one file system, as one client sees it.
#[derive(Clone, Copy)]
pub struct Setting {
    pub minor_version: u32,
    pub lease_seconds: u32,
    pub fsid: u64,
    /// Filled in only if [`OF_SPACE`] is wanted.
    pub space: Space,
}

pub struct Subject<'a> {
    pub attributes: &'a Attributes,
    pub handle: &'a [u8],
    pub mounted_on: u64,
}

fn put_id(out: &mut Encoder, mut id: u32) -> &mut Encoder {
    let mut digits = [0; 10];
    let digits = &mut digits[..=id.checked_ilog10().unwrap_or(0) as usize];
    for digit in digits.iter_mut().rev() {
        *digit = b"0123456789"[id as usize % 10];
        id /= 10;
    }
    out.opaque(digits)
}

fn put_time(out: &mut Encoder, time: Time) -> &mut Encoder {
    out.u64(time.seconds.cast_unsigned()).u32(time.nanoseconds)
}

impl Setting {
    /// A bitmap and the values.
    pub fn put(&self, out: &mut Encoder, bits: Bitmap, subject: &Subject) {
        wire::put_bitmap(out, bits);
        let start = out.u32(0).position();
        self.put_values(out, bits, subject);
        out.patch(start - 4, crate::xdr::word(out.position() - start));
    }

    pub fn put_values(&self, out: &mut Encoder, bits: Bitmap, subject: &Subject) {
        let (it, Space { bytes, files }) = (subject.attributes, self.space);
        for attribute in members(bits) {
            match attribute {
                SUPPORTED => wire::put_bitmap(out, supported(self.minor_version)),
                EXCLUSIVE_CREATE => wire::put_bitmap(out, WITH_EXCLUSIVE_CREATE),
                TYPE => out.u32(it.kind as u32),
                CHANGE => out.u64(it.version),
                SIZE => out.u64(it.size),
                FSID => out.u64(self.fsid).u64(0),
                LEASE_TIME => out.u32(self.lease_seconds),
                HANDLE => out.opaque(subject.handle),
                FILE_ID => out.u64(it.inode),
                FILES_TOTAL => out.u64(files[0]),
                FILES_FREE => out.u64(files[1]),
                FILES_AVAILABLE => out.u64(files[2]),
                MAX_SIZE => out.u64(MAX_FILE_SIZE),
                MAX_LINK => out.u32(MAX_LINKS),
                MAX_NAME => out.count(MAX_NAME_LEN),
                MAX_READ | MAX_WRITE => out.u64(MAX_TRANSFER as u64),
                MODE => out.u32(it.mode),
                LINKS => out.u32(it.links),
                OWNER => put_id(out, it.uid),
                GROUP => put_id(out, it.gid),
                DEVICE => out.u32(it.special.0).u32(it.special.1),
                SPACE_TOTAL => out.u64(bytes[0]),
                SPACE_FREE => out.u64(bytes[1]),
                SPACE_AVAILABLE => out.u64(bytes[2]),
                SPACE_USED => out.u64(it.used),
                ACCESSED => put_time(out, it.accessed),
                CHANGED => put_time(out, it.changed),
                MODIFIED => put_time(out, it.modified),
                TIME_DELTA => put_time(out, Time { seconds: 0, nanoseconds: 1 }),
                MOUNTED_ON_ID => out.u64(subject.mounted_on),
                LINK_SUPPORT | SYMLINK_SUPPORT | CAN_SET_TIME | PRESERVES_CASE
                | CHOWN_RESTRICTED | HOMOGENEOUS | NO_TRUNCATION | XATTR_SUPPORT => out.bool(true),
                NAMED_ATTRIBUTES | UNIQUE_HANDLES | IGNORES_CASE => out.bool(false),
                // Handles never expire, and there was no error.
                HANDLE_EXPIRY | READDIR_ERROR => out.u32(0),
                _ => out,
            };
        }
    }
}
