//! Operations on a file's attributes.

use crate::fs::{Attributes, Kind, Space, access};
use crate::rpc::Data;
use crate::status::{Result, Status};
use crate::v4::attributes::{self, Setting, Subject};
use crate::v4::compound::Compound;
use crate::v4::pseudo::Place;
use crate::v4::state::Share;
use crate::v4::wire::{self, Bitmap};
use crate::xdr::Encoder;

/// The part of `wanted` that is the same for all files beside `place`.
pub async fn setting(
    compound: &Compound<'_, '_>,
    place: &Place,
    wanted: Bitmap,
) -> Result<Setting> {
    let space = match place.file() {
        Some(file) if wanted & attributes::OF_SPACE != 0 => file.space().await?,
        _ => Space::default(),
    };
    Ok(Setting {
        minor_version: compound.minor_version,
        lease_seconds: u32::try_from(compound.client()?.lease.as_secs()).unwrap_or(u32::MAX),
        fsid: place.file().map_or(0, |file| file.export().0),
        space,
    })
}

pub fn subject<'a>(place: &'a Place, attributes: &'a Attributes) -> Subject<'a> {
    let mount = place.file().filter(|file| file.is_export_root()).map(|file| file.export().0);
    Subject { attributes, handle: place.handle(), mounted_on: mount.unwrap_or(attributes.inode) }
}

pub async fn getattr(compound: &mut Compound<'_, '_>) -> Result<()> {
    let wanted = attributes::wanted(&mut compound.request.args, compound.minor_version);
    let (place, wanted) = (compound.current.place()?, wanted?);
    let setting = setting(compound, place, wanted).await?;
    let attributes = place.attributes(compound.request).await?;
    setting.put(compound.request.out(), wanted, &subject(place, &attributes));
    Ok(())
}

/// Whether the attributes that are given are the file's.
pub async fn compare(compound: &mut Compound<'_, '_>) -> Result<bool> {
    let given = attributes::comparable(&mut compound.request.args, compound.minor_version);
    let (place, (bits, theirs)) = (compound.place()?, given?);
    let (attributes, mut ours) = (place.attributes(compound.request).await?, Encoder::default());
    setting(compound, place, bits).await?.put_values(&mut ours, bits, &subject(place, &attributes));
    Ok(ours.as_bytes() == theirs)
}

pub async fn setattr(compound: &mut Compound<'_, '_>) -> Result<()> {
    let id = wire::stateid(compound.args())?;
    let given = attributes::changes(&mut compound.request.args, compound.minor_version);
    let (file, (changes, bits)) = (compound.current.changeable()?, given?);
    if changes.size.is_some() {
        compound.for_io(&compound.current, id, Share::WRITE)?;
    }
    file.set_attributes(changes, None).await?;
    wire::put_bitmap(compound.out(), bits);
    Ok(())
}

pub async fn access(compound: &mut Compound<'_, '_>) -> Result<()> {
    let asked = compound.args().u32()?;
    let place = compound.place()?;
    let attributes = place.attributes(compound.request).await?;
    let of_xattrs = if compound.minor_version > 1 { access::OF_XATTRS } else { 0 };
    let known = asked & (access::meaningful(attributes.kind) | of_xattrs);
    let granted = match place.file() {
        Some(file) => file.access(known, &attributes).await?,
        None => known & (access::READ | access::LOOKUP),
    };
    compound.out().u32(known).u32(granted);
    Ok(())
}

pub async fn readlink(compound: &mut Compound<'_, '_>) -> Result<()> {
    let link = compound.place()?.file().filter(|file| file.kind() == Kind::Symlink);
    let target = link.ok_or(Status::WrongType)?.read_link().await?;
    compound.request.reply.item(Data::Heap(target));
    Ok(())
}
