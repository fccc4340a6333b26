//! What arrives from this machine: shared-memory rings, their control packets, and NBD requests.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use millrace_bdev::RamBdev;
use millrace_initiator::host::serve_nbd;
use millrace_transport::fuzzing;

use crate::{block_on, converse};

const RINGS: u8 = 0;
const PACKET: u8 = 1;
const NBD: u8 = 2;

pub fn run(input: &[u8]) {
    match input {
        [RINGS, steps @ ..] => fuzzing::rings(steps),
        [PACKET, packet @ ..] => fuzzing::packet(packet),
        [NBD, requests @ ..] => block_on(nbd(requests)),
        _ => {}
    }
}

async fn nbd(requests: &[u8]) {
    let (kernel, ours) = UnixStream::pair().expect("sockets");
    let disk = Arc::new(RamBdev::new(64 << 10, 512).expect("a disk"));
    serve_nbd(ours, disk, Box::new(())).await.expect("a server");
    let replies = converse(kernel, requests).await;
    assert!(replies.is_empty() || replies.starts_with(&0x6744_6698_u32.to_be_bytes()));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let request =
        |command: u32| [0x2560_9513, command, 0, 1, 0, 512, 512].map(u32::to_be_bytes).concat();
    let step = |action: u8, [_, high, middle, low]: [u8; 4]| {
        [action, high, middle, low, 9, 0, 0, 0, 0, 0, 0, 0]
    };
    let (fill, drain) = (step(0xfd, [0, 0, 1, 0xf0]), step(0xfe, [0, 0, 2, 0]));
    let mut seeds = vec![
        [&[RINGS], [fill, drain].repeat(5).as_flattened()].concat(),
        [
            &[RINGS],
            [step(0, [0, 0, 0x10, 0]), drain, fill, fill, step(0, [0; 4]), fill].as_flattened(),
        ]
        .concat(),
        [vec![NBD], request(1), vec![7; 512], [0, 3, 4, 6, 2].map(request).concat()].concat(),
    ];
    seeds.extend((1..=6).map(|kind| vec![PACKET, 1, kind, 0, 0, 0, 0]));
    seeds
}
