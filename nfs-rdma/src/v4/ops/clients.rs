//! Operations on clients and sessions.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::rpc::header::{AUTH_NONE, AUTH_SYS, auth_sys};
use crate::rpc::{MAX_CALL_LEN, Request};
use crate::status::{Result, Status};
use crate::v4::compound::{Compound, Sequenced};
use crate::v4::state::{Begun, Channel, Client, Exchange, Fingerprint, Principal, SessionTerms};
use crate::v4::wire::MAX_OWNER_LEN;
use crate::xdr::{self, Decoder, Encoder, Malformed};

/// The most that a session is granted.
const MOST: Channel = Channel {
    request_len: MAX_CALL_LEN,
    reply_len: MAX_CALL_LEN,
    cached_len: 4096,
    operations: 64,
    slots: 128,
};
/// An RPC header and a SEQUENCE.
const LEAST_REQUEST_LEN: usize = 88;
const LEAST_REPLY_LEN: usize = 80;

fn principal(request: &Request) -> Principal {
    let uid = request.identity.as_ref().map(|identity| identity.uid);
    Principal { uid, trusted_port: request.link.peer.trusted_port }
}

async fn release(compound: &Compound<'_, '_>, client: Option<Arc<Client>>) {
    if let Some(client) = client {
        let service = compound.request.link.service.clone();
        millrace_reactor::unblock(move || service.state.release(&client)).await;
    }
}

pub async fn exchange_id(compound: &mut Compound<'_, '_>) -> Result<()> {
    const FLAGS_OF_CLIENTS: u32 = 0x4007_0103;
    const UPDATE: u32 = 0x4000_0000;
    const NOT_PNFS: u32 = 0x0001_0000;
    const CONFIRMED: u32 = 0x8000_0000;
    const NO_PROTECTION: u32 = 0;
    const SECRET_STATE_VERIFIER: u32 = 2;
    let args = compound.args();
    let (verifier, owner, flags) = (args.array()?, args.opaque_up_to(MAX_OWNER_LEN)?, args.u32()?);
    match args.u32()? {
        NO_PROTECTION => {}
        SECRET_STATE_VERIFIER => return Err(Status::EncryptionNotSupported),
        // The other kinds need RPCSEC_GSS.
        _ => return Err(Status::Invalid),
    }
    for _implementation in 0..args.count(1)? {
        let (_domain, _name, _date) = (args.opaque()?, args.opaque()?, args.array::<12>()?);
    }
    if flags & !FLAGS_OF_CLIENTS != 0 {
        return Err(Status::Invalid);
    }
    let (peer, fs) = (compound.request.link.peer, compound.request.fs());
    fs.exports().require_welcome(peer)?;
    let (principal, update) = (principal(compound.request), flags & UPDATE != 0);
    let asked = Exchange { owner, verifier, principal, address: peer.address, update };
    let (client, displaced) = compound.state().exchange_id(&asked)?;
    release(compound, displaced).await;
    let (out, name) = (compound.out(), fs.server_name());
    out.u64(client.id).u32(client.next_sequence);
    out.u32(NOT_PNFS | if client.confirmed { CONFIRMED } else { 0 }).u32(NO_PROTECTION);
    // The owner's minor and major IDs and the scope, by which clients know us at any address.
    out.u64(0).opaque(name.as_bytes()).opaque(name.as_bytes());
    let implementation_ids = 0;
    out.count(implementation_ids);
    Ok(())
}

fn channel(args: &mut Decoder) -> xdr::Result<Channel> {
    let mut next = || args.count(usize::MAX);
    let (_padding, request_len, reply_len, cached_len) = (next()?, next()?, next()?, next()?);
    let (operations, slots) = (next()?, next()?);
    let _rdma_read_depth = args.optional(Decoder::u32)?;
    Ok(Channel { request_len, reply_len, cached_len, operations, slots })
}

fn put_channel(out: &mut Encoder, it: Channel) {
    out.u32(0).count(it.request_len).count(it.reply_len).count(it.cached_len);
    out.count(it.operations).count(it.slots).count(0);
}

fn grant(asked: Channel) -> Result<Channel> {
    if asked.request_len < LEAST_REQUEST_LEN || asked.reply_len < LEAST_REPLY_LEN {
        return Err(Status::TooSmall);
    }
    Ok(Channel {
        request_len: asked.request_len.min(MOST.request_len),
        reply_len: asked.reply_len.min(MOST.reply_len),
        cached_len: asked.cached_len.min(MOST.cached_len),
        operations: asked.operations.min(MOST.operations),
        slots: asked.slots.min(MOST.slots),
    })
}

/// We make no callbacks, so how they would be addressed is read and dropped.
fn skip_callback_terms(args: &mut Decoder) -> xdr::Result<()> {
    const RPCSEC_GSS: u32 = 6;
    let _program = args.u32()?;
    (0..args.u32()?).try_for_each(|_| match args.u32()? {
        AUTH_NONE => Ok(()),
        AUTH_SYS => auth_sys(args).map(drop),
        RPCSEC_GSS => args.u32().and(args.opaque()).and(args.opaque()).map(drop),
        _ => Err(Malformed),
    })
}

