//! The packets on a connection's Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socket_with,
};

/// Changes with the packets or the layout of the rings.
const VERSION: u8 = 1;
const MAX_PACKET_LEN: usize = 256;

/// `Fd` is borrowed for sending, and owned on arrival.
pub(super) enum Packet<Fd> {
    Hello {
        rings: Fd,
        private_data: Vec<u8>,
    },
    Accept(Vec<u8>),
    Reject(Vec<u8>),
    /// Offers a pool that lies at `address` in the sender. A byte on `receipt` says it is mapped.
    Map {
        key: u32,
        address: u64,
        pool: Fd,
        receipt: Fd,
    },
    Unmap {
        key: u32,
    },
    Wake,
}

pub(super) fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// Never blocks.
pub(super) fn send(socket: impl AsFd, packet: &Packet<BorrowedFd<'_>>) -> io::Result<()> {
    let (key_bytes, address_bytes);
    let (kind, fields, fds): (u8, [&[u8]; 2], &[BorrowedFd<'_>]) = match packet {
        Packet::Hello { rings, private_data } => (1, [private_data, &[]], &[*rings]),
        Packet::Accept(private_data) => (2, [private_data, &[]], &[]),
        Packet::Reject(private_data) => (3, [private_data, &[]], &[]),
        Packet::Map { key, address, pool, receipt } => {
            (key_bytes, address_bytes) = (key.to_le_bytes(), address.to_le_bytes());
            (4, [&key_bytes, &address_bytes], &[*pool, *receipt])
        }
        Packet::Unmap { key } => {
            key_bytes = key.to_le_bytes();
            (5, [&key_bytes, &[]], &[])
        }
        Packet::Wake => (6, [&[], &[]], &[]),
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        extras.push(SendAncillaryMessage::ScmRights(fds));
    }
    let header = [VERSION, kind];
    let parts = [&header, fields[0], fields[1]].map(IoSlice::new);
    sendmsg(socket, &parts, &mut extras, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` if no packet is waiting. Never blocks.
pub(super) fn receive(socket: impl AsFd) -> io::Result<Option<Packet<OwnedFd>>> {
    let mut bytes = [0; MAX_PACKET_LEN];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = match recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extras, flags) {
        Ok(received) => received.bytes,
        Err(rustix::io::Errno::AGAIN) => return Ok(None),
        Err(rustix::io::Errno::CONNRESET) => 0,
        Err(error) => return Err(error.into()),
    };
    let mut fds = extras
        .drain()
        .filter_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(fds) => Some(fds),
            _ => None,
        })
        .flatten();
    let (kind, rest) = match &bytes[..len] {
        [] => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer disconnected")),
        [VERSION, kind, rest @ ..] => (*kind, rest),
        _ => return Err(io::Error::other("the peer is not this version of millrace")),
    };
    let mut parse = || {
        Some(match kind {
            1 => Packet::Hello { rings: fds.next()?, private_data: rest.to_vec() },
            2 => Packet::Accept(rest.to_vec()),
            3 => Packet::Reject(rest.to_vec()),
            4 => Packet::Map {
                key: u32::from_le_bytes(*rest.first_chunk()?),
                address: u64::from_le_bytes(rest[4..].try_into().ok()?),
                pool: fds.next()?,
                receipt: fds.next()?,
            },
            5 => Packet::Unmap { key: u32::from_le_bytes(rest.try_into().ok()?) },
            6 => Packet::Wake,
            _ => return None,
        })
    };
    parse().map(Some).ok_or_else(out_of_turn)
}

/// Waits on the calling poller for the next packet.
pub(super) async fn next(socket: impl AsFd) -> io::Result<Packet<OwnedFd>> {
    loop {
        millrace_reactor::ring::readable(&socket).await?;
        if let Some(packet) = receive(&socket)? {
            return Ok(packet);
        }
    }
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer sent a malformed packet")
}
