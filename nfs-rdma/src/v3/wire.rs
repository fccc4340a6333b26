//! The types that version 3's procedures share.

use crate::fs::{Attributes, Changes, Collision, ExportId, File, Kind, MAX_HANDLE_LEN, Name};
use crate::fs::{NewFile, NewTime, Time, Transition};
use crate::status::{Result, Status};
use crate::xdr::{self, Decoder, Encoder, Malformed};

pub fn handle<'a>(args: &mut Decoder<'a>) -> xdr::Result<&'a [u8]> {
    args.opaque_up_to(MAX_HANDLE_LEN)
}

/// A directory and a name in it. A bad name is an NFS error, not an XDR one.
pub fn place<'a>(args: &mut Decoder<'a>) -> xdr::Result<(&'a [u8], Result<Name>)> {
    Ok((handle(args)?, Name::new(args.opaque()?)))
}

pub fn time(args: &mut Decoder) -> xdr::Result<Time> {
    Ok(Time { seconds: args.u32()?.into(), nanoseconds: args.u32()? })
}

fn new_time(args: &mut Decoder) -> xdr::Result<Option<NewTime>> {
    match args.u32()? {
        0 => Ok(None),
        1 => Ok(Some(NewTime::Now)),
        2 => Ok(Some(NewTime::At(time(args)?))),
        _ => Err(Malformed),
    }
}

pub fn changes(args: &mut Decoder) -> xdr::Result<Changes> {
    Ok(Changes {
        mode: args.optional(Decoder::u32)?,
        uid: args.optional(Decoder::u32)?,
        gid: args.optional(Decoder::u32)?,
        size: args.optional(Decoder::u64)?,
        accessed: new_time(args)?,
        modified: new_time(args)?,
    })
}

/// What one of the creating procedures asks for.
pub type Creation = xdr::Result<(Result<NewFile>, Changes)>;

pub fn new_regular(args: &mut Decoder) -> Creation {
    let (collision, changes) = match args.u32()? {
        0 => (Collision::Reuse, changes(args)?),
        1 => (Collision::Refuse, changes(args)?),
        2 => (Collision::Exclusive(args.array()?), Changes::default()),
        _ => return Err(Malformed),
    };
    Ok((Ok(NewFile::Regular(collision)), changes))
}

pub fn new_directory(args: &mut Decoder) -> Creation {
    Ok((Ok(NewFile::Directory), changes(args)?))
}

pub fn new_symlink(args: &mut Decoder) -> Creation {
    let changes = changes(args)?;
    Ok((NewFile::symlink(args.opaque()?), changes))
}

pub fn new_special(args: &mut Decoder) -> Creation {
    match Kind::from_wire(args.u32()?).ok_or(Malformed)? {
        kind @ (Kind::Block | Kind::Character) => {
            let changes = changes(args)?;
            Ok((Ok(NewFile::Special(kind, (args.u32()?, args.u32()?))), changes))
        }
        kind @ (Kind::Socket | Kind::Fifo) => {
            Ok((Ok(NewFile::Special(kind, (0, 0))), changes(args)?))
        }
        _ => Ok((Err(Status::BadType), Changes::default())),
    }
}

#[inline]
fn time_words(time: Time) -> [u32; 2] {
    [u32::try_from(time.seconds.max(0)).unwrap_or(u32::MAX), time.nanoseconds]
}

pub fn put_attributes(out: &mut Encoder, export: ExportId, it: &Attributes) {
    out.words([it.kind as u32, it.mode, it.links, it.uid, it.gid]);
    out.u64(it.size).u64(it.used).words(it.special.into()).u64(export.0).u64(it.inode);
    out.words(time_words(it.accessed)).words(time_words(it.modified)).words(time_words(it.changed));
}

/// A file's attributes, and the export that gives them their file-system ID.
pub type Seen = Option<(ExportId, Attributes)>;

/// The attributes that a reply may carry whether or not it succeeds.
#[inline]
pub async fn look(file: &Result<File>) -> Seen {
    let file = file.as_ref().ok()?;
    Some((file.export(), file.attributes().await.ok()?))
}

#[inline]
pub fn put_seen(out: &mut Encoder, seen: Seen) {
    out.bool(seen.is_some());
    if let Some((export, attributes)) = seen {
        put_attributes(out, export, &attributes);
    }
}

/// Weak cache consistency data: both sides of a change that was made, or else the present.
#[inline]
pub async fn put_change(out: &mut Encoder, file: &Result<File>, change: Option<Transition>) {
    match (file, change) {
        (Ok(file), Some(Transition { before, after })) => {
            out.bool(true).u64(before.size);
            out.words(time_words(before.modified)).words(time_words(before.changed));
            put_seen(out, Some((file.export(), after)));
        }
        _ => put_seen(out.bool(false), look(file).await),
    }
}

/// Runs `work` on a file that may have failed to open.
#[inline]
pub async fn on<T>(file: &Result<File>, work: impl AsyncFnOnce(&File) -> Result<T>) -> Result<T> {
    work(file.as_ref().map_err(|&status| status)?).await
}
