//! Each thread's spare byte vectors, so that the usual call and reply allocate nothing.

use std::cell::RefCell;

/// Room for any call or reply but a long one.
const CAPACITY: usize = 1 << 10;
/// A call, a reply and its framing for each of a connection's requests.
const MOST_KEPT: usize = 384;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty vector.
#[inline]
pub fn take() -> Vec<u8> {
    SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(CAPACITY))
}

#[inline]
pub fn give_back(mut bytes: Vec<u8>) {
    SPARE.with_borrow_mut(|spare| {
        if bytes.capacity() == CAPACITY && spare.len() < MOST_KEPT {
            bytes.clear();
            spare.push(bytes);
        }
    });
}
