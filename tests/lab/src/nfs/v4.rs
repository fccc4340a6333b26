//! NFS 4.2 compounds for [`RpcClient`].

use std::path::Path;

use super::v3::NFS;
use super::{Answer, RpcClient, Xdr};

pub const READ: u32 = 1;
pub const WRITE: u32 = 2;
pub const BOTH: u32 = 3;

pub const DELAY: u32 = 10008;
pub const DENIED: u32 = 10010;
pub const LOCKED: u32 = 10012;
pub const GRACE: u32 = 10013;
pub const SHARE_DENIED: u32 = 10015;
pub const CLID_INUSE: u32 = 10017;
pub const STALE_CLIENTID: u32 = 10022;
pub const OLD_STATEID: u32 = 10024;
pub const BAD_STATEID: u32 = 10025;
pub const NO_GRACE: u32 = 10033;
pub const OPENMODE: u32 = 10038;
pub const BADSESSION: u32 = 10052;
pub const SEQ_MISORDERED: u32 = 10063;

const SEQUENCE_RESULT_LEN: usize = 36;

/// An operation's number; its arguments are appended.
pub fn op(number: u32) -> Xdr {
    Xdr::new().words(&[number])
}

pub fn putfh(handle: &[u8]) -> Xdr {
    op(22).opaque(handle)
}

/// PUTROOTFH, and a LOOKUP for each name.
pub fn walk(path: impl AsRef<Path>) -> Vec<Xdr> {
    let names = path.as_ref().iter().skip(1).map(|name| op(15).opaque(name.as_encoded_bytes()));
    [op(24)].into_iter().chain(names).collect()
}

/// A file that is open.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Open {
    pub handle: Vec<u8>,
    pub stateid: Vec<u8>,
}

impl Open {
    fn with(&self, number: u32) -> Xdr {
        op(number).raw(&self.stateid)
    }
}

impl RpcClient {
    pub fn compound_message(&self, operations: &[Xdr]) -> Xdr {
        let start =
            Xdr::new().opaque("").words(&[2, operations.len().try_into().expect("a count")]);
        self.message([NFS, 4, 1], &operations.iter().fold(start, |all, next| all.raw(&next.0)))
    }

    /// The results of the next compound, from the first that has more than a status on.
    pub fn compound_results(&mut self) -> Result<Answer, u32> {
        let mut reply = self.results().expect("an executed call").status()?;
        let (_tag, count) = (reply.opaque(), reply.word());
        for _ in 0..count {
            match (reply.word(), reply.word()) {
                (53, _) => drop(reply.take(SEQUENCE_RESULT_LEN)),
                (15 | 16 | 22 | 24 | 32, _) => {}
                _ => break,
            }
        }
        Ok(reply)
    }

    pub fn compound(&mut self, operations: &[Xdr]) -> Result<Answer, u32> {
        self.send(&self.compound_message(operations));
        self.compound_results()
    }

    /// Gives the client ID, and the number for CREATE_SESSION.
    pub fn exchange_id(&mut self, name: &str, boot: u64) -> Result<(u64, u32), u32> {
        let mut reply = self.compound(&[op(42).long(boot).opaque(name).words(&[0, 0, 0])])?;
        Ok((reply.long(), reply.word()))
    }

    pub fn create_session(&mut self, (client, sequence): (u64, u32)) -> Result<Vec<u8>, u32> {
        let channel = [0, 1 << 21, 1 << 21, 4096, 1000, 1000, 0];
        let create = op(43).long(client).words(&[sequence, 0]).words(&channel).words(&channel);
        Ok(self.compound(&[create.words(&[0, 0])])?.take(16))
    }
}

/// A client with a session, of which it uses the first slot.
pub struct Session {
    pub rpc: RpcClient,
    pub client: u64,
    pub id: Vec<u8>,
    pub sequence: u32,
}

impl Session {
    /// It has yet to say that it has nothing more to reclaim.
    pub fn reclaiming(mut rpc: RpcClient, name: &str) -> Self {
        let registered = rpc.exchange_id(name, 1).expect("a client ID");
        let id = rpc.create_session(registered).expect("a session");
        Self { rpc, client: registered.0, id, sequence: 0 }
    }

