//! Device-management MADs, by which a port tells of its SRP controllers.

use std::io;

use millrace_transport::mad::Mad;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const CLASS: u8 = 0x06;
const VERSION: u8 = 1;
const DATA: usize = 64;

const CLASS_PORT_INFO: u16 = 0x01;
const IO_UNIT_INFO: u16 = 0x10;
const IO_CONTROLLER_PROFILE: u16 = 0x11;
const SERVICE_ENTRIES: u16 = 0x12;

const BAD_METHOD: u16 = 0x0008;
const BAD_ATTRIBUTE: u16 = 0x000c;
const BAD_FIELD: u16 = 0x001c;
const NO_CONTROLLER: u16 = 0x0100;

const SLOT_PRESENT: u8 = 0x1;
const SLOT_ABSENT: u8 = 0xf;
const MAX_SLOTS: u8 = 255;
const SERVICES_PER_MAD: u8 = 4;
const SERVICE_PREFIX: &str = "SRP.T10:";
/// I/O class, subclass, protocol and its version.
const SRP: [u16; 4] = [0x0100, 0x609e, 0x0108, 0x0001];
/// Sends in both directions, and RDMA READs and WRITEs by the controller.
const OPERATIONS: u8 = 0x2b;
/// 4.096 µs × 2^18 is about a second.
const RESPONSE_TIME: u8 = 18;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireProfile {
    guid: U64,
    /// In the upper three bytes.
    vendor: U32,
    device: U32,
    _versions_and_subsystem: [u8; 12],
    kind: [U16; 4],
    _reserved_36: [u8; 4],
    send_queue_depth: U16,
    _reserved_42: u8,
    rdma_read_depth: u8,
    send_size: U32,
    rdma_size: U32,
    operations: u8,
    _reserved_53: u8,
    service_count: u8,
    _reserved_55: [u8; 9],
    name: [u8; 64],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireService {
    name: [u8; 40],
    id: U64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub guid: u64,
    /// The peer's text: it may hold anything.
    pub name: String,
    pub vendor_id: u32,
    pub device_id: u32,
    pub send_queue_depth: u16,
    pub rdma_read_depth: u8,
    /// The profile's send size: the largest IU that an initiator may send.
    pub max_it_iu_size: u32,
    pub max_rdma_size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    pub id_ext: u64,
    pub id: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    pub profile: Profile,
    pub services: Vec<Service>,
}

/// Always ends in a zero.
fn padded<const LEN: usize>(text: &str) -> [u8; LEN] {
    let (mut field, len) = ([0; LEN], text.floor_char_boundary(LEN - 1));
    field[..len].copy_from_slice(&text.as_bytes()[..len]);
    field
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// The answer of a port that has `controllers`, in slots from 1. `change_id` changes with them.
pub fn answer(request: &Mad, controllers: &[Controller], change_id: u16) -> Mad {
    let in_slot = |slot: u32| match u8::try_from(slot) {
        Ok(slot @ 1..) => controllers.get(usize::from(slot) - 1).ok_or(NO_CONTROLLER),
        _ => Err(BAD_FIELD),
    };
    let modifier = request.modifier();
    let data = match (request.method(), request.attribute()) {
        (Mad::GET, CLASS_PORT_INFO) => Ok(vec![1, VERSION, 0, 0, 0, 0, 0, RESPONSE_TIME]),
        (Mad::GET, IO_UNIT_INFO) => Ok(unit_info(controllers.len(), change_id)),
        (Mad::GET, IO_CONTROLLER_PROFILE) => in_slot(modifier).map(profile),
        (Mad::GET, SERVICE_ENTRIES) => in_slot(modifier >> 16).and_then(|controller| {
            let [_, _, last, first] = modifier.to_be_bytes().map(usize::from);
            let asked = controller.services.get(first..=last);
            let fits = |it: &&[Service]| (1..=SERVICES_PER_MAD.into()).contains(&it.len());
            asked.filter(fits).map(services).ok_or(BAD_FIELD)
        }),
        (Mad::GET | Mad::SET, _) => Err(BAD_ATTRIBUTE),
        _ => Err(BAD_METHOD),
    };
    let mut response = request.response(data.as_ref().err().copied().unwrap_or(0));
    response.put(DATA, &data.unwrap_or_default());
    response
}

fn unit_info(controllers: usize, change_id: u16) -> Vec<u8> {
    let slots = u8::try_from(controllers).unwrap_or(MAX_SLOTS);
    let state = |index: u8| if index < slots { SLOT_PRESENT } else { SLOT_ABSENT };
    let pairs = (0..=MAX_SLOTS).step_by(2).map(|index| state(index) << 4 | state(index + 1));
    change_id.to_be_bytes().into_iter().chain([slots, 0]).chain(pairs).collect()
}

fn profile(Controller { profile, services }: &Controller) -> Vec<u8> {
    let wire = WireProfile {
        guid: profile.guid.into(),
        vendor: (profile.vendor_id << 8).into(),
        device: profile.device_id.into(),
        kind: SRP.map(U16::new),
        send_queue_depth: profile.send_queue_depth.into(),
        rdma_read_depth: profile.rdma_read_depth,
        send_size: profile.max_it_iu_size.into(),
        rdma_size: profile.max_rdma_size.into(),
        operations: OPERATIONS,
        service_count: services.len().try_into().unwrap_or(u8::MAX),
        name: padded(&profile.name),
        ..FromZeros::new_zeroed()
    };
    wire.as_bytes().to_vec()
}

fn services(services: &[Service]) -> Vec<u8> {
    let wire = |Service { id_ext, id }: &Service| WireService {
        name: padded(&format!("{SERVICE_PREFIX}{id_ext:016x}")),
        id: (*id).into(),
    };
    services.iter().map(wire).collect::<Vec<_>>().as_bytes().to_vec()
}

fn get(attribute: u16, modifier: u32) -> Mad {
    Mad::request(CLASS, VERSION, Mad::GET, attribute, modifier)
}

/// The request that only a port with an I/O unit answers with success.
pub fn probe() -> Mad {
    get(IO_UNIT_INFO, 0)
}

/// A port's SRP controllers, by way of `ask`.
pub fn enumerate(mut ask: impl FnMut(&Mad) -> io::Result<Mad>) -> io::Result<Vec<Controller>> {
    let unit = ask(&probe())?;
    if unit.status() != 0 {
        return Err(io::Error::new(io::ErrorKind::NotFound, "no SRP target answers MADs there"));
    }
    // Linux answers for empty slots too, so only this list is believed.
    let present = |index: &u8| {
        let pair = unit.0[DATA + 4 + usize::from(index / 2)];
        pair >> (4 - index % 2 * 4) & 0x0f == SLOT_PRESENT
    };
    let mut controllers = Vec::new();
    for slot in (0..unit.0[DATA + 2]).filter(present).map(|index| index + 1) {
        let answer = ask(&get(IO_CONTROLLER_PROFILE, slot.into()))?;
        let wire: WireProfile = zerocopy::transmute!(answer.field::<128>(DATA));
        if answer.status() != 0 || wire.kind[2] != SRP[2] {
            continue;
        }
        let mut services = Vec::new();
        for first in (0..wire.service_count).step_by(SERVICES_PER_MAD.into()) {
            let last = first.saturating_add(SERVICES_PER_MAD).min(wire.service_count) - 1;
            let answer = ask(&get(SERVICE_ENTRIES, u32::from_be_bytes([0, slot, last, first])))?;
            let entries: [WireService; 4] = zerocopy::transmute!(answer.field::<192>(DATA));
            let asked = entries.iter().take(usize::from(last - first) + 1);
            services.extend(asked.filter(|_| answer.status() == 0).filter_map(|entry| {
                let id_ext =
                    u64::from_str_radix(text(&entry.name).strip_prefix(SERVICE_PREFIX)?, 16);
                Some(Service { id_ext: id_ext.ok()?, id: entry.id.get() })
            }));
        }
        let profile = Profile {
            guid: wire.guid.get(),
            name: text(&wire.name),
            vendor_id: wire.vendor.get() >> 8,
            device_id: wire.device.get(),
            send_queue_depth: wire.send_queue_depth.get(),
            rdma_read_depth: wire.rdma_read_depth,
            max_it_iu_size: wire.send_size.get(),
            max_rdma_size: wire.rdma_size.get(),
        };
        controllers.push(Controller { profile, services });
    }
    Ok(controllers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn controller(guid: u64) -> Controller {
        let name = format!("target {guid}");
        let profile = Profile { guid, name, max_it_iu_size: 4148, ..Profile::default() };
        Controller { profile, services: (0..guid).map(|id| Service { id_ext: guid, id }).collect() }
    }

    #[test]
    fn any_number_of_controllers_and_services_is_listed() {
        for count in [0, 1, 2, 9, 255] {
            let controllers: Vec<_> = (1..=count).map(controller).collect();
            let listed = enumerate(|request| Ok(answer(request, &controllers, 0))).unwrap();
            assert_eq!(listed, controllers);
        }
    }

    #[test]
    fn attributes_have_the_standards_layout() {
        let data = |attribute, modifier| {
            answer(&get(attribute, modifier), &[controller(1)], 7).0[DATA..].to_vec()
        };
        assert_eq!(data(CLASS_PORT_INFO, 0)[..8], [1, 1, 0, 0, 0, 0, 0, 18]);
        assert_eq!(data(IO_UNIT_INFO, 0)[..6], [0, 7, 1, 0, 0x1f, 0xff]);
        let profile = data(IO_CONTROLLER_PROFILE, 1);
        assert_eq!(profile[28..36], [1, 0, 0x60, 0x9e, 1, 8, 0, 1]);
        assert_eq!(profile[44..48], 4148u32.to_be_bytes());
        assert_eq!((profile[54], &profile[64..73]), (1, &b"target 1\0"[..]));
        assert_eq!(data(SERVICE_ENTRIES, 1 << 16)[..25], *b"SRP.T10:0000000000000001\0");
    }

    #[test]
    fn bad_requests_get_their_status() {
        let status = |request| answer(&request, &[controller(9)], 0).status();
        assert_eq!(status(get(0x99, 0)), BAD_ATTRIBUTE);
        assert_eq!(status(Mad::request(CLASS, VERSION, Mad::SET, IO_UNIT_INFO, 0)), BAD_ATTRIBUTE);
        assert_eq!(status(Mad::request(CLASS, VERSION, 0x05, IO_UNIT_INFO, 0)), BAD_METHOD);
        assert_eq!(status(get(IO_CONTROLLER_PROFILE, 2)), NO_CONTROLLER);
        assert_eq!(status(get(IO_CONTROLLER_PROFILE, 0)), BAD_FIELD);
        for range in [0x0400, 0x0001, 0x0002, 0x0908] {
            assert_eq!(status(get(SERVICE_ENTRIES, 1 << 16 | range)), BAD_FIELD);
        }
    }
}
