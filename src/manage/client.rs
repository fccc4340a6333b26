//! One JSON-RPC call at a time.

use std::env;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use millrace_config::rpc::Status;
use millrace_config::{DaemonConfig, Printable};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(socket: Option<PathBuf>) -> Self {
        let socket = socket.or_else(|| env::var_os("MILLRACE_SOCKET").map(PathBuf::from));
        Self { socket: socket.unwrap_or_else(|| DaemonConfig::default().rpc_socket()) }
    }

    pub fn call<T: DeserializeOwned>(&self, method: &str, params: Value) -> anyhow::Result<T> {
        let mut stream = UnixStream::connect(&self.socket).map_err(|error| {
            let mend = match error.kind() {
                ErrorKind::PermissionDenied => "run this as the daemon's user, or with sudo",
                _ => "start it, or give its rpc_socket with --socket (root's is /run/millrace/rpc.sock)",
            };
            anyhow!("cannot reach the daemon at {}: {error}; {mend}", self.socket.display())
        })?;
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let mut line = String::new();
        let exchange = stream.write_all(request.to_string().as_bytes());
        let exchange = exchange.and_then(|()| BufReader::new(stream).read_line(&mut line));
        if exchange.is_err() || line.is_empty() {
            bail!("the daemon closed the connection before it answered; see its log");
        }
        let mut reply: Value = serde_json::from_str(&line).context("the reply is not JSON")?;
        if let Some(error) = reply.get("error") {
            bail!(
                "{} ({})",
                Printable(error["message"].as_str().unwrap_or_default()),
                error["code"]
            );
        }
        serde_json::from_value(reply["result"].take()).context("the daemon is of another version")
    }

    /// For a method whose success is all there is to say.
    pub fn command(&self, method: &str, params: Value) -> anyhow::Result<()> {
        self.call::<Value>(method, params).map(drop)
    }

    /// With rates over `interval_ms`.
    pub fn status(&self, interval_ms: u16) -> anyhow::Result<Status> {
        self.call("get_status", json!({ "interval_ms": interval_ms }))
    }
}
