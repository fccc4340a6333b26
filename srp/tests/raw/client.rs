//! A minimal SRP client that lays out every byte itself, and so can send anything.

use std::time::Duration;

use millrace_lab::rig::GUID;
use millrace_reactor::{Buf, timeout};
use millrace_transport::{
    Access, Connection, Destination, DialError, Exposure, QueueShape, RemoteSegment, Route,
};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn put(bytes: &mut [u8], offset: usize, field: &[u8]) {
    bytes[offset..][..field.len()].copy_from_slice(field);
}

pub fn be32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(*bytes[offset..].first_chunk().unwrap())
}

/// A login in the RDMA-CM form, from the host whose ID is all `host`.
pub fn login(host: u8) -> Vec<u8> {
    let mut login = vec![0; 56];
    put(&mut login, 0, b"logintag");
    login[9] = 0x06;
    put(&mut login, 12, &512u32.to_be_bytes());
    put(&mut login, 16, &[host; 16]);
    put(&mut login, 32, &[GUID.to_be_bytes(), GUID.to_be_bytes()].concat());
    login
}

pub fn edited(mut bytes: Vec<u8>, offset: usize, field: &[u8]) -> Vec<u8> {
    put(&mut bytes, offset, field);
    bytes
}

pub fn descriptor(segment: RemoteSegment) -> Vec<u8> {
    [&segment.address.to_be_bytes()[..], &segment.key.to_be_bytes(), &segment.len.to_be_bytes()]
        .concat()
}

/// A command for LUN 0. `format` has data-out in its high half.
pub fn command(tag: u8, cdb: &[u8], format: u8, descriptors: &[u8]) -> Vec<u8> {
    let mut iu = vec![0; 48];
    (iu[0], iu[5], iu[15]) = (0x02, format, tag);
    put(&mut iu, 32, cdb);
    [&iu, descriptors].concat()
}

pub fn management(tag: u8, function: u8, managed: u8) -> Vec<u8> {
    let mut iu = vec![0; 48];
    (iu[0], iu[15], iu[30], iu[39]) = (0x01, tag, function, managed);
    iu
}

pub fn read_10(lba: u8, blocks: u8) -> [u8; 10] {
    [0x28, 0, 0, 0, 0, lba, 0, 0, blocks, 0]
}

pub fn write_10(lba: u8, blocks: u8) -> [u8; 10] {
    [0x2a, 0, 0, 0, 0, lba, 0, 0, blocks, 0]
}

#[derive(Debug)]
pub struct Reply(pub Vec<u8>);

impl Reply {
    pub fn tag(&self) -> u8 {
        self.0[15]
    }

    pub fn credits(&self) -> u32 {
        be32(&self.0, 4)
    }

    pub fn status(&self) -> u8 {
        self.0[19]
    }

    /// The four residual flags, and the counts for data-out and data-in.
    pub fn residuals(&self) -> (u8, u32, u32) {
        (self.0[18] & 0x3c, be32(&self.0, 20), be32(&self.0, 24))
    }

    /// Key, code and qualifier.
    pub fn sense(&self) -> [u8; 3] {
        assert_eq!((self.status(), self.0[18] & 0x02), (2, 0x02), "{self:?}");
        [self.0[38] & 0x0f, self.0[48], self.0[49]]
    }

    pub fn management_code(&self) -> u8 {
        assert_eq!((self.0[18] & 0x01, be32(&self.0, 32)), (0x01, 4), "{self:?}");
        self.0[39]
    }
}

pub struct Client {
    pub connection: Connection,
    pub acceptance: Vec<u8>,
}

impl Client {
    /// A refusal gives its reason.
    pub async fn try_connect(to: &Destination, login: &[u8]) -> Result<Self, u32> {
        let shape = QueueShape { receives: 140, message_len: 256, align_at: None };
        let connect = async { Route::resolve(to).await?.connect(shape, login).await };
        match timeout(PATIENCE, connect).await.expect("an answer to the login") {
            Ok((connection, acceptance)) => {
                assert_eq!((acceptance[0], &acceptance[8..16]), (0xc0, &login[..8]));
                Ok(Self { connection, acceptance })
            }
            Err(DialError::Rejected(reject)) => {
                assert_eq!(reject[0], 0xc2);
                Err(be32(&reject, 4))
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// Logs in, and clears the unit attention.
    pub async fn connect(to: &Destination, login: &[u8]) -> Self {
        let client = Self::try_connect(to, login).await.expect("a login");
        client.ask(&command(0, &[0], 0, &[])).await;
        client
    }

    pub async fn send(&self, iu: &[u8]) {
        let buf = self.buffer(iu).await;
        self.connection.send_with(&[], Some(buf), None).await.unwrap();
    }

    async fn buffer(&self, bytes: &[u8]) -> Buf {
        let buf = self.connection.buffer(bytes.len()).await.unwrap();
        buf.write(0, bytes);
        buf
    }

    pub async fn expose(&self, bytes: &[u8], access: Access) -> (Buf, Exposure) {
        let buf = self.buffer(bytes).await;
        let exposure = self.connection.expose(&buf, access).await.unwrap();
        (buf, exposure)
    }

    pub async fn reply_within(&self, limit: Duration) -> Option<Reply> {
        let message = timeout(limit, self.connection.receive()).await?;
        // A stopping target's last response and its disconnection can come in one turn.
        let Some(message) = message.ok().or_else(|| self.connection.next_arrived()) else {
            panic!("closed: {}", self.connection.closing().await)
        };
        Some(Reply(message.payload().to_vec())).inspect(|reply| assert_eq!(reply.0[0], 0xc1))
    }

    pub async fn reply(&self) -> Reply {
        self.reply_within(PATIENCE).await.expect("a response")
    }

    pub async fn ask(&self, iu: &[u8]) -> Reply {
        self.send(iu).await;
        self.reply().await
    }

    /// Sends a write of one block, and does not wait.
    pub async fn start_write(&self, tag: u8, lba: u8, byte: u8) {
        let (_, exposure) = self.expose(&[byte; 512], Access::Read).await;
        self.send(&command(tag, &write_10(lba, 1), 0x10, &descriptor(exposure.segment))).await;
    }

    pub async fn read(&self, lba: u8, blocks: u8) -> Vec<u8> {
        let (buf, exposure) = self.expose(&vec![0xee; blocks as usize * 512], Access::Write).await;
        let iu = command(9, &read_10(lba, blocks), 0x01, &descriptor(exposure.segment));
        let reply = self.ask(&iu).await;
        assert_eq!((reply.status(), reply.residuals()), (0, (0, 0, 0)), "{reply:?}");
        self.connection.revoke(exposure).await;
        buf.to_vec()
    }

    pub async fn is_disconnected(&self) -> bool {
        timeout(PATIENCE, self.connection.ended()).await.is_some()
    }
}
