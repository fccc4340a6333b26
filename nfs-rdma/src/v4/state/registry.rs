//! How clients and their sessions come and go (RFC 8881, sections 18.35 to 18.37 and 18.50).

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_config::rpc::NfsClientStatus;
use millrace_reactor::warn_limited;
use parking_lot::Mutex;

use super::{Channel, Client, Principal, Session, SessionId, State};
use crate::status::{Result, Status};
use crate::store;

const MAX_CLIENTS: usize = 8192;
/// Containers and guests may share their host's address.
const MAX_CLIENTS_PER_HOST: usize = 2048;
const MAX_SESSIONS_PER_CLIENT: usize = 8;
/// Past either of these, a new session gets only [`LEAST_SLOTS`].
const SLOTS_PER_HOST: usize = 4096;
const SLOTS_IN_ALL: usize = 65_536;
const LEAST_SLOTS: usize = 8;

struct Entry {
    client: Arc<Client>,
    sessions: Vec<Arc<Session>>,
    /// The number of its last CREATE_SESSION, and what that made.
    sequence: u32,
    last_made: Option<SessionTerms>,
}

/// The instances that go by one name: a client that has rebooted has both for a moment.
#[derive(Default, Clone, Copy)]
struct Instances {
    confirmed: Option<u64>,
    unconfirmed: Option<u64>,
}

#[derive(Default)]
pub struct Registry {
    entries: HashMap<u64, Entry>,
    owners: HashMap<Box<[u8]>, Instances>,
}

pub struct Exchange<'a> {
    pub owner: &'a [u8],
    pub verifier: [u8; 8],
    pub principal: Principal,
    pub address: IpAddr,
    /// Only looks up a client that is confirmed already.
    pub update: bool,
}

pub struct Registered {
    pub id: u64,
    pub next_sequence: u32,
    pub confirmed: bool,
}

#[derive(Clone, Copy)]
pub struct SessionTerms {
    pub id: SessionId,
    pub flags: u32,
    pub fore: Channel,
    pub back: Channel,
}

impl Entry {
    /// Only a session confirms a client.
    fn is_confirmed(&self) -> bool {
        self.last_made.is_some()
    }

    fn registered(&self) -> Registered {
        let next_sequence = self.sequence.wrapping_add(1);
        Registered { id: self.client.id, next_sequence, confirmed: self.is_confirmed() }
    }
}

impl Registry {
    fn instances(&self, owner: &[u8]) -> Instances {
        self.owners.get(owner).copied().unwrap_or_default()
    }

    fn of_host(&self, address: IpAddr) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(move |entry| entry.client.address == address)
    }

    fn spare_slots(&self, address: IpAddr) -> usize {
        let slots = |entry: &Entry| entry.sessions.iter().map(|it| it.fore.slots).sum::<usize>();
        let of_host = SLOTS_PER_HOST.saturating_sub(self.of_host(address).map(slots).sum());
        let of_all = SLOTS_IN_ALL.saturating_sub(self.entries.values().map(slots).sum());
        of_host.min(of_all).max(LEAST_SLOTS)
    }
}

impl State {
    /// Takes a client and its sessions out of service. Its holdings remain, to be released.
    fn remove(&self, registry: &mut Registry, id: u64) -> Option<Entry> {
        let entry = registry.entries.remove(&id)?;
        self.sessions.write().retain(|_, session| session.client.id != id);
        let instances = registry.owners.get_mut(&entry.client.owner)?;
        for instance in [&mut instances.confirmed, &mut instances.unconfirmed] {
            instance.take_if(|known| *known == id);
        }
        if instances.confirmed.or(instances.unconfirmed).is_none() {
            registry.owners.remove(&entry.client.owner);
        }
        Some(entry)
    }

    /// Like [`Self::remove`], but a client that was never confirmed has nothing to release.
    fn withdraw(&self, registry: &mut Registry, id: u64) -> Option<Arc<Client>> {
        self.remove(registry, id).filter(Entry::is_confirmed).map(|entry| entry.client)
    }

