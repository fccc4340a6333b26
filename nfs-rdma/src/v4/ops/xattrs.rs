//! Extended attributes (RFC 8276).

use rustix::fs::XattrFlags;

use crate::fs::XattrName;
use crate::status::{Result, Status};
use crate::v4::compound::Compound;
use crate::v4::wire;
use crate::xdr::Encoder;

fn name(compound: &mut Compound) -> Result<XattrName> {
    XattrName::new(compound.args().opaque()?)
}

pub async fn get(compound: &mut Compound<'_, '_>) -> Result<()> {
    let name = name(compound)?;
    let value = compound.place()?.file().ok_or(Status::NoXattr)?.xattr(name).await?;
    compound.out().opaque(&value);
    Ok(())
}

pub async fn set(compound: &mut Compound<'_, '_>) -> Result<()> {
    let options = [XattrFlags::empty(), XattrFlags::CREATE, XattrFlags::REPLACE];
    let flags = *options.get(compound.args().u32()? as usize).ok_or(Status::Invalid)?;
    let (name, value) = (name(compound)?, compound.args().opaque()?);
    let change =
        compound.current.changeable()?.set_xattr(name, Some((value.into(), flags))).await?;
    wire::put_change(compound.out(), Some(change));
    Ok(())
}

pub async fn remove(compound: &mut Compound<'_, '_>) -> Result<()> {
    let name = name(compound)?;
    let change = compound.current.changeable()?.set_xattr(name, None).await?;
    wire::put_change(compound.out(), Some(change));
    Ok(())
}

/// A cookie is the number of names that have been listed.
pub async fn list(compound: &mut Compound<'_, '_>) -> Result<()> {
    /// The cookie, the count and the flag.
    const OVERHEAD: usize = 16;
    let (cookie, most) = (compound.args().u64()?, compound.args().u32()? as usize);
    let names = match compound.place()?.file() {
        Some(file) => file.xattr_names().await?,
        None => Vec::new(),
    };
    let rest =
        usize::try_from(cookie).ok().and_then(|at| names.get(at..)).ok_or(Status::BadCookie)?;
    let (room, mut page) =
        (most.checked_sub(OVERHEAD).ok_or(Status::TooSmall)?, Encoder::default());
    let count =
        rest.iter().take_while(|name| page.within(room, |out| _ = out.opaque(name))).count();
    if count == 0 && !rest.is_empty() {
        return Err(Status::TooSmall);
    }
    compound
        .out()
        .u64(cookie + count as u64)
        .count(count)
        .raw(page.as_bytes())
        .bool(count == rest.len());
    Ok(())
}