    pub fn new(rpc: RpcClient, name: &str) -> Self {
        let mut session = Self::reclaiming(rpc, name);
        session.finish_reclaiming();
        session
    }

    pub fn finish_reclaiming(&mut self) {
        self.run(&[op(58).words(&[0])]).expect("RECLAIM_COMPLETE");
    }

    /// The next request on the slot, whose reply is to be cached.
    pub fn message(&mut self, operations: &[Xdr]) -> Xdr {
        self.sequence += 1;
        let sequence = op(53).raw(&self.id).words(&[self.sequence, 0, 0, 1]);
        self.rpc.compound_message(&[&[sequence], operations].concat())
    }

    pub fn run(&mut self, operations: &[Xdr]) -> Result<Answer, u32> {
        let message = self.message(operations);
        self.rpc.send(&message);
        self.rpc.compound_results()
    }

    pub fn on(&mut self, handle: &[u8], operation: Xdr) -> Result<Answer, u32> {
        self.run(&[putfh(handle), operation])
    }

    /// The handle that some operations lead to.
    pub fn handle(&mut self, operations: &[Xdr]) -> Result<Vec<u8>, u32> {
        Ok(self.run(&[operations, &[op(10)]].concat())?.opaque())
    }

    pub fn change(&mut self, handle: &[u8]) -> u64 {
        let mut reply = self.on(handle, op(9).words(&[1, 1 << 3])).expect("GETATTR");
        reply.take(12);
        reply.long()
    }

    /// The names in a small directory.
    pub fn names(&mut self, directory: &[u8]) -> Vec<String> {
        let mut reply =
            self.on(directory, op(26).words(&[0, 0, 0, 0, 0, 4000, 0])).expect("READDIR");
        let (_verifier, mut names) = (reply.long(), Vec::new());
        while reply.word() == 1 {
            let (_cookie, name, _no_attributes) = (reply.long(), reply.opaque(), reply.long());
            names.push(String::from_utf8(name).expect("a UTF-8 name"));
        }
        names.sort();
        names
    }

    /// OPEN up to its claim.
    pub fn opening(owner: &str, [access, deny]: [u32; 2]) -> Xdr {
        op(18).words(&[0, access, deny, 0, 0]).opaque(owner)
    }

    /// Opens a file by its handle. `share` is what it does and what it denies.
    pub fn open(&mut self, handle: &[u8], owner: &str, share: [u32; 2]) -> Result<Open, u32> {
        let stateid = self.on(handle, Self::opening(owner, share).words(&[0, 4]))?.take(16);
        Ok(Open { handle: handle.into(), stateid })
    }

    pub fn reclaim(&mut self, handle: &[u8], owner: &str, share: [u32; 2]) -> Result<Open, u32> {
        let stateid = self.on(handle, Self::opening(owner, share).words(&[0, 1, 0]))?.take(16);
        Ok(Open { handle: handle.into(), stateid })
    }

    pub fn close(&mut self, open: &Open) -> Result<(), u32> {
        self.on(&open.handle, op(4).words(&[0]).raw(&open.stateid)).map(drop)
    }

    pub fn read(&mut self, open: &Open) -> Result<Vec<u8>, u32> {
        let mut reply = self.on(&open.handle, open.with(25).long(0).words(&[1000]))?;
        let _at_end = reply.word();
        Ok(reply.opaque())
    }

    pub fn write(&mut self, open: &Open, data: &str) -> Result<(), u32> {
        self.on(&open.handle, open.with(38).long(0).words(&[0]).opaque(data)).map(drop)
    }

    /// LOCK of one byte, for writing.
    pub fn locking(open: &Open, byte: u64, reclaim: bool) -> Xdr {
        let lock = op(12).words(&[2, reclaim.into()]).long(byte).long(1).words(&[1, 0]);
        lock.raw(&open.stateid).words(&[0, 0, 0]).opaque("locker")
    }

    pub fn lock(&mut self, open: &Open, byte: u64, reclaim: bool) -> Result<(), u32> {
        self.on(&open.handle, Self::locking(open, byte, reclaim)).map(drop)
    }
}