pub async fn create_session(compound: &mut Compound<'_, '_>) -> Result<()> {
    const KNOWN_FLAGS: u32 = 7;
    const BACK_CHANNEL: u32 = 2;
    let args = compound.args();
    let (id, sequence, flags) = (args.u64()?, args.u32()?, args.u32()?);
    let (fore, back) = (channel(args)?, channel(args)?);
    skip_callback_terms(args)?;
    let asked = (|| {
        if flags & !KNOWN_FLAGS != 0 || fore.slots == 0 {
            return Err(Status::Invalid);
        }
        let (id, flags) = (crate::store::random(), flags & BACK_CHANNEL);
        Ok(SessionTerms { id, flags, fore: grant(fore)?, back: grant(back).map(|_| back)? })
    })();
    let (terms, replaced) =
        compound.state().create_session((id, sequence), principal(compound.request), asked)?;
    release(compound, replaced).await;
    compound.request.link.bind(terms.id);
    let out = compound.out().raw(&terms.id).u32(sequence).u32(terms.flags);
    put_channel(out, terms.fore);
    put_channel(out, terms.back);
    Ok(())
}

pub fn sequence(compound: &mut Compound) -> Result<()> {
    let args = compound.args();
    let (id, sequence, slot) = (args.array()?, args.u32()?, args.u32()?);
    let (_highest_in_use, must_keep) = (args.u32()?, args.bool()?);
    let session = compound.state().session(&id)?;
    let (fore, operations) = (session.fore, compound.operations);
    const RESULT_LEN: usize = 36;
    let reply_len = compound.request.reply.len() + RESULT_LEN;
    if operations > fore.operations {
        return Err(Status::TooManyOperations);
    } else if compound.request.len() > fore.request_len {
        return Err(Status::RequestTooBig);
    } else if reply_len > fore.reply_len {
        return Err(Status::ReplyTooBig);
    } else if must_keep && reply_len > fore.cached_len {
        return Err(Status::ReplyTooBigToCache);
    }
    let fingerprint = Fingerprint { uid: principal(compound.request).uid, operations };
    match session.begin(slot as usize, sequence, fingerprint)? {
        Begun::New(turn) => compound.sequenced = Sequenced::New { turn, must_keep },
        Begun::Again(reply) => compound.earlier_reply = Some(reply),
        Begun::AgainUncached => compound.sequenced = Sequenced::AgainUncached,
    }
    compound.request.link.bind(id);
    let (highest, status_flags) = (fore.slots - 1, 0);
    compound.out().raw(&id).u32(sequence).u32(slot).count(highest).count(highest).u32(status_flags);
    Ok(())
}

pub fn bind_connection(compound: &mut Compound) -> Result<()> {
    const FORE: u32 = 1;
    const BOTH: u32 = 3;
    const BACK_OR_BOTH: u32 = 7;
    let args = compound.args();
    let (id, directions, _rdma_mode) = (args.array()?, args.u32()?, args.bool()?);
    if !matches!(directions, FORE..=BOTH | BACK_OR_BOTH) {
        return Err(Status::BadXdr);
    }
    compound.state().session(&id)?;
    compound.request.link.bind(id);
    compound.out().raw(&id).u32(directions & BOTH).bool(false);
    Ok(())
}

pub fn backchannel_ctl(compound: &mut Compound) -> Result<()> {
    Ok(skip_callback_terms(compound.args())?)
}

pub fn destroy_session(compound: &mut Compound) -> Result<()> {
    let id = compound.args().array()?;
    let session = compound.state().session(&id)?;
    let is_own = compound.turn().is_some_and(|turn| turn.session.id == id);
    if is_own && compound.done + 1 < compound.operations {
        return Err(Status::NotOnlyOperation);
    }
    if !compound.request.link.is_bound(&id) {
        return Err(Status::ConnectionNotBound);
    }
    compound.state().destroy_session(&session);
    Ok(())
}

pub async fn destroy_client(compound: &mut Compound<'_, '_>) -> Result<()> {
    let id = compound.args().u64()?;
    release(compound, compound.state().destroy_client(id)?).await;
    Ok(())
}

/// Makes sure that the client could reclaim after a crash.
pub async fn record(compound: &Compound<'_, '_>) -> Result<()> {
    let client = compound.client()?;
    if client.recorded.load(SeqCst) {
        return Ok(());
    }
    let (service, client) = (compound.request.link.service.clone(), client.clone());
    millrace_reactor::unblock(move || service.state.recovery.record(&client)).await
}

pub async fn reclaim_complete(compound: &mut Compound<'_, '_>) -> Result<()> {
    // Grace is for the whole server, so finishing with one file system changes nothing.
    let one_file_system = compound.args().bool()?;
    if one_file_system {
        return compound.place().map(drop);
    }
    compound.state().recovery.complete(compound.client()?)?;
    // If this fails, the client's first OPEN tries again, and reports it.
    record(compound).await.or(Ok(()))
}
