//! Procedures on the entries of a directory.

use super::wire::{self, Creation, look, on, put_change, put_seen};
use crate::fs::{Detail, Entry, ExportId, Found, Kind, MAX_LISTING_LEN};
use crate::rpc::Request;
use crate::status::Status;
use crate::xdr::{self, Decoder, Encoder};

fn put_found(out: &mut Encoder, Found { file, attributes }: Found) {
    put_seen(out.opaque(file.handle().as_bytes()), Some((file.export(), attributes)));
}

pub async fn lookup(request: &mut Request<'_>) -> xdr::Result<()> {
    let (handle, name) = wire::place(&mut request.args)?;
    let directory = request.open(handle).await;
    let result = on(&directory, async |directory| directory.lookup(name?).await).await;
    let out = request.status(&result);
    if let Ok(found) = result {
        put_found(out, found);
    }
    put_seen(out, look(&directory).await);
    Ok(())
}

pub async fn create(
    request: &mut Request<'_>,
    what: fn(&mut Decoder) -> Creation,
) -> xdr::Result<()> {
    let ((handle, name), (new, changes)) =
        (wire::place(&mut request.args)?, what(&mut request.args)?);
    let directory = request.open(handle).await;
    let result = on(&directory, async |directory| {
        let mut created = directory.create(name?, new?, changes).await?;
        match (created.found.file.kind(), changes.size) {
            _ if created.is_new => {}
            (Kind::File, Some(size)) => {
                created.found.attributes = created.found.file.set_size(size).await?
            }
            (Kind::File, None) => {}
            _ => return Err(Status::Exists),
        }
        Ok(created)
    })
    .await;
    let out = request.status(&result);
    let change = result.ok().map(|created| {
        put_found(out.bool(true), created.found);
        created.directory
    });
    put_change(out, &directory, change).await;
    Ok(())
}

pub async fn remove(request: &mut Request<'_>, kind: Kind) -> xdr::Result<()> {
    let (handle, name) = wire::place(&mut request.args)?;
    let directory = request.open(handle).await;
    let result = on(&directory, async |directory| directory.remove(name?, Some(kind)).await).await;
    put_change(request.status(&result), &directory, result.ok()).await;
    Ok(())
}

pub async fn rename(request: &mut Request<'_>) -> xdr::Result<()> {
    let ((source, from), (target, to)) =
        (wire::place(&mut request.args)?, wire::place(&mut request.args)?);
    let (source, target) = (request.open(source).await, request.open(target).await);
    let result = on(&source, async |source| {
        on(&target, async |target| source.rename(from?, target, to?).await).await
    })
    .await;
    let out = request.status(&result);
    put_change(out, &source, result.ok().map(|[source, _]| source)).await;
    put_change(out, &target, result.ok().map(|[_, target]| target)).await;
    Ok(())
}

pub async fn link(request: &mut Request<'_>) -> xdr::Result<()> {
    let (file, (directory, name)) =
        (wire::handle(&mut request.args)?, wire::place(&mut request.args)?);
    let (file, directory) = (request.open(file).await, request.open(directory).await);
    let result = on(&file, async |file| {
        on(&directory, async |directory| directory.link(name?, file).await).await
    })
    .await;
    let out = request.status(&result);
    put_seen(out, look(&file).await);
    put_change(out, &directory, result.ok()).await;
    Ok(())
}

/// The entries of one reply.
struct Page {
    out: Encoder,
    room: usize,
    export: ExportId,
    detail: Detail,
}

impl Page {
    /// A status, the directory's attributes, a cookie verifier, and the two words after the entries.
    const OVERHEAD: usize = 4 + 88 + 8 + 8;

    fn add(&mut self, entry: Entry) -> bool {
        self.out.within(self.room, |out| {
            out.bool(true).u64(entry.inode).opaque(entry.name.to_bytes()).u64(entry.cookie);
            if self.detail == Detail::Handles {
                let details = entry.details.and_then(Result::ok);
                put_seen(out, details.map(|(attributes, _)| (self.export, attributes)));
                out.bool(details.is_some());
                if let Some((_, handle)) = details {
                    out.opaque(handle.as_bytes());
                }
            }
        })
    }
}

pub async fn list(request: &mut Request<'_>, detail: Detail) -> xdr::Result<()> {
    let args = &mut request.args;
    let (handle, cookie, _cookie_verifier) = (wire::handle(args)?, args.u64()?, args.u64()?);
    if detail == Detail::Handles {
        let _hint_for_names_alone = args.u32()?;
    }
    let room = (args.u32()? as usize).min(MAX_LISTING_LEN).saturating_sub(Page::OVERHEAD);
    let directory = request.open(handle).await;
    let result = on(&directory, async |directory| {
        let page = Page { out: Encoder::default(), room, export: directory.export(), detail };
        let listed = directory.list(cookie, detail, page, Page::add).await?;
        let progress = listed.at_end || listed.page.out.position() > 0;
        if progress { Ok(listed) } else { Err(Status::TooSmall) }
    })
    .await;
    let out = request.status(&result);
    put_seen(out, look(&directory).await);
    if let Ok(listed) = result {
        // Cookies never expire, so their verifier never changes.
        out.u64(0).raw(listed.page.out.as_bytes()).bool(false).bool(listed.at_end);
    }
    Ok(())
}
