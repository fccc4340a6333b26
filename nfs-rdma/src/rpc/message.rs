//! Calls and replies, with their bulk data kept apart so that it need not be copied.
//!
//! A request holds at most one pooled buffer at a time, and waits for one only while it holds
//! none, so requests cannot deadlock over memory.

use millrace_reactor::Buf;
use smallvec::SmallVec;

use super::header;
use crate::fs::MAX_TRANSFER;
use crate::xdr::{Decoder, Encoder, padded};
use crate::{spare, v3, v4};

/// The longest call: a full WRITE, and room for all that surrounds it.
pub const MAX_CALL_LEN: usize = MAX_TRANSFER + (8 << 10);
/// Enough of the start of a call for [`locate_payload`].
pub const HEAD_LEN: usize = 768;

/// A WRITE's data, which belongs at `position` in the call, after its length word.
pub struct Payload {
    pub position: usize,
    pub data: Buf,
}

pub struct Call {
    /// The call without the payload and its padding.
    pub inline: Vec<u8>,
    pub payload: Option<Payload>,
}

/// The position and length of the data, if `head` is the start of a WRITE that has some.
pub fn locate_payload(head: &[u8]) -> Option<(usize, usize)> {
    let mut input = Decoder::new(head);
    header::call_xid(&mut input)?;
    let [program, version, procedure] = header::callee(&mut input).ok()?;
    let _credential = header::authenticator(&mut input).ok()?;
    let _verifier = header::authenticator(&mut input).ok()?;
    match (program, version) {
        (super::NFS, 3) => v3::skip_to_payload(procedure, &mut input).ok()?,
        (super::NFS, 4) => v4::skip_to_payload(procedure, &mut input).ok()?,
        _ => return None,
    }
    let len = input.count(MAX_TRANSFER).ok().filter(|&len| len > 0)?;
    Some((input.position(), len))
}

impl Call {
    /// A whole call. Its payload, if it has one, stays where it is.
    pub fn from_buf(whole: &Buf) -> Self {
        let mut inline = spare::take();
        whole.append_to(&mut inline, 0..whole.len().min(HEAD_LEN));
        let located = locate_payload(&inline).filter(|(at, len)| at + padded(*len) <= whole.len());
        let (payload, rest) = match located {
            Some((position, len)) => {
                inline.truncate(position);
                let data = whole.slice(position..position + len);
                (Some(Payload { position, data }), position + padded(len))
            }
            None => (None, inline.len()),
        };
        if rest < whole.len() {
            whole.append_to(&mut inline, rest..whole.len());
        }
        Self { inline, payload }
    }
}

/// A result that RDMA may place directly in the client's memory.
pub enum Data {
    Pooled(Buf),
    Heap(Vec<u8>),
}

impl Data {
    pub fn len(&self) -> usize {
        match self {
            Self::Pooled(buf) => buf.len(),
            Self::Heap(bytes) => bytes.len(),
        }
    }

    fn insert_into(&self, out: &mut Encoder, position: usize) {
        match self {
            Self::Pooled(buf) => out.insert(position, &buf.to_vec()),
            Self::Heap(bytes) => out.insert(position, bytes),
        }
    }
}

#[derive(Default)]
pub struct Reply {
    /// The reply without its items and their padding.
    pub out: Encoder,
    /// Each belongs at its position in `out`, after its length word.
    pub items: SmallVec<(usize, Data), 1>,
}

impl Reply {
    /// Appends a variable-length opaque that may be placed directly.
    pub fn item(&mut self, data: Data) {
        self.out.count(data.len());
        self.items.push((self.out.position(), data));
    }

    /// The length with every item in place.
    pub fn len(&self) -> usize {
        self.out.position() + self.items.iter().map(|(_, data)| padded(data.len())).sum::<usize>()
    }

    /// Gives back its pooled buffer, so that another can be waited for.
    pub fn unpool(&mut self) {
        for (_, data) in &mut self.items {
            if let Data::Pooled(buf) = data {
                *data = Data::Heap(buf.to_vec());
            }
        }
    }

    /// Moves the items from index `first` on into `out`.
    pub fn inline_from(&mut self, first: usize) {
        let first = first.min(self.items.len());
        for (position, data) in self.items.drain(first..).rev() {
            data.insert_into(&mut self.out, position);
        }
    }

    /// A copy with every item in place.
    pub fn flattened(&self) -> Encoder {
        let mut out = self.out.clone();
        self.items.iter().rev().for_each(|(position, data)| data.insert_into(&mut out, *position));
        out
    }

    /// Takes back all that follows `position` in `out`.
    pub fn truncate(&mut self, position: usize) {
        self.out.truncate(position);
        self.items.retain(|(at, _)| *at <= position);
    }
}
