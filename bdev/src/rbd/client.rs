//! One RADOS session with one image open. Each disk has its own, so that blocklisting it stops
//! nothing else. All but [`Client::start`] and [`Client::reap`] can block without end, as can a drop.

use std::ffi::{CStr, CString, c_char, c_int};
use std::hash::Hasher;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::{io, ptr};

use futures_channel::oneshot;
use rustix::event::{EventfdFlags, eventfd};
use siphasher::sip128::{Hasher128, SipHasher24};

use super::RbdSettings;
use super::library::{ConfigOption, Handle, Library};

/// What Ceph calls EBLOCKLISTED.
pub const BLOCKLISTED: i32 = libc::ESHUTDOWN;
/// A stalled gateway could still write if it woke after this long.
const BLOCKLIST_SECONDS: u32 = 30 * 24 * 3600;
const MAX_ROSTER_LEN: usize = 64 << 10;
const EVENT_TYPE_EVENTFD: c_int = 2;

/// Before the user's options. No buffer changes while it is being written, so librbd need not copy.
const DEFAULTS: [(&str, &str); 2] =
    [("client_mount_timeout", "10"), ("rbd_disable_zero_copy_writes", "false")];
/// After them. Ceph quotes the lines of a keyring that it cannot parse, so it logs nothing; and it
/// must never give up on a write that may yet be carried out.
const FIXED: [(&str, &str); 7] = [
    ("log_to_stderr", "false"),
    ("err_to_stderr", "false"),
    ("log_file", ""),
    ("rados_osd_op_timeout", "0"),
    ("rbd_non_blocking_aio", "true"),
    UNCACHED[0],
    UNCACHED[1],
];
/// A pool or an image can override these.
const UNCACHED: [(&str, &str); 2] = [("rbd_cache", "false"), ("rbd_plugins", "")];

/// A request to the image, by raw pointers.
pub enum Call {
    Read { into: *mut u8 },
    Write { from: *const u8 },
    Discard,
    Zero,
}

/// Which state of the roster was read.
#[derive(Clone, Copy)]
pub struct Revision(Option<u64>);

pub struct Client {
    api: &'static Library,
    cluster: Handle,
    pool: Handle,
    image: Handle,
    roster: CString,
    /// Signalled at each completion.
    pub events: OwnedFd,
    /// What the blocklist knows this session by.
    pub address: String,
    pub identity: [u8; 16],
}

// SAFETY: librados and librbd are thread-safe.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

/// For calls that give a negative error number.
fn checked(code: c_int) -> io::Result<usize> {
    usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code))
}

fn explained(what: impl FnOnce() -> String) -> impl FnOnce(io::Error) -> io::Error {
    |error| io::Error::new(error.kind(), format!("{}: {error}", what()))
}

/// `fill` is given a buffer and its length.
fn text(fill: impl FnOnce(*mut c_char, usize) -> c_int) -> io::Result<String> {
    let mut bytes = [0u8; 1024];
    checked(fill(bytes.as_mut_ptr().cast(), bytes.len()))?;
    Ok(CStr::from_bytes_until_nul(&bytes).map_err(io::Error::other)?.to_string_lossy().into())
}

impl Client {
    pub fn open(settings: &RbdSettings) -> io::Result<Self> {
        let mut client = Self {
            api: Library::get()?,
            cluster: ptr::null_mut(),
            pool: ptr::null_mut(),
            image: ptr::null_mut(),
            roster: CString::default(),
            events: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            address: String::new(),
            identity: [0; 16],
        };
        client.configure(settings)?;
        client.connect(settings)?;
        client.open_image(settings)?;
        client.check_uncached()?;
        Ok(client)
    }

