//! As much of libnfs (versions 4 and 5) as the benchmark needs.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

type Opaque = *mut c_void;
type Callback = extern "C" fn(c_int, Opaque, Opaque, Opaque);

#[repr(C)]
struct Url {
    server: *const c_char,
    path: *const c_char,
}

#[link(name = "nfs")]
unsafe extern "C" {
    fn nfs_init_context() -> Opaque;
    fn nfs_set_dircache(nfs: Opaque, enabled: c_int);
    fn nfs_parse_url_dir(nfs: Opaque, url: *const c_char) -> *const Url;
    fn nfs_mount(nfs: Opaque, server: *const c_char, export: *const c_char) -> c_int;
    fn nfs_get_error(nfs: Opaque) -> *const c_char;
    fn nfs_get_fd(nfs: Opaque) -> c_int;
    fn nfs_which_events(nfs: Opaque) -> c_int;
    fn nfs_service(nfs: Opaque, events: c_int) -> c_int;
    fn nfs_open_async(
        nfs: Opaque,
        path: *const c_char,
        flags: c_int,
        done: Callback,
        with: Opaque,
    ) -> c_int;
    fn nfs_creat_async(
        nfs: Opaque,
        path: *const c_char,
        mode: c_int,
        done: Callback,
        with: Opaque,
    ) -> c_int;
    fn nfs_stat64_async(nfs: Opaque, path: *const c_char, done: Callback, with: Opaque) -> c_int;
    fn nfs_unlink_async(nfs: Opaque, path: *const c_char, done: Callback, with: Opaque) -> c_int;
    fn nfs_opendir_async(nfs: Opaque, path: *const c_char, done: Callback, with: Opaque) -> c_int;
    fn nfs_pread_async(
        nfs: Opaque,
        file: Opaque,
        at: u64,
        len: u64,
        done: Callback,
        with: Opaque,
    ) -> c_int;
    fn nfs_pwrite_async(
        nfs: Opaque,
        file: Opaque,
        at: u64,
        len: u64,
        data: *const u8,
        done: Callback,
        with: Opaque,
    ) -> c_int;
    fn nfs_close(nfs: Opaque, file: Opaque) -> c_int;
    fn nfs_readdir(nfs: Opaque, directory: Opaque) -> Opaque;
    fn nfs_closedir(nfs: Opaque, directory: Opaque);
}

pub const BLOCK_LEN: u64 = BLOCK.len() as u64;
static BLOCK: [u8; 4096] = [7; _];

#[derive(Clone, Copy)]
pub struct File(Opaque);

pub enum Call {
    Read(File, u64),
    Write(File, u64),
    Create(String),
    Stat(String),
    Unlink(String),
    Open(String),
    List(String),
}

/// A mount that lasts as long as the process.
pub struct Client {
    nfs: Opaque,
    in_flight: Cell<usize>,
    /// What each call gave: for those that open something, its handle.
    results: RefCell<Vec<Opaque>>,
}

extern "C" fn done(status: c_int, _nfs: Opaque, result: Opaque, client: Opaque) {
    assert!(status >= 0, "an NFS call failed with {status}");
    // SAFETY: `Client::run` passed itself, and returns only when every call has ended.
    let client = unsafe { &*client.cast::<Client>() };
    client.in_flight.set(client.in_flight.get() - 1);
    client.results.borrow_mut().push(result);
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("no NUL")
}

impl Client {
    pub fn mount(url: &str) -> Result<Self, String> {
        // SAFETY: each pointer is checked before it is used, and none is ever freed.
        unsafe {
            let nfs = nfs_init_context();
            assert!(!nfs.is_null());
            nfs_set_dircache(nfs, 0);
            let url = nfs_parse_url_dir(nfs, c_string(url).as_ptr()).as_ref().expect("a URL");
            match nfs_mount(nfs, url.server, url.path) {
                0 => Ok(Self { nfs, in_flight: Cell::new(0), results: RefCell::default() }),
                _ => Err(CStr::from_ptr(nfs_get_error(nfs)).to_string_lossy().into()),
            }
        }
    }

    /// Makes the calls, `depth` at a time.
    fn run(&self, depth: usize, calls: impl IntoIterator<Item = Call>) -> Vec<Opaque> {
        let mut calls = calls.into_iter();
        loop {
            calls.by_ref().take(depth - self.in_flight.get()).for_each(|call| self.start(call));
            if self.in_flight.get() == 0 {
                return self.results.take();
            }
            // SAFETY: the context is alive, and `poll` gets one entry.
            unsafe {
                let events = nfs_which_events(self.nfs).try_into().expect("poll's flags");
                let mut entry = libc::pollfd { fd: nfs_get_fd(self.nfs), events, revents: 0 };
                assert_eq!(libc::poll(&raw mut entry, 1, 10_000), 1, "the server is silent");
                assert_eq!(nfs_service(self.nfs, entry.revents.into()), 0);
            }
        }
    }

    fn start(&self, call: Call) {
        let (nfs, with) = (self.nfs, ptr::from_ref(self).cast_mut().cast());
        self.in_flight.set(self.in_flight.get() + 1);
        // SAFETY: libnfs copies paths, `BLOCK` is static, and a `File` is never closed.
        let status = unsafe {
            match call {
                Call::Read(file, at) => nfs_pread_async(nfs, file.0, at, BLOCK_LEN, done, with),
                Call::Write(file, at) => {
                    nfs_pwrite_async(nfs, file.0, at, BLOCK_LEN, BLOCK.as_ptr(), done, with)
                }
                Call::Create(path) => {
                    nfs_creat_async(nfs, c_string(&path).as_ptr(), 0o644, done, with)
                }
                Call::Stat(path) => nfs_stat64_async(nfs, c_string(&path).as_ptr(), done, with),
                Call::Unlink(path) => nfs_unlink_async(nfs, c_string(&path).as_ptr(), done, with),
                Call::Open(path) => {
                    nfs_open_async(nfs, c_string(&path).as_ptr(), libc::O_RDWR, done, with)
                }
                Call::List(path) => nfs_opendir_async(nfs, c_string(&path).as_ptr(), done, with),
            }
        };
        assert_eq!(status, 0);
    }

    /// Returns how many calls there were.
    pub fn call(&self, depth: usize, calls: impl IntoIterator<Item = Call>) -> usize {
        self.run(depth, calls).len()
    }

    pub fn open(&self, path: &str) -> File {
        File(self.run(1, [Call::Open(path.into())])[0])
    }

    pub fn create(&self, depth: usize, paths: impl Iterator<Item = String>) -> usize {
        let files = self.run(depth, paths.map(Call::Create));
        // SAFETY: each is a file that has just been opened.
        files
            .into_iter()
            .map(|file| unsafe { nfs_close(self.nfs, file) })
            .filter(|&it| it == 0)
            .count()
    }

    /// Returns how many entries the directory has.
    pub fn list(&self, path: &str) -> usize {
        let directory = self.run(1, [Call::List(path.into())])[0];
        // SAFETY: the directory is open until the end.
        unsafe {
            let count = (0..).take_while(|_| !nfs_readdir(self.nfs, directory).is_null()).count();
            nfs_closedir(self.nfs, directory);
            count
        }
    }
}
