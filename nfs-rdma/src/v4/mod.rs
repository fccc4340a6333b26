//! NFS versions 4.1 (RFC 8881) and 4.2 (RFC 7862, RFC 8276): the COMPOUND procedure.

mod attributes;
mod compound;
mod opcode;
mod ops;
mod pseudo;
mod state;
mod wire;

pub use state::{SessionId, State};

use self::compound::Compound;
use self::opcode::*;
use self::ops::{clients, data, entries, locks, navigation, object, opens, xattrs};
use crate::rpc::{Refusal, Request};
use crate::status::{self, Result, Status};
use crate::xdr::{self, Decoder, Malformed};

const COMPOUND: u32 = 1;
const MAX_TAG_LEN: usize = 256;
const SEQUENCE_ARGS_LEN: usize = 32;

/// Steps to the length word of the data, in a compound that starts SEQUENCE, PUTFH, WRITE.
pub fn skip_to_payload(procedure: u32, args: &mut Decoder) -> xdr::Result<()> {
    let expect = |found: u32, wanted| if found == wanted { Ok(()) } else { Err(Malformed) };
    expect(procedure, COMPOUND)?;
    let (_tag, _minor_version, _operations) = (args.opaque()?, args.u32()?, args.u32()?);
    expect(args.u32()?, SEQUENCE)?;
    args.bytes(SEQUENCE_ARGS_LEN)?;
    expect(args.u32()?, PUTFH)?;
    args.opaque()?;
    expect(args.u32()?, WRITE)?;
    data::WriteArgs::decode(args).map(drop)
}

pub async fn serve(request: &mut Request<'_>, procedure: u32) -> std::result::Result<(), Refusal> {
    if procedure != COMPOUND {
        return Err(Refusal::Procedure);
    }
    let args = &mut request.args;
    let (tag, minor_version, operations) =
        (args.opaque_up_to(MAX_TAG_LEN)?, args.u32()?, args.u32()?);
    let start = request.out().position();
    let count_at = request.out().u32(0).opaque(tag).position();
    request.out().u32(0);
    if !(1..=2).contains(&minor_version) {
        request.out().patch(start, Status::MinorVersion as u32);
        return Ok(());
    }
    let mut compound = Compound::new(request, minor_version, operations as usize);
    let mut outcome = Ok(());
    while outcome.is_ok() && compound.done < compound.operations {
        outcome = step(&mut compound).await;
        compound.done += 1;
        if let Some(earlier) = compound.earlier_reply.take() {
            compound.out().truncate(start);
            compound.out().raw(&earlier);
            return Ok(());
        }
    }
    let done = xdr::word(compound.done);
    compound.out().patch(start, status::code(&outcome));
    compound.out().patch(count_at, done);
    compound.request.note(&outcome);
    compound.finish(start);
    Ok(())
}

/// Executes one operation, and appends its result.
async fn step(compound: &mut Compound<'_, '_>) -> Result<()> {
    let last = if compound.minor_version == 1 { RECLAIM_COMPLETE } else { REMOVEXATTR };
    let number = compound.args().u32();
    let opcode = number.ok().filter(|it| (ACCESS..=last).contains(it)).unwrap_or(ILLEGAL);
    let body = compound.out().u32(opcode).u32(0).position();
    let outcome = async {
        number?;
        compound.require_in_place(opcode)?;
        match opcode {
            SEQUENCE => clients::sequence(compound),
            PUTFH => navigation::putfh(compound).await,
            GETFH => navigation::getfh(compound),
            LOOKUP => Box::pin(navigation::lookup(compound)).await,
            GETATTR => object::getattr(compound).await,
            READ => data::read(compound).await,
            WRITE => data::write(compound).await,
            // The rest would make every request's state as large as the largest of theirs.
            _ => Box::pin(execute_other(compound, opcode)).await,
        }?;
        compound.require_reply_fits()
    }
    .await;
    // Only a refused lock has more to say than its status, and only SETATTR always has.
    if outcome.is_err_and(|status| status != Status::Denied) {
        compound.request.reply.truncate(body);
        if opcode == SETATTR {
            wire::put_bitmap(compound.out(), 0);
        }
    }
    compound.out().patch(body - 4, status::code(&outcome));
    outcome
}

async fn execute_other(compound: &mut Compound<'_, '_>, opcode: u32) -> Result<()> {
    match opcode {
        EXCHANGE_ID => clients::exchange_id(compound).await,
        CREATE_SESSION => clients::create_session(compound).await,
        BIND_CONN_TO_SESSION => clients::bind_connection(compound),
        BACKCHANNEL_CTL => clients::backchannel_ctl(compound),
        DESTROY_SESSION => clients::destroy_session(compound),
        DESTROY_CLIENTID => clients::destroy_client(compound).await,
        RECLAIM_COMPLETE => clients::reclaim_complete(compound).await,

        PUTROOTFH | PUTPUBFH => navigation::putrootfh(compound).await,
        SAVEFH => compound.save(),
        RESTOREFH => compound.restore(),
        LOOKUPP => navigation::lookup_parent(compound).await,
        SECINFO => navigation::secinfo(compound).await,
        SECINFO_NO_NAME => navigation::secinfo_no_name(compound).await,

        ACCESS => object::access(compound).await,
        SETATTR => object::setattr(compound).await,
        VERIFY => object::compare(compound).await?.ok_or(Status::NotSame),
        NVERIFY => (!object::compare(compound).await?).ok_or(Status::Same),
        READLINK => object::readlink(compound).await,

        CREATE => entries::create(compound).await,
        REMOVE => entries::remove(compound).await,
        RENAME => entries::rename(compound).await,
        LINK => entries::link(compound).await,
        READDIR => ops::listing::readdir(compound).await,

        OPEN => opens::open(compound).await,
        OPEN_DOWNGRADE => opens::downgrade(compound),
        CLOSE => opens::close(compound),
        TEST_STATEID => opens::test_stateids(compound),
        FREE_STATEID => opens::free_stateid(compound),
        LOCK => locks::lock(compound),
        LOCKT => locks::test(compound),
        LOCKU => locks::unlock(compound),

        COMMIT => data::commit(compound).await,
        SEEK => data::seek(compound).await,
        ALLOCATE => data::provision(compound, crate::fs::Provision::Allocate).await,
        DEALLOCATE => data::provision(compound, crate::fs::Provision::Deallocate).await,
        COPY => data::copy(compound).await,
        CLONE => data::clone(compound).await,

        GETXATTR => xattrs::get(compound).await,
        SETXATTR => xattrs::set(compound).await,
        LISTXATTRS => xattrs::list(compound).await,
        REMOVEXATTR => xattrs::remove(compound).await,

        // No delegation is ever granted, and no client has the secret state verifier.
        DELEGRETURN => compound.place().and(Err(Status::BadStateId)),
        SET_SSV => Err(Status::Invalid),
        _ => Err(Status::NotSupported),
    }
}
