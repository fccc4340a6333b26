//! Byte-range locks. A client that wants to wait for one asks again.

use crate::status::{Result, Status};
use crate::v4::compound::Compound;
use crate::v4::state::{Denied, Locker, Range, Sharing};
use crate::v4::wire::{self, MAX_OWNER_LEN};
use crate::xdr::Decoder;

fn sharing(args: &mut Decoder) -> Result<Sharing> {
    match args.u32()? {
        1 | 3 => Ok(Sharing::Shared),
        2 | 4 => Ok(Sharing::Exclusive),
        _ => Err(Status::BadXdr),
    }
}

fn range(args: &mut Decoder) -> Result<Range> {
    Range::from_wire(args.u64()?, args.u64()?)
}

/// The session says who the client is, so the ID that comes with an owner is not used.
fn owner<'a>(args: &mut Decoder<'a>) -> Result<&'a [u8]> {
    Ok(args.u64().and_then(|_client| args.opaque_up_to(MAX_OWNER_LEN))?)
}

fn deny(compound: &mut Compound, Denied { range, sharing, owner }: Denied) -> Result<()> {
    // Another client's ID would let this one open a session in its name.
    let client = if compound.client()?.id == owner.client { owner.client } else { 0 };
    let out = compound.out().u64(range.first).u64(range.wire_length()).u32(sharing as u32);
    out.u64(client).opaque(&owner.name);
    Err(Status::Denied)
}

pub fn lock(compound: &mut Compound) -> Result<()> {
    let (args, current) = (&mut compound.request.args, &compound.current);
    let (sharing, is_reclaim, range) = (sharing(args)?, args.bool()?, range(args)?);
    let locker = if args.bool()? {
        let (_open_sequence, open, _lock_sequence) =
            (args.u32()?, wire::stateid(args)?, args.u32()?);
        Locker::New { open: current.resolve(open)?, owner: owner(args)? }
    } else {
        let (id, _lock_sequence) = (wire::stateid(args)?, args.u32()?);
        Locker::Known(current.resolve(id)?)
    };
    let (key, state, client) = (current.regular()?.key(), compound.state(), compound.client()?);
    state.recovery.permit(client, is_reclaim)?;
    match state.lock(client, locker, key, (range, sharing))? {
        Ok(id) => compound.produce(id),
        Err(_) if is_reclaim => return Err(Status::ReclaimConflict),
        Err(denied) => deny(compound, denied)?,
    }
    Ok(())
}

pub fn test(compound: &mut Compound) -> Result<()> {
    let args = compound.args();
    let (sharing, range, owner) = (sharing(args)?, range(args)?, owner(args)?);
    let (key, state) = (compound.current.regular()?.key(), compound.state());
    state.recovery.require_no_grace()?;
    let conflict = state.test_lock(compound.client()?, owner, key, (range, sharing));
    conflict.map_or(Ok(()), |denied| deny(compound, denied))
}

pub fn unlock(compound: &mut Compound) -> Result<()> {
    let args = compound.args();
    let (_sharing, _sequence, id, range) =
        (sharing(args)?, args.u32()?, wire::stateid(args)?, range(args)?);
    let (key, id) = (compound.current.key()?, compound.current.resolve(id)?);
    compound.state().unlock(compound.client()?, id, key, range).map(|id| compound.produce(id))
}
