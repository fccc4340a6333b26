//! Keeps a poller's memory on its own node, though other threads make it.

use std::ptr;

const MPOL_DEFAULT: libc::c_long = 0;
const MPOL_PREFERRED: libc::c_long = 1;

/// The node that this thread is running on.
pub(crate) fn current_node() -> Option<u32> {
    let (mut node, unwanted) = (0u32, ptr::null_mut::<u32>());
    // SAFETY: the call writes one number to each pointer that is not null.
    let code = unsafe { libc::syscall(libc::SYS_getcpu, unwanted, &raw mut node, unwanted) };
    (code == 0).then_some(node)
}

/// While it lives, this thread's new pages come from one node if that has any. Where the kernel
/// or a sandbox refuses, they come from anywhere.
pub(crate) struct Preference(());

impl Preference {
    pub fn for_node(node: Option<u32>) -> Option<Self> {
        set_policy(MPOL_PREFERRED, 1u64.checked_shl(node?)?);
        Some(Self(()))
    }
}

impl Drop for Preference {
    fn drop(&mut self) {
        set_policy(MPOL_DEFAULT, 0);
    }
}

fn set_policy(mode: libc::c_long, nodes: u64) {
    // SAFETY: the kernel reads one bit fewer than it is told of, which is all of `nodes`.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &raw const nodes, 65usize) };
}
