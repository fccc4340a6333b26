//! Procedures on a file's attributes, and on its file system's.

use super::wire::{self, look, on, put_change, put_seen};
use crate::fs::{MAX_FILE_SIZE, MAX_LISTING_LEN, MAX_NAME_LEN, MAX_TRANSFER, access};
use crate::rpc::{Data, Request};
use crate::xdr::{self, Encoder};

pub async fn getattr(request: &mut Request<'_>) -> xdr::Result<()> {
    let handle = wire::handle(&mut request.args)?;
    let file = request.open(handle).await;
    let result = on(&file, async |file| Ok((file.export(), file.attributes().await?))).await;
    let out = request.status(&result);
    if let Ok((export, attributes)) = result {
        wire::put_attributes(out, export, &attributes);
    }
    Ok(())
}

pub async fn setattr(request: &mut Request<'_>) -> xdr::Result<()> {
    let args = &mut request.args;
    let (handle, changes) = (wire::handle(args)?, wire::changes(args)?);
    let guard = args.optional(wire::time)?;
    let file = request.open(handle).await;
    let result = on(&file, async |file| file.set_attributes(changes, guard).await).await;
    put_change(request.status(&result), &file, result.ok()).await;
    Ok(())
}

pub async fn access(request: &mut Request<'_>) -> xdr::Result<()> {
    let (handle, wanted) = (wire::handle(&mut request.args)?, request.args.u32()?);
    let (file, mut seen) = (request.open(handle).await, None);
    let result = on(&file, async |file| {
        let (_, attributes) = seen.insert((file.export(), file.attributes().await?));
        file.access(wanted & access::meaningful(attributes.kind), attributes).await
    })
    .await;
    let out = request.status(&result);
    put_seen(out, seen);
    if let Ok(granted) = result {
        out.u32(granted);
    }
    Ok(())
}

pub async fn readlink(request: &mut Request<'_>) -> xdr::Result<()> {
    let handle = wire::handle(&mut request.args)?;
    let file = request.open(handle).await;
    let result = on(&file, async |file| file.read_link().await).await;
    put_seen(request.status(&result), look(&file).await);
    if let Ok(target) = result {
        request.reply.item(Data::Heap(target));
    }
    Ok(())
}

pub async fn fsstat(request: &mut Request<'_>) -> xdr::Result<()> {
    let handle = wire::handle(&mut request.args)?;
    let file = request.open(handle).await;
    let result = on(&file, async |file| file.space().await).await;
    let out = request.status(&result);
    put_seen(out, look(&file).await);
    if let Ok(space) = result {
        for figure in space.bytes.into_iter().chain(space.files) {
            out.u64(figure);
        }
        let unchanging_seconds = 0;
        out.u32(unchanging_seconds);
    }
    Ok(())
}

/// For the procedures whose answer is the same for every file.
async fn constant(request: &mut Request<'_>, put: fn(&mut Encoder)) -> xdr::Result<()> {
    let handle = wire::handle(&mut request.args)?;
    let file = request.open(handle).await;
    let out = request.status(&file);
    put_seen(out, look(&file).await);
    if file.is_ok() {
        put(out);
    }
    Ok(())
}

pub async fn fsinfo(request: &mut Request<'_>) -> xdr::Result<()> {
    const HARD_LINKS_SYMLINKS_UNIFORM_SETTABLE_TIMES: u32 = 0x1b;
    constant(request, |out| {
        for _reads_then_writes in 0..2 {
            out.count(MAX_TRANSFER).count(MAX_TRANSFER).count(millrace_reactor::PAGE_LEN);
        }
        let (seconds, nanoseconds) = (0, 1);
        out.count(MAX_LISTING_LEN).u64(MAX_FILE_SIZE).u32(seconds).u32(nanoseconds);
        out.u32(HARD_LINKS_SYMLINKS_UNIFORM_SETTABLE_TIMES);
    })
    .await
}

pub async fn pathconf(request: &mut Request<'_>) -> xdr::Result<()> {
    constant(request, |out| {
        let (refuses_long_names, chown_restricted) = (true, true);
        let (ignores_case, preserves_case) = (false, true);
        out.u32(crate::fs::MAX_LINKS).count(MAX_NAME_LEN);
        out.bool(refuses_long_names).bool(chown_restricted).bool(ignores_case).bool(preserves_case);
    })
    .await
}
