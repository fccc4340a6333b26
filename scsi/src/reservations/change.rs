//! The service actions of PERSISTENT RESERVE OUT.

use super::{Kind, MAX_REGISTRANTS, Path, Reservation, Reservations};
use crate::task::Stop;
use crate::{Code, Sense, Status};

const CONFLICT: Stop = Stop::Status(Status::RESERVATION_CONFLICT);
/// Where the service action reservation key lies in the parameter list.
const ACTION_KEY_AT: usize = 8;

pub(crate) struct Request {
    pub from: Path,
    pub key: u64,
    pub action_key: u64,
    pub action: Action,
}

pub(crate) enum Action {
    Register(Registration),
    Reserve(Kind),
    /// `None` is a type or scope that no reservation has.
    Release(Option<Kind>),
    Clear,
    /// The type matters only if the reservation is preempted; if it is bad, this says where.
    Preempt(Result<Kind, Sense>),
    Move {
        to: Path,
        unregister: bool,
        persist: bool,
    },
}

pub(crate) struct Registration {
    pub ignore_key: bool,
    pub persist: bool,
    /// The request's own port or, with ALL_TG_PT, all of them.
    pub ports: Vec<u16>,
    /// Initiators to register besides the one that asks (SPEC_I_PT).
    pub others: Vec<[u8; 16]>,
}

pub(crate) struct Change {
    pub next: Reservations,
    pub attentions: Vec<(Path, Code)>,
    /// Whose commands PREEMPT AND ABORT aborts.
    pub preempted: Vec<Path>,
    from: Path,
}

impl Reservations {
    pub fn apply(&self, request: &Request) -> Result<Change, Stop> {
        let &Request { from, key, action_key, ref action } = request;
        let mut change =
            Change { next: self.clone(), attentions: Vec::new(), preempted: Vec::new(), from };
        let own_key = self.keys.get(&from).copied();
        match action {
            Action::Register(it) if it.ignore_key || key == own_key.unwrap_or(0) => {
                change.register(it, action_key)?;
            }
            _ if own_key != Some(key) => return Err(CONFLICT),
            Action::Register(_) => return Err(CONFLICT),
            Action::Reserve(kind) => change.reserve(*kind)?,
            Action::Release(kind) => change.release(*kind)?,
            Action::Clear => {
                change.tell_the_others(Code::RESERVATIONS_PREEMPTED);
                (change.next.keys, change.next.reservation) = Default::default();
            }
            Action::Preempt(kind) => change.preempt(action_key, *kind)?,
            Action::Move { to, unregister, persist } => {
                change.hand_over(*to, action_key, *unregister)?;
                change.next.persist = *persist;
            }
        }
        if change.next.keys.len() > MAX_REGISTRANTS {
            return Err(Sense::illegal(Code::INSUFFICIENT_REGISTRATION_RESOURCES).into());
        }
        if !matches!(action, Action::Reserve(_) | Action::Release(_)) {
            change.next.generation = self.generation.wrapping_add(1);
        }
        Ok(change)
    }
}

impl Change {
    fn tell_the_others(&mut self, code: Code) {
        let others = self.next.keys.keys().filter(|path| **path != self.from);
        self.attentions.extend(others.map(|path| (*path, code)));
    }

    fn register(&mut self, registration: &Registration, key: u64) -> Result<(), Stop> {
        let on_ports =
            |initiator| registration.ports.iter().map(move |&port| Path { initiator, port });
        let was_registered = self.next.keys.contains_key(&self.from);
        if was_registered && !registration.others.is_empty() {
            return Err(Sense::bad_parameter(20).into());
        }
        if key == 0 && !was_registered {
            return Ok(());
        }
        for (index, other) in registration.others.iter().enumerate() {
            for path in on_ports(*other) {
                if self.next.keys.insert(path, key).is_some() {
                    return Err(Sense::bad_parameter(28 + 24 * index).into());
                }
            }
        }
        self.next.persist = registration.persist;
        for path in on_ports(self.from.initiator) {
            match key {
                0 => self.next.keys.remove(&path),
                _ => self.next.keys.insert(path, key),
            };
        }
        let keys = &self.next.keys;
        let is_orphaned =
            |it: &Reservation| it.holder.map_or(keys.is_empty(), |path| !keys.contains_key(&path));
        if self.next.reservation.as_ref().is_some_and(is_orphaned) {
            self.end_reservation();
        }
        Ok(())
    }

    fn end_reservation(&mut self) {
        if self.next.reservation.take().is_some_and(|it| it.kind.admits_registrants()) {
            self.tell_the_others(Code::RESERVATIONS_RELEASED);
        }
    }

    fn reserve(&mut self, kind: Kind) -> Result<(), Stop> {
        let wanted = Reservation::new(kind, self.from);
        if *self.next.reservation.get_or_insert(wanted) == wanted { Ok(()) } else { Err(CONFLICT) }
    }

    fn release(&mut self, kind: Option<Kind>) -> Result<(), Stop> {
        if self.next.is_holder(self.from) {
            if self.next.reservation.map(|it| it.kind) != kind {
                return Err(Sense::illegal(Code::INVALID_RELEASE_OF_RESERVATION).into());
            }
            self.end_reservation();
        }
        Ok(())
    }

    fn preempt(&mut self, key: u64, kind: Result<Kind, Sense>) -> Result<(), Stop> {
        let takes_reservation = self.next.holders_key() == Some(key);
        if key == 0 && !takes_reservation {
            return Err(Sense::bad_parameter(ACTION_KEY_AT).into());
        }
        let victims = self.next.keys.iter().filter(|(_, known)| key == 0 || **known == key);
        self.preempted = victims.map(|(path, _)| *path).collect();
        if self.preempted.is_empty() {
            return Err(CONFLICT);
        }
        if takes_reservation {
            self.preempted.retain(|path| *path != self.from);
        }
        for path in &self.preempted {
            self.next.keys.remove(path);
            if *path != self.from {
                self.attentions.push((*path, Code::REGISTRATIONS_PREEMPTED));
            }
        }
        if takes_reservation {
            let new = Reservation::new(kind?, self.from);
            if self.next.reservation.replace(new).is_some_and(|old| old.kind != new.kind) {
                self.tell_the_others(Code::RESERVATIONS_RELEASED);
            }
        } else if self.next.keys.is_empty() {
            self.next.reservation = None;
        }
        Ok(())
    }

    fn hand_over(&mut self, to: Path, key: u64, unregister: bool) -> Result<(), Stop> {
        let held = self.next.reservation.as_mut().filter(|it| it.holder == Some(self.from));
        let reservation = held.ok_or(CONFLICT)?;
        if key == 0 {
            return Err(Sense::bad_parameter(ACTION_KEY_AT).into());
        }
        if to.initiator == self.from.initiator {
            return Err(Sense::bad_parameter(24).into());
        }
        reservation.holder = Some(to);
        self.next.keys.entry(to).or_insert(key);
        if unregister {
            self.next.keys.remove(&self.from);
        }
        Ok(())
    }
}
