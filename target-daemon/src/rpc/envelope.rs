//! Requests, batches, replies and error codes.

use std::fmt::Write;
use std::io;

use millrace_config::rpc::{Change, METHODS, Request};
use millrace_config::{Cause, Problem};
use rustix::io::Errno;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::unix::OwnedWriteHalf;

use super::calls;
use super::framing::FramingError;
use crate::daemon::{Daemon, SharedDaemon};

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;

pub struct RpcError {
    code: i32,
    message: String,
}

pub type Outcome = Result<Value, RpcError>;

impl RpcError {
    fn new(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn invalid_params(message: impl ToString) -> Self {
        Self::new(INVALID_PARAMS, message)
    }
}

/// SPDK answers a refused operation with a negative `errno`.
impl From<Problem> for RpcError {
    fn from(problem: Problem) -> Self {
        let errno = match problem.cause {
            Cause::Invalid => Errno::INVAL.raw_os_error(),
            Cause::Duplicate => Errno::EXIST.raw_os_error(),
            Cause::Missing => Errno::NODEV.raw_os_error(),
            Cause::Busy => Errno::BUSY.raw_os_error(),
            Cause::System(errno) => errno,
        };
        Self::new(-errno, problem)
    }
}

impl From<FramingError> for RpcError {
    fn from(error: FramingError) -> Self {
        Self::new(if error == FramingError::NotJson { PARSE_ERROR } else { INVALID_REQUEST }, error)
    }
}

/// Writes each reply as it is made, so that a batch needs no more memory than its largest.
pub struct Replies {
    output: BufWriter<OwnedWriteHalf>,
    /// Within a batch, how many have been written.
    in_batch: Option<usize>,
}

impl Replies {
    pub fn new(output: BufWriter<OwnedWriteHalf>) -> Self {
        Self { output, in_batch: None }
    }

    /// A request with no ID is a notification, and gets no reply.
    async fn send(&mut self, id: Option<Value>, outcome: Outcome) -> io::Result<()> {
        let Some(id) = id else { return Ok(()) };
        let body = match outcome {
            Ok(result) => format!(r#""result":{result}"#),
            Err(RpcError { code, message }) => {
                format!(r#""error":{}"#, json!({ "code": code, "message": message }))
            }
        };
        let (before, after) = match self.in_batch {
            None => ("", "\n"),
            Some(0) => ("[", ""),
            Some(_) => (",", ""),
        };
        self.in_batch = self.in_batch.map(|count| count + 1);
        let reply = format!(r#"{before}{{"jsonrpc":"2.0","id":{id},{body}}}{after}"#);
        self.output.write_all(in_ascii(reply).as_bytes()).await
    }

    async fn finish(&mut self) -> io::Result<()> {
        if self.in_batch.take().is_some_and(|count| count > 0) {
            self.output.write_all(b"]\n").await?;
        }
        self.output.flush().await
    }

    pub async fn close_with(mut self, error: RpcError) -> io::Result<()> {
        self.send(Some(Value::Null), Err(error)).await?;
        self.output.shutdown().await
    }
}

/// SPDK's client decodes each read by itself, and would trip over half a character.
fn in_ascii(json: String) -> String {
    if json.is_ascii() {
        return json;
    }
    json.encode_utf16().fold(String::new(), |mut text, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x80) => text.push(byte.into()),
            _ => _ = write!(text, "\\u{unit:04x}"),
        }
        text
    })
}

pub fn parse(request: Value) -> (Option<Value>, Result<Request, RpcError>) {
    let invalid = |why| Err(RpcError::new(INVALID_REQUEST, why));
    let Value::Object(mut fields) = request else {
        return (Some(Value::Null), invalid("a request must be an object"));
    };
    let id = fields.remove("id");
    if id.as_ref().is_some_and(|id| !(id.is_null() || id.is_number() || id.is_string())) {
        return (Some(Value::Null), invalid("id must be a string or a number"));
    }
    let (version, params) = (fields.remove("jsonrpc"), fields.remove("params"));
    let name = match (fields.remove("method"), version) {
        (Some(Value::String(name)), version)
            if version.as_ref().is_none_or(|it| it == "2.0") && fields.is_empty() =>
        {
            name
        }
        _ => {
            let why = "a request has a method that is a string, and may have params, id and \"jsonrpc\": \"2.0\"";
            return (id.or(Some(Value::Null)), invalid(why));
        }
    };
    let Some(method) = METHODS.iter().find(|method| method.name == name) else {
        let why = format!("Method not found: {name:.80}; rpc_get_methods lists them");
        return (id, Err(RpcError::new(METHOD_NOT_FOUND, why)));
    };
    let params = match params {
        None | Some(Value::Null) => json!({}),
        Some(Value::Array(list)) if list.is_empty() => json!({}),
        Some(params @ Value::Object(_)) => params,
        Some(_) => return (id, Err(RpcError::invalid_params("params must be an object"))),
    };
    (id, (method.parse)(params).map_err(RpcError::invalid_params))
}

/// Answers one request or batch.
pub async fn answer(text: &[u8], daemon: &SharedDaemon, replies: &mut Replies) -> io::Result<()> {
    let requests = match serde_json::from_slice(text) {
        Ok(Value::Array(batch)) if !batch.is_empty() => {
            replies.in_batch = Some(0);
            batch
        }
        Ok(single) => vec![single],
        Err(error) => {
            replies.send(Some(Value::Null), Err(RpcError::new(PARSE_ERROR, error))).await?;
            Vec::new()
        }
    };
    let mut requests = requests.into_iter().map(parse).peekable();
    while let Some((id, request)) = requests.next() {
        let (sort, first) = match request.map(|it| (std::mem::discriminant(&it), it)) {
            Ok((sort, Request::Addition(change) | Request::Removal(change))) => (sort, change),
            Ok((_, Request::Call(call))) => {
                replies.send(id, calls::answer(call, daemon).await).await?;
                continue;
            }
            Err(error) => {
                replies.send(id, Err(error)).await?;
                continue;
            }
        };
        // A run of additions, or of removals, writes the file once. Mixed, they could cancel out.
        let (mut ids, mut changes) = (vec![id], vec![first]);
        while let Some((id, Ok(Request::Addition(change) | Request::Removal(change)))) = requests
            .next_if(|(_, next)| next.as_ref().is_ok_and(|it| std::mem::discriminant(it) == sort))
        {
            ids.push(id);
            changes.push(change);
        }
        let outcomes = make_changes(&mut *daemon.lock().await, &changes).await;
        for (id, outcome) in ids.into_iter().zip(outcomes) {
            replies.send(id, outcome).await?;
        }
    }
    replies.finish().await
}

/// All at once if they can be; otherwise in halves, so that each gets its own verdict.
async fn make_changes(daemon: &mut Daemon, changes: &[Box<dyn Change>]) -> Vec<Outcome> {
    let (mut outcomes, mut runs) = (Vec::new(), vec![changes]);
    while let Some(run) = runs.pop() {
        match daemon.change(run.iter().map(|change| &**change)).await {
            Ok(results) => outcomes.extend(results.into_iter().map(Ok)),
            Err(problem) if run.len() == 1 => outcomes.push(Err(problem.into())),
            Err(_) => {
                let (first, second) = run.split_at(run.len() / 2);
                runs.extend([second, first]);
            }
        }
    }
    outcomes
}
