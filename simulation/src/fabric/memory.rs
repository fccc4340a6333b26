//! Protection domains, regions and windows, and the check of every access against them.

use std::ffi::c_int;
use std::ops::Range;

use millrace_transport::LinkKind;
use rdma_sys::*;

use super::machine::SERVER;
use super::{Fabric, Handle, Made, made, with};
use crate::{chance, kernel, report};

pub(super) const LOCAL_WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
pub(super) const REMOTE_WRITE: u32 = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
pub(super) const REMOTE_READ: u32 = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
const BIND: u32 = ibv_access_flags::IBV_ACCESS_MW_BIND.0;
/// A region's two keys differ, so that one cannot pass for the other.
const LOCAL_TAG: u8 = 0x11;
const REMOTE_TAG: u8 = 0x22;
/// A scenario sends this key on purpose. It fails the connection, and not the seed.
pub const BAD_KEY: u32 = 0xdead_0000;

pub(super) struct Domain {
    pub device: usize,
    pub is_alive: bool,
    /// How many it has ever had.
    pub queue_pairs: usize,
    /// A region of it is open to peers.
    is_open: bool,
}

pub(super) struct Key {
    domain: usize,
    pub is_alive: bool,
    /// The low byte of the key that a peer uses.
    tag: u8,
    range: Range<u64>,
    rights: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Region,
    FreeWindow,
    BoundWindow { pair: usize, region: usize },
}

/// A range of memory, and the key that is given for it.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub address: u64,
    pub len: usize,
    pub key: u32,
}

impl Piece {
    pub fn lies_in(self, range: &Range<u64>) -> bool {
        range.start <= self.address && self.address + self.len as u64 <= range.end
    }

    /// Only once the key has been checked.
    pub fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: registered memory is mapped.
        unsafe { kernel::memory(self.address, self.len) }
    }
}

fn key_for(index: usize, tag: u8) -> u32 {
    (index as u32 + 1) << 8 | u32::from(tag)
}

pub fn expect_changes(range: Range<u64>) {
    with(|fabric| fabric.changing.push(range));
}

pub fn bound_windows(machine: usize) -> usize {
    with(|fabric| {
        let is_here = |key: &&Key| fabric.machine_of(fabric.domains[key.domain].device) == machine;
        fabric.keys.iter().filter(|key| key.binding().is_some()).filter(is_here).count()
    })
}

impl Key {
    /// The queue pair and the region.
    pub fn binding(&self) -> Option<(usize, usize)> {
        match self.kind {
            Kind::BoundWindow { pair, region } if self.is_alive => Some((pair, region)),
            _ => None,
        }
    }
}

impl Domain {
    pub fn check_confinement(&self) {
        require!(self.is_alive, "a protection domain is used after it was freed");
        require!(!self.is_open || self.queue_pairs <= 1, "one peer can reach another's memory");
    }
}

impl Fabric {
    /// The place of a live key of the queue pair's domain.
    fn find_key(&self, pair: usize, key: u32) -> Option<usize> {
        let index = (key as usize >> 8).checked_sub(1)?;
        let found = self.keys.get(index)?;
        (found.is_alive && found.domain == self.pairs[pair].domain).then_some(index)
    }

    pub(super) fn check_local(&self, pair: usize, piece: Piece, rights: u32) {
        let key = self.find_key(pair, piece.key).map(|index| &self.keys[index]);
        let key = key.filter(|key| key.kind == Kind::Region && piece.key as u8 == LOCAL_TAG);
        let Some(key) = key else { violation!("pair {pair} uses a local key that is not live") };
        require!(piece.lies_in(&key.range), "pair {pair} uses memory outside its local key");
        require!(key.rights & rights == rights, "pair {pair} lacks rights {rights:#x} to a buffer");
    }

    /// `pair` is the one whose memory is reached.
    pub(super) fn check_remote(&self, pair: usize, piece: Piece, rights: u32) {
        let is_usable = |key: &&Key| {
            let is_bound_here = key.binding().is_some_and(|(through, _)| through == pair);
            key.tag == piece.key as u8 && (key.kind == Kind::Region || is_bound_here)
        };
        let key = self.find_key(pair, piece.key).map(|index| &self.keys[index]).filter(is_usable);
        let Some(key) = key else { violation!("pair {pair} is reached by a key that is not live") };
        require!(piece.lies_in(&key.range), "pair {pair} is reached outside a key's bounds");
        require!(key.rights & rights == rights, "pair {pair} is reached beyond a key's rights");
    }

