//! The attributes that a poller last fetched, which serve for the rest of its turn.
//!
//! Every request that runs in a turn arrived before it, and so did the end of every write. What is
//! fetched during the turn is therefore fresh for them all, until one of them changes something
//! by other means, and calls [`forget`].

use std::cell::RefCell;

use millrace_reactor::turn;

use super::Attributes;
use super::node::Node;
use crate::status::Result;

struct Glimpse {
    turn: (u32, u64),
    /// The signature of the file's handle.
    file: u64,
    attributes: Attributes,
}

thread_local! {
    static LAST: RefCell<Option<Glimpse>> = const { RefCell::new(None) };
}

/// For a poller, and a file whose attributes are always at hand.
#[inline]
pub fn attributes(node: &Node) -> Result<Attributes> {
    let (turn, file) = (turn(), node.handle.signature());
    LAST.with_borrow_mut(|last| match last {
        Some(seen) if (seen.turn, seen.file) == (turn, file) => Ok(seen.attributes.recounted()),
        _ => Ok(last.insert(Glimpse { turn, file, attributes: node.attributes()? }).attributes),
    })
}

pub fn forget() {
    LAST.set(None);
}
