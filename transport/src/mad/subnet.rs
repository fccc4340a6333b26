//! Finding ports through an InfiniBand subnet's administrator (SA).

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::umad::{self, Address, Agent, Port, Role};
use super::{Client, Mad, TRY_LIMIT, Way};
use crate::Gid;

const SA_CLASS: u8 = 0x03;
const SA_VERSION: u8 = 2;
const GET_TABLE: u8 = 0x12;
const PATH_RECORD: u16 = 0x35;
const SA_LIMIT: Duration = Duration::from_secs(1);

// Offsets in an SA datagram, and then in a path record.
const RECORD_WORDS: usize = 44;
const COMPONENTS: usize = 48;
const RECORDS: usize = 56;
const DESTINATION_GID: usize = 8;
const SOURCE_GID: usize = 24;
const DESTINATION_LID: usize = 40;
const PATH_COUNT: usize = 49;
const PKEY: usize = 50;
const SERVICE_LEVEL: usize = 53;
const RECORD_LEN: usize = 64;

// Bits that say which fields of the record a query fixes.
const BY_DESTINATION_GID: u64 = 1 << 2;
const BY_SOURCE_GID: u64 = 1 << 3;
const BY_PATH_COUNT: u64 = 1 << 12;

/// A port that this machine has a path to.
pub struct SubnetPort {
    pub gid: Gid,
    pub pkey: u16,
    pub client: Client,
}

struct PathRecord {
    gid: Gid,
    pkey: u16,
    address: Address,
}

fn active_ports() -> io::Result<Vec<Port>> {
    let mut ports = umad::ports();
    ports.retain(|port| port.is_infiniband && port.active);
    if ports.is_empty() {
        let why = "this machine has no active InfiniBand port; on RoCE, name the host";
        return Err(io::Error::new(io::ErrorKind::NotFound, why));
    }
    Ok(ports)
}

/// One path to `destination`, or to every port that can be reached.
fn paths(from: &Port, destination: Option<Gid>) -> io::Result<Vec<PathRecord>> {
    let mut query = Mad::request(SA_CLASS, SA_VERSION, GET_TABLE, PATH_RECORD, 0);
    let components = BY_SOURCE_GID | BY_PATH_COUNT | destination.map_or(0, |_| BY_DESTINATION_GID);
    query.put(COMPONENTS, &components.to_be_bytes());
    query.put(RECORDS + DESTINATION_GID, &destination.unwrap_or(Gid::UNSPECIFIED).octets());
    query.put(RECORDS + SOURCE_GID, &from.gid.octets());
    query.put(RECORDS + PATH_COUNT, &[1]);
    // The SA is in the default partition, of which a port may be only a limited member.
    let index_of = |pkey: u16| {
        let index = from.pkeys.iter().position(|own| (own ^ pkey) & 0x7fff == 0);
        index.and_then(|index| index.try_into().ok()).unwrap_or(0)
    };
    let manager = Address::of_lid(from.subnet_manager.0, from.subnet_manager.1, index_of(0xffff));
    let agent = Agent::open(from, SA_CLASS, SA_VERSION, Role::Asks { segmented: true })?;
    let table = agent
        .ask_within(manager, &query, SA_LIMIT)
        .map_err(|_| io::Error::other("the subnet manager does not answer; is opensm running?"))?;
    let read = |record: Mad| {
        let [lid, pkey] = [DESTINATION_LID, PKEY].map(|at| u16::from_be_bytes(record.field(at)));
        let address = Address::of_lid(lid, record.0[SERVICE_LEVEL] & 0x0f, index_of(pkey));
        (lid != 0).then(|| PathRecord { gid: record.field(DESTINATION_GID).into(), pkey, address })
    };
    Ok(records(&table).into_iter().filter_map(read).collect())
}

/// The path records in the SA's answer, each padded with zeroes.
pub fn records(table: &[u8]) -> Vec<Mad> {
    let head = Mad::from_start(table);
    let stride = usize::from(u16::from_be_bytes(head.field(RECORD_WORDS))) * 8;
    if head.status() != 0 || stride < RECORD_LEN {
        return Vec::new();
    }
    table.get(RECORDS..).unwrap_or_default().chunks_exact(stride).map(Mad::from_start).collect()
}

fn asker(port: &Port, class: u8) -> io::Result<Arc<Agent>> {
    Agent::open(port, class, 1, Role::Asks { segmented: false }).map(Arc::new)
}

fn reach(agent: &Arc<Agent>, PathRecord { gid, pkey, address }: PathRecord) -> SubnetPort {
    SubnetPort { gid, pkey, client: Client(Way::InfiniBand(agent.clone(), address)) }
}

pub(super) fn find(gid: Gid, class: u8) -> io::Result<SubnetPort> {
    for port in active_ports()? {
        if let Some(path) = paths(&port, Some(gid))?.pop() {
            return Ok(reach(&asker(&port, class)?, path));
        }
    }
    Err(io::Error::new(io::ErrorKind::NotFound, "the subnet manager knows no path to that GID"))
}

/// The ports on this machine's InfiniBand subnets that answer a `probe` with success.
///
/// All are asked, since a user-space agent cannot set the capability bit that would single it out.
pub fn walk_subnets(probe: impl Fn() -> Mad) -> io::Result<Vec<SubnetPort>> {
    let mut found: Vec<SubnetPort> = Vec::new();
    for port in active_ports()? {
        let mut paths = paths(&port, None)?;
        paths.retain(|path| found.iter().all(|known| known.gid != path.gid));
        let requests: Vec<_> = paths.iter().map(|path| (path.address, probe())).collect();
        let agent = asker(&port, probe().0[1])?;
        let answers = agent.ask_all(&requests, TRY_LIMIT);
        let succeeded = |answer: &Vec<u8>| Mad::from_start(answer).status() == 0;
        let willing = paths.into_iter().zip(answers).filter(|(_, it)| it.iter().any(succeeded));
        found.extend(willing.map(|(path, _)| reach(&agent, path)));
    }
    Ok(found)
}
