//! NFS version 3 (RFC 1813): each procedure decodes, calls the file-system layer, and encodes.

mod data;
mod directory;
mod object;
mod wire;

use crate::rpc::{Refusal, Request};
use crate::xdr::{self, Decoder, Encoder, Malformed};

const GETATTR: u32 = 1;
const SETATTR: u32 = 2;
const LOOKUP: u32 = 3;
const ACCESS: u32 = 4;
const READLINK: u32 = 5;
const READ: u32 = 6;
const WRITE: u32 = 7;
const CREATE: u32 = 8;
const MKDIR: u32 = 9;
const SYMLINK: u32 = 10;
const MKNOD: u32 = 11;
const REMOVE: u32 = 12;
const RMDIR: u32 = 13;
const RENAME: u32 = 14;
const LINK: u32 = 15;
const READDIR: u32 = 16;
const READDIRPLUS: u32 = 17;
const FSSTAT: u32 = 18;
const FSINFO: u32 = 19;
const PATHCONF: u32 = 20;
const COMMIT: u32 = 21;

/// Steps to the length word of a WRITE's data.
pub fn skip_to_payload(procedure: u32, args: &mut Decoder) -> xdr::Result<()> {
    if procedure == WRITE { data::WriteArgs::decode(args).map(drop) } else { Err(Malformed) }
}

pub async fn serve(request: &mut Request<'_>, procedure: u32) -> Result<(), Refusal> {
    let link = request.link;
    let mut claim = None;
    if let (SETATTR | WRITE..=LINK, Some(host)) = (procedure, link.host()) {
        match host.replays.claim(request.digest(), link.service.hosts.replays_each()).await {
            Ok(first) => claim = Some(first),
            Err(earlier) => {
                *request.out() = Encoder::default();
                request.out().raw(&earlier);
                return Ok(());
            }
        }
    }
    match procedure {
        GETATTR => object::getattr(request).await?,
        READ => data::read(request).await?,
        WRITE => data::write(request).await?,
        // The rest would make every request's state as large as the largest of theirs.
        _ => Box::pin(serve_other(request, procedure)).await?,
    }
    if let Some(claim) = claim {
        claim.answer(request.out().as_bytes());
    }
    Ok(())
}

async fn serve_other(request: &mut Request<'_>, procedure: u32) -> Result<(), Refusal> {
    use crate::fs::{Detail, Kind};
    Ok(match procedure {
        SETATTR => object::setattr(request).await,
        LOOKUP => directory::lookup(request).await,
        ACCESS => object::access(request).await,
        READLINK => object::readlink(request).await,
        CREATE => directory::create(request, wire::new_regular).await,
        MKDIR => directory::create(request, wire::new_directory).await,
        SYMLINK => directory::create(request, wire::new_symlink).await,
        MKNOD => directory::create(request, wire::new_special).await,
        REMOVE => directory::remove(request, Kind::File).await,
        RMDIR => directory::remove(request, Kind::Directory).await,
        RENAME => directory::rename(request).await,
        LINK => directory::link(request).await,
        READDIR => directory::list(request, Detail::Names).await,
        READDIRPLUS => directory::list(request, Detail::Handles).await,
        FSSTAT => object::fsstat(request).await,
        FSINFO => object::fsinfo(request).await,
        PATHCONF => object::pathconf(request).await,
        COMMIT => data::commit(request).await,
        _ => return Err(Refusal::Procedure),
    }?)
}
