//! Operations on a file's data.

use millrace_meter::Kind;

use crate::fs::{Content, File, MAX_COPY_LEN, Provision, Stability, Transfer};
use crate::status::{Result, Status};
use crate::v4::compound::Compound;
use crate::v4::state::{Share, StateId};
use crate::v4::wire;
use crate::xdr::{self, Decoder, Malformed};

pub async fn read(compound: &mut Compound<'_, '_>) -> Result<()> {
    let args = compound.args();
    let (id, offset, count) = (wire::stateid(args)?, args.u64()?, args.u32()? as usize);
    let file = compound.for_io(&compound.current, id, Share::READ)?;
    let (data, at_end, _) = compound.request.read(&file, offset, count).await?;
    compound.out().bool(at_end);
    compound.request.reply.item(data);
    Ok(())
}

/// What comes before a WRITE's data.
pub struct WriteArgs {
    id: StateId,
    offset: u64,
    stability: Stability,
}

impl WriteArgs {
    pub fn decode(args: &mut Decoder) -> xdr::Result<Self> {
        let (id, offset) = (wire::stateid(args)?, args.u64()?);
        Ok(Self { id, offset, stability: Stability::from_wire(args.u32()?).ok_or(Malformed)? })
    }
}

pub async fn write(compound: &mut Compound<'_, '_>) -> Result<()> {
    let WriteArgs { id, offset, stability } = WriteArgs::decode(compound.args())?;
    let data = compound.request.write_data()?;
    let file = compound.for_io(&compound.current, id, Share::WRITE)?;
    let written = compound.request.write(&file, offset, data, stability).await?;
    compound.out().count(written.len).u32(written.stability as u32).u64(written.verifier);
    Ok(())
}

pub async fn commit(compound: &mut Compound<'_, '_>) -> Result<()> {
    let (offset, count) = (compound.args().u64()?, compound.args().u32()?);
    let file = compound.current.regular()?;
    offset.checked_add(count.into()).ok_or(Status::Invalid)?;
    let verifier = file.commit().await?;
    compound.out().u64(verifier);
    Ok(())
}

pub async fn seek(compound: &mut Compound<'_, '_>) -> Result<()> {
    let args = compound.args();
    let (id, offset) = (wire::stateid(args)?, args.u64()?);
    let content = [Content::Data, Content::Hole]
        .get(args.u32()? as usize)
        .ok_or(Status::UnionNotSupported)?;
    let file = compound.for_io(&compound.current, id, Share::READ)?;
    let (found, at_end) = file.seek(offset, *content).await?;
    compound.out().bool(at_end).u64(found);
    Ok(())
}

pub async fn provision(compound: &mut Compound<'_, '_>, how: Provision) -> Result<()> {
    let args = compound.args();
    let (id, offset, len) = (wire::stateid(args)?, args.u64()?, args.u64()?);
    compound.for_io(&compound.current, id, Share::WRITE)?.provision(how, offset, len).await
}

/// The current file, and what is to come into it from the saved one.
fn transfer(compound: &mut Compound) -> Result<(File, Transfer)> {
    let args = compound.args();
    let (source_id, target_id) = (wire::stateid(args)?, wire::stateid(args)?);
    let (from, to, len) = (args.u64()?, args.u64()?, args.u64()?);
    let wrong_type = |status| match status {
        Status::IsDirectory | Status::Symlink => Status::WrongType,
        other => other,
    };
    let source = compound.for_io(&compound.saved, source_id, Share::READ).map_err(wrong_type)?;
    let target = compound.for_io(&compound.current, target_id, Share::WRITE).map_err(wrong_type)?;
    Ok((target, Transfer { source, from, to, len: std::num::NonZeroU64::new(len) }))
}

/// Always finishes before it replies, and so may copy less than was asked.
pub async fn copy(compound: &mut Compound<'_, '_>) -> Result<()> {
    let (target, transfer) = transfer(compound)?;
    let args = compound.args();
    let (_consecutive, _synchronous, other_servers) = (args.bool()?, args.bool()?, args.u32()?);
    if other_servers > 0 {
        return Err(Status::NotSupported);
    }
    let len = transfer.len.map_or(MAX_COPY_LEN, |len| len.get().min(MAX_COPY_LEN));
    compound.request.take_turn(Kind::Write, len).await;
    let written = target.copy_from(transfer).await?;
    compound.request.count_moved(written.len);
    let (callbacks, consecutive, synchronous) = (0, true, true);
    let out = compound.out().count(callbacks).u64(written.len as u64).u32(written.stability as u32);
    out.u64(written.verifier).bool(consecutive).bool(synchronous);
    Ok(())
}

pub async fn clone(compound: &mut Compound<'_, '_>) -> Result<()> {
    let (target, transfer) = transfer(compound)?;
    target.share_blocks(transfer).await
}
