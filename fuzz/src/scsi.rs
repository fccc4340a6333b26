//! CDBs and parameter lists from two hosts, and a target's answers as an initiator reads them.

use millrace_scsi::{Sense, reply};

use crate::host::{Host, hex};
use crate::{GAP, block_on, judge, messages};

/// A message is a byte that picks the host and the sizes, a CDB, and data-out.
const CDB_LEN: usize = 16;
const ROOMS: [usize; 4] = [1 << 16, 0, 3, 700];
const FROM_SECOND_HOST: u8 = 4;
/// Data-out is repeated to fill this many blocks, unless they are none.
const BLOCKS_SHIFT: u8 = 5;

pub fn run(input: &[u8]) {
    if let Some(sense) = Sense::parse(input) {
        assert_eq!(Sense::parse(sense.encode(true).as_bytes()), Some(sense));
    }
    let _ = (reply::Capacity::parse(input), reply::BlockLimits::parse(input));
    let _ = (reply::Caching::parse(input), reply::unit_designator(input), reply::luns(input));
    block_on(async {
        let luns = judge::luns();
        let hosts = [Host::new(1, luns.clone()).await, Host::new(7, luns).await];
        for message in messages(input) {
            let Some((&choice, rest)) = message.split_first() else { continue };
            let (cdb, list) = rest.split_at(rest.len().min(CDB_LEN));
            let out = match usize::from(choice >> BLOCKS_SHIFT) {
                0 => list.to_vec(),
                blocks => list.iter().copied().cycle().take(blocks * 512).collect(),
            };
            let host = &hosts[usize::from(choice & FROM_SECOND_HOST != 0)];
            host.attentions().await;
            judge::check(host, cdb, out, ROOMS[usize::from(choice & 3)]).await;
        }
    });
}

fn message(choice: u8, mut cdb: Vec<u8>, list: &[u8]) -> Vec<u8> {
    cdb.resize(CDB_LEN, 0);
    [&[choice], &cdb[..], list].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (maps, mut seeds) = block_on(async {
        let (host, mut answers) = (judge::host().await, Vec::new());
        for question in
            ["12 01 83 00ff 00", "12 01 b0 00ff 00", "1a 00 08 00 ff 00", "03 000000 ff 00"]
        {
            answers.push(host.ask(question).await.expect("an answer"));
        }
        (judge::usage_maps(&host).await, answers)
    });
    seeds.extend(maps.iter().map(|usage| {
        let action = if judge::has_service_actions(usage[0]) { usage[1] & 0x1f } else { 0 };
        message(1 << BLOCKS_SHIFT, vec![usage[0], action], &[1])
    }));
    seeds.extend(judge::valid_lists().into_iter().map(|(mut cdb, at, list)| {
        cdb[at] = list.len().try_into().expect("a short list");
        message(0, cdb, &list)
    }));
    let reserve = |choice, action: &str, keys: &str| {
        message(
            choice,
            hex(&format!("5f {action} 0000 00000018 00")),
            &hex(&format!("{keys} 0000000000000000")),
        )
    };
    let contest = [
        reserve(0, "00 00", "0000000000000000 0000000000000001"),
        reserve(FROM_SECOND_HOST, "00 00", "0000000000000000 0000000000000002"),
        reserve(0, "01 01", "0000000000000001 0000000000000000"),
        reserve(FROM_SECOND_HOST, "04 01", "0000000000000002 0000000000000001"),
    ];
    seeds.push(contest.join(GAP));
    seeds
}