    /// Also gives an idle client of another principal that had the name, to be released.
    pub fn exchange_id(&self, asked: &Exchange) -> Result<(Registered, Option<Arc<Client>>)> {
        let mut registry = self.registry.lock();
        let instances = registry.instances(asked.owner);
        let mut displaced = None;
        match instances.confirmed.and_then(|id| registry.entries.get(&id)) {
            None if asked.update => return Err(Status::NoEntry),
            None => {}
            Some(entry @ Entry { client, .. }) => {
                let same_principal = client.principal == asked.principal;
                if same_principal && client.verifier == asked.verifier {
                    client.renew();
                    return Ok((entry.registered(), None));
                }
                if asked.update {
                    return Err(if same_principal { Status::NotSame } else { Status::NotOwner });
                }
                // Two machines with one host name would each take the other for its own reboot.
                let rebooted = same_principal && client.address == asked.address;
                if !rebooted && (client.holds_state() || !entry.sessions.is_empty()) {
                    warn_limited!(
                        "NFS: refused {}: it has the same name as {client}",
                        asked.address
                    );
                    return Err(Status::ClientInUse);
                }
                displaced = (!rebooted).then_some(client.id);
            }
        }
        instances.unconfirmed.map(|id| self.remove(&mut registry, id));
        let of_host = registry.of_host(asked.address).count();
        if registry.entries.len() >= MAX_CLIENTS || of_host >= MAX_CLIENTS_PER_HOST {
            warn_limited!("NFS: refused {} a client ID: there are too many", asked.address);
            return Err(Status::Delay);
        }
        let client = Arc::new(Client {
            id: u64::from_ne_bytes(store::random()),
            owner: asked.owner.into(),
            verifier: asked.verifier,
            principal: asked.principal,
            address: asked.address,
            lease: Duration::from_secs(self.lease_seconds.load(Relaxed)),
            born: Instant::now(),
            renewed: Mutex::new(Instant::now()),
            reclaimed: false.into(),
            recorded: false.into(),
            holdings: Mutex::default(),
        });
        registry.owners.entry(asked.owner.into()).or_default().unconfirmed = Some(client.id);
        let entry = Entry { client, sessions: Vec::new(), sequence: 0, last_made: None };
        let registered = registry.entries.entry(entry.client.id).or_insert(entry).registered();
        Ok((registered, displaced.and_then(|id| self.withdraw(&mut registry, id))))
    }

    /// Also gives the earlier instance that this one replaces, to be released.
    pub fn create_session(
        &self,
        (id, sequence): (u64, u32),
        principal: Principal,
        asked: Result<SessionTerms>,
    ) -> Result<(SessionTerms, Option<Arc<Client>>)> {
        let mut registry = self.registry.lock();
        let entry = registry.entries.get(&id).ok_or(Status::StaleClient)?;
        let client = entry.client.clone();
        if !entry.is_confirmed() && client.principal != principal {
            return Err(Status::ClientInUse);
        }
        match entry.last_made {
            Some(made) if sequence == entry.sequence => return Ok((made, None)),
            _ if sequence != entry.sequence.wrapping_add(1) => return Err(Status::Misordered),
            _ if entry.sessions.len() >= MAX_SESSIONS_PER_CLIENT => return Err(Status::NoSpace),
            _ => {}
        }
        let mut terms = asked?;
        terms.fore.slots = terms.fore.slots.min(registry.spare_slots(client.address));
        let earlier = registry.instances(&client.owner).confirmed.filter(|&other| other != id);
        let replaced = earlier.and_then(|other| self.withdraw(&mut registry, other));
        if let Some(instances) = registry.owners.get_mut(&client.owner) {
            instances.confirmed = Some(id);
            instances.unconfirmed.take_if(|known| *known == id);
        }
        client.renew();
        let session = Arc::new(Session::new(terms.id, client, terms.fore));
        self.sessions.write().insert(terms.id, session.clone());
        let entry = registry.entries.get_mut(&id).ok_or(Status::ServerFault)?;
        entry.sessions.push(session);
        (entry.sequence, entry.last_made) = (sequence, Some(terms));
        Ok((terms, replaced))
    }

    pub fn session(&self, id: &SessionId) -> Result<Arc<Session>> {
        self.sessions.read().get(id).cloned().ok_or(Status::BadSession)
    }

    pub fn destroy_session(&self, session: &Session) {
        let mut registry = self.registry.lock();
        self.sessions.write().remove(&session.id);
        if let Some(entry) = registry.entries.get_mut(&session.client.id) {
            entry.sessions.retain(|other| other.id != session.id);
        }
    }

    /// Gives the client, if it is to be released.
    pub fn destroy_client(&self, id: u64) -> Result<Option<Arc<Client>>> {
        let mut registry = self.registry.lock();
        let entry = registry.entries.get(&id).ok_or(Status::StaleClient)?;
        if !entry.sessions.is_empty() || entry.client.holds_state() {
            return Err(Status::ClientBusy);
        }
        Ok(self.withdraw(&mut registry, id))
    }

    pub(super) fn take_lapsed(&self) -> Vec<Arc<Client>> {
        let mut registry = self.registry.lock();
        let clients = registry.entries.values().map(|entry| &entry.client);
        let lapsed: Vec<_> =
            clients.filter(|it| it.lease_left().is_zero()).map(|it| it.id).collect();
        lapsed.into_iter().filter_map(|id| self.withdraw(&mut registry, id)).collect()
    }

    /// Ends a client's lease now; false if there is no such client. Blocks.
    pub fn expire(&self, id: u64) -> bool {
        let Some(client) = self.withdraw(&mut self.registry.lock(), id) else { return false };
        tracing::info!("NFS: {client} has been expired");
        self.release(&client);
        true
    }

    /// In order of address.
    pub fn clients(&self) -> Vec<NfsClientStatus> {
        let registry = self.registry.lock();
        let confirmed = registry.entries.values().filter(|entry| entry.is_confirmed());
        let mut reports: Vec<_> = confirmed.map(|it| it.client.report(it.sessions.len())).collect();
        reports.sort_by(|a, b| (a.address, &a.name).cmp(&(b.address, &b.name)));
        reports
    }
}
