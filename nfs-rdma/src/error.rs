//! Why a directory cannot be exported.

use std::io;
use std::path::{Path, PathBuf};

use millrace_config::{Cause, ExportConfig, Problem};

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(
        "acting as each caller needs {0}, which this process lacks; grant that, or set \
         `single_user = true` to serve every caller as the user that the daemon runs as"
    )]
    Capabilities(String),
    #[error(
        "cannot open its files by handle ({0}): that needs CAP_DAC_READ_SEARCH outside any user \
         namespace, and a file system that supports NFS export; or set `single_user = true`"
    )]
    NoHandles(io::Error),
    #[error("cannot act as another user ({0}): that needs CAP_SETUID and CAP_SETGID")]
    NoImpersonation(io::Error),
    #[error(
        "its file system is no longer mounted on {0:?}; mount it or, if the data has moved for \
         good, remove the export, reload, and add it again"
    )]
    NotMounted(PathBuf),
    #[error("/proc is not mounted")]
    NoProc,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for ExportError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl ExportError {
    pub fn problem(&self, index: usize, path: &Path) -> Problem {
        let cause = if let Self::Io(error) = self { error.into() } else { Cause::Invalid };
        let key = ExportConfig::key(index).field("path");
        key.problem(format!("cannot export {path:?}: {self}")).because(cause)
    }
}
