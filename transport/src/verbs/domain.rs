//! Protection domains, memory regions and memory windows.

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use millrace_reactor::{DomainId, MemoryKey, Region};
use rdma_sys::*;

use super::device::Device;
use super::{context, made};
use crate::census::{self, Counted};
use crate::limits::MemoryModel;
use crate::mkey_cache::{Domain, Window};

pub(super) struct ProtectionDomain {
    handle: NonNull<ibv_pd>,
    id: DomainId,
    this: Weak<Self>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

/// An object that keeps its domain alive, and is freed by `free`.
struct Member<T> {
    handle: NonNull<T>,
    free: unsafe fn(*mut T) -> i32,
    _domain: Option<Arc<ProtectionDomain>>,
    _counted: Counted,
}

// SAFETY: libibverbs is thread-safe, and this only ever frees the object.
unsafe impl<T> Send for Member<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Member<T> {}

impl<T> Drop for Member<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and `free` is the call that matches its making.
        unsafe { (self.free)(self.handle.as_ptr()) };
    }
}

impl ProtectionDomain {
    pub fn new(device: &Device) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle = made(unsafe { ibv_alloc_pd(device.context()) })
            .map_err(context("make a protection domain"))?;
        Ok(Arc::new_cyclic(|this| Self { handle, id: DomainId::unique(), this: this.clone() }))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.handle.as_ptr()
    }
}

impl Domain for ProtectionDomain {
    fn id(&self) -> DomainId {
        self.id
    }

    fn register(&self, region: &Region, model: MemoryModel) -> io::Result<MemoryKey> {
        use ibv_access_flags as Flags;
        let rights = Flags::IBV_ACCESS_LOCAL_WRITE
            | match model {
                MemoryModel::Closed => Flags(0),
                MemoryModel::Windows => Flags::IBV_ACCESS_MW_BIND,
                MemoryModel::OwnSinks => Flags::IBV_ACCESS_REMOTE_WRITE,
                MemoryModel::OwnExposed => {
                    Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_REMOTE_READ
                }
            };
        region.attach(self.id, || {
            let (start, rights) = (region.as_ptr().cast(), rights.0.cast_signed());
            // SAFETY: the region drops its registrations before its memory.
            let handle = made(unsafe { ibv_reg_mr(self.as_ptr(), start, region.len(), rights) })
                .map_err(context("register memory"))?;
            // SAFETY: just made.
            let made = unsafe { handle.as_ref() };
            let key = MemoryKey {
                local: made.lkey,
                remote: (model == MemoryModel::OwnExposed).then_some(made.rkey),
                handle: if model == MemoryModel::Windows { handle.as_ptr() as usize } else { 0 },
            };
            let owner = Member {
                handle,
                // SAFETY: called once, on the registration just made.
                free: |handle| unsafe { ibv_dereg_mr(handle) },
                _domain: self.this.upgrade(),
                _counted: Counted::new(&census::REGISTRATIONS),
            };
            Ok((key, Box::new(owner)))
        })
    }

    fn window(&self) -> io::Result<Window> {
        // SAFETY: the domain is alive.
        let handle = unsafe { ibv_alloc_mw(self.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2) };
        let handle = made(handle.unwrap_or_default()).map_err(context("make a memory window"))?;
        let owner = Member {
            handle,
            free: ibv_dealloc_mw,
            _domain: self.this.upgrade(),
            _counted: Counted::new(&census::WINDOWS),
        };
        // SAFETY: just made.
        let key = unsafe { handle.as_ref() }.rkey;
        Ok(Window { handle: handle.as_ptr() as usize, key, _owner: Box::new(owner) })
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: everything made in the domain keeps it alive.
        unsafe { ibv_dealloc_pd(self.as_ptr()) };
    }
}
