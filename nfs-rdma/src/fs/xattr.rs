//! Extended attributes. Clients reach the `user.` namespace and no other.

use std::ffi::CString;

use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::volume::path_of;
use super::{File, MAX_NAME_LEN, Transition};
use crate::status::{Result, Status};

const NAMESPACE: &[u8] = b"user.";
/// Linux's limit on a value, and on a list of names.
const MAX_LEN: usize = 64 << 10;

pub struct XattrName(CString);

impl XattrName {
    pub fn new(name: &[u8]) -> Result<Self> {
        if NAMESPACE.len() + name.len() > MAX_NAME_LEN {
            return Err(Status::NameTooLong);
        }
        let whole = CString::new([NAMESPACE, name].concat()).ok().filter(|_| !name.is_empty());
        whole.map(Self).ok_or(Status::Invalid)
    }
}

fn status(errno: Errno) -> Status {
    match errno {
        Errno::NODATA => Status::NoXattr,
        Errno::TOOBIG | Errno::RANGE => Status::XattrTooBig,
        other => other.into(),
    }
}

impl File {
    /// What `fetch` puts into an empty vector, given a path to this file.
    async fn fetch(
        &self,
        fetch: impl FnOnce(String, &mut Vec<u8>) -> rustix::io::Result<usize> + Send + 'static,
    ) -> Result<Vec<u8>> {
        self.unblock(|file| {
            let mut bytes = Vec::with_capacity(MAX_LEN);
            file.act(|| fetch(path_of(&file.node.fd()), &mut bytes).map_err(status))?;
            Ok(bytes)
        })
        .await
    }

    pub async fn xattr(&self, name: XattrName) -> Result<Vec<u8>> {
        self.fetch(move |path, value| rustix::fs::getxattr(path, &name.0, spare_capacity(value)))
            .await
    }

    pub async fn xattr_names(&self) -> Result<Vec<Vec<u8>>> {
        let list =
            self.fetch(|path, list| rustix::fs::listxattr(path, spare_capacity(list))).await?;
        let names = list.split(|&byte| byte == 0).filter_map(|name| name.strip_prefix(NAMESPACE));
        Ok(names.map(Vec::from).collect())
    }

    /// With no value, removes it.
    pub async fn set_xattr(
        &self,
        name: XattrName,
        value: Option<(Vec<u8>, XattrFlags)>,
    ) -> Result<Transition> {
        self.require_writable()?;
        self.unblock(move |file| {
            let path = path_of(&file.node.fd());
            let set = |_: &_| match &value {
                Some((value, flags)) => rustix::fs::setxattr(&path, &name.0, value, *flags),
                None => rustix::fs::removexattr(&path, &name.0),
            };
            let ((), transition) = file.change(|before| set(before).map_err(status))?;
            file.fs.sync(&file.node).map(|()| transition)
        })
        .await
    }
}
