//! ONC RPC, whatever the framing: from a call's bytes to its reply's.

pub mod header;
mod message;
mod replay;
mod request;

pub use header::Refusal;
pub use message::{Call, Data, HEAD_LEN, MAX_CALL_LEN, Payload, Reply, locate_payload};
pub use replay::Replays;
pub use request::Request;

use self::header::CallHeader;
use crate::link::Link;
use crate::xdr::Decoder;
use crate::{mount, nlm, portmap, spare, v3, v4};

pub const PORTMAP: u32 = 100_000;
pub const NFS: u32 = 100_003;
pub const MOUNT: u32 = 100_005;
pub const NLM: u32 = 100_021;

/// Executes a call. A message that is no call gets no reply.
pub async fn serve(link: &Link, call: Call) -> Option<Reply> {
    let Call { inline, payload } = call;
    let mut args = Decoder::new(&inline);
    let xid = header::call_xid(&mut args)?;
    let refusal = match CallHeader::decode(&mut args) {
        Ok(header) => {
            let mut request = Request::new(link, xid, &inline, header.identity, args, payload);
            match route(&mut request, header.program, header.version, header.procedure).await {
                Ok(()) => {
                    let reply = request.finish();
                    drop(request);
                    spare::give_back(inline);
                    return Some(reply);
                }
                Err(refusal) => refusal,
            }
        }
        Err(refusal) => refusal,
    };
    // Clients probe for optional programs and versions as a matter of course.
    if !matches!(refusal, Refusal::Program | Refusal::Version { .. }) {
        millrace_reactor::warn_limited!(
            "NFS: refused a call from {}: {refusal}",
            link.peer.address
        );
    }
    let mut reply = Reply::default();
    refusal.encode(&mut reply.out, xid);
    Some(reply)
}

#[inline]
async fn route(
    request: &mut Request<'_>,
    program: u32,
    version: u32,
    procedure: u32,
) -> Result<(), Refusal> {
    let (low, high) = match program {
        NFS => (3, 4),
        MOUNT => (3, 3),
        NLM => (4, 4),
        PORTMAP => (2, 4),
        _ => return Err(Refusal::Program),
    };
    match program {
        _ if !(low..=high).contains(&version) => Err(Refusal::Version { low, high }),
        _ if procedure == 0 => Ok(()),
        NFS if version == 3 => v3::serve(request, procedure).await,
        NFS => v4::serve(request, procedure).await,
        MOUNT => Box::pin(mount::serve(request, procedure)).await,
        NLM => nlm::serve(request, procedure),
        _ => portmap::serve(request, version, procedure),
    }
}
