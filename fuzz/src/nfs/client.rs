//! A server on a scratch folder, and a client that knows its handles and has a file open.

use std::collections::HashMap;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::rc::Rc;

use futures_lite::future;
use millrace_config::ConfigFile;
use millrace_lab::nfs::v4::op;
use millrace_lab::nfs::{Answer, Xdr};
use millrace_nfs_rdma::fuzzing::Rig;
use millrace_reactor::{Buf, spawn};
use millrace_transport::{Access, Connection, Destination, Endpoint, Listener, QueueShape, Route};
use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::converse;

/// No input may fill the disk.
const MAX_FILE_LEN: u64 = 4 << 20;
/// A reply's header, up to and including its accept status.
const REPLY_HEAD_LEN: usize = 24;
const LAST_XID: u32 = 0x1a57_1a57;

pub struct Client {
    pub inputs: usize,
    rig: Rc<Rig>,
    /// What each `@@@x` stands for.
    words: HashMap<u8, Vec<u8>>,
    xid: u32,
    sequence: u32,
    tcp: TcpListener,
    listener: Listener,
    rdma: Option<(Connection, Buf)>,
    folder: TempDir,
}

/// The start of a call. [`CREDENTIALS`] follow its procedure.
pub fn header(xid: u32, to: &[u32]) -> Xdr {
    Xdr::new().words(&[xid, 0, 2]).words(to)
}

pub const CREDENTIALS: [u32; 9] = [1, 20, 0, 0, 0, 0, 0, 0, 0];

impl Client {
    pub async fn new() -> Self {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let limit = Rlimit { current: Some(MAX_FILE_LEN), maximum: Some(MAX_FILE_LEN) };
        setrlimit(Resource::Fsize, limit).expect("a lower limit");
        let folder = TempDir::new().expect("a folder");
        let export = folder.path().join("export");
        fs::create_dir_all(export.join("dir")).expect("an export");
        fs::write(export.join("file"), [7; 9000]).expect("a file");
        fs::write(folder.path().join("secret"), "secret").expect("a file");
        std::os::unix::fs::symlink("../secret", export.join("link")).expect("a link");
        let config = format!(
            "[nfs]\nlisten = ['tcp://127.0.0.1']\n\
             [[nfs.export]]\npath = {export:?}\nsingle_user = true\nallow = ['any']"
        );
        let config = ConfigFile::parse(Path::new("f"), config).expect("a sound file");
        let mut client = Self {
            inputs: 0,
            rig: Rc::new(Rig::new(&folder.path().join("state"), &config.config().nfs.export)),
            words: HashMap::new(),
            xid: 0,
            sequence: 0,
            tcp: TcpListener::bind("127.0.0.1:0").expect("a port"),
            listener: Listener::bind(&Endpoint::Shm(folder.path().join("socket")))
                .expect("a socket"),
            rdma: None,
            folder,
        };
        client.look_around(&export).await;
        client.open_session().await;
        client.connect().await;
        client
    }

    async fn look_around(&mut self, export: &Path) {
        let path = Xdr::new().opaque(export.as_os_str().as_encoded_bytes());
        let mount = Xdr::new().words(&[1]).raw(&path.0);
        let root = self.call(&[100_005, 3], &mount.0).await.expect("MNT").opaque();
        for name in ["dir", "file", "link"] {
            let lookup = Xdr::new().words(&[3]).opaque(&root).opaque(name);
            let handle = self.call(&[100_003, 3], &lookup.0).await.expect("LOOKUP").opaque();
            self.words.insert(name.as_bytes()[0], Xdr::new().opaque(handle).0);
        }
        self.words.extend([(b'p', path.0), (b'r', Xdr::new().opaque(root).0)]);
    }

    async fn open_session(&mut self) {
        let alone = |operation: Xdr| Xdr::new().words(&[1, 0, 2, 1]).raw(&operation.0).0;
        let exchange = op(42).long(1).opaque("fuzzer").words(&[0, 0, 0]);
        let mut reply = self.call(&[100_003, 4], &alone(exchange)).await.expect("EXCHANGE_ID");
        let client = reply.take(16 + 12).split_off(16);
        let channel = [0, 1 << 20, 1 << 20, 4096, 64, 8, 0];
        let create = op(43).raw(&client).words(&[0]).words(&channel).words(&channel).words(&[0, 0]);
        let mut reply = self.call(&[100_003, 4], &alone(create)).await.expect("CREATE_SESSION");
        self.words.extend([(b'c', client[..8].into()), (b's', reply.take(32).split_off(16))]);
        self.compound(&op(1).words(&[58, 0]).0).await.expect("RECLAIM_COMPLETE");
        let open = op(1).words(&[18, 0, 3, 0, 0, 0]).opaque("owner").words(&[0, 4]);
        let mut reply = self.compound(&open.0).await.expect("OPEN");
        let stateid = reply.take(8 + 44 + 8 + 8 + 16).split_off(68);
        self.words.insert(b'o', [&[0; 4], &stateid[4..]].concat());
    }

