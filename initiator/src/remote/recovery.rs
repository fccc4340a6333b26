//! What becomes of a command that takes too long: abort, then reset, then reconnect.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use millrace_reactor::{now, sleep, timeout, warn_limited};
use millrace_scsi::TaskFunction;

use super::session::Session;

const CHECK_PERIOD: Duration = Duration::from_secs(1);
pub(super) const MANAGEMENT_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn watch(session: Rc<Session>) {
    let closed = async { _ = session.connection.closing().await };
    closed.or(async { session.connection.close(patrol(&session).await) }).await;
}

/// Returns, with the reason, when only a new login can help.
async fn patrol(session: &Session) -> &'static str {
    let mut starved_since = None;
    loop {
        sleep(CHECK_PERIOD).await;
        let is_overdue = |since| now() - since >= session.command_timeout;
        starved_since = session.is_starved().then(|| starved_since.unwrap_or_else(now));
        if starved_since.is_some_and(is_overdue) {
            return "the target grants no credits";
        }
        let mut overdue = Vec::new();
        session.each_outstanding(|tag, sent| overdue.extend(is_overdue(sent).then_some(tag)));
        if !overdue.is_empty() {
            let (count, peer) = (overdue.len(), session.connection.path().peer);
            warn_limited!("{count} commands to {peer} have timed out; aborting them");
        }
        for tag in overdue {
            if end(session, tag).await.is_none() {
                return "a command timed out, and could not be aborted";
            }
        }
    }
}

async fn end(session: &Session, tag: u64) -> Option<()> {
    let outstanding = || {
        let mut tags = Vec::new();
        session.each_outstanding(|tag, _| tags.push(tag));
        tags
    };
    let manage = |function| timeout(MANAGEMENT_LIMIT, session.manage(function));
    if outstanding().contains(&tag) && manage(TaskFunction::AbortTask(tag)).await? {
        session.mark_aborted(tag);
    }
    let before_reset = outstanding();
    if before_reset.contains(&tag) {
        manage(TaskFunction::LogicalUnitReset).await?.then_some(())?;
        before_reset.into_iter().for_each(|tag| session.mark_aborted(tag));
    }
    Some(())
}
