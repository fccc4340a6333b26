//! READ, WRITE and COMMIT.

use super::wire::{self, look, on, put_change, put_seen};
use crate::fs::Stability;
use crate::rpc::Request;
use crate::xdr::{self, Decoder, Malformed};

pub async fn read(request: &mut Request<'_>) -> xdr::Result<()> {
    let args = &mut request.args;
    let (handle, offset, count) = (wire::handle(args)?, args.u64()?, args.u32()? as usize);
    let file = request.open(handle).await;
    let result = match &file {
        Ok(file) => request.read(file, offset, count).await,
        Err(status) => Err(*status),
    };
    let out = request.status(&result);
    match (&file, result) {
        (Ok(file), Ok((data, at_end, attributes))) => {
            put_seen(out, Some((file.export(), attributes)));
            out.count(data.len()).bool(at_end);
            request.reply.item(data);
        }
        _ => put_seen(out, look(&file).await),
    }
    Ok(())
}

/// What comes before a WRITE's data.
pub struct WriteArgs<'a> {
    handle: &'a [u8],
    offset: u64,
    count: usize,
    stability: Stability,
}

impl<'a> WriteArgs<'a> {
    pub fn decode(args: &mut Decoder<'a>) -> xdr::Result<Self> {
        let (handle, offset, count) = (wire::handle(args)?, args.u64()?, args.u32()? as usize);
        let stability = Stability::from_wire(args.u32()?).ok_or(Malformed)?;
        Ok(Self { handle, offset, count, stability })
    }
}

pub async fn write(request: &mut Request<'_>) -> xdr::Result<()> {
    let WriteArgs { handle, offset, count, stability } = WriteArgs::decode(&mut request.args)?;
    let data = Some(request.write_data()?).filter(|data| data.len() == count).ok_or(Malformed)?;
    let file = request.open(handle).await;
    let result = match &file {
        Ok(file) => request.write(file, offset, data, stability).await,
        Err(status) => Err(*status),
    };
    let out = request.status(&result);
    // Writes run side by side, so no attributes are known to be from just before this one.
    put_change(out, &file, None).await;
    if let Ok(written) = result {
        out.count(written.len).u32(written.stability as u32).u64(written.verifier);
    }
    Ok(())
}

pub async fn commit(request: &mut Request<'_>) -> xdr::Result<()> {
    let args = &mut request.args;
    let (handle, _offset, _count) = (wire::handle(args)?, args.u64()?, args.u32()?);
    let file = request.open(handle).await;
    let result = on(&file, async |file| file.commit().await).await;
    let out = request.status(&result);
    put_change(out, &file, None).await;
    if let Ok(verifier) = result {
        out.u64(verifier);
    }
    Ok(())
}
