//! Version 3's lock protocol (NLM), served only to say no: a client that finds no lock manager
//! waits for one for ever, while this makes its lock call fail with ENOLCK.

use crate::rpc::{Refusal, Request};

const TEST: u32 = 1;
const LOCK: u32 = 2;
const CANCEL: u32 = 3;
const UNLOCK: u32 = 4;
const GRANTED: u32 = 0;
const DENIED_NO_LOCKS: u32 = 2;
const MAX_COOKIE_LEN: usize = 1024;

pub fn serve(request: &mut Request, procedure: u32) -> Result<(), Refusal> {
    let status = match procedure {
        TEST | LOCK => {
            let host = request.link.peer.address;
            millrace_reactor::warn_limited!("NFS: refused {host} a lock: version 3 has none here");
            DENIED_NO_LOCKS
        }
        CANCEL | UNLOCK => GRANTED,
        _ => return Err(Refusal::Procedure),
    };
    let cookie = request.args.opaque_up_to(MAX_COOKIE_LEN)?;
    request.out().opaque(cookie).u32(status);
    Ok(())
}
