//! Simple reads and writes that a disk in memory serves within one call.
//!
//! Nothing else runs on the poller meanwhile, so they need no task and no entry at the station.
//! Whatever is unusual is declined with nothing changed, and goes by way of [`Session::begin`].

use std::rc::Rc;

use millrace_reactor::Buf;

use crate::commands::{self, Cdb, Command, Handler, read_write};
use crate::state::View;
use crate::station::Attachment;
use crate::transfer::CHUNK_LEN;
use crate::{Lun, Session};

impl Attachment {
    /// The command, if there is plainly nothing in the way of a simple one.
    #[inline(always)]
    pub(crate) fn admits(&self, view: &View, cdb: &Cdb, len: usize) -> Option<&'static Command> {
        let command = commands::find(cdb).ok()?;
        let is_clear = self.barriers.get() == 0
            && view.grants.contains(command.needs)
            && command.check(cdb, len).is_ok();
        is_clear.then_some(command)
    }
}

impl Session {
    /// Gives `send` the data of a READ of exactly `len` bytes. True if it took it, in which case
    /// the status is GOOD.
    #[inline]
    pub fn read_at_once(
        &self,
        lun: Lun,
        cdb: &Cdb,
        len: usize,
        send: &mut dyn FnMut(Buf) -> bool,
    ) -> bool {
        self.locate(lun, cdb, len, |handler| matches!(handler, Handler::Read))
            .is_some_and(|(attachment, offset)| attachment.station.channel.lend(offset, len, send))
    }

    /// True if it was a WRITE of exactly `data`, and has ended with GOOD status.
    #[inline]
    pub fn write_at_once(&self, lun: Lun, cdb: &Cdb, data: &Buf) -> bool {
        self.locate(lun, cdb, data.len(), |handler| matches!(handler, Handler::Write))
            .is_some_and(|(attachment, offset)| attachment.station.channel.store(offset, data))
    }

    #[inline(always)]
    fn locate(
        &self,
        lun: Lun,
        cdb: &Cdb,
        len: usize,
        is_expected: impl FnOnce(Handler) -> bool,
    ) -> Option<(Rc<Attachment>, u64)> {
        let attachment = self.0.attachment(lun.number()?)?;
        let view = attachment.view();
        attachment.admits(&view, cdb, cdb.len()).filter(|it| is_expected(it.handler))?;
        let (span, force) = read_write::decode(cdb, &view).ok()?;
        let is_one_piece = (1..=CHUNK_LEN).contains(&len) && read_write::transfer_len(span) == len;
        let needs_flush = force && view.modes.write_cache;
        (is_one_piece && !needs_flush && !view.held).then_some((attachment, span.start))
    }
}
