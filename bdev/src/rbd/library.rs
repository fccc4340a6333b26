//! The functions of librbd and librados that are used, looked up at run time.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

pub type Handle = *mut c_void;
type Text = *const c_char;

/// `rbd_config_option_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ConfigOption {
    pub name: Text,
    pub value: Text,
    pub source: c_int,
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            /// # Safety
            /// `file` must be librbd, whose dependency librados is searched too.
            unsafe fn look_up(file: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of librbd.h and librados.h, and the file stays loaded.
                unsafe { Ok(Self { $($name: *file.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    fn rados_create(*mut Handle, Text) -> c_int;
    fn rados_conf_read_file(Handle, Text) -> c_int;
    fn rados_conf_set(Handle, Text, Text) -> c_int;
    fn rados_conf_get(Handle, Text, *mut c_char, usize) -> c_int;
    fn rados_connect(Handle) -> c_int;
    fn rados_shutdown(Handle);
    fn rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    fn rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    fn rados_buffer_free(*mut c_char);
    fn rados_blocklist_add(Handle, Text, u32) -> c_int;
    fn rados_wait_for_latest_osdmap(Handle) -> c_int;
    fn rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    fn rados_ioctx_destroy(Handle);
    fn rados_ioctx_set_namespace(Handle, Text);
    fn rados_ioctx_get_id(Handle) -> i64;
    fn rados_read(Handle, Text, *mut u8, usize, u64) -> c_int;
    fn rados_get_last_version(Handle) -> u64;
    fn rados_create_write_op() -> Handle;
    fn rados_release_write_op(Handle);
    fn rados_write_op_assert_version(Handle, u64);
    fn rados_write_op_create(Handle, c_int, Text);
    fn rados_write_op_write_full(Handle, *const u8, usize);
    fn rados_write_op_operate(Handle, Handle, Text, *mut libc::time_t, c_int) -> c_int;

    fn rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_close(Handle) -> c_int;
    fn rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    fn rbd_get_size(Handle, *mut u64) -> c_int;
    fn rbd_resize2(Handle, u64, bool, extern "C" fn(u64, u64, Handle) -> c_int, Handle) -> c_int;
    fn rbd_config_image_list(Handle, *mut ConfigOption, *mut c_int) -> c_int;
    fn rbd_config_image_list_cleanup(*mut ConfigOption, c_int);
    fn rbd_set_image_notification(Handle, c_int, c_int) -> c_int;
    fn rbd_poll_io_events(Handle, *mut Handle, c_int) -> c_int;
    fn rbd_aio_create_completion(Handle, Handle, *mut Handle) -> c_int;
    fn rbd_aio_get_arg(Handle) -> Handle;
    fn rbd_aio_get_return_value(Handle) -> isize;
    fn rbd_aio_release(Handle);
    fn rbd_aio_read(Handle, u64, usize, *mut u8, Handle) -> c_int;
    fn rbd_aio_write(Handle, u64, usize, *const u8, Handle) -> c_int;
    fn rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    fn rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
    fn rbd_compare_and_write(Handle, u64, usize, *const u8, *const u8, *mut u64, c_int) -> isize;
}

impl Library {
    /// A failure is not remembered, so that installing the library needs no restart.
    pub fn get() -> io::Result<&'static Self> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        match LOADED.get() {
            Some(library) => Ok(library),
            None => Self::load("librbd.so.1").map(|library| LOADED.get_or_init(|| library)),
        }
    }

    fn load(name: &str) -> io::Result<Self> {
        // SAFETY: this is librbd, whose initialisers need nothing of us. It is never unloaded.
        let loaded = unsafe {
            libloading::Library::new(name).and_then(|file| Self::look_up(Box::leak(file.into())))
        };
        loaded.map_err(|error| {
            let why = format!("cannot load {name}: {error}; install librbd1, of Ceph 16 or later");
            io::Error::new(io::ErrorKind::NotFound, why)
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let error = super::Library::load("librbd.so.0").err().unwrap().to_string();
        assert!(
            error.contains("cannot load librbd.so.0") && error.contains("install librbd1"),
            "{error}"
        );
    }
}
