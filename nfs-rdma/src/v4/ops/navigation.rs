//! Operations that set or show the current file handle.

use crate::rpc::header::AUTH_SYS;
use crate::status::{Result, Status};
use crate::v4::compound::{Compound, Cursor};
use crate::v4::pseudo::Place;
use crate::v4::wire;

const MAX_HANDLE_LEN: usize = 128;

pub async fn putfh(compound: &mut Compound<'_, '_>) -> Result<()> {
    let handle = compound.args().opaque_up_to(MAX_HANDLE_LEN)?;
    Place::open(compound.request, handle).await.map(|place| compound.go_to(place))
}

pub async fn putrootfh(compound: &mut Compound<'_, '_>) -> Result<()> {
    Place::root(compound.request).await.map(|place| compound.go_to(place))
}

pub fn getfh(compound: &mut Compound) -> Result<()> {
    compound.request.out().opaque(compound.current.place()?.handle());
    Ok(())
}

pub async fn lookup(compound: &mut Compound<'_, '_>) -> Result<()> {
    let name = wire::name(compound.args());
    let directory = compound.current.place()?;
    directory.child(compound.request, name?).await.map(|place| compound.go_to(place))
}

pub async fn lookup_parent(compound: &mut Compound<'_, '_>) -> Result<()> {
    compound.current.place()?.parent(compound.request).await.map(|place| compound.go_to(place))
}

/// Both forms use up the current file handle.
fn put_flavors(compound: &mut Compound) {
    compound.current = Cursor::default();
    compound.out().count(1).u32(AUTH_SYS);
}

pub async fn secinfo(compound: &mut Compound<'_, '_>) -> Result<()> {
    lookup(compound).await.map(|()| put_flavors(compound))
}

pub async fn secinfo_no_name(compound: &mut Compound<'_, '_>) -> Result<()> {
    const CURRENT: u32 = 0;
    const PARENT: u32 = 1;
    match compound.args().u32()? {
        CURRENT => drop(compound.place()?),
        PARENT => lookup_parent(compound).await?,
        _ => return Err(Status::Invalid),
    }
    put_flavors(compound);
    Ok(())
}
