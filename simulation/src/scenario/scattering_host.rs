//! An SRP host that sends what ours never does and Linux's may: tables of descriptors, in the IU
//! or outside it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use millrace_bdev::{Channel, IoError, IoResult, Pending, Request};
use millrace_reactor::{Buf, MAX_BUFFER_LEN};
use millrace_scsi::cdb::{self, Cdb};
use millrace_scsi::{Sense, SenseKey, Status};
use millrace_srp::protocol::{
    COMMAND_LEN, DESCRIPTOR_LEN, LoginForm, LoginRequest, LoginResponse, PortId, TargetIu,
};
use millrace_transport::{Access, Closed, RemoteSegment};

use super::caller::{Caller, Dialect, Line, Offer};
use super::host::{Attachment, Habits, Host};
use super::srp::{GUID, PORT};
use crate::oracle::BLOCK_LEN;
use crate::{chance, report};

const MAX_SEGMENTS: usize = 12;
pub const SCATTERED_IU_LEN: u32 = (COMMAND_LEN + 20 + MAX_SEGMENTS * DESCRIPTOR_LEN) as u32;
/// A command's buffer holds its IU, then its table, then its data.
const TABLE_AT: usize = 512;
const DATA_AT: usize = 1024;

pub fn host(machine: usize) -> Host {
    let longest_blocks = (MAX_BUFFER_LEN - DATA_AT) / BLOCK_LEN;
    // It does not look for a loss of power, so its flushes would promise nothing.
    let (_flush, mix) = Habits::USUAL_MIX.split_last().expect("it is not empty");
    let habits = Habits { machine, pollers: 1, longest_blocks, mix, is_patient: true };
    Host { habits, attach: Box::new(move || Some(Arc::new(Login(machine)))) }
}

struct Login(usize);

impl Attachment for Login {
    fn open(&self) -> Rc<dyn Channel> {
        let (own, target) = (PortId::new(self.0 as u64, 0), PortId::new(GUID, GUID));
        let login = LoginRequest::new(own, target, SCATTERED_IU_LEN);
        let dialect = Dialect {
            port: PORT,
            reply_len: 128,
            greet: Box::new(move |_| login.encode(LoginForm::RdmaCm)),
            credits: |acceptance, _| {
                LoginResponse::parse(acceptance).expect("SRP").credits as usize
            },
            tag: |reply| u64::from_be_bytes(*reply[8..].first_chunk().expect("a whole IU")),
        };
        Rc::new(Scatterer { caller: Caller::new(self.0, dialect), tags: Cell::new(0) })
    }
}

struct Scatterer {
    caller: Caller,
    tags: Cell<u64>,
}

fn descriptor(RemoteSegment { address, key, len }: RemoteSegment) -> Vec<u8> {
    [&address.to_be_bytes()[..], &key.to_be_bytes(), &len.to_be_bytes()].concat()
}

impl Scatterer {
    /// `None` if the command should be sent again.
    async fn attempt(
        &self,
        line: &Line,
        (cdb, access, buf): &(Cdb, Access, Buf),
    ) -> Result<Option<IoResult>, Closed> {
        let room = line.connection.buffer(DATA_AT + buf.len()).await?;
        let cutting = (BLOCK_LEN, MAX_SEGMENTS);
        let mut data = Offer::new(line, room.slice(DATA_AT..), *access, cutting).await?;
        if *access == Access::Read {
            data = data.holding(&buf.to_vec());
        }
        let entries: Vec<_> = data.segments.iter().copied().flat_map(descriptor).collect();
        let place = room.slice(TABLE_AT..TABLE_AT + entries.len());
        let table = Offer::new(line, place, Access::Read, (1, 1)).await?.holding(&entries);
        let count = data.segments.len();
        let listed = if chance::one_in(2) { count } else { chance::below(count) };
        report::count(if listed == count {
            "SRP tables in the IU"
        } else {
            "SRP tables outside the IU"
        });

        let tag = self.tags.replace(self.tags.get() + 1) + 1;
        let mut iu = vec![0; COMMAND_LEN];
        iu[0] = 0x02;
        iu[5..8].copy_from_slice(&match access {
            Access::Read => [0x20, listed as u8, 0],
            Access::Write => [0x02, 0, listed as u8],
        });
        iu[8..16].copy_from_slice(&tag.to_be_bytes());
        iu[32..].copy_from_slice(cdb);
        iu.extend(descriptor(table.segments[0]));
        iu.extend((buf.len() as u32).to_be_bytes());
        iu.extend(&entries[..listed * DESCRIPTOR_LEN]);
        let reply = line.call(tag, &room, &iu).await?;

        table.withdraw(line).await;
        let bytes = data.withdraw(line).await;
        let Ok(TargetIu::Response(response)) = TargetIu::parse(&reply) else {
            panic!("a response")
        };
        Ok(match (Status(response.status), Sense::parse(response.sense).map(|it| it.key)) {
            (Status::GOOD, _) => {
                buf.write(0, &bytes);
                Some(Ok(()))
            }
            (Status::TASK_ABORTED, _) | (_, Some(SenseKey::UNIT_ATTENTION)) => None,
            _ => Some(Err(IoError::Failed)),
        })
    }
}

impl Channel for Scatterer {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let (offset, len) = request.range();
        let (lba, blocks) = (offset / BLOCK_LEN as u64, (len as usize / BLOCK_LEN) as u32);
        let command = match request {
            Request::Read { buf, .. } => (cdb::read(lba, blocks), Access::Write, buf),
            Request::Write { buf, stability, .. } => {
                (cdb::write(lba, blocks, stability), Access::Read, buf)
            }
            _ => return Pending::done(Err(IoError::Unsupported)),
        };
        Pending::spawn(move || async move {
            loop {
                let attempt = async |line: &Line| self.attempt(line, &command).await;
                if let Some(result) = self.caller.persist(attempt).await {
                    return result;
                }
            }
        })
    }
}
