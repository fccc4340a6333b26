//! Opening and closing files, and the care of stateids.

use crate::fs::{Changes, Collision, Direction, File, Name, NewFile, Transition, access};
use crate::status::{self, Result, Status};
use crate::v4::attributes;
use crate::v4::compound::Compound;
use crate::v4::pseudo::Place;
use crate::v4::state::{Share, StateId};
use crate::v4::wire::{self, Bitmap, MAX_OWNER_LEN};
use crate::xdr::{Decoder, Encoder};

/// The bits beside the access mode that ask for a delegation, or for none.
const WISH: u32 = 0xff00;
const WISH_FLAGS: u32 = 0x3_0000;

struct Creation {
    collision: Collision,
    changes: Changes,
    bits: Bitmap,
}

enum Claim {
    Named(Name),
    Current,
    /// The current file, which the client had open before a restart.
    Reclaim,
}

/// The file that an OPEN has reached.
#[derive(Default)]
struct Reached {
    directory: Option<Transition>,
    is_new: bool,
}

/// The share, and the client's wish about delegations.
fn share(args: &mut Decoder) -> Result<(Share, u32)> {
    let (access, deny) = (args.u32()?, args.u32()?);
    let share = Share { access: access & !(WISH | WISH_FLAGS), deny };
    let valid = (Share::READ..=Share::BOTH).contains(&share.access) && deny <= Share::BOTH;
    if valid { Ok((share, access & WISH)) } else { Err(Status::Invalid) }
}

fn creation(args: &mut Decoder, minor_version: u32) -> Result<Creation> {
    let mode = args.u32()?;
    let collision = match mode {
        0 => Collision::Reuse,
        1 => Collision::Refuse,
        2 | 3 => Collision::Exclusive(args.array()?),
        _ => return Err(Status::BadXdr),
    };
    let (changes, mut bits) =
        if mode == 2 { Default::default() } else { attributes::changes(args, minor_version)? };
    if let Collision::Exclusive(_) = collision {
        if bits & !attributes::WITH_EXCLUSIVE_CREATE != 0 {
            return Err(Status::Invalid);
        }
        bits |= attributes::OF_VERIFIER;
    }
    Ok(Creation { collision, changes, bits })
}

fn claim(args: &mut Decoder) -> Result<Claim> {
    match args.u32()? {
        0 => wire::name(args).map(Claim::Named),
        1 => Ok(args.u32().map(|_delegation| Claim::Reclaim)?),
        4 => Ok(Claim::Current),
        // The others need a delegation: one held now, or one from before the client's restart.
        2 | 5 => Err(Status::BadStateId),
        3 | 6 => Err(Status::NotSupported),
        _ => Err(Status::BadXdr),
    }
}

fn put_no_delegation(out: &mut Encoder, wish: u32) {
    const NONE: u32 = 0;
    const NONE_BECAUSE: u32 = 3;
    const NOT_WANTED: u32 = 0;
    const NOT_FOR_THIS_TYPE: u32 = 3;
    const CANCELLED: u32 = 7;
    match wish {
        0 => out.u32(NONE),
        0x400 => out.u32(NONE_BECAUSE).u32(NOT_WANTED),
        0x500 => out.u32(NONE_BECAUSE).u32(CANCELLED),
        _ => out.u32(NONE_BECAUSE).u32(NOT_FOR_THIS_TYPE),
    };
}

