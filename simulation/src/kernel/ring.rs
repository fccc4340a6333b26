//! io_uring: polls, cancellation, and the file operations of NFS, which end in any order.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::libc_calls::duration;
use super::scheduler::{self, Topic, own_clock};
use super::{Descriptor, Exclusive, memory, readiness};
use crate::{fabric, scenario};

const SUBMISSIONS: u32 = 64;
const COMPLETIONS: u32 = 4096;
/// Offsets in the rings' shared memory. Each ring has a head, a tail, a mask and a size.
const SUBMISSION_RING: u32 = 0;
const COMPLETION_RING: u32 = 16;
const ZERO: u32 = 32;
const INDEXES: u32 = 64;
const COMPLETION_ENTRIES: u32 = INDEXES + 4 * SUBMISSIONS;
/// One mapping, no dropped completions, and arguments to a wait.
const FEATURES: u32 = 1 | 1 << 1 | 1 << 8;

const READ_FIXED: u8 = 4;
const WRITE_FIXED: u8 = 5;
const POLL: u8 = 6;
const CANCEL: u8 = 14;
const READ: u8 = 22;
const WRITE: u8 = 23;
const CANCEL_ANY: u32 = 1 << 2;
const MORE: u32 = 1 << 1;
const HAS_ARGUMENT: u32 = 1 << 3;
/// A poller may nap this long without arming its completion queues.
const NAP: Duration = Duration::from_millis(1);

static RINGS: Exclusive<Vec<Ring>> = Exclusive::new(Vec::new());

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Submission {
    opcode: u8,
    _flags_and_priority: [u8; 3],
    fd: i32,
    offset: u64,
    address: u64,
    len: u32,
    flags: u32,
    user_data: u64,
    _rest: [u64; 3],
}

struct Ring {
    fd: c_int,
    shared: Option<u64>,
    submissions: Option<u64>,
    open: Vec<Submission>,
}

impl Ring {
    fn bytes(&mut self, offset: u32, len: usize) -> &mut [u8] {
        // SAFETY: a ring is mapped until its owner has cancelled all that is open.
        unsafe { memory(self.shared.expect("it is mapped") + u64::from(offset), len) }
    }

    fn get(&mut self, offset: u32) -> u32 {
        u32::read_from_bytes(self.bytes(offset, 4)).expect("four bytes")
    }

    fn put(&mut self, offset: u32, words: &[u32]) {
        self.bytes(offset, 4 * words.len()).copy_from_slice(words.as_bytes());
    }

    fn completions(&mut self) -> u32 {
        self.get(COMPLETION_RING + 4) - self.get(COMPLETION_RING)
    }

    fn next_submission(&mut self) -> Option<Submission> {
        let head = self.get(SUBMISSION_RING);
        (head != self.get(SUBMISSION_RING + 4)).then(|| {
            self.put(SUBMISSION_RING, &[head + 1]);
            let at = self.submissions.expect("it is mapped") + 64 * u64::from(head % SUBMISSIONS);
            // SAFETY: the entry lies in the mapping.
            Submission::read_from_bytes(unsafe { memory(at, 64) }).expect("a whole entry")
        })
    }

    fn complete(&mut self, index: usize, user_data: u64, result: i32, flags: u32) {
        assert!(self.completions() < COMPLETIONS, "overflow is not simulated");
        let tail = self.get(COMPLETION_RING + 4);
        let entry = [user_data as u32, (user_data >> 32) as u32, result as u32, flags];
        self.put(COMPLETION_ENTRIES + 16 * (tail % COMPLETIONS), &entry);
        self.put(COMPLETION_RING + 4, &[tail + 1]);
        scheduler::wake(Topic::Ring(index));
    }

    fn take_open(&mut self, matches: impl Fn(&Submission) -> bool) -> Vec<Submission> {
        self.open.extract_if(.., |open| matches(open)).collect()
    }
}

pub(super) fn set_up(parameters: u64) -> Result<c_int, c_int> {
    let ring = |at| [at, at + 4, at + 8, at + 12];
    // SAFETY: the caller passed a `struct io_uring_params`.
    let words = <[u32]>::mut_from_bytes(unsafe { memory(parameters, 120) }).expect("aligned");
    (words[0], words[1], words[5]) = (SUBMISSIONS, COMPLETIONS, FEATURES);
    words[10..17].copy_from_slice(&[&ring(SUBMISSION_RING)[..], &[ZERO, ZERO, INDEXES]].concat());
    let rest = [ZERO, COMPLETION_ENTRIES, ZERO];
    words[20..27].copy_from_slice(&[&ring(COMPLETION_RING)[..], &rest].concat());
    let fd = Descriptor::new().give_away();
    RINGS.with(|rings| rings.push(Ring { fd, shared: None, submissions: None, open: Vec::new() }));
    Ok(fd)
}

