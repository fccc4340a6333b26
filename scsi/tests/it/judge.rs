//! What makes an answer to any command sound. The fuzz target uses this too.

use std::sync::Arc;

use millrace_bdev::RamBdev;
use millrace_scsi::*;

use crate::host::*;

const DISK_BLOCKS: u32 = 64;

pub fn luns() -> LunMap {
    let bdev = Arc::new(RamBdev::new(u64::from(DISK_BLOCKS) * 512, 512).unwrap());
    let unit = stored_unit(bdev, &Arc::default(), &Arc::default(), "boot").unwrap();
    unit.set_ports(vec![PortGroup { id: 1, ports: vec![1], ..PortGroup::default() }]);
    map(&[&unit])
}

pub async fn host() -> Host {
    let host = Host::new(1, luns()).await;
    host.write(0, &pattern(DISK_BLOCKS as usize * 512)).await.unwrap();
    host
}

/// Every supported command's usage map, as the unit itself reports it.
pub async fn usage_maps(host: &Host) -> Vec<Vec<u8>> {
    let mut maps = Vec::new();
    for entry in host.ask("a3 0c 00 00 0000 0000ffff 00 00").await.unwrap()[4..].chunks(8) {
        let one = format!("a3 0c 03 {:02x} 00{:02x} 000000ff 00 00", entry[0], entry[3]);
        maps.push(host.ask(&one).await.unwrap()[4..].to_vec());
    }
    maps
}

pub fn has_service_actions(opcode: u8) -> bool {
    matches!(opcode, 0x5e | 0x5f | 0x83 | 0x84 | 0x9e | 0xa3 | 0xa4)
}

async fn snapshot(host: &Host) -> Vec<Reply> {
    let mut all = vec![host.read(0, DISK_BLOCKS).await];
    for question in
        ["1a 00 3f 00 ff 00", "5e 03 0000000000 ffff 00", "a3 0a 00000000 000000ff 00 00"]
    {
        all.push(host.ask(question).await);
    }
    all
}

/// Valid commands that take a parameter list, and where the CDB gives its length's last byte.
pub fn valid_lists() -> Vec<(Vec<u8>, usize, Vec<u8>)> {
    let (naa, id) = ("66".repeat(16), format!("0400000000000000 {}", "07".repeat(16)));
    [
        ("42 00 00000000 00 0000 00", 8, "0026 0020 00000000 0000000000000001 00000002 00000000 0000000000000009 00000001 00000000".into()),
        ("15 10 0000 00 00", 4, "00000008 00000040 00000200 0a0a 26 10 08 40 0000 ffff 0000".into()),
        ("55 10 0000000000 0000 00", 8, "0000000000000000 0a0a 22 10 08 40 0000 ffff 0000".into()),
        ("5f 00 00 0000 00000000 00", 8, format!("0000000000000000 0000000000000001 00000000 08000000 00000018 {id}")),
        ("5f 07 01 0000 00000000 00", 8, format!("0000000000000001 0000000000000002 00000001 00000018 {id}")),
        ("a4 0a 00000000 00000000 00 00", 9, "00000000 01000001".into()),
        (
            "83 00 0000000000000000 00000000 00 00",
            13,
            format!("01000020 00000000 0000001c 00000000 e4000000 01030010 {naa} 00000000 00000200 02000018 00000000 00000004 0000000000000001 0000000000000003"),
        ),
    ]
    .map(|(cdb, at, list): (_, _, String)| (hex(cdb), at, hex(&list)))
    .into()
}

pub async fn check(host: &Host, cdb: &[u8], out: Vec<u8>, room: usize) {
    let before = snapshot(host).await;
    let mut data = Data { out, room, ..Data::default() };
    let Outcome::Ended(ending) = host.exchange(cdb, &mut data).await else { panic!("no response") };
    if ending.status != Status::GOOD {
        assert!(snapshot(host).await == before, "{ending:?} changed something");
    }
    let sense = Sense::parse(ending.sense.as_bytes());
    assert_eq!(sense.is_some(), ending.status == Status::CHECK_CONDITION);
    let Some(sense) = sense else { return };
    let (in_cdb, len) = match sense.code {
        Code::INVALID_FIELD_IN_CDB => (true, cdb.len().max(2)),
        Code::INVALID_FIELD_IN_PARAMETER_LIST => (false, data.fetched),
        _ => {
            return assert!(!matches!(
                sense.key,
                SenseKey::HARDWARE_ERROR | SenseKey::MEDIUM_ERROR | SenseKey::NO_SENSE
            ));
        }
    };
    let field = sense.field.expect("a field pointer");
    assert_eq!((sense.key, field.in_cdb), (SenseKey::ILLEGAL_REQUEST, in_cdb));
    assert!(usize::from(field.byte) < len, "{sense:?}");
}