pub async fn open(compound: &mut Compound<'_, '_>) -> Result<()> {
    const LOCKS_ARE_POSIX: u32 = 4;
    let (args, minor_version) = (&mut compound.request.args, compound.minor_version);
    let (_sequence, (share, wish)) = (args.u32()?, share(args)?);
    let (_client, owner) = (args.u64()?, args.opaque_up_to(MAX_OWNER_LEN)?);
    let creation = args.bool()?.then(|| creation(args, minor_version)).transpose()?;
    let claim = claim(args)?;
    let is_reclaim = matches!(claim, Claim::Reclaim);
    compound.place()?;
    compound.state().recovery.permit(compound.client()?, is_reclaim)?;
    if !is_reclaim {
        super::clients::record(compound).await?;
    }

    let reached = reach(compound, claim, creation.as_ref()).await?;
    let file = compound.current.regular()?.clone();
    if !reached.is_new {
        require_permission(&file, share, is_reclaim).await?;
    }
    // An existing file is emptied only once no other open forbids it.
    let truncate =
        !reached.is_new && creation.as_ref().is_some_and(|it| it.changes.size == Some(0));
    if truncate && share.access & Share::WRITE == 0 {
        return Err(Status::Invalid);
    }
    let (state, client) = (compound.state(), compound.client()?);
    let opened = state.open(client, owner, &file, share)?;
    let mut bits = creation.filter(|_| reached.is_new).map_or(0, |creation| creation.bits);
    if truncate {
        bits = attributes::ONLY_SIZE;
        if let Err(status) = file.set_size(0).await {
            state.undo_open(client, opened);
            return Err(status);
        }
    }
    compound.produce(opened.id);
    wire::put_change(compound.out(), reached.directory);
    put_no_delegation(wire::put_bitmap(compound.out().u32(LOCKS_ARE_POSIX), bits), wish);
    Ok(())
}

/// Makes the claimed file the current one, creating it if that is asked.
async fn reach(
    compound: &mut Compound<'_, '_>,
    claim: Claim,
    creation: Option<&Creation>,
) -> Result<Reached> {
    match (claim, creation) {
        (Claim::Named(name), Some(&Creation { collision, changes, .. })) => {
            let directory = compound.current.changeable_directory()?;
            if !compound.state().has_room(compound.client()?) {
                return Err(Status::NoSpace);
            }
            let created = directory.create(name, NewFile::Regular(collision), changes).await?;
            compound.go_to(Place::Inside(created.found.file));
            Ok(Reached { directory: Some(created.directory), is_new: created.is_new })
        }
        (Claim::Named(name), None) => {
            let place = compound.current.place()?.child(compound.request, name).await?;
            compound.go_to(place);
            Ok(Reached::default())
        }
        (_, Some(_)) => Err(Status::Invalid),
        (_, None) => Ok(Reached::default()),
    }
}

async fn require_permission(file: &File, share: Share, is_reclaim: bool) -> Result<()> {
    let needs = [
        (Share::READ, Direction::Read, access::READ | access::EXECUTE),
        (Share::WRITE, Direction::Write, access::MODIFY),
    ];
    if share.access & Share::WRITE != 0 {
        file.require_writable()?;
    }
    let rights = file.access(u32::MAX, &file.attributes().await?).await?;
    for (bit, direction, any_of) in needs {
        match share.access & bit != 0 && rights & any_of == 0 {
            // Its mode may have changed while it was open.
            true if is_reclaim => drop(file.authorize(direction).await?),
            true => return Err(Status::Access),
            false => {}
        }
    }
    Ok(())
}

pub fn downgrade(compound: &mut Compound) -> Result<()> {
    let args = compound.args();
    let (id, _sequence, (share, _)) = (wire::stateid(args)?, args.u32()?, share(args)?);
    let (key, id) = (compound.current.key()?, compound.current.resolve(id)?);
    compound.state().downgrade(compound.client()?, id, key, share).map(|id| compound.produce(id))
}

pub fn close(compound: &mut Compound) -> Result<()> {
    let (_sequence, id) = (compound.args().u32()?, wire::stateid(compound.args())?);
    let (key, id) = (compound.current.key()?, compound.current.resolve(id)?);
    compound.state().close(compound.client()?, id, key).map(|()| compound.produce(StateId::INVALID))
}

pub fn test_stateids(compound: &mut Compound) -> Result<()> {
    let count = compound.args().u32()?;
    compound.out().u32(count);
    for _ in 0..count {
        let id = wire::stateid(compound.args())?;
        let status = status::code(&compound.state().test_stateid(compound.client()?, id));
        compound.out().u32(status);
    }
    Ok(())
}

pub fn free_stateid(compound: &mut Compound) -> Result<()> {
    let id = wire::stateid(compound.args())?;
    compound.state().free_stateid(compound.client()?, compound.current.resolve(id)?)
}
