//! The rings and the control socket, under a peer that writes whatever it likes.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use millrace_reactor::{Buf, Region};

use super::control;
use super::ring::{Direction, MAX_MESSAGE_LEN, REGION_LEN, Ring};
use crate::fabric::Span;

/// Each step is 12 bytes: what to do, a 3-byte offset, and 8 bytes to put there.
pub fn rings(steps: &[u8]) {
    let region = Arc::new(Region::shareable(REGION_LEN).expect("memory"));
    let whole = Buf::from_region(region.clone());
    let [mut writer, mut reader] =
        [(); 2].map(|()| Ring::new(region.clone(), Direction::ToListener));
    for &[action, high, middle, low, ref value @ ..] in steps.as_chunks::<12>().0 {
        let number = u32::from_be_bytes([0, high, middle, low]);
        let len = number % (u32::try_from(MAX_MESSAGE_LEN).expect("a short message") + 9);
        // On the heap and no longer than is asked for, so that the sanitizer sees an overrun.
        let mut bytes = vec![value[0]; len as usize];
        let span = Span { start: bytes.as_mut_ptr(), len, key: 0 };
        for _ in 0..=action >> 2 {
            match action & 3 {
                0 => whole.write(number as usize % (REGION_LEN - value.len()), value),
                // SAFETY: the span is a live vector.
                1 => _ = unsafe { writer.write(span, Span::EMPTY) },
                _ => {
                    // SAFETY: the span is a live vector.
                    let read = unsafe { reader.read(span) };
                    assert!(read.ok().flatten().is_none_or(|read| read <= len));
                }
            }
        }
    }
}

/// One packet on the control socket.
pub fn packet(bytes: &[u8]) {
    let (mut theirs, ours) = UnixStream::pair().expect("sockets");
    theirs.write_all(&bytes[..bytes.len().min(1024)]).expect("room for a packet");
    drop(control::receive(ours));
}
