//! JSON-RPC 2.0 on a Unix socket. Each client has a task, which holds no lock while it writes.

mod bdevs;
mod calls;
mod envelope;
mod framing;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use millrace_config::{DaemonConfig, Problem};
use millrace_reactor::warn_limited;
use millrace_transport::{SocketClaim, listen_privately};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use tokio::io::{AsyncReadExt, BufWriter};
use tokio::net::{UnixListener, UnixStream};

use self::envelope::{Replies, RpcError};
use self::framing::{Framer, FramingError};
use crate::daemon::SharedDaemon;
use crate::state_dir::create_socket_dir;

const MAX_CLIENTS: usize = 256;
/// How long a client whose request was refused may go on sending it, and still get the reason.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Removed when dropped.
pub struct Socket {
    listener: UnixListener,
    _claim: SocketClaim,
}

impl Socket {
    pub fn bind(path: PathBuf) -> Result<Self, Problem> {
        Self::try_bind(&path).map_err(|error| {
            let message = format!(
                "cannot listen on {}: {error}; mend that, or set another rpc_socket",
                path.display()
            );
            DaemonConfig::key("rpc_socket").problem(message).because((&error).into())
        })
    }

    fn try_bind(path: &Path) -> io::Result<Self> {
        create_socket_dir(path);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let claim = listen_privately(&socket, path)?;
        Ok(Self { listener: UnixListener::from_std(socket.into())?, _claim: claim })
    }

    pub async fn serve(self, daemon: SharedDaemon) {
        let clients = Rc::new(());
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    warn_limited!("cannot accept an RPC client: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            if Rc::strong_count(&clients) > MAX_CLIENTS {
                warn_limited!("refused an RPC client: {MAX_CLIENTS} are connected");
                continue;
            }
            let (daemon, counted) = (daemon.clone(), clients.clone());
            tokio::task::spawn_local(async move {
                drop(converse(stream, &daemon).await);
                drop(counted);
            });
        }
    }
}

async fn converse(stream: UnixStream, daemon: &SharedDaemon) -> io::Result<()> {
    let (mut input, output) = stream.into_split();
    let mut replies = Replies::new(BufWriter::new(output));
    let (mut framer, mut chunk) = (Framer::default(), vec![0; 16 << 10]);
    let error = 'requests: loop {
        let len = input.read(&mut chunk).await?;
        match len {
            0 if framer.is_within_request() => break FramingError::NotJson,
            0 => return Ok(()),
            _ => {}
        }
        let mut rest = &chunk[..len];
        while let Some(request) = framer.feed(&mut rest).transpose() {
            match request {
                Ok(request) => envelope::answer(&request, daemon, &mut replies).await?,
                Err(error) => break 'requests error,
            }
        }
    };
    // There is no telling where the next request starts.
    replies.close_with(RpcError::from(error)).await?;
    drop(tokio::time::timeout(LINGER, tokio::io::copy(&mut input, &mut tokio::io::sink())).await);
    Ok(())
}
