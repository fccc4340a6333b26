//! A host that sends any CDB over shared memory, and neither retries nor fences.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use millrace_reactor::{Buf, timeout};
use millrace_scsi::{Lun, Sense, SenseKey, TaskAttribute, TaskFunction, cdb};
use millrace_srp::protocol::*;
use millrace_transport::{Access, Connection, Destination, Exposure, QueueShape, Route};

const PATIENCE: Duration = Duration::from_secs(90);
const DATA_IN_LEN: usize = 4096;

#[derive(Debug)]
pub struct ScsiAnswer {
    /// For task management, the response code.
    pub status: u8,
    pub sense: Option<Sense>,
    pub data: Vec<u8>,
}

/// Its commands go to LUN 0. It lives on the calling poller.
pub struct ScsiHost {
    connection: Connection,
    tags: Cell<u64>,
    exposed: RefCell<HashMap<u64, (Buf, Exposure)>>,
}

impl ScsiHost {
    /// Logs in with an ID that is all `host`, and waits until the unit is ready.
    pub async fn connect(socket: &Path, host: u8) -> Self {
        let login = LoginRequest::new(PortId([host; 16]), PortId::default(), 512);
        let shape = QueueShape { receives: 140, message_len: 256, align_at: None };
        let route = Route::resolve(&Destination::Shm(socket.into())).await.expect("a route");
        let (connection, _) =
            route.connect(shape, &login.encode(LoginForm::RdmaCm)).await.expect("a login");
        let this = Self { connection, tags: Cell::new(0), exposed: RefCell::default() };
        crate::rig::eventually("the unit to be ready", async || {
            this.run(&cdb::test_unit_ready(), &[]).await.status == 0
        })
        .await;
        this
    }

    /// Does not wait. A command with no data-out gets room for 4 KiB of data-in.
    pub async fn send(&self, bytes: &[u8], out: &[u8]) {
        let tag = self.tags.replace(self.tags.get() + 1);
        let (len, access) =
            if out.is_empty() { (DATA_IN_LEN, Access::Write) } else { (out.len(), Access::Read) };
        let buf = self.connection.buffer(len).await.expect("a buffer");
        buf.write(0, out);
        let exposure = self.connection.expose(&buf, access).await.expect("a key");
        let (direct, none) = (Descriptor::Direct(exposure.segment), Descriptor::None);
        let (data_out, data_in) = if out.is_empty() { (none, direct) } else { (direct, none) };
        let mut cdb = [0; 16];
        cdb[..bytes.len()].copy_from_slice(bytes);
        let command = Command {
            tag,
            lun: Lun::new(0),
            attribute: TaskAttribute::Simple,
            revoke: false,
            cdb,
            data_out,
            data_in,
        };
        self.exposed.borrow_mut().insert(tag, (buf, exposure));
        self.connection
            .send(command.encode(&mut [0; IMMEDIATE_OFFSET as usize]))
            .await
            .expect("a connection");
    }

    /// The next response; `None` if the connection has closed, or `limit` has passed.
    pub async fn answer_within(&self, limit: Duration) -> Option<ScsiAnswer> {
        let iu = timeout(limit, self.connection.receive()).await?.ok()?.payload().to_vec();
        let Ok(TargetIu::Response(response)) = TargetIu::parse(&iu) else { return None };
        let (mut data, lent) = (Vec::new(), self.exposed.borrow_mut().remove(&response.tag));
        if let Some((buf, exposure)) = lent {
            self.connection.revoke(exposure).await;
            data = buf.to_vec();
        }
        let status = response.code.map_or(response.status, |code| code.0);
        Some(ScsiAnswer { status, sense: Sense::parse(response.sense), data })
    }

    pub async fn answer(&self) -> Option<ScsiAnswer> {
        self.answer_within(PATIENCE).await
    }

    /// Sends it again after a unit attention or ABORTED COMMAND, as any host does.
    pub async fn run(&self, cdb: &[u8], out: &[u8]) -> ScsiAnswer {
        loop {
            self.send(cdb, out).await;
            let answer = self.answer().await.expect("a response");
            let key = answer.sense.map(|sense| sense.key);
            if !matches!(key, Some(SenseKey::UNIT_ATTENTION | SenseKey::ABORTED_COMMAND)) {
                return answer;
            }
        }
    }

    pub async fn reset(&self) -> ScsiAnswer {
        let iu = TaskManagement::encode(u64::MAX, Lun::new(0), TaskFunction::LogicalUnitReset);
        self.connection.send(&iu).await.expect("a connection");
        self.answer().await.expect("a response")
    }

    pub fn is_connected(&self) -> bool {
        self.connection.is_open()
    }
}
