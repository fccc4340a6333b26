//! One request, top to bottom.

use millrace_meter::{Kind, Wait};
use millrace_reactor::Buf;
use millrace_scsi::{Outcome, Status, Task, TaskAttribute, TaskResponse};
use millrace_transport::Message;

use super::channel::{Channel, InFlight};
use super::transfer::Data;
use crate::protocol::{Command, Descriptor, Response, ResponseCode, TaskManagement};

/// Carries out a read or write that need wait for nothing, all but its response, for which there is
/// then room. False, with nothing changed, for any other command.
#[inline]
pub(super) fn at_once(channel: &Channel, command: &Command, message: &Message) -> bool {
    let Channel { connection, session, gauge, counters, terms, .. } = channel;
    let Command { lun, ref cdb, attribute, .. } = *command;
    if attribute != TaskAttribute::Simple || gauge.is_limited() || !connection.has_room_for(2) {
        return false;
    }
    let write = |data: Buf| session.write_at_once(lun, cdb, &data).then_some(data.len());
    let (kind, descriptor, moved) = match (command.data_out, command.data_in) {
        (Descriptor::None, Descriptor::Direct(to)) => {
            let (len, send) = (to.len as usize, &mut |data| connection.try_write(data, to).is_ok());
            (Kind::Read, &command.data_in, session.read_at_once(lun, cdb, len, send).then_some(len))
        }
        (Descriptor::Immediate { len }, Descriptor::None) => {
            let (at, len) = (terms.immediate_offset_in(message.len(), len as usize), len as usize);
            let data = at.map(|at| message.payload().slice(at..at + len));
            (Kind::Write, &command.data_out, data.and_then(write))
        }
        (Descriptor::Direct(from), Descriptor::None) => {
            (Kind::Write, &command.data_out, connection.view(from).and_then(write))
        }
        _ => return false,
    };
    let Some(len) = moved else { return false };
    let counters = &mut *counters.borrow_mut();
    counters.commands += 1;
    counters.count_form(descriptor);
    *if kind == Kind::Read { &mut counters.bytes_in } else { &mut counters.bytes_out } +=
        len as u64;
    gauge.count(kind, len as u64, true);
    true
}

/// `message` is kept only if it holds the command's data or table.
pub(super) async fn execute(
    request: InFlight,
    command: Command,
    mut task: Task,
    message: Option<Message>,
) {
    let channel = &*request.0;
    let (kind, len) = weigh(&command);
    let operation = channel.gauge.begin();
    if channel.gauge.is_limited() {
        task.defer(channel.gauge.take_turn(kind, len)).await;
    }
    let mut data = Data::new(channel, &command, message);
    if data.locate(&command).await.is_err() {
        return;
    }
    let Outcome::Ended(ending) = task.execute(&command.cdb, &mut data).await else {
        return channel.end_silently();
    };
    let (data_out, data_in) = data.finish(ending.overflow);
    if ending.status != Status::GOOD {
        channel.counters.borrow_mut().failed_commands += 1;
    }
    let (tag, status, sense) = (command.tag, ending.status.code(), ending.sense.as_bytes());
    let response = Response { tag, status, data_out, data_in, sense, ..Response::default() };
    channel
        .gauge
        .waiting_for(Wait::Fabric, channel.respond(response, command.key_to_revoke()))
        .await;
    operation.end(kind, len, ending.status == Status::GOOD);
}

/// How a command counts in its host's statistics and limits.
#[inline]
fn weigh(command: &Command) -> (Kind, u64) {
    match command.cdb[0] {
        0x08 | 0x28 | 0xa8 | 0x88 => (Kind::Read, command.data_in.data_len().into()),
        // WRITE, WRITE AND VERIFY, ORWRITE and COMPARE AND WRITE.
        0x0a | 0x2a | 0xaa | 0x8a | 0x2e | 0xae | 0x8e | 0x8b | 0x89 => {
            (Kind::Write, command.data_out.data_len().into())
        }
        // UNMAP and WRITE SAME.
        0x42 | 0x41 | 0x93 => (Kind::Discard, 0),
        _ => (Kind::Other, 0),
    }
}

pub(super) async fn manage(request: InFlight, iu: TaskManagement) {
    let channel = &*request.0;
    channel.counters.borrow_mut().task_management += 1;
    let code = match iu.function {
        None => ResponseCode::UNSUPPORTED,
        Some(function) => match channel.session.manage(iu.lun, function).await {
            TaskResponse::Complete => ResponseCode::COMPLETE,
            TaskResponse::IncorrectLun | TaskResponse::Failed => ResponseCode::FAILED,
        },
    };
    channel.respond(Response { tag: iu.tag, code: Some(code), ..Response::default() }, None).await;
}
