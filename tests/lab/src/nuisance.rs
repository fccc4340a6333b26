//! A host that behaves badly, from a thread of its own, until it is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use millrace_reactor::{block_on, sleep};
use millrace_scsi::cdb;
use millrace_scsi::{Lun, TaskAttribute};
use millrace_srp::protocol::{Command, Descriptor, LoginForm, LoginRequest, PortId};
use millrace_transport::{Access, Connection, Destination, DialError, QueueShape, Route};

use crate::rig::GUID;
use crate::wait_until;

const READ_BLOCKS: u32 = 2048;
const READS: u64 = 100;

#[derive(Default)]
struct State {
    stopping: AtomicBool,
    logins: AtomicU64,
}

pub struct Nuisance {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

async fn log_in(to: &Destination, host: u64) -> Result<Connection, DialError> {
    let route = Route::resolve(to).await?;
    let request = LoginRequest::new(PortId::new(u64::MAX, host), PortId::new(GUID, GUID), 512);
    let login = request.encode(LoginForm::for_peer(&route.path.peer));
    let shape = QueueShape { receives: 1, message_len: 256, align_at: None };
    Ok(route.connect(shape, &login).await?.0)
}

impl Nuisance {
    /// It asks for 100 MiB, and never takes a response.
    pub fn that_stops_reading(to: Destination) -> Self {
        Self::start(1, async move |state| {
            let connection = log_in(&to, 1).await.expect("a login");
            let buf = connection.buffer(READ_BLOCKS as usize * 512).await.expect("a buffer");
            let exposure = connection.expose(&buf, Access::Write).await.expect("a key");
            for tag in 0..READS {
                let command = Command {
                    tag,
                    lun: Lun::new(0),
                    attribute: TaskAttribute::Simple,
                    cdb: cdb::read(0, READ_BLOCKS),
                    data_out: Descriptor::None,
                    data_in: Descriptor::Direct(exposure.segment),
                    revoke: false,
                };
                connection.send(command.encode(&mut [0; _])).await.expect("a send");
            }
            state.logins.store(1, SeqCst);
            while !state.stopping.load(SeqCst) {
                sleep(Duration::from_millis(20)).await;
            }
        })
    }

    /// It logs in and out without a pause, and has been doing so for a while when this returns.
    pub fn that_comes_and_goes(to: Destination) -> Self {
        Self::start(40, async move |state| {
            while !state.stopping.load(SeqCst) {
                let connection = log_in(&to, 2).await.expect("a login");
                connection.close("it is done");
                connection.ended().await;
                state.logins.fetch_add(1, SeqCst);
            }
        })
    }

    fn start(logins: u64, body: impl AsyncFnOnce(&State) + Send + 'static) -> Self {
        let state = Arc::new(State::default());
        let shared = state.clone();
        let nuisance = Self { state, thread: Some(thread::spawn(move || block_on(body(&shared)))) };
        nuisance.wait_for_logins(logins);
        nuisance
    }

    #[track_caller]
    fn wait_for_logins(&self, count: u64) {
        wait_until("the nuisance to log in", || {
            assert!(!self.thread.as_ref().is_some_and(JoinHandle::is_finished), "it has failed");
            self.state.logins.load(SeqCst) >= count
        });
    }
}

impl Drop for Nuisance {
    fn drop(&mut self) {
        self.state.stopping.store(true, SeqCst);
        if !thread::panicking() {
            self.thread.take().map(JoinHandle::join).transpose().expect("the nuisance's thread");
        }
    }
}
