//! Operations that change a directory's entries. Regular files are made by OPEN.

use crate::fs::{Kind, NewFile};
use crate::status::{Result, Status};
use crate::v4::compound::Compound;
use crate::v4::pseudo::Place;
use crate::v4::{attributes, wire};

pub async fn create(compound: &mut Compound<'_, '_>) -> Result<()> {
    let args = &mut compound.request.args;
    let new = match Kind::from_wire(args.u32()?) {
        Some(Kind::Symlink) => NewFile::symlink(args.opaque()?),
        Some(kind @ (Kind::Block | Kind::Character)) => {
            Ok(NewFile::Special(kind, (args.u32()?, args.u32()?)))
        }
        Some(kind @ (Kind::Socket | Kind::Fifo)) => Ok(NewFile::Special(kind, (0, 0))),
        Some(Kind::Directory) => Ok(NewFile::Directory),
        Some(Kind::File) | None => Err(Status::BadType),
    };
    let (name, (changes, bits)) =
        (wire::name(args), attributes::changes(args, compound.minor_version)?);
    let created = compound.current.changeable_directory()?.create(name?, new?, changes).await?;
    wire::put_change(compound.out(), Some(created.directory));
    wire::put_bitmap(compound.out(), bits & !attributes::ONLY_SIZE);
    compound.go_to(Place::Inside(created.found.file));
    Ok(())
}

pub async fn remove(compound: &mut Compound<'_, '_>) -> Result<()> {
    let name = wire::name(compound.args());
    let change = compound.current.changeable_directory()?.remove(name?, None).await?;
    wire::put_change(compound.out(), Some(change));
    Ok(())
}

pub async fn rename(compound: &mut Compound<'_, '_>) -> Result<()> {
    let (from, to) = (wire::name(compound.args()), wire::name(compound.args()));
    compound.saved.place().and(compound.place())?;
    let (source, target) =
        (compound.saved.changeable_directory()?, compound.current.changeable_directory()?);
    let changes = source.rename(from?, &target, to?).await.map_err(|status| match status {
        // This version has one error for a target that cannot be replaced by this kind of file.
        Status::IsDirectory | Status::NotDirectory => Status::Exists,
        other => other,
    })?;
    changes.into_iter().for_each(|change| wire::put_change(compound.out(), Some(change)));
    Ok(())
}

pub async fn link(compound: &mut Compound<'_, '_>) -> Result<()> {
    let name = wire::name(compound.args());
    let file = compound.saved.place()?.file().ok_or(Status::IsDirectory)?;
    let change = compound.current.changeable_directory()?.link(name?, file).await?;
    wire::put_change(compound.out(), Some(change));
    Ok(())
}