    fn configure(&mut self, settings: &RbdSettings) -> io::Result<()> {
        let user = CString::new(&*settings.user)?;
        let conf = settings
            .conf
            .as_ref()
            .map(|path| CString::new(path.as_os_str().as_bytes()))
            .transpose()?;
        // SAFETY: the name ends in a zero, and the handle has a place.
        checked(unsafe { (self.api.rados_create)(&raw mut self.cluster, user.as_ptr()) })?;
        let path = conf.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the handle is open, and the path is null or ends in a zero.
        match checked(unsafe { (self.api.rados_conf_read_file)(self.cluster, path) }) {
            Err(_) if conf.is_none() && settings.options.contains_key("mon_host") => {}
            read => {
                let file = conf.as_deref().unwrap_or(c"/etc/ceph/ceph.conf").to_string_lossy();
                read.map_err(explained(|| format!("cannot read {file}")))?;
            }
        }
        let chosen = settings.options.iter().map(|(name, value)| (&**name, &**value));
        for (name, value) in DEFAULTS.into_iter().chain(chosen).chain(FIXED) {
            let (option, value) = (CString::new(name)?, CString::new(value)?);
            // SAFETY: the handle is open, and both strings end in a zero.
            checked(unsafe {
                (self.api.rados_conf_set)(self.cluster, option.as_ptr(), value.as_ptr())
            })
            .map_err(explained(|| format!("Ceph has no option {name}, or refuses its value")))?;
        }
        Ok(())
    }

    fn option(&self, name: &CStr) -> String {
        // SAFETY: the handle is open, the name ends in a zero, and the buffer is as long as is said.
        text(|to, len| unsafe { (self.api.rados_conf_get)(self.cluster, name.as_ptr(), to, len) })
            .unwrap_or_default()
    }

    fn connect(&mut self, settings: &RbdSettings) -> io::Result<()> {
        // SAFETY: the handle is open.
        checked(unsafe { (self.api.rados_connect)(self.cluster) }).map_err(|error| {
            let (user, keyring) = (&settings.user, self.option(c"keyring"));
            let why = match error.kind() {
                io::ErrorKind::TimedOut => format!("no monitor answers at {}", self.option(c"mon_host")),
                io::ErrorKind::PermissionDenied => format!("the cluster refuses the key of client.{user} in {keyring}"),
                _ => format!("cannot log in; check mon_host, and that the key of client.{user} is in {keyring}"),
            };
            explained(|| why)(error)
        })?;
        let mut address = ptr::null_mut();
        // SAFETY: the handle is connected. On success the library gives a string that is ours to free.
        unsafe {
            checked((self.api.rados_getaddrs)(self.cluster, &raw mut address))?;
            self.address = CStr::from_ptr(address).to_string_lossy().into();
            (self.api.rados_buffer_free)(address);
        }
        Ok(())
    }

