//! PERSISTENT RESERVE IN and OUT, RESERVE and RELEASE.

use millrace_reactor::{unblock, warn_limited};

use crate::context::Context;
use crate::quiesce::Order;
use crate::reservations::{
    Action, Change, Kind, MAX_REGISTRANTS, Path, Registration, Request, Reservations,
};
use crate::state::{Needs, State};
use crate::task::{Done, Stop};
use crate::wire::{array, be16, be32, be64, flag, put, put_len};
use crate::{Code, Sense, SenseKey, Status};

const CONFLICT: Stop = Stop::Status(Status::RESERVATION_CONFLICT);
const BAD_LENGTH: Sense = Sense::illegal(Code::PARAMETER_LIST_LENGTH_ERROR);
const TRANSPORT_ID_LEN: usize = 24;
const SRP: u8 = 0x04;
const MAX_LIST_LEN: usize = 28 + TRANSPORT_ID_LEN * MAX_REGISTRANTS;

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTER_REGARDLESS: u8 = 6;
const REGISTER_AND_MOVE: u8 = 7;

/// RESERVE and RELEASE. Beside persistent reservations, they follow SPC-4 5.13.3.
pub async fn reserve_or_release(context: Context<'_>) -> Done {
    let (login, path) = (context.login(), context.nexus().path());
    let _turn = context.unit().reserving.lock().await;
    context.unit().change(|state| {
        if !state.reservations.keys.is_empty() {
            let is_covered =
                state.reservations.reservation.is_some() && state.reservations.may_write(path);
            return if is_covered { Ok(0) } else { Err(CONFLICT) };
        }
        if context.cdb[0] & 1 != 0 {
            state.reserved_by.take_if(|holder| *holder == login);
        } else if state.hosts.contains_key(&login)
            && *state.reserved_by.get_or_insert(login) != login
        {
            return Err(CONFLICT);
        }
        Ok(0)
    })
}

/// The two kinds of reservation exclude each other, even for the holder.
fn persistent(state: &State) -> Result<&Reservations, Stop> {
    if state.reserved_by.is_some() { Err(CONFLICT) } else { Ok(&state.reservations) }
}

pub async fn persistent_in(mut context: Context<'_>) -> Done {
    let reservations = persistent(&context.unit().state())?.clone();
    let mut data = [reservations.generation.to_be_bytes(), [0; 4]].concat();
    let kind = reservations.reservation.map_or(0, |it| it.kind as u8);
    match context.cdb[1] {
        0 => data.extend(reservations.keys.values().flat_map(|key| key.to_be_bytes())),
        1 => {
            if let Some(key) = reservations.holders_key() {
                data.extend(key.to_be_bytes().into_iter().chain([0, 0, 0, 0, 0, kind, 0, 0]));
            }
        }
        2 => {
            // CRH, SPEC_I_PT, ALL_TG_PT and APTPL; commands that only look are allowed
            // under Write Exclusive; all six types.

            let data = [0, 8, 0x1d, 0xb0 | flag(reservations.persist, 0x01), 0xea, 0x01, 0, 0];
            return context.port.reply(&data, be16(&context.cdb, 7)).await;
        }
        _ => {
            for (path, key) in &reservations.keys {
                let mut descriptor = [0; 24 + TRANSPORT_ID_LEN];
                put::<8>(&mut descriptor, 0, *key);
                if reservations.is_holder(*path) {
                    descriptor[12..14].copy_from_slice(&[0x01, kind]);
                }
                put::<2>(&mut descriptor, 18, path.port);
                put_len::<4>(&mut descriptor, 20);
                descriptor[24] = SRP;
                descriptor[32..].copy_from_slice(&path.initiator);
                data.extend(descriptor);
            }
        }
    }
    put_len::<4>(&mut data, 4);
    context.port.reply(&data, be16(&context.cdb, 7)).await
}

