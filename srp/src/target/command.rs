//! One request, top to bottom.

use millrace_scsi::{Outcome, Status, Task, TaskResponse};
use millrace_transport::Message;

use super::channel::InFlight;
use super::transfer::Data;
use crate::protocol::{Command, Response, ResponseCode, TaskManagement};

/// `message` is kept only if it holds the command's data or table.
pub(super) async fn execute(
    request: InFlight,
    command: Command,
    mut task: Task,
    message: Option<Message>,
) {
    let channel = &*request.0;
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
    channel
        .respond(Response { tag, status, data_out, data_in, sense, ..Response::default() })
        .await;
}

pub(super) async fn manage(request: InFlight, iu: TaskManagement) {
    let channel = &*request.0;
    channel.counters.borrow_mut().task_management += 1;
    let code = match iu.function {
        None => ResponseCode::UNSUPPORTED,
        Some(function) => match channel.session.manage(iu.lun, function).await {
            TaskResponse::Complete => ResponseCode::COMPLETE,
            TaskResponse::IncorrectLun => ResponseCode::FAILED,
        },
    };
    channel.respond(Response { tag: iu.tag, code: Some(code), ..Response::default() }).await;
}