    /// `@@@k` is then the key and `@@@a` the address of a buffer that the server may reach.
    async fn connect(&mut self) {
        let route = Route::resolve(&Destination::Shm(self.folder.path().join("socket"))).await;
        let shape = QueueShape { receives: 4, message_len: 512, align_at: None };
        let accept = async {
            let (rig, incoming) = (self.rig.clone(), self.listener.next().await.expect("a caller"));
            spawn(async move { drop(rig.serve_rdma(incoming).await) });
        };
        let (connected, ()) =
            future::zip(route.expect("a route").connect(shape, &[]), accept).await;
        let connection = connected.expect("a connection").0;
        let buf = connection.buffer(64 << 10).await.expect("a buffer");
        let segment = connection.expose(&buf, Access::Write).await.expect("a key").segment;
        self.words.insert(b'k', segment.key.to_be_bytes().into());
        self.words.insert(b'a', segment.address.to_be_bytes().into());
        self.rdma = Some((connection, buf));
    }

    pub fn fill_in(&self, body: &[u8]) -> Vec<u8> {
        let filled = body.chunks(4).flat_map(|word| match word {
            [b'@', b'@', b'@', name] => self.words.get(name).map_or(word, Vec::as_slice),
            _ => word,
        });
        filled.copied().collect()
    }

    /// `body` starts with what `to` leaves out of program, version and procedure. Gives the results
    /// after their status, if that is success.
    pub async fn call(&mut self, to: &[u32], body: &[u8]) -> Option<Answer> {
        let (rest_of_to, args) = body.split_at_checked(12 - 4 * to.len())?;
        self.xid += 1;
        let call = header(self.xid, to).raw(rest_of_to).words(&CREDENTIALS).raw(args);
        let mut reply = self.rig.call(call.0).await.expect("a reply to every call");
        assert!(reply.starts_with(&self.xid.to_be_bytes()) && reply.len().is_multiple_of(4));
        let succeeded = reply.get(REPLY_HEAD_LEN - 4..REPLY_HEAD_LEN + 4)? == [0; 8];
        succeeded.then(|| Answer(reply.split_off(REPLY_HEAD_LEN + 4)))
    }

    /// `body` is a count and that many operations, which start at the file.
    pub async fn compound(&mut self, body: &[u8]) -> Option<Answer> {
        let (count, operations) = body.split_first_chunk::<4>()?;
        self.sequence += 1;
        let start = Xdr::new().words(&[1, 0, 2, u32::from(count[3] % 32) + 2, 53]);
        let start =
            start.raw(&self.words[&b's']).words(&[self.sequence, 0, 0, u32::from(count[0] & 1)]);
        self.call(&[100_003, 4], &start.words(&[22]).raw(&self.words[&b'f']).raw(operations).0)
            .await
    }

    pub async fn stream(&self, bytes: &[u8]) {
        let socket =
            TcpStream::connect(self.tcp.local_addr().expect("an address")).expect("connect");
        // Leaves nothing in TIME_WAIT, which would use up the ports.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Default::default())).expect("linger");
        let served = self.rig.serve_tcp(self.tcp.accept().expect("accept").0);
        drop(future::zip(served, converse(socket, bytes)).await);
    }

    /// Sends a message and then a NULL call, and waits for that to be answered.
    pub async fn message(&mut self, bytes: &[u8]) {
        let (connection, _) = self.rdma.as_ref().expect("a connection");
        let null = Xdr::new().words(&[LAST_XID, 1, 1, 0, 0, 0, 0]);
        let null = null.raw(&header(LAST_XID, &[100_003, 3, 0]).words(&[0; 4]).0);
        let exchange = async {
            for message in
                [&bytes[..bytes.len().min(512)], &null.0].into_iter().filter(|it| !it.is_empty())
            {
                let buf = connection.buffer(message.len()).await.ok()?;
                buf.write(0, message);
                connection.send_with(&[], Some(buf), None).await.ok()?;
            }
            while !connection.receive().await.ok()?.payload().to_vec().starts_with(&null.0[..4]) {}
            Some(())
        };
        if exchange.await.is_none() {
            self.rdma = None;
            self.connect().await;
        }
    }

    pub fn assert_confined(&self) {
        let names = fs::read_dir(self.folder.path()).expect("the folder").flatten();
        let known = |name: &str| {
            ["export", "secret", "state"].contains(&name) || name.starts_with("socket")
        };
        assert!(names.into_iter().all(|entry| known(&entry.file_name().to_string_lossy())));
        assert_eq!(fs::read(self.folder.path().join("secret")).expect("the file"), b"secret");
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.rdma.iter().for_each(|(connection, _)| connection.close("the fuzzer is done with it"));
    }
}
