//! The MOUNT protocol, version 3 (RFC 1813, appendix I).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use millrace_config::Network;
use millrace_reactor::warn_limited;

use crate::fs::{File, Name};
use crate::rpc::header::AUTH_SYS;
use crate::rpc::{Refusal, Request};
use crate::status::{Result, Status};

const MNT: u32 = 1;
const DUMP: u32 = 2;
const UMNT: u32 = 3;
const UMNTALL: u32 = 4;
const EXPORT: u32 = 5;
const MAX_PATH_LEN: usize = 1024;

pub async fn serve(request: &mut Request<'_>, procedure: u32) -> std::result::Result<(), Refusal> {
    match procedure {
        MNT => {
            let path = Path::new(OsStr::from_bytes(request.args.opaque_up_to(MAX_PATH_LEN)?));
            let result = resolve(request, path).await.map_err(in_mount_terms);
            let out = request.status(&result);
            if let Ok(directory) = result {
                out.opaque(directory.handle().as_bytes()).count(1).u32(AUTH_SYS);
            }
        }
        // No list of mounts is kept: clients that crash would leave it wrong for ever.
        DUMP => drop(request.out().bool(false)),
        UMNT => drop(request.args.opaque_up_to(MAX_PATH_LEN)?),
        UMNTALL => {}
        EXPORT => list_exports(request),
        _ => return Err(Refusal::Procedure),
    }
    Ok(())
}

/// An export or a directory inside one, reached as the caller and through no symlink.
async fn resolve(request: &mut Request<'_>, path: &Path) -> Result<File> {
    let (exports, address) = (request.fs().exports(), request.link.peer.address);
    let holding = exports
        .open_to(address)
        .filter_map(|export| path.strip_prefix(export.path()).ok().map(|inside| (export, inside)));
    let Some((export, inside)) = holding.min_by_key(|(_, inside)| inside.iter().count()) else {
        warn_limited!("NFS: refused {address} a mount of {path:?}: no export allows it that path");
        return Err(Status::Access);
    };
    let mut directory = request.open_root(export).await?;
    for name in inside {
        directory = directory.lookup(Name::new(name.as_bytes())?).await?.file;
    }
    directory.require_directory().map(|()| directory)
}

fn in_mount_terms(status: Status) -> Status {
    use Status::{Access, Invalid, NameTooLong, NoEntry, NotDirectory, NotOwner};
    match status {
        NotOwner | NoEntry | Access | NotDirectory | Invalid | NameTooLong => status,
        Status::Stale => NoEntry,
        _ => Status::Io,
    }
}

/// Shows a host only what it may mount.
fn list_exports(request: &mut Request) {
    let (exports, address) = (request.fs().exports(), request.link.peer.address);
    let out = request.out();
    for export in exports.open_to(address).filter(|export| export.is_available()) {
        out.bool(true).opaque(export.path().as_os_str().as_bytes());
        for (hosts, _) in &export.rules {
            let name = if *hosts == Network::Any { "*".into() } else { hosts.to_string() };
            out.bool(true).opaque(name.as_bytes());
        }
        out.bool(false);
    }
    out.bool(false);
}
