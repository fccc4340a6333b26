//! XDR, record marking and chunk lists, through a real server.
//!
//! Handles are signed and IDs are random, so no mutation finds one. A word `@@@x` stands for one.

mod client;
mod seeds;

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use millrace_nfs_rdma::fuzzing;
pub use seeds::seeds;

use self::client::Client;
use crate::{block_on, messages};

/// What a message's first byte says that the rest is.
mod kind {
    /// A procedure's number and its arguments.
    pub const V3: u8 = 0;
    /// Operations, which follow SEQUENCE and PUTFH.
    pub const V4: u8 = 1;
    /// A program, version and procedure, and the arguments.
    pub const CALL: u8 = 2;
    /// All that is sent on a TCP connection.
    pub const STREAM: u8 = 3;
    /// An RDMA message.
    pub const MESSAGE: u8 = 4;
}

/// A server is kept for this many inputs, because making one takes longer than running one.
const INPUTS_PER_SERVER: usize = 200;

pub fn run(input: &[u8]) {
    thread_local! {
        static KEPT: RefCell<ManuallyDrop<Option<Client>>> = RefCell::default();
    }
    let kept = KEPT.with_borrow_mut(|kept| kept.take());
    let client = block_on(async {
        let mut client = match kept.filter(|client| client.inputs < INPUTS_PER_SERVER) {
            Some(client) => client,
            None => Client::new().await,
        };
        client.inputs += 1;
        for (kind, body) in messages(input).filter_map(<[u8]>::split_first) {
            let body = client.fill_in(body);
            match *kind {
                kind::V3 => drop(client.call(&[100_003, 3], &body).await),
                kind::V4 => drop(client.compound(&body).await),
                kind::CALL => drop(client.call(&[], &body).await),
                kind::STREAM => client.stream(&body).await,
                kind::MESSAGE => {
                    fuzzing::rdma_header(&body);
                    client.message(&body).await;
                }
                _ => {}
            }
        }
        client.assert_confined();
        client
    });
    KEPT.with_borrow_mut(|kept| **kept = Some(client));
}
