//! Reads and writes of any length, on channels that take only so much at once.

use std::rc::Rc;

use millrace_bdev::{Channel, Pending, Request};
use millrace_reactor::MAX_BUFFER_LEN;

/// Like [`Channel::submit`], but the buffer may be longer than [`MAX_BUFFER_LEN`].
#[inline]
pub fn submit(channel: &Rc<dyn Channel>, request: Request) -> Pending {
    match &request {
        Request::Read { buf, .. } | Request::Write { buf, .. } if buf.len() > MAX_BUFFER_LEN => {
            submit_pieces(channel, buf.len(), &request)
        }
        _ => channel.clone().submit(request),
    }
}

#[cold]
fn submit_pieces(channel: &Rc<dyn Channel>, len: usize, whole: &Request) -> Pending {
    let piece = |at: usize| {
        let mut request = whole.clone();
        if let Request::Read { offset, buf } | Request::Write { offset, buf, .. } = &mut request {
            *offset = offset.saturating_add(at as u64);
            *buf = buf.slice(at..len.min(at + MAX_BUFFER_LEN));
        }
        channel.clone().submit(request)
    };
    let pieces: Vec<_> = (0..len).step_by(MAX_BUFFER_LEN).map(piece).collect();
    Pending::spawn(move || async move {
        let mut result = Ok(());
        // All of them are awaited, so that none lands after the failure is reported.
        for piece in pieces {
            result = result.and(piece.await);
        }
        result
    })
}
