//! Per-thread free lists, so that tasks and their results cost no allocation once warm.

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::cell::Cell;
use std::ptr::{self, NonNull};

const SMALLEST: usize = 64;
const CLASSES: usize = 9;
/// Blocks are made ahead, so that a slightly deeper queue than before finds one waiting.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_BLOCKS: usize = 256;

thread_local! {
    static FREE: [Cell<*mut u8>; CLASSES] =
        const { [const { Cell::new(ptr::null_mut()) }; CLASSES] };
}

#[inline]
fn class_of(layout: Layout) -> Option<usize> {
    let class = (layout.size().max(SMALLEST).next_power_of_two() / SMALLEST).ilog2() as usize;
    (class < CLASSES && layout.align() <= SMALLEST).then_some(class)
}

fn block_layout(class: usize) -> Layout {
    Layout::from_size_align(SMALLEST << class, SMALLEST).expect("classes are small")
}

fn allocate(layout: Layout) -> NonNull<u8> {
    // SAFETY: every caller's layout has a size above zero.
    NonNull::new(unsafe { alloc(layout) }).unwrap_or_else(|| handle_alloc_error(layout))
}

fn oversized(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size().max(1), layout.align()).expect("a layout of one byte")
}

/// # Safety
/// `block` must be an unused allocation of `block_layout(class)`.
#[inline]
unsafe fn push(class: usize, block: NonNull<u8>) {
    let next = FREE.with(|free| free[class].replace(block.as_ptr()));
    // SAFETY: the block is ours, and large and aligned enough for a pointer.
    unsafe { block.cast().write(next) };
}

#[inline]
fn pop(class: usize) -> Option<NonNull<u8>> {
    FREE.with(|free| {
        let block = NonNull::new(free[class].get())?;
        // SAFETY: `push` stored the next block's address here.
        free[class].set(unsafe { block.cast().read() });
        Some(block)
    })
}

#[cold]
fn grow(class: usize) -> NonNull<u8> {
    let layout = block_layout(class);
    for _ in 1..(BATCH_BYTES / layout.size()).min(BATCH_BLOCKS) {
        // SAFETY: freshly allocated with the class's layout.
        unsafe { push(class, allocate(layout)) };
    }
    allocate(layout)
}

/// Makes a value in a recycled block. [`release`] ends it.
#[inline]
pub(crate) fn store<T>(make: impl FnOnce() -> T) -> NonNull<T> {
    let layout = Layout::new::<T>();
    let block = match class_of(layout) {
        Some(class) => pop(class).unwrap_or_else(|| grow(class)),
        None => allocate(oversized(layout)),
    };
    // SAFETY: the block is unused and fits a `T`.
    unsafe { block.cast().write(make()) };
    block.cast()
}

/// Drops the value in place and recycles its block.
///
/// # Safety
/// `value` must come from [`store`], and must not be used again.
#[inline]
pub(crate) unsafe fn release<T: ?Sized>(value: NonNull<T>) {
    // SAFETY: the value is live until it is dropped here, and its layout picks the same class or
    // allocation as in `store`.
    unsafe {
        let layout = Layout::for_value(value.as_ref());
        value.drop_in_place();
        match class_of(layout) {
            Some(class) => push(class, value.cast()),
            None => dealloc(value.as_ptr().cast(), oversized(layout)),
        }
    }
}

/// Gives this thread's free blocks back to the allocator.
pub(crate) fn purge() {
    for class in 0..CLASSES {
        while let Some(block) = pop(class) {
            // SAFETY: every block of a class was allocated with its layout.
            unsafe { dealloc(block.as_ptr(), block_layout(class)) };
        }
    }
}