    fn open_image(&mut self, settings: &RbdSettings) -> io::Result<()> {
        let (api, pool) = (self.api, CString::new(&*settings.pool)?);
        let (namespace, image) =
            (CString::new(&*settings.namespace)?, CString::new(&*settings.image)?);
        let open = if settings.read_only { api.rbd_open_read_only } else { api.rbd_open };
        let absent =
            |what: &'static str, name: &str| {
                let name = name.to_owned();
                move |error: io::Error| match error.kind() {
                    kind @ io::ErrorKind::NotFound => {
                        io::Error::new(kind, format!("there is no {what} {name}"))
                    }
                    _ => explained(|| {
                        format!("client.{} cannot use the {what} {name}", settings.user)
                    })(error),
                }
            };
        // SAFETY: each handle is open when it is used, the names end in a zero, the buffers are as
        // long as is said, and the descriptor is closed only after the image.
        let (fsid, pool_id, id) = unsafe {
            checked((api.rados_ioctx_create)(self.cluster, pool.as_ptr(), &raw mut self.pool))
                .map_err(absent("pool", &settings.pool))?;
            (api.rados_ioctx_set_namespace)(self.pool, namespace.as_ptr());
            let mut opened = ptr::null_mut();
            checked(open(self.pool, image.as_ptr(), &raw mut opened, ptr::null()))
                .map_err(absent("image", &settings.image))?;
            self.image = opened;
            checked((api.rbd_set_image_notification)(
                self.image,
                self.events.as_raw_fd(),
                EVENT_TYPE_EVENTFD,
            ))?;
            (
                text(|to, len| (api.rados_cluster_fsid)(self.cluster, to, len))?,
                (api.rados_ioctx_get_id)(self.pool),
                text(|to, len| (api.rbd_get_id)(self.image, to, len)).map_err(explained(|| {
                    "it has no ID, as images of format 1 have none".into()
                }))?,
            )
        };
        self.identity = identity(&fsid, pool_id, &settings.namespace, &id);
        self.roster = CString::new(format!("millrace.{id}"))?;
        Ok(())
    }

    fn check_uncached(&self) -> io::Result<()> {
        let blank = ConfigOption { name: ptr::null(), value: ptr::null(), source: 0 };
        let (mut options, mut count) = ([blank; 1024], 1024);
        // SAFETY: the image is open, and there is room for `count` options. On success the library
        // has filled in `count` of them with strings, which are read before they are freed.
        let cached = unsafe {
            checked((self.api.rbd_config_image_list)(
                self.image,
                options.as_mut_ptr(),
                &raw mut count,
            ))?;
            let listed = options.iter().take(checked(count)?);
            let listed: Vec<_> = listed
                .map(|it| [it.name, it.value].map(|text| CStr::from_ptr(text).to_bytes()))
                .collect();
            let differs = |(name, value): &(&str, &str)| {
                listed.iter().any(|it| {
                    it[0] == name.as_bytes() && it[1] != value.as_bytes() && it[1] != b"0"
                })
            };
            let cached = UNCACHED.into_iter().find(differs);
            (self.api.rbd_config_image_list_cleanup)(options.as_mut_ptr(), count);
            cached
        };
        cached.map_or(Ok(()), |(name, _)| {
            Err(io::Error::other(format!(
                "it or its pool sets {name}, and a gateway must not cache; remove that with \
                 `rbd config image remove` or `rbd config pool remove`"
            )))
        })
    }

    pub fn size(&self) -> io::Result<u64> {
        let mut size = 0;
        // SAFETY: the image is open, and the size has a place.
        checked(unsafe { (self.api.rbd_get_size)(self.image, &raw mut size) }).map(|_| size)
    }

    pub fn grow(&self, size: u64) -> io::Result<()> {
        extern "C" fn progress(_: u64, _: u64, _: Handle) -> c_int {
            0
        }
        // SAFETY: the image is open, and the callback uses no argument.
        checked(unsafe {
            (self.api.rbd_resize2)(self.image, size, false, progress, ptr::null_mut())
        })
        .map(drop)
    }

    /// Empty if there is none yet. Only one thread may read and write it.
    pub fn read_roster(&self) -> io::Result<(Vec<u8>, Revision)> {
        let mut bytes = vec![0; MAX_ROSTER_LEN];
        // SAFETY: the pool is open, the name ends in a zero, and the buffer is as long as is said.
        let (read, version) = unsafe {
            let read = (self.api.rados_read)(
                self.pool,
                self.roster.as_ptr(),
                bytes.as_mut_ptr(),
                bytes.len(),
                0,
            );
            (read, (self.api.rados_get_last_version)(self.pool))
        };
        if read == -libc::ENOENT {
            return Ok((Vec::new(), Revision(None)));
        }
        bytes.truncate(checked(read)?);
        Ok((bytes, Revision(Some(version))))
    }

    /// False, and nothing is written, if somebody else has written since `read`.
    pub fn write_roster(&self, bytes: &[u8], read: Revision) -> io::Result<bool> {
        const EXCLUSIVE: c_int = 1;
        // SAFETY: the pool is open, and the operation is used only until it is released.
        let code = unsafe {
            let operation = (self.api.rados_create_write_op)();
            match read.0 {
                Some(version) => (self.api.rados_write_op_assert_version)(operation, version),
                None => (self.api.rados_write_op_create)(operation, EXCLUSIVE, ptr::null()),
            }
            (self.api.rados_write_op_write_full)(operation, bytes.as_ptr(), bytes.len());
            let code = (self.api.rados_write_op_operate)(
                operation,
                self.pool,
                self.roster.as_ptr(),
                ptr::null_mut(),
                0,
            );
            (self.api.rados_release_write_op)(operation);
            code
        };
        match -code {
            libc::ERANGE | libc::EOVERFLOW | libc::EEXIST | libc::ENOENT => Ok(false),
            _ => checked(code).map(|_| true),
        }
    }

    pub fn blocklist(&self, address: &str) -> io::Result<()> {
        let text = CString::new(address)?;
        // SAFETY: the handle is connected, and the address ends in a zero and is only read.
        checked(unsafe {
            (self.api.rados_blocklist_add)(self.cluster, text.as_ptr(), BLOCKLIST_SECONDS)
        })
        .map(drop)
        .map_err(explained(|| {
            format!("cannot blocklist {address}, which needs the mon cap 'profile rbd'")
        }))
    }

    /// From here on, an OSD serves this session only once it knows the present blocklist.
    pub fn catch_up(&self) -> io::Result<()> {
        // SAFETY: the handle is connected.
        checked(unsafe { (self.api.rados_wait_for_latest_osdmap)(self.cluster) }).map(drop)
    }

    /// Gives a count or a negative error number, and for EILSEQ where the two differ. It blocks,
    /// because librbd does not report the asynchronous form of this call through its descriptor.
    pub fn compare_and_write(&self, offset: u64, expected: &[u8], new: &[u8]) -> (isize, u64) {
        assert!(expected.len() == new.len() && !new.is_empty());
        let (compare, mut mismatch) = (self.api.rbd_compare_and_write, 0);
        // SAFETY: the image is open, both buffers are that long, and the number has a place.
        let code = unsafe {
            compare(
                self.image,
                offset,
                new.len(),
                expected.as_ptr(),
                new.as_ptr(),
                &raw mut mismatch,
                0,
            )
        };
        // Releases of Ceph count from the image's start, or the object's, or the range's.
        (code, mismatch % new.len() as u64)
    }

    /// The result, a count or a negative error number, comes from [`Self::reap`].
    ///
    /// # Safety
    /// `call` must point to `len` bytes. They and this client must outlast the result.
    pub unsafe fn start(&self, call: &Call, offset: u64, len: usize) -> oneshot::Receiver<isize> {
        let ((sender, result), mut done) = (oneshot::channel(), ptr::null_mut());
        let (api, image, sender) = (self.api, self.image, Box::into_raw(Box::new(sender)));
        // SAFETY: the image is open, and the rest is the caller's promise. A request that is refused
        // here never reaches the event queue, so it is ended here instead.
        unsafe {
            (api.rbd_aio_create_completion)(sender.cast(), ptr::null_mut(), &raw mut done);
            let code = match *call {
                Call::Read { into } => (api.rbd_aio_read)(image, offset, len, into, done) as isize,
                Call::Write { from } => {
                    (api.rbd_aio_write)(image, offset, len, from, done) as isize
                }
                Call::Discard => (api.rbd_aio_discard)(image, offset, len as u64, done) as isize,
                Call::Zero => (api.rbd_aio_write_zeroes)(image, offset, len, done, 0, 0) as isize,
            };
            if code < 0 {
                self.end(done, code);
            }
        }
        result
    }

    /// # Safety
    /// `completion` must come from [`Self::start`], and is not used again.
    unsafe fn end(&self, completion: Handle, result: isize) {
        // SAFETY: its argument is the sender that `start` boxed.
        unsafe {
            let sender = Box::from_raw(
                (self.api.rbd_aio_get_arg)(completion).cast::<oneshot::Sender<isize>>(),
            );
            (self.api.rbd_aio_release)(completion);
            let _ = sender.send(result);
        }
    }

    /// Hands out results, to whichever poller awaits them. True if there were any.
    pub fn reap(&self) -> bool {
        let mut batch = [ptr::null_mut(); 32];
        // SAFETY: the image is open, and the batch has room for that many. The library gives each
        // completion once.
        unsafe {
            let found = checked((self.api.rbd_poll_io_events)(self.image, batch.as_mut_ptr(), 32))
                .unwrap_or(0);
            batch[..found]
                .iter()
                .for_each(|&done| self.end(done, (self.api.rbd_aio_get_return_value)(done)));
            found > 0
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: each handle is ours if it is not null, and goes before the one that it was made from.
        unsafe {
            if !self.image.is_null() {
                (self.api.rbd_close)(self.image);
            }
            if !self.pool.is_null() {
                (self.api.rados_ioctx_destroy)(self.pool);
            }
            if !self.cluster.is_null() {
                (self.api.rados_shutdown)(self.cluster);
            }
        }
    }
}

/// Hosts store this, so it must never change.
fn identity(fsid: &str, pool: i64, namespace: &str, image_id: &str) -> [u8; 16] {
    let mut hasher = SipHasher24::new_with_key(b"millrace rbd v1.");
    hasher.write(format!("{fsid}/{pool}/{namespace}/{image_id}").as_bytes());
    hasher.finish128().as_bytes()
}
