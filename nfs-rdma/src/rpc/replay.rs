//! One host's duplicate request cache: a change that is sent again is answered, not made again.
//!
//! It holds RPC replies without their framing, under a key with no port in it, because a client
//! always sends again on a new connection.

use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

const LIFETIME: Duration = Duration::from_secs(120);
const RECHECK_PAUSE: Duration = Duration::from_millis(10);

enum Entry {
    Executing,
    Answered { reply: Box<[u8]>, at: Instant },
}

/// Oldest first, by a digest of the call.
#[derive(Default)]
pub struct Replays(Mutex<LinkedHashMap<u128, Entry>>);

/// The right to execute a call.
pub struct Claim<'a> {
    replays: &'a Replays,
    digest: Option<u128>,
}

impl Replays {
    /// The earlier reply, waiting for it if the call is still executing, or else the claim.
    pub async fn claim(&self, digest: u128, capacity: usize) -> Result<Claim<'_>, Box<[u8]>> {
        loop {
            {
                let mut entries = self.0.lock();
                match entries.get(&digest) {
                    Some(Entry::Answered { reply, .. }) => return Err(reply.clone()),
                    Some(Entry::Executing) => {}
                    None => {
                        evict(&mut entries, |len, _| len >= capacity);
                        entries.insert(digest, Entry::Executing);
                        return Ok(Claim { replays: self, digest: Some(digest) });
                    }
                }
            }
            millrace_reactor::sleep(RECHECK_PAUSE).await;
        }
    }

    /// Forgets old replies; true if none is left.
    pub fn expire(&self, capacity: usize) -> bool {
        let mut entries = self.0.lock();
        evict(&mut entries, |len, at| len > capacity || at.elapsed() > LIFETIME);
        entries.is_empty()
    }
}

/// Drops the oldest replies for as long as `due` says so. A call that is executing must stay.
fn evict(entries: &mut LinkedHashMap<u128, Entry>, due: impl Fn(usize, Instant) -> bool) {
    for _ in 0..entries.len() {
        match entries.front() {
            Some((&digest, Entry::Executing)) => drop(entries.to_back(&digest)),
            Some((_, Entry::Answered { at, .. })) if due(entries.len(), *at) => {
                entries.pop_front();
            }
            _ => return,
        }
    }
}

impl Claim<'_> {
    pub fn answer(mut self, reply: &[u8]) {
        let entry = Entry::Answered { reply: reply.into(), at: millrace_reactor::now() };
        self.digest.take().map(|digest| self.replays.0.lock().insert(digest, entry));
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.digest.map(|digest| self.replays.0.lock().remove(&digest));
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::zip;
    use millrace_reactor::{block_on, yield_now};

    use super::*;

    #[test]
    fn a_duplicate_waits_for_the_original_however_full_the_cache() {
        let replays = Replays::default();
        block_on(async {
            let original = replays.claim(0, 4).await.ok().unwrap();
            for digest in 1..100 {
                replays.claim(digest, 4).await.ok().unwrap().answer(b"other");
            }
            assert_eq!(replays.0.lock().len(), 4);
            let finish = async {
                yield_now().await;
                original.answer(b"first");
            };
            let (duplicate, ()) = zip(replays.claim(0, 4), finish).await;
            assert_eq!(duplicate.err().as_deref(), Some(&b"first"[..]));
        });
    }
}
