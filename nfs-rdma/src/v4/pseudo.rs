//! Version 4's single tree: read-only directories that lead each client to its exports, and to
//! nothing else.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::fs::{Attributes, ExportId, File, Kind, Name};
use crate::rpc::Request;
use crate::status::{Result, Status};

/// Starts the handle of a directory above the exports; the ID of its path follows. A stored format.
const HANDLE_PREFIX: [u8; 4] = [0x81, 0, 0, 0];

#[derive(Clone)]
pub enum Place {
    Above { path: PathBuf, handle: [u8; 12] },
    Inside(File),
}

/// The paths of the exports that the caller may mount.
fn mountable(request: &Request) -> Vec<PathBuf> {
    let exports = request.fs().exports();
    let open = exports.open_to(request.link.peer.address).filter(|export| export.is_available());
    open.map(|export| export.path().into()).collect()
}

impl Place {
    fn above(request: &Request, path: &Path) -> Self {
        let mut handle = [0; 12];
        handle[..4].copy_from_slice(&HANDLE_PREFIX);
        handle[4..].copy_from_slice(&request.fs().export_id(path).0.to_be_bytes());
        Self::Above { path: path.into(), handle }
    }

    /// An export, or a directory on the way to one.
    async fn at(request: &mut Request<'_>, path: &Path) -> Result<Self> {
        let (exports, address) = (request.fs().exports(), request.link.peer.address);
        let export = exports.get(request.fs().export_id(path));
        if let Some(export) = export.filter(|export| export.names(address) && export.is_available())
        {
            return request.open_root(export).await.map(Self::Inside);
        }
        let leads_on =
            path.parent().is_none() || mountable(request).iter().any(|it| it.starts_with(path));
        if leads_on { Ok(Self::above(request, path)) } else { Err(Status::NoEntry) }
    }

    pub async fn root(request: &mut Request<'_>) -> Result<Self> {
        Self::at(request, Path::new("/")).await
    }

    pub async fn open(request: &mut Request<'_>, handle: &[u8]) -> Result<Self> {
        let Some(id) = handle.strip_prefix(&HANDLE_PREFIX) else {
            return request.open(handle).await.map(Self::Inside);
        };
        let id = ExportId(u64::from_be_bytes(id.try_into().map_err(|_| Status::BadHandle)?));
        let exports = mountable(request);
        let mut paths =
            exports.iter().flat_map(|export| export.ancestors()).chain([Path::new("/")]);
        let path = paths.find(|path| request.fs().export_id(path) == id).ok_or(Status::Stale)?;
        Ok(Self::above(request, path))
    }

    pub fn file(&self) -> Option<&File> {
        if let Self::Inside(file) = self { Some(file) } else { None }
    }

    pub fn handle(&self) -> &[u8] {
        match self {
            Self::Above { handle, .. } => handle,
            Self::Inside(file) => file.handle().as_bytes(),
        }
    }

    pub fn require_directory(&self) -> Result<()> {
        match self.file().map_or(Kind::Directory, File::kind) {
            Kind::Directory => Ok(()),
            Kind::Symlink => Err(Status::Symlink),
            _ => Err(Status::NotDirectory),
        }
    }

    pub async fn attributes(&self, request: &Request<'_>) -> Result<Attributes> {
        match self {
            Self::Inside(file) => file.attributes().await,
            Self::Above { path, .. } => {
                let (inode, now) =
                    (request.fs().export_id(path).0, request.fs().exports().changed());
                Ok(Attributes::made_up(Kind::Directory, inode, now))
            }
        }
    }

    pub async fn child(&self, request: &mut Request<'_>, name: Name) -> Result<Self> {
        self.require_directory()?;
        let directory = match self {
            Self::Inside(directory) => directory,
            Self::Above { path, .. } => {
                let path = path.join(OsStr::from_bytes(name.as_bytes()));
                return Box::pin(Self::at(request, &path)).await;
            }
        };
        // An export inside another has terms of its own, and may be another file system.
        let exports = request.fs().exports();
        match exports.junction(directory, &name, request.link.peer.address) {
            Some(export) => {
                directory.lookup(Name::new(b".")?).await?;
                Box::pin(request.open_root(export)).await.map(Self::Inside)
            }
            None => Ok(Self::Inside(directory.lookup(name).await?.file)),
        }
    }

    pub async fn parent(&self, request: &mut Request<'_>) -> Result<Self> {
        self.require_directory()?;
        let path = match self {
            Self::Above { path, .. } => path.clone(),
            Self::Inside(file) if file.is_export_root() => {
                request.fs().exports().get(file.export()).ok_or(Status::Stale)?.path().into()
            }
            Self::Inside(file) => {
                return Ok(Self::Inside(file.lookup(Name::new(b"..")?).await?.file));
            }
        };
        let mut place = Self::root(request).await?;
        for name in path.parent().ok_or(Status::NoEntry)?.iter().skip(1) {
            place = place.child(request, Name::new(name.as_bytes())?).await?;
        }
        Ok(place)
    }
}

/// The names in a directory above the exports, by the IDs of their paths, which serve as cookies.
pub fn children(request: &Request, directory: &Path) -> BTreeMap<u64, Name> {
    let child = |export: &PathBuf| {
        let name = export.strip_prefix(directory).ok()?.iter().next()?;
        Some((request.fs().export_id(&directory.join(name)).0, Name::new(name.as_bytes()).ok()?))
    };
    mountable(request).iter().filter_map(child).collect()
}