/// `fd`, which may be a new ring's, has been mapped.
pub(super) fn mapped(fd: c_int, offset: i64, address: u64) {
    RINGS.with(|rings| match (rings.iter_mut().rfind(|ring| ring.fd == fd), offset) {
        (Some(ring @ Ring { shared: None, .. }), 0) => {
            ring.shared = Some(address);
            ring.put(SUBMISSION_RING, &[0, 0, SUBMISSIONS - 1, SUBMISSIONS]);
            ring.put(COMPLETION_RING, &[0, 0, COMPLETIONS - 1, COMPLETIONS]);
        }
        (Some(ring), 1..) => ring.submissions = Some(address),
        _ => {}
    });
}

pub(super) fn enter(fd: c_int, wanted: u32, flags: u32, argument: u64) -> Result<c_int, c_int> {
    let index = RINGS.with(|rings| rings.iter().rposition(|ring| ring.fd == fd)).expect("a ring");
    let mut taken = 0;
    while let Some(submission) = RINGS.with(|rings| rings[index].next_submission()) {
        start(index, submission);
        taken += 1;
    }
    // SAFETY: with that flag the argument is a `struct io_uring_getevents_arg`, whose third word
    // is null or points to a time.
    let limit = (flags & HAS_ARGUMENT != 0).then(|| unsafe {
        (argument as *const *const libc::timespec).add(2).read().as_ref().map(duration)
    });
    let (limit, start) = (limit.flatten(), own_clock());
    while RINGS.with(|rings| rings[index].completions()) < wanted {
        if limit.is_none_or(|limit| limit > NAP) {
            fabric::check_sleeper();
        }
        if !scheduler::wait(Some(Topic::Ring(index)), limit.map(|limit| start + limit)) {
            return Err(libc::ETIME);
        }
    }
    Ok(taken)
}

fn start(index: usize, submission: Submission) {
    let Submission { opcode, fd, user_data, .. } = submission;
    if opcode == CANCEL {
        let any = submission.flags & CANCEL_ANY != 0;
        return RINGS.with(|rings| {
            let ring = &mut rings[index];
            for open in ring.take_open(|open| any || open.user_data == submission.address) {
                ring.complete(index, open.user_data, -libc::ECANCELED, 0);
            }
            ring.complete(index, user_data, 0, 0);
        });
    }
    RINGS.with(|rings| rings[index].open.push(submission));
    match opcode {
        POLL if readiness::is_readable(fd) => fire(fd),
        POLL => readiness::watch(fd),
        READ | READ_FIXED | WRITE | WRITE_FIXED => {
            scheduler::after(scenario::disk_delay(), move || transfer(index, user_data));
        }
        _ => panic!("io_uring operation {opcode} is not simulated"),
    }
}

fn transfer(index: usize, user_data: u64) {
    let open = RINGS.with(|rings| rings[index].take_open(|open| open.user_data == user_data));
    for Submission { opcode, fd, offset, address, len, .. } in open {
        // SAFETY: the product keeps both until the operation has completed.
        let (fd, bytes) = unsafe { (BorrowedFd::borrow_raw(fd), memory(address, len as usize)) };
        let outcome = match opcode {
            READ | READ_FIXED => scenario::read_file(fd, bytes, offset),
            _ => scenario::write_file(fd, bytes, offset),
        };
        let result = outcome.map_or_else(|errno| -errno.raw_os_error(), |len| len as i32);
        RINGS.with(|rings| rings[index].complete(index, user_data, result, 0));
    }
}

/// Completes the polls of `fd`.
pub(super) fn fire(fd: c_int) {
    RINGS.with(|rings| {
        for (index, ring) in rings.iter_mut().enumerate() {
            for poll in ring.take_open(|open| open.opcode == POLL && open.fd == fd) {
                let repeats = poll.len & 1 != 0;
                ring.complete(index, poll.user_data, libc::POLLIN.into(), MORE * poll.len);
                ring.open.extend(repeats.then_some(poll));
            }
        }
    });
}
