//! The framings that Linux's client never sends, from a hand-built client on the shared-memory
//! fabric.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, iter};

use millrace_config::ExportConfig;
use millrace_reactor::{Buf, block_on, spawn};
use millrace_transport::{Access, Connection, Destination, Endpoint, Listener, QueueShape, Route};
use tempfile::TempDir;

use crate::fs::{Name, Peer};
use crate::rpc::header::encode_call;
use crate::service::Service;
use crate::xdr::{Decoder, Encoder};

const XID: u32 = 77;
const ERR_CHUNK: [u32; 5] = [XID, 1, 128, 4, 2];

struct Client {
    connection: Connection,
    root: Vec<u8>,
    file: Vec<u8>,
    export: PathBuf,
    _folder: TempDir,
}

fn words(bytes: &[u8]) -> Vec<u32> {
    let mut input = Decoder::new(bytes);
    iter::from_fn(|| input.u32().ok()).collect()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..251).cycle().take(len).collect()
}

fn call(procedure: u32, handle: &[u8]) -> Encoder {
    let mut out = Encoder::default();
    encode_call(&mut out, XID, 100_003, 3, procedure);
    out.opaque(handle);
    out
}

/// A segment as it is on the wire.
type Segment = [u32; 4];

fn read_list(position: usize, segments: &[Segment]) -> Vec<u32> {
    let entry = |segment: &Segment| [&[1, crate::xdr::word(position)], &segment[..]].concat();
    segments.iter().flat_map(entry).collect()
}

fn chunk(segments: &[Segment]) -> Vec<u32> {
    [&[1, crate::xdr::word(segments.len())], segments.as_flattened()].concat()
}

impl Client {
    /// Sends no private data, so both inline thresholds are 1024.
    async fn connect() -> Self {
        let folder = TempDir::new().unwrap();
        let (export, socket) = (folder.path().join("export"), folder.path().join("socket"));
        fs::create_dir(&export).unwrap();
        fs::write(export.join("file"), "").unwrap();
        let config = format!("path = {export:?}\nsingle_user = true\nallow = ['any']");
        let config: ExportConfig = toml_edit::de::from_str(&config).unwrap();
        let service = Arc::new(Service::new(&folder.path().join("state"), Arc::new(())).unwrap());
        service.fs.commit(service.fs.prepare(&[config]).unwrap());
        let peer = Peer { address: Ipv4Addr::LOCALHOST.into(), trusted_port: true };
        let exports = service.fs.exports();
        let root = service.fs.open_root(exports.iter().next().unwrap(), peer, None).await.unwrap();
        let file = root.lookup(Name::new(b"file").unwrap()).await.unwrap().file;
        let listener = Listener::bind(&Endpoint::Shm(socket.clone())).unwrap();
        spawn(async move {
            let (incoming, seat) = (listener.next().await.unwrap(), service.seat(peer.address));
            super::rdma::serve(service, incoming, peer, seat.unwrap()).await.unwrap();
        });
        let shape = QueueShape { receives: 4, message_len: 512, align_at: None };
        let route = Route::resolve(&Destination::Shm(socket)).await.unwrap();
        let (connection, greeting) = route.connect(shape, &[]).await.unwrap();
        assert_eq!(greeting[..8], [0xf6, 0xab, 0x0e, 0x18, 1, 1, 0, 3]);
        let [root, file] = [root, file].map(|it| it.handle().as_bytes().to_vec());
        Self { connection, root, file, export, _folder: folder }
    }

    /// Offers `bytes` as segments of `piece_len` bytes.
    async fn offer(&self, bytes: &[u8], piece_len: usize, access: Access) -> (Buf, Vec<Segment>) {
        let buf = self.connection.buffer(bytes.len()).await.unwrap();
        buf.write(0, bytes);
        let whole = self.connection.expose(&buf, access).await.unwrap().segment;
        let segment = |start: usize| {
            let mut out = Encoder::default();
            out.u32(whole.key).count(piece_len.min(bytes.len() - start));
            words(out.u64(whole.address + start as u64).as_bytes()).try_into().unwrap()
        };
        (buf, (0..bytes.len()).step_by(piece_len).map(segment).collect())
    }

    async fn send(&self, header: &[u32], inline: &[u8]) {
        let bytes = header.iter().flat_map(|word| word.to_be_bytes()).chain(inline.iter().copied());
        let bytes: Vec<u8> = bytes.collect();
        let buf = self.connection.buffer(bytes.len()).await.unwrap();
        buf.write(0, &bytes);
        self.connection.send_with(&[], Some(buf), None).await.unwrap();
    }

    /// `lists` follow the procedure word.
    async fn exchange(&self, procedure: u32, lists: &[&[u32]], inline: &[u8]) -> Vec<u32> {
        self.send(&[&[XID, 1, 32, procedure], &lists.concat()[..]].concat(), inline).await;
        words(&self.connection.receive().await.unwrap().payload().to_vec())
    }

    /// A WRITE up to and including its data's length word.
    fn write_call(&self, len: usize) -> Encoder {
        let mut out = call(7, &self.file);
        out.u64(0).count(len).u32(0).count(len);
        out
    }

    #[track_caller]
    fn assert_written(&self, reply: &[u32], data: &[u8]) {
        assert_eq!(reply[..14], [XID, 1, 128, 0, 0, 0, 0, XID, 1, 0, 0, 0, 0, 0]);
        assert_eq!(fs::read(self.export.join("file")).unwrap(), data);
    }
}