/// The initiators named by the TransportIDs that follow a length field at `at`.
fn initiators(list: &[u8], at: usize) -> Result<Vec<[u8; 16]>, Sense> {
    let len = be32(list.get(..at + 4).ok_or(BAD_LENGTH)?, at) as usize;
    let ids = list[at + 4..].get(..len).filter(|_| len.is_multiple_of(TRANSPORT_ID_LEN));
    let (ids, _) = ids.ok_or(Sense::bad_parameter(at))?.as_chunks::<TRANSPORT_ID_LEN>();
    ids.iter()
        .enumerate()
        .map(|(index, id)| match id[0] {
            SRP => Ok(array(id, 8)),
            _ => Err(Sense::bad_parameter(at + 4 + index * TRANSPORT_ID_LEN)),
        })
        .collect()
}

fn parse(context: &Context<'_>, list: &[u8]) -> Result<Request, Sense> {
    let (from, action) = (context.nexus().path(), context.cdb[1]);
    let kind = match context.cdb[2] {
        0x10.. => Err(Sense::bad_cdb_bit(2, 7)),
        code => Kind::from_code(code).ok_or(Sense::bad_cdb_bit(2, 3)),
    };
    let mut ports = context.unit().state().ports.all();
    ports.retain(|port| *port != from.port);
    ports.push(from.port);
    let (names_others, all_ports) = (list[20] & 0x08 != 0, list[20] & 0x04 != 0);
    let action = match action {
        REGISTER_AND_MOVE => {
            let [initiator] = initiators(list, 20)?[..] else {
                return Err(Sense::bad_parameter(20));
            };
            let port = Some(be16(list, 18)).filter(|port| ports.contains(port));
            let to = Path { initiator, port: port.ok_or(Sense::bad_parameter(18))? };
            Action::Move { to, unregister: list[17] & 0x02 != 0, persist: list[17] & 0x01 != 0 }
        }
        _ if names_others && action != REGISTER => {
            return Err(Sense::bad_parameter_bit(20, 3));
        }
        _ if !names_others && list.len() != 24 => return Err(BAD_LENGTH),
        REGISTER | REGISTER_REGARDLESS => Action::Register(Registration {
            ignore_key: action == REGISTER_REGARDLESS,
            persist: list[20] & 0x01 != 0,
            ports: if all_ports { ports } else { vec![from.port] },
            others: if names_others { initiators(list, 24)? } else { Vec::new() },
        }),
        RESERVE => Action::Reserve(kind?),
        RELEASE => Action::Release(kind.ok()),
        CLEAR => Action::Clear,
        _ => Action::Preempt(kind),
    };
    Ok(Request { from, key: be64(list, 0), action_key: be64(list, 8), action })
}

pub async fn persistent_out(mut context: Context<'_>) -> Done {
    let len = be32(&context.cdb, 5) as usize;
    if !(24..=MAX_LIST_LEN).contains(&len) {
        return Err(BAD_LENGTH.into());
    }
    let list = context.port.receive(len).await?;
    let (request, unit) = (parse(&context, &list)?, context.unit());
    if matches!(&request.action, Action::Register(it) if !it.others.is_empty()) {
        context.seat.require(Needs::CONTROL)?;
    }
    let turn = unit.reserving.lock().await;
    context.seat.proceed()?;
    let before = persistent(&unit.state())?.clone();
    let Change { next, attentions, preempted, .. } = before.apply(&request)?;
    if let Some(persistence) = unit.persistence.clone().filter(|_| next != before) {
        let record = next.clone();
        let save = move || {
            // A save can fail after its rename. The old record must then be the one that counts.
            persistence
                .save_reservations(&record)
                .inspect_err(|_| drop(persistence.save_reservations(&before)))
        };
        unblock(save).await.map_err(|error| {
            warn_limited!("cannot store the reservations of {unit:?}: {error}");
            Sense::new(SenseKey::HARDWARE_ERROR, Code::INTERNAL_TARGET_FAILURE)
        })?;
    }
    unit.change(|state| {
        state.reservations = next;
        for host in state.hosts.values_mut() {
            let path = host.id.path();
            attentions.iter().filter(|(to, _)| *to == path).for_each(|(_, code)| host.alert(*code));
        }
    });
    let fenced =
        (context.cdb[1] == PREEMPT_AND_ABORT).then(|| unit.drain(&Order::Fence(preempted)));
    drop(turn);
    if let Some(fenced) = fenced {
        fenced.await;
    }
    Ok(0)
}
