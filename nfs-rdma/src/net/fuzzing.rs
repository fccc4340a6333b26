//! A server on the calling poller, with a way in at each layer of parsing.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::sync::Arc;

use millrace_config::ExportConfig;
use millrace_reactor::{BufferCache, Semaphore};
use millrace_transport::Incoming;

use super::chunks::{Greeting, Header, Placement};
use crate::fs::Peer;
use crate::hosts::Seat;
use crate::link::{Fabric, Link};
use crate::rpc::{self, Call};
use crate::service::Service;
use crate::xdr::{Decoder, Encoder};

const PEER: Peer = Peer { address: std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), trusted_port: true };

pub struct Rig(Link);

impl Rig {
    pub fn new(state_folder: &Path, exports: &[ExportConfig]) -> Self {
        let service = Arc::new(Service::new(state_folder, Arc::new(())).expect("a state folder"));
        service.fs.commit(service.fs.prepare(exports).expect("sound exports"));
        let seat = service.seat(PEER.address).expect("a seat");
        let fabric = Fabric::Tcp {
            quota: Semaphore::new(8 << 20),
            buffers: BufferCache::plain().expect("a cache"),
            service: (PEER.address, 2049).into(),
        };
        Self(Link::new(service, PEER, seat, fabric))
    }

    fn seat(&self) -> Seat {
        self.0.service.seat(PEER.address).expect("a seat")
    }

    /// The reply to a whole call, if it gets one.
    pub async fn call(&self, call: Vec<u8>) -> Option<Vec<u8>> {
        let reply = rpc::serve(&self.0, Call { inline: call, payload: None }).await?;
        Some(reply.flattened().as_bytes().to_vec())
    }

    pub async fn serve_tcp(&self, socket: TcpStream) -> io::Result<()> {
        super::tcp::serve(self.0.service.clone(), socket, PEER, self.seat(), 2049).await
    }

    pub async fn serve_rdma(&self, incoming: Incoming) -> io::Result<()> {
        super::rdma::serve(self.0.service.clone(), incoming, PEER, self.seat()).await
    }
}

/// Private data, and chunk lists of any length.
pub fn rdma_header(bytes: &[u8]) {
    let greeting = Greeting::decode(bytes);
    assert_eq!(Greeting::decode(&greeting.encode()), greeting);
    let mut header = Header::default();
    let Ok(()) = header.decode(&mut Decoder::new(bytes)) else { return };
    for pair in header.reads.windows(2) {
        assert!(pair[0].position + pair[0].chunk.capacity() <= pair[1].position);
    }
    let mut reply = Encoder::default();
    header.encode_reply(&mut reply, 1, Placement::Inline);
    assert_eq!(reply.position(), header.inline_reply_len());
}
