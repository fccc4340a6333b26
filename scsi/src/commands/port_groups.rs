//! REPORT and SET TARGET PORT GROUPS.

use crate::context::Context;
use crate::ports::Cause;
use crate::task::Done;
use crate::wire::{be16, be32, flag, put, put_len};
use crate::{AccessState, Code, Sense};

const UNSUPPORTED: Sense = Sense::bad_cdb_bit(1, 4);
const STATES: [AccessState; 4] = [
    AccessState::Optimized,
    AccessState::NonOptimized,
    AccessState::Standby,
    AccessState::Unavailable,
];
const MAX_LIST_LEN: usize = 4 + 4 * 1024;

pub async fn report(mut context: Context<'_>) -> Done {
    let ports = context.unit().state().ports.clone();
    if !ports.is_asymmetric() {
        return Err(UNSUPPORTED.into());
    }
    let mut data = vec![0; 4];
    if context.bit(1, 5) {
        data.extend([0x10, 0, 0, 0]);
    }
    for group in &ports.0 {
        let members = &group.configured.ports[..group.configured.ports.len().min(255)];
        let first = flag(group.configured.preferred, 0x80) | group.state as u8;
        // All four of the states are supported, and a change takes no time.
        let mut descriptor = [first, 0x0f, 0, 0, 0, group.cause as u8, 0, 0];
        put::<2>(&mut descriptor, 2, group.configured.id);
        put::<1>(&mut descriptor, 7, members.len());
        data.extend(descriptor);
        data.extend(
            members
                .iter()
                .flat_map(|port| u32::from(context.unit().port_number(*port)).to_be_bytes()),
        );
    }
    put_len::<4>(&mut data, 0);
    context.port.reply(&data, be32(&context.cdb, 6)).await
}

pub async fn set(mut context: Context<'_>) -> Done {
    if !context.unit().state().ports.is_asymmetric() {
        return Err(UNSUPPORTED.into());
    }
    let len = be32(&context.cdb, 6) as usize;
    if len > MAX_LIST_LEN || !len.is_multiple_of(4) {
        return Err(Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR).into());
    }
    let list = context.port.receive(len).await?;
    context.seat.proceed()?;
    context.unit().change(|state| {
        let (mut ports, mut named) = (state.ports.clone(), Vec::new());
        for (descriptor, at) in list.chunks(4).zip((0..).step_by(4)).skip(1) {
            let wanted = STATES.get(usize::from(descriptor[0] & 0x0f));
            let (wanted, id) = (*wanted.ok_or(Sense::bad_parameter(at))?, be16(descriptor, 2));
            let group =
                ports.0.iter_mut().find(|it| it.configured.id == id && !named.contains(&id));
            let group = group.ok_or(Sense::bad_parameter(at + 2))?;
            // Linux asks to activate any group that it is told to use, even one under maintenance.
            if group.configured.state == AccessState::Unavailable && wanted != group.state {
                return Err(Sense::bad_parameter(at).into());
            }
            if std::mem::replace(&mut group.state, wanted) != wanted {
                group.cause = Cause::Host;
            }
            named.push(id);
        }
        if ports != state.ports {
            state.ports = ports;
            state.alert(Code::ACCESS_STATE_CHANGED, Some(context.login()));
        }
        Ok(0)
    })
}
