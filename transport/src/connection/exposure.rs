//! Opening a buffer to the peer for the length of one request.

use millrace_reactor::Buf;

use super::send::span;
use super::{Closed, Connection, Ticket, len32};
use crate::fabric::Work;
use crate::limits::MemoryModel;
use crate::mkey_cache::Window;
use crate::{Access, RemoteSegment};

/// A buffer that the peer can reach. It stays with the connection until revoked or torn down.
pub(super) struct Open {
    pub window: Option<Window>,
    pub buf: Buf,
}

/// The peer's right to a buffer, until [`Connection::revoke`].
#[must_use = "the buffer is held until this is revoked"]
pub struct Exposure {
    pub segment: RemoteSegment,
    /// Whether the key is this request's alone, so that the peer may revoke it.
    pub is_window: bool,
    slot: usize,
}

impl Connection {
    /// Whether [`Self::expose`] can take `buf`, as it can those of [`Self::buffers`].
    #[inline]
    pub fn can_expose(&self, buf: &Buf) -> bool {
        self.0.cache.key(buf).is_some_and(|key| match self.0.cache.model {
            MemoryModel::Windows => key.handle != 0,
            MemoryModel::OwnExposed => key.remote.is_some(),
            MemoryModel::Closed | MemoryModel::OwnSinks => false,
        })
    }

    /// Lets the peer use `buf` from the next message on. With memory windows it can reach nothing
    /// else; without, it can reach this connection's own pool.
    #[inline]
    pub async fn expose(&self, buf: &Buf, access: Access) -> Result<Exposure, Closed> {
        let shared = &*self.0;
        shared.check_open()?;
        let registered = shared.cache.key(buf).expect("a buffer that can be exposed");
        let (key, window) = match registered.remote {
            Some(key) => (key, None),
            None => {
                let window = self.bind(buf, registered.handle, access).await?;
                (window.key, Some(window))
            }
        };
        let is_window = window.is_some();
        let slot = shared.exposed.borrow_mut().insert(Open { window, buf: buf.clone() });
        let segment = RemoteSegment { address: buf.as_ptr() as u64, key, len: len32(buf.len()) };
        Ok(Exposure { segment, is_window, slot })
    }

    async fn bind(&self, buf: &Buf, registration: usize, access: Access) -> Result<Window, Closed> {
        let shared = &*self.0;
        let mut window = shared.cache.take_window().await.map_err(|error| shared.fail(error))?;
        if let Err(closed) = shared.room().await {
            shared.cache.return_window(window);
            return Err(closed);
        }
        let local = span(buf, window.advance_key());
        let _ =
            shared.push(Work::Bind { window: window.handle, registration, local, access }, None);
        Ok(window)
    }

    /// Returns once the key no longer works, which on a failed connection is after its teardown.
    pub async fn revoke(&self, exposure: Exposure) {
        let Err(exposure) = self.try_revoke(exposure, None) else { return };
        let shared = &*self.0;
        let invalidation = shared.room().await.map_or(Ticket(u64::MAX), |()| {
            shared.sends.borrow_mut().wants_signal = true;
            shared.push(Work::Invalidate { key: exposure.segment.key }, None)
        });
        if self.completed(invalidation).await.is_ok() {
            self.forget(&exposure);
        }
    }

    /// [`Self::revoke`], if the device has nothing to do: there is no window, or the peer has
    /// `revoked` its key. Otherwise `exposure` comes back.
    #[inline]
    pub fn try_revoke(&self, exposure: Exposure, revoked: Option<u32>) -> Result<(), Exposure> {
        if exposure.is_window && revoked != Some(exposure.segment.key) {
            return Err(exposure);
        }
        self.forget(&exposure);
        Ok(())
    }

    #[inline]
    fn forget(&self, exposure: &Exposure) {
        let open = self.0.exposed.borrow_mut().try_remove(exposure.slot);
        match open {
            Some(Open { window: Some(window), .. }) => self.0.cache.return_window(window),
            Some(Open { buf, .. }) if !self.is_open() => self.0.queue_pair.reclaim(&buf),
            _ => {}
        }
    }
}
