//! READDIR.

use std::path::Path;

use super::object::{setting, subject};
use crate::fs::{Attributes, Detail, Entry, Kind, MAX_LISTING_LEN, Time};
use crate::status::{Result, Status};
use crate::v4::attributes::{self, Setting, Subject};
use crate::v4::compound::Compound;
use crate::v4::pseudo::{self, Place};
use crate::v4::wire::Bitmap;
use crate::xdr::Encoder;

/// The entries of one reply.
struct Page {
    out: Encoder,
    room: usize,
    wanted: Bitmap,
    setting: Setting,
}

impl Page {
    /// A cookie verifier, and the two words after the entries.
    const OVERHEAD: usize = 16;

    fn put(&mut self, cookie: u64, name: &[u8], known: Bitmap, subject: &Subject) -> bool {
        self.out.within(self.room, |out| {
            self.setting.put(out.bool(true).u64(cookie).opaque(name), self.wanted & known, subject);
        })
    }

    /// For an entry that cannot be looked at, such as a mount point, or that need not be.
    fn put_bare(&mut self, cookie: u64, name: &[u8], inode: u64, kind: Option<Kind>) -> bool {
        let known = attributes::IN_LISTING & !kind.map_or(attributes::OF_TYPE, |_| 0);
        let attributes = &Attributes::made_up(kind.unwrap_or(Kind::File), inode, Time::default());
        self.put(cookie, name, known, &Subject { attributes, handle: &[], mounted_on: inode })
    }

    fn add(&mut self, entry: Entry) -> bool {
        match (entry.name.to_bytes(), &entry.details) {
            (b"." | b"..", _) => true,
            (name, Some(Ok((attributes, handle)))) => {
                let subject =
                    Subject { attributes, handle: handle.as_bytes(), mounted_on: entry.inode };
                self.put(entry.cookie, name, Bitmap::MAX, &subject)
            }
            (name, _) => self.put_bare(entry.cookie, name, entry.inode, entry.kind),
        }
    }
}

pub async fn readdir(compound: &mut Compound<'_, '_>) -> Result<()> {
    let args = &mut compound.request.args;
    let (cookie, _cookie_verifier, _hint, most) =
        (args.u64()?, args.u64()?, args.u32()?, args.u32()?);
    let wanted = attributes::wanted(args, compound.minor_version);
    let (place, wanted) = (compound.place()?.clone(), wanted?);
    if let 1 | 2 = cookie {
        return Err(Status::BadCookie);
    }
    let room =
        (most as usize).min(MAX_LISTING_LEN).checked_sub(Page::OVERHEAD).ok_or(Status::TooSmall)?;
    let setting = setting(compound, &place, wanted).await?;
    let mut page = Page { out: Encoder::default(), room, wanted, setting };
    let at_end = match &place {
        Place::Above { path, .. } => list_above(compound, &place, path, cookie, &mut page).await?,
        Place::Inside(directory) => {
            let detail =
                if wanted & !attributes::IN_LISTING == 0 { Detail::Names } else { Detail::Handles };
            let listed = directory.list(cookie, detail, page, Page::add).await?;
            page = listed.page;
            listed.at_end
        }
    };
    if !at_end && page.out.position() == 0 {
        return Err(Status::TooSmall);
    }
    // Cookies never expire, so their verifier never changes.
    compound.out().u64(0).raw(page.out.as_bytes()).bool(false).bool(at_end);
    Ok(())
}

/// True if it reaches the end.
async fn list_above(
    compound: &mut Compound<'_, '_>,
    directory: &Place,
    path: &Path,
    after: u64,
    page: &mut Page,
) -> Result<bool> {
    for (id, name) in
        pseudo::children(compound.request, path).into_iter().filter(|(id, _)| *id > after)
    {
        let added = match directory.child(compound.request, name.clone()).await {
            Ok(child) => {
                page.setting = setting(compound, &child, page.wanted).await?;
                let attributes = child.attributes(compound.request).await?;
                page.put(id, name.as_bytes(), Bitmap::MAX, &subject(&child, &attributes))
            }
            Err(_) => page.put_bare(id, name.as_bytes(), id, Some(Kind::Directory)),
        };
        if !added {
            return Ok(false);
        }
    }
    Ok(true)
}
