//! Managing a running daemon, as its users do.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::{Daemon, sh, sh_fails, wait_until};

impl Daemon {
    /// Runs `millrace ARGUMENTS` against it, and returns the output.
    #[track_caller]
    pub fn manage(&self, arguments: impl AsRef<str>) -> String {
        sh(self.command_line(arguments.as_ref()))
    }

    /// The same, for a command that must fail.
    #[track_caller]
    pub fn manage_fails(&self, arguments: impl AsRef<str>) -> String {
        sh_fails(self.command_line(arguments.as_ref()))
    }

    fn command_line(&self, arguments: &str) -> String {
        let arguments = arguments.replace("$DIR", &self.dir().to_string_lossy());
        format!("millrace --socket {} {arguments}", self.rpc_socket().display())
    }

    /// Sends any bytes to the RPC socket, and returns the first reply.
    #[track_caller]
    pub fn exchange(&self, request: impl AsRef<[u8]>) -> Value {
        let mut stream = UnixStream::connect(self.rpc_socket()).expect("reach the RPC socket");
        stream.write_all(request.as_ref()).expect("send a request");
        stream.shutdown(std::net::Shutdown::Write).expect("end the request");
        let mut reply = String::new();
        BufReader::new(stream).read_line(&mut reply).expect("read a reply");
        serde_json::from_str(&reply).unwrap_or_else(|_| panic!("the reply is {reply:?}"))
    }

    /// Calls a method that must succeed, and returns its result.
    #[track_caller]
    pub fn call(&self, method: &str, params: Value) -> Value {
        let mut reply =
            self.exchange(json!({ "id": 1, "method": method, "params": params }).to_string());
        assert!(reply.get("result").is_some(), "{method}: {reply}");
        reply["result"].take()
    }

    /// Calls a method that must fail, and returns the message.
    #[track_caller]
    pub fn refusal(&self, method: &str, params: Value) -> String {
        let reply =
            self.exchange(json!({ "id": 1, "method": method, "params": params }).to_string());
        reply["error"]["message"].as_str().unwrap_or_else(|| panic!("{method}: {reply}")).into()
    }

    /// Waits until its bdevs have completed 1,000 more writes.
    #[track_caller]
    pub fn wait_for_writes(&self) {
        let writes = || -> u64 {
            let counts = self.call("bdev_get_iostat", json!({}));
            let bdevs = counts["bdevs"].as_array().expect("a list");
            bdevs.iter().filter_map(|bdev| bdev["num_write_ops"].as_u64()).sum()
        };
        let goal = writes() + 1000;
        wait_until("writes to flow", || writes() >= goal);
    }

    /// With no rates.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.call("get_status", json!({}))
    }
}
