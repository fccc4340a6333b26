//! NFSv3 and MOUNT calls for [`RpcClient`]. Each gives the status if it is not success.

use std::path::Path;

use super::{Answer, RpcClient, Xdr};

pub type Handle = Vec<u8>;

pub const NFS: u32 = 100_003;
pub const MOUNT: u32 = 100_005;

pub const NOENT: u32 = 2;
pub const IO: u32 = 5;
pub const ACCES: u32 = 13;
pub const EXIST: u32 = 17;
pub const XDEV: u32 = 18;
pub const NOTDIR: u32 = 20;
pub const INVAL: u32 = 22;
pub const ROFS: u32 = 30;
pub const STALE: u32 = 70;
pub const BADHANDLE: u32 = 10001;

const ATTRIBUTES_LEN: usize = 84;

/// A directory and a name in it.
pub fn place(directory: &[u8], name: &str) -> Xdr {
    Xdr::new().opaque(directory).opaque(name)
}

impl Answer {
    fn skip_optional(&mut self, len: usize) -> &mut Self {
        if self.word() == 1 {
            self.take(len);
        }
        self
    }

    fn skip_change(&mut self) -> &mut Self {
        self.skip_optional(24).skip_optional(ATTRIBUTES_LEN)
    }
}

impl RpcClient {
    #[track_caller]
    pub fn nfs3(&mut self, procedure: u32, args: &Xdr) -> Result<Answer, u32> {
        self.call([NFS, 3, procedure], args).expect("an executed call").status()
    }

    pub fn mount(&mut self, path: impl AsRef<Path>) -> Result<Handle, u32> {
        let args = Xdr::new().opaque(path.as_ref().as_os_str().as_encoded_bytes());
        Ok(self.call([MOUNT, 3, 1], &args).expect("an executed call").status()?.opaque())
    }

    pub fn getattr(&mut self, file: &[u8]) -> Result<(), u32> {
        self.nfs3(1, &Xdr::new().opaque(file)).map(drop)
    }

    pub fn lookup(&mut self, directory: &[u8], name: &str) -> Result<Handle, u32> {
        Ok(self.nfs3(3, &place(directory, name))?.opaque())
    }

    pub fn read(&mut self, file: &[u8], count: u32) -> Result<Vec<u8>, u32> {
        let mut reply = self.nfs3(6, &Xdr::new().opaque(file).long(0).words(&[count]))?;
        let _count_and_end = reply.skip_optional(ATTRIBUTES_LEN).long();
        Ok(reply.opaque())
    }

    /// An unstable write. Gives the verifier.
    pub fn write(&mut self, file: &[u8], data: &[u8]) -> Result<u64, u32> {
        let count = data.len().try_into().expect("a small write");
        let mut reply =
            self.nfs3(7, &Xdr::new().opaque(file).long(0).words(&[count, 0]).opaque(data))?;
        assert_eq!(reply.skip_change().word(), count);
        let _stability = reply.word();
        Ok(reply.long())
    }

    /// Gives the verifier.
    pub fn commit(&mut self, file: &[u8]) -> Result<u64, u32> {
        Ok(self.nfs3(21, &Xdr::new().opaque(file).long(0).words(&[0]))?.skip_change().long())
    }

    /// An unchecked create, which also truncates.
    pub fn create(&mut self, directory: &[u8], name: &str, mode: u32) -> Result<Handle, u32> {
        let args = place(directory, name).words(&[0, 1, mode, 0, 0, 1, 0, 0, 0, 0]);
        let mut reply = self.nfs3(8, &args)?;
        assert_eq!(reply.word(), 1, "a handle follows");
        Ok(reply.opaque())
    }

    pub fn rename(&mut self, from: &Xdr, to: &Xdr) -> Result<(), u32> {
        self.nfs3(14, &from.clone().raw(&to.0)).map(drop)
    }
}
