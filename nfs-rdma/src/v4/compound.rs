//! What one operation of a compound leaves for the next.

use std::sync::Arc;

use super::opcode::*;
use super::pseudo::Place;
use super::state::{Client, State, StateId, Turn};
use crate::fs::{File, FileKey, Kind};
use crate::rpc::Request;
use crate::status::{Result, Status};
use crate::xdr::{Decoder, Encoder};

/// A file handle, with the stateid that the last operation on it produced.
#[derive(Clone, Default)]
pub struct Cursor {
    pub place: Option<Place>,
    pub stateid: Option<StateId>,
}

/// What SEQUENCE found.
#[derive(Default)]
pub enum Sequenced {
    #[default]
    No,
    /// `must_keep` says that the client wants the reply cached.
    New {
        turn: Turn,
        must_keep: bool,
    },
    AgainUncached,
}

pub struct Compound<'r, 'a> {
    pub request: &'r mut Request<'a>,
    pub minor_version: u32,
    pub operations: usize,
    pub done: usize,
    pub sequenced: Sequenced,
    /// Set by a SEQUENCE that has been seen before.
    pub earlier_reply: Option<Vec<u8>>,
    pub current: Cursor,
    pub saved: Cursor,
}

impl Cursor {
    pub fn place(&self) -> Result<&Place> {
        self.place.as_ref().ok_or(Status::NoHandle)
    }

    /// For an operation that changes it, which nothing above the exports allows.
    pub fn changeable(&self) -> Result<File> {
        self.place()?.file().cloned().ok_or(Status::ReadOnly)
    }

    pub fn changeable_directory(&self) -> Result<File> {
        self.place()?.require_directory().and_then(|()| self.changeable())
    }

    pub fn regular(&self) -> Result<&File> {
        let file = self.place()?.file().ok_or(Status::IsDirectory)?;
        match file.kind() {
            Kind::File => Ok(file),
            Kind::Directory => Err(Status::IsDirectory),
            Kind::Symlink => Err(Status::Symlink),
            _ => Err(Status::WrongType),
        }
    }

    /// For an operation that is given a stateid, which only a file can have.
    pub fn key(&self) -> Result<FileKey> {
        self.place()?.file().map(File::key).ok_or(Status::BadStateId)
    }

    /// Replaces the stateid that stands for the current one.
    pub fn resolve(&self, id: StateId) -> Result<StateId> {
        if id == StateId::CURRENT { self.stateid.ok_or(Status::BadStateId) } else { Ok(id) }
    }
}

impl<'r, 'a> Compound<'r, 'a> {
    pub fn new(request: &'r mut Request<'a>, minor_version: u32, operations: usize) -> Self {
        let (sequenced, current, saved) = Default::default();
        Self {
            request,
            minor_version,
            operations,
            done: 0,
            sequenced,
            earlier_reply: None,
            current,
            saved,
        }
    }

    pub fn args(&mut self) -> &mut Decoder<'a> {
        &mut self.request.args
    }

    pub fn out(&mut self) -> &mut Encoder {
        self.request.out()
    }

    pub fn state(&self) -> &'a State {
        &self.request.link.service.state
    }

    pub fn turn(&self) -> Option<&Turn> {
        if let Sequenced::New { turn, .. } = &self.sequenced { Some(turn) } else { None }
    }

    pub fn client(&self) -> Result<&Arc<Client>> {
        self.turn().map(|turn| &turn.session.client).ok_or(Status::NotInSession)
    }

    pub fn place(&self) -> Result<&Place> {
        self.current.place()
    }

    pub fn go_to(&mut self, place: Place) {
        self.current = Cursor { place: Some(place), stateid: None };
    }

    pub fn save(&mut self) -> Result<()> {
        self.current.place()?;
        self.saved = self.current.clone();
        Ok(())
    }

    pub fn restore(&mut self) -> Result<()> {
        self.saved.place()?;
        self.current = self.saved.clone();
        Ok(())
    }

    /// Appends a stateid, which becomes the current one.
    pub fn produce(&mut self, id: StateId) {
        self.current.stateid = Some(id);
        super::wire::put_stateid(self.out(), id);
    }

    /// The regular file at `cursor`, if `id` allows `access` to it.
    pub fn for_io(&self, cursor: &Cursor, id: StateId, access: u32) -> Result<File> {
        let file = cursor.regular()?;
        self.state().check_io(self.client()?, cursor.resolve(id)?, file.key(), access)?;
        Ok(file.clone())
    }

    /// A compound starts with SEQUENCE, or is one of a few operations alone.
    pub fn require_in_place(&self, opcode: u32) -> Result<()> {
        let needs_no_session = matches!(
            opcode,
            EXCHANGE_ID
                | CREATE_SESSION
                | DESTROY_SESSION
                | DESTROY_CLIENTID
                | BIND_CONN_TO_SESSION
        );
        match (opcode, self.done) {
            _ if matches!(self.sequenced, Sequenced::AgainUncached) => Err(Status::RetryUncached),
            (ILLEGAL, _) => Err(Status::Illegal),
            (SEQUENCE, 0) => Ok(()),
            (SEQUENCE, _) => Err(Status::SequencePosition),
            (_, 0) if !needs_no_session => Err(Status::NotInSession),
            (_, 0) | (BIND_CONN_TO_SESSION, _) if self.operations > 1 => {
                Err(Status::NotOnlyOperation)
            }
            _ => Ok(()),
        }
    }

    pub fn require_reply_fits(&self) -> Result<()> {
        /// The next operation's number, its status, and SETATTR's bitmap.
        const ROOM_TO_FAIL: usize = 12;
        let Sequenced::New { turn, must_keep } = &self.sequenced else { return Ok(()) };
        let is_last = self.done + 1 == self.operations;
        let len = self.request.reply.len() + if is_last { 0 } else { ROOM_TO_FAIL };
        if len > turn.session.fore.reply_len {
            Err(Status::ReplyTooBig)
        } else if *must_keep && len > turn.session.fore.cached_len {
            Err(Status::ReplyTooBigToCache)
        } else {
            Ok(())
        }
    }

    /// Frees the slot, and keeps in it the result, which begins at `start`, if that is small.
    pub fn finish(self, start: usize) {
        let Sequenced::New { turn, must_keep } = self.sequenced else { return };
        let reply = &self.request.reply;
        if reply.items.is_empty() && (must_keep || reply.len() <= turn.session.fore.cached_len) {
            turn.keep(&reply.out.as_bytes()[start..]);
        } else if must_keep {
            turn.keep(&reply.flattened().as_bytes()[start..]);
        }
    }
}