    pub(super) fn bind(
        &mut self,
        pair: usize,
        window: usize,
        region: usize,
        to: Piece,
        rights: u32,
    ) {
        self.check_local(pair, Piece { key: key_for(region, LOCAL_TAG), ..to }, BIND);
        require!(self.find_key(pair, to.key) == Some(window), "a window is given another's key");
        let key = &mut self.keys[window];
        require!(key.kind == Kind::FreeWindow, "a window is bound while it is still bound");
        require!(key.tag != to.key as u8, "a window is bound under the key that it last had");
        if to.key as u8 == 0 {
            report::count("windows whose key wrapped");
        }
        (key.tag, key.range) = (to.key as u8, to.address..to.address + to.len as u64);
        (key.rights, key.kind) = (rights, Kind::BoundWindow { pair, region });
    }

    /// A window that is already free stays so.
    pub(super) fn invalidate(&mut self, pair: usize, key: u32) {
        let is_window = |index: &usize| {
            let found = &self.keys[*index];
            let is_ours = found.binding().is_none_or(|(through, _)| through == pair);
            found.kind != Kind::Region && found.tag == key as u8 && is_ours
        };
        match self.find_key(pair, key).filter(is_window) {
            Some(window) => self.keys[window].kind = Kind::FreeWindow,
            None => violation!("pair {pair} is to invalidate a key that is not its window's"),
        }
    }

    fn add_key(&mut self, key: Key) -> Result<usize, i32> {
        self.domains[key.domain].check_confinement();
        self.grant(self.domains[key.domain].device)?;
        self.keys.push(key);
        Ok(self.keys.len() - 1)
    }

    fn free_key(&mut self, index: usize) {
        require!(std::mem::take(&mut self.keys[index].is_alive), "a key is freed twice");
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Handle<ibv_context>) -> Made<ibv_pd> {
    made(with(|fabric| {
        fabric.grant(context.index)?;
        let domain = Handle::<ibv_pd>::new(fabric.domains.len());
        domain.context = context.as_ptr();
        let device = context.index;
        fabric.domains.push(Domain { device, is_alive: true, queue_pairs: 0, is_open: false });
        Ok(domain)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(domain: &Handle<ibv_pd>) -> c_int {
    with(|fabric| {
        let has_keys = fabric.keys.iter().any(|it| it.is_alive && it.domain == domain.index);
        let has_pairs = fabric.pairs.iter().any(|it| it.is_alive() && it.domain == domain.index);
        require!(!has_keys && !has_pairs, "a protection domain is freed while it is in use");
        let was_alive = std::mem::take(&mut fabric.domains[domain.index].is_alive);
        require!(was_alive, "a protection domain is freed twice");
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: &Handle<ibv_pd>, start: u64, len: usize, rights: u32) -> Made<ibv_mr> {
    made(with(|fabric| {
        let domain = &mut fabric.domains[pd.index];
        domain.is_open |= rights & (REMOTE_READ | REMOTE_WRITE) != 0;
        let device = &fabric.devices[domain.device];
        let sinks = if device.link == LinkKind::Iwarp { REMOTE_WRITE } else { 0 };
        let excess = rights & (REMOTE_READ | REMOTE_WRITE) & !sinks;
        require!(device.place.machine != SERVER || excess == 0, "a server opens memory to peers");
        let (domain, range, kind) = (pd.index, start..start + len as u64, Kind::Region);
        let key = Key { domain, is_alive: true, tag: REMOTE_TAG, range, rights, kind };
        let index = fabric.add_key(key)?;
        let region = Handle::<ibv_mr>::new(index);
        (region.context, region.pd) = (pd.context, pd.as_ptr());
        (region.lkey, region.rkey) = (key_for(index, LOCAL_TAG), key_for(index, REMOTE_TAG));
        Ok(region)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: &Handle<ibv_mr>) -> c_int {
    with(|fabric| {
        let is_bound = |key: &Key| key.binding().is_some_and(|(_, to)| to == region.index);
        require!(!fabric.keys.iter().any(is_bound), "a region is freed under a bound window");
        let is_lent = fabric.pairs.iter().any(|pair| pair.may_touch(region.lkey));
        require!(!is_lent, "a region is freed while a request that uses it is posted");
        fabric.free_key(region.index);
    });
    0
}

pub(super) extern "C" fn make_window(pd: *mut ibv_pd, _: ibv_mw_type::Type) -> *mut ibv_mw {
    let window = made(with(|fabric| {
        // Near the end of the low byte, so that a short run sees it wrap.
        let (domain, tag) = (Handle::index_of(pd), chance::between(253..=255) as u8);
        let key =
            Key { domain, is_alive: true, tag, range: 0..0, rights: 0, kind: Kind::FreeWindow };
        let index = fabric.add_key(key)?;
        let window = Handle::<ibv_mw>::new(index);
        window.context = fabric.devices[fabric.domains[domain].device].context as _;
        (window.pd, window.rkey) = (pd, key_for(index, tag));
        Ok(window)
    }));
    window.map_or(std::ptr::null_mut(), |window| window.as_ptr())
}

pub(super) extern "C" fn free_window(window: *mut ibv_mw) -> c_int {
    with(|fabric| fabric.free_key(Handle::index_of(window)));
    0
}
