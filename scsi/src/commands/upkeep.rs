//! Commands about the state of the medium: logs, defects, starting and stopping.

use super::read_write::span;
use crate::Sense;
use crate::context::Context;
use crate::state::Needs;
use crate::task::Done;
use crate::wire::{be16, be32, put_len};

const WRITE_ERRORS: u8 = 0x02;
const READ_ERRORS: u8 = 0x03;
const EXCEPTIONS: u8 = 0x2f;
const LOG_PAGES: [u8; 4] = [0x00, WRITE_ERRORS, READ_ERRORS, EXCEPTIONS];

pub async fn log_sense(mut context: Context<'_>) -> Done {
    let (cdb, failures) = (context.cdb, context.unit().state().failures);
    let (code, is_current_count) = (cdb[2] & 0x3f, cdb[2] >> 6 == 1);
    // The one counter on each error page is that of uncorrected errors.
    let counter = |count: u64| {
        let count = if is_current_count { count } else { 0 };
        [&[0, 6, 0, 8], &count.to_be_bytes()[..]].concat()
    };
    let (body, last_parameter) = match (code, cdb[3]) {
        (0x00, 0) => (LOG_PAGES.into(), 0),
        (0x00, 0xff) => {
            let others = LOG_PAGES[1..].iter().flat_map(|code| [*code, 0]);
            ([0, 0, 0, 0xff].into_iter().chain(others).collect(), 0)
        }
        (WRITE_ERRORS, 0) => (counter(failures.writes), 6),
        (READ_ERRORS, 0) => (counter(failures.reads), 6),
        // No failure is predicted, and the temperature is unknown.
        (EXCEPTIONS, 0) => (vec![0, 0, 0x03, 3, 0, 0, 0xff], 0),
        _ if LOG_PAGES.contains(&code) => return Err(Sense::bad_cdb(3).into()),
        _ => return Err(Sense::bad_cdb_bit(2, 5).into()),
    };
    if be16(&cdb, 5) > last_parameter {
        return Err(Sense::bad_cdb(5).into());
    }
    let mut page = [&[0x80 | code | cdb[3] & 0x40, cdb[3], 0, 0], &body[..]].concat();
    put_len::<2>(&mut page, 2);
    context.port.reply(&page, be16(&cdb, 7)).await
}

/// Both lists are empty, in whichever format is asked for.
pub async fn read_defect_data(mut context: Context<'_>) -> Done {
    let cdb = context.cdb;
    let (at, len, allocation_len) = match cdb[0] {
        0x37 => (2u16, 4, be16(&cdb, 7).into()),
        _ => (1, 8, be32(&cdb, 6)),
    };
    let wanted = cdb[usize::from(at)];
    if wanted & 7 == 7 {
        return Err(Sense::bad_cdb_bit(at, 2).into());
    }
    context.port.reply(&[0, wanted, 0, 0, 0, 0, 0, 0][..len], allocation_len).await
}

/// GOOD, as opposed to CONDITION MET, says that the blocks were not all put in a cache.
pub async fn pre_fetch(context: Context<'_>) -> Done {
    Ok(span(&context.cdb, &context.view()).map(|_| 0)?)
}

/// The unit stops only for the host that asks, so one that shuts down stops nobody else's disk.
pub async fn start_stop(context: Context<'_>) -> Done {
    let (condition, no_flush) = (context.cdb[4] >> 4, context.bit(4, 2));
    let stopped = match condition {
        0 if context.bit(4, 1) => return Err(Sense::bad_cdb_bit(4, 1).into()),
        0 => !context.bit(4, 0),
        // Active, idle, standby and their timers: all of them leave the unit ready.
        0x1..=0x3 | 0x7 | 0xa | 0xb => false,
        _ => return Err(Sense::bad_cdb_bit(4, 7).into()),
    };
    if stopped || condition != 0 {
        context.seat.require(Needs::WRITE_RIGHT)?;
        if !no_flush {
            context.seat.flush().await?;
        }
    }
    context.unit().change(|state| {
        state.hosts.get_mut(&context.login()).into_iter().for_each(|host| host.stopped = stopped);
    });
    Ok(0)
}
