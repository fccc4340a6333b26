//! Commands that report on a unit or on the target.

use millrace_bdev::IoError;

use super::{BY_OPCODE, COMMANDS, Cdb, Command, find, inquiry, pad};
use crate::context::{Context, Port};
use crate::task::Done;
use crate::wire::{be16, be32, be64, flag, put, put_len};
use crate::{Code, Identity, Lun, Nexus, Sense, SenseKey};

/// Answers for a LUN that leads to no unit (SAM-5 5.11).
pub async fn unmapped(nexus: &Nexus, bytes: &[u8], mut port: Port<'_>) -> Done {
    let (cdb, absent) = (pad(bytes), Sense::illegal(Code::LUN_NOT_SUPPORTED));
    if !matches!(cdb[0], 0x03 | 0x12 | 0xa0) {
        return Err(absent.into());
    }
    find(&cdb)?.check(&cdb, bytes.len())?;
    match cdb {
        [0x03, format, ..] => port.reply(absent.encode(format != 0).as_bytes(), cdb[4]).await,
        [0x12, 0, 0, ..] => {
            let mut data = inquiry::standard(&Identity::new([0; 16], ""));
            data[0] = 0x7f;
            port.reply(&data, be16(&cdb, 3)).await
        }
        [0x12, 1, 0, ..] => port.reply(&[0x7f, 0, 0, 1, 0], be16(&cdb, 3)).await,
        [0x12, ..] => Err(absent.into()),
        _ => list_luns(nexus, &cdb, port).await,
    }
}

pub async fn test_unit_ready(context: Context<'_>) -> Done {
    match context.unit().bdev().is_ready() {
        true => Ok(0),
        false => Err(Sense::of(IoError::Offline, true).into()),
    }
}

pub async fn request_sense(mut context: Context<'_>) -> Done {
    let attention = context.unit().change(|state| state.take_attention(context.login()));
    let sense = attention.unwrap_or(Sense::new(SenseKey::NO_SENSE, Code::NO_ADDITIONAL_SENSE));
    let data = sense.encode(context.bit(1, 0));
    context.port.reply(data.as_bytes(), context.cdb[4]).await
}

pub async fn report_luns(context: Context<'_>) -> Done {
    list_luns(context.nexus(), &context.cdb, context.port).await
}

async fn list_luns(nexus: &Nexus, cdb: &Cdb, mut port: Port<'_>) -> Done {
    let mut data = vec![0; 8];
    match cdb[2] {
        0 | 2 => {
            for (_, unit, _) in nexus.luns().iter() {
                unit.change(|state| {
                    let host = state.hosts.get_mut(&nexus.login());
                    host.into_iter().for_each(|host| host.forget(Code::REPORTED_LUNS_CHANGED));
                });
            }
            // Read afresh, so that a change whose attention was just cleared is in the list.
            data.extend(nexus.luns().iter().flat_map(|(lun, ..)| Lun::new(lun).to_wire()));
        }
        // There are no well-known units.
        1 => {}
        _ => return Err(Sense::bad_cdb(2).into()),
    }
    let len = data.len() - 8;
    put::<4>(&mut data, 0, len);
    port.reply(&data, be32(cdb, 6)).await
}

pub async fn read_capacity_10(mut context: Context<'_>) -> Done {
    if !context.bit(8, 0) && be32(&context.cdb, 2) != 0 {
        return Err(Sense::bad_cdb(2).into());
    }
    let (geometry, mut data) = (context.geometry(), [0; 8]);
    put::<4>(&mut data, 0, geometry.blocks.saturating_sub(1));
    put::<4>(&mut data, 4, geometry.block_len);
    context.port.reply(&data, 8u8).await
}

pub async fn read_capacity_16(mut context: Context<'_>) -> Done {
    if !context.bit(14, 0) && be64(&context.cdb, 2) != 0 {
        return Err(Sense::bad_cdb(2).into());
    }
    let (geometry, mut data) = (context.geometry(), [0; 32]);
    put::<8>(&mut data, 0, geometry.blocks.saturating_sub(1));
    put::<4>(&mut data, 8, geometry.block_len);
    put::<1>(&mut data, 13, (geometry.physical_block_len / geometry.block_len).max(1).ilog2());
    data[14] =
        flag(geometry.can_discard, 0x80 | flag(context.unit().bdev().discard_zeroes(), 0x40));
    context.port.reply(&data, be32(&context.cdb, 10)).await
}

/// REPORT SUPPORTED OPERATION CODES, from the table that dispatches them.
pub async fn supported_commands(mut context: Context<'_>) -> Done {
    let (cdb, with_timeouts) = (context.cdb, context.bit(2, 7));
    let can_unmap = context.geometry().can_discard;
    let is_shared = context.unit().is_shared();
    let has_journal = context.unit().persistence.is_some();
    let has_groups = context.unit().state().ports.is_asymmetric();
    let offered = |command: &&Command| match (command.usage[0], command.action) {
        _ if is_shared && !command.can_be_shared() => false,
        (0x42, _) => can_unmap,
        (0x9c, _) => has_journal,
        (0xa3 | 0xa4, Some(0x0a)) => has_groups,
        _ => true,
    };
    // No particular timeout is promised or recommended.
    let timeouts: &[u8] = if with_timeouts { &[0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] } else { &[] };
    let mut data = vec![0; 4];
    let family = BY_OPCODE[usize::from(cdb[3])];
    match (cdb[2] & 7, family.first().map(|command| command.action.is_some())) {
        (0, _) => {
            for command in COMMANDS.iter().filter(offered) {
                let flags = flag(with_timeouts, 0x02) | flag(command.action.is_some(), 0x01);
                let action = command.action.unwrap_or(0);
                data.extend([command.usage[0], 0, 0, action, 0, flags, 0, command.len]);
                data.extend(timeouts);
            }
            put_len::<4>(&mut data, 0);
        }
        (1, Some(true)) | (2, Some(false)) | (4.., _) => {
            return Err(Sense::bad_cdb_bit(2, 2).into());
        }
        (option, _) => {
            let action = if option == 1 { 0 } else { be16(&cdb, 4) };
            data[1] = 0x01;
            let mut candidates = family.iter().filter(offered);
            if let Some(command) = candidates.find(|it| action == u16::from(it.action.unwrap_or(0)))
            {
                data[1] = flag(with_timeouts, 0x80) | 0x03;
                data[3] = command.len;
                data.extend(command.usage[..command.len.into()].iter().chain(timeouts));
            }
        }
    }
    context.port.reply(&data, be32(&cdb, 6)).await
}

/// REPORT SUPPORTED TASK MANAGEMENT FUNCTIONS.
pub async fn supported_functions(mut context: Context<'_>) -> Done {
    let allocation_len = be32(&context.cdb, 6);
    if allocation_len < 4 {
        return Err(Sense::bad_cdb(6).into());
    }
    // ABORT TASK, ABORT TASK SET, CLEAR TASK SET and LOGICAL UNIT RESET.
    let mut data = vec![0xd8, 0, 0, 0];
    if context.bit(2, 7) {
        data.resize(16, 0);
        put_len::<1>(&mut data, 3);
    }
    context.port.reply(&data, allocation_len).await
}
