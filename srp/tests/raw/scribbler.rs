//! A peer that speaks the shared-memory fabric's own packets, and abuses its memory.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use millrace_lab::rig::{Rig, eventually};
use millrace_transport::Destination;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::client::{Client, login};

const RINGS_LEN: u64 = 2 * (136 << 10);
const FIRST_RECORD: u64 = 4096;
const WAKE: [u8; 2] = [1, 6];

fn memory(len: u64, seals: SealFlags) -> File {
    let file = File::from(memfd_create("scribbler", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(len).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

fn hello(rig: &Rig, rings: &File) -> OwnedFd {
    let Destination::Shm(path) = &rig.to else { panic!("a shared-memory rig") };
    let socket = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
    net::connect(&socket, &net::SocketAddrUnix::new(path).unwrap()).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut extras, fds) = (SendAncillaryBuffer::new(&mut space), [rings.as_fd()]);
    extras.push(SendAncillaryMessage::ScmRights(&fds));
    let packet = [&[1, 1], &login(1)[..]].concat();
    net::sendmsg(&socket, &[IoSlice::new(&packet)], &mut extras, SendFlags::empty()).unwrap();
    socket
}

async fn until_hung_up(socket: &OwnedFd) {
    let next = || net::recv(socket, &mut [0; 256], RecvFlags::DONTWAIT).map(|(_, len)| len);
    eventually("a hang-up", async || matches!(next(), Ok(0) | Err(rustix::io::Errno::CONNRESET)))
        .await;
}

pub async fn corrupt_rings_and_packets(rig: &Rig) {
    let bystander = Client::connect(&rig.to, &login(2)).await;
    for unusable in [memory(RINGS_LEN, SealFlags::empty()), memory(4096, SealFlags::SHRINK)] {
        until_hung_up(&hello(rig, &unusable)).await;
    }
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let rings = memory(RINGS_LEN, SealFlags::SHRINK);
        let socket = hello(rig, &rings);
        eventually("the login", async || rig.target.sessions().await.len() == 2).await;
        let mut noise = vec![0; usize::try_from(RINGS_LEN).unwrap()];
        random.fill(&mut noise);
        let packet = match round % 3 {
            0 => vec![1, random.u8(7..), 0, 0],
            1 => rings.write_all_at(&noise, 0).map(|()| WAKE.to_vec()).unwrap(),
            _ => {
                // A well-formed record of a senseless command, and then nonsense.
                noise[..9].copy_from_slice(&[65, 0, 0, 0, 0, 0, 0, 0, 0x02]);
                rings.write_all_at(&noise[..8192], FIRST_RECORD).map(|()| WAKE.to_vec()).unwrap()
            }
        };
        let _ = net::send(&socket, &packet, SendFlags::NOSIGNAL);
        until_hung_up(&socket).await;
        eventually("the logout", async || rig.target.sessions().await.len() == 1).await;
    }
    assert_eq!(bystander.read(0, 1).await, [0; 512]);
}