#[test]
fn a_write_arrives_by_every_framing() {
    block_on(async {
        let client = Client::connect().await;

        // A Read chunk with its padding, in many segments.
        let (data, head) = (pattern(9001), client.write_call(9001));
        let (_, segments) = client.offer(&[&data[..], &[0; 3]].concat(), 800, Access::Read).await;
        let reads = read_list(head.position(), &segments);
        client
            .assert_written(&client.exchange(0, &[&reads, &[0; 3]], head.as_bytes()).await, &data);

        // The whole call at position zero.
        let (data, mut whole) = (pattern(20_002), client.write_call(20_002));
        whole.raw(&data).raw(&[0; 2]);
        let (_, segments) = client.offer(whole.as_bytes(), 7000, Access::Read).await;
        let reads = read_list(0, &segments);
        client.assert_written(&client.exchange(1, &[&reads, &[0; 3]], &[]).await, &data);

        // Position zero, and a Read chunk without padding.
        let (data, head) = (pattern(30_003), client.write_call(30_003));
        let long = read_list(0, &client.offer(head.as_bytes(), 64, Access::Read).await.1);
        let reads = read_list(head.position(), &client.offer(&data, 8192, Access::Read).await.1);
        client.assert_written(&client.exchange(1, &[&long, &reads, &[0; 3]], &[]).await, &data);
    });
}

#[test]
fn results_go_into_write_chunks_and_reply_chunks() {
    block_on(async {
        let client = Client::connect().await;
        let data = pattern(5001);
        fs::write(client.export.join("file"), &data).unwrap();
        let mut read = call(6, &client.file);
        read.u64(0).u32(8000);

        let (sink, segments) = client.offer(&[0xee; 12_000], 4000, Access::Write).await;
        let reply = client.exchange(0, &[&[0], &chunk(&segments), &[0, 0]], read.as_bytes()).await;
        assert_eq!([reply[6], reply[8], reply[12], reply[16]], [3, 4000, 1001, 0]);
        assert_eq!(sink.slice(..5004).to_vec(), [&data[..], &[0xee; 3]].concat(), "no padding");

        let (sink, segments) = client.offer(&[0xee; 8000], 8000, Access::Write).await;
        let reply = client.exchange(0, &[&[0, 0], &chunk(&segments)], read.as_bytes()).await;
        assert_eq!((reply[3], reply.len()), (1, 12), "RDMA_NOMSG, and nothing inline");
        let end = reply[9] as usize;
        assert_eq!(sink.slice(end - 5004..end).to_vec(), [&data[..], &[0; 3]].concat());

        let small = chunk(&client.offer(&[0; 2000], 2000, Access::Write).await.1);
        for lists in [&[&[0, 0, 0][..]][..], &[&[0, 0], &small], &[&[0], &small, &[0, 0]]] {
            assert_eq!(client.exchange(0, lists, read.as_bytes()).await, ERR_CHUNK);
        }
    });
}

#[test]
fn a_symlinks_target_travels_in_chunks_both_ways() {
    block_on(async {
        let client = Client::connect().await;
        let (target, mut symlink) = ([b'x'; 3001], call(10, &client.root));
        symlink.opaque(b"link").raw(&[0; 24]).u32(3001);
        let reads =
            read_list(symlink.position(), &client.offer(&target, 999, Access::Read).await.1);
        let reply = client.exchange(0, &[&reads, &[0; 3]], symlink.as_bytes()).await;
        assert_eq!(reply[13..15], [0, 1], "NFS3_OK, with a handle");
        assert_eq!(fs::read_link(client.export.join("link")).unwrap().as_os_str().len(), 3001);

        let handle: Vec<u8> = reply[16..].iter().flat_map(|word| word.to_be_bytes()).collect();
        let readlink = call(5, &handle[..reply[15] as usize]);
        let (sink, segments) = client.offer(&[0; 4096], 4096, Access::Write).await;
        let lists = [&[0][..], &chunk(&segments), &[0, 0]];
        assert_eq!(client.exchange(0, &lists, readlink.as_bytes()).await[8], 3001);
        assert_eq!(sink.slice(..3001).to_vec(), target);
    });
}

#[test]
fn bad_messages_get_errors_and_the_connection_lives() {
    block_on(async {
        let client = Client::connect().await;
        let (getattr, write) = (call(1, &client.root), client.write_call(4096));
        client.send(&[XID, 1, 32], &[]).await;
        client.send(&[XID, 2, 32, 0, 0, 0, 0], getattr.as_bytes()).await;
        let reply = words(&client.connection.receive().await.unwrap().payload().to_vec());
        assert_eq!(reply, [XID, 1, 128, 4, 1, 1, 1], "the first is dropped; ERR_VERS");

        let huge = read_list(write.position(), &[[1, u32::MAX, 0, 0]]);
        assert_eq!(client.exchange(0, &[&huge, &[0; 3]], write.as_bytes()).await, ERR_CHUNK);
        let beyond = read_list(4000, &[[1, 8, 0, 0]]);
        assert_eq!(client.exchange(0, &[&beyond, &[0; 3]], write.as_bytes()).await, ERR_CHUNK);
        let other_xid = [&[0; 4], &getattr.as_bytes()[4..]].concat();
        assert_eq!(client.exchange(0, &[&[0; 3]], &other_xid).await, ERR_CHUNK);

        let short =
            read_list(write.position(), &client.offer(&[1; 100], 100, Access::Read).await.1);
        let reply = client.exchange(0, &[&short, &[0; 3]], write.as_bytes()).await;
        assert_eq!(reply[7..], [XID, 1, 0, 0, 0, 4], "GARBAGE_ARGS");
        assert_eq!(client.exchange(0, &[&[0; 3]], getattr.as_bytes()).await[12..15], [0, 0, 2]);
    });
}
