//! The management methods. The table below gives their dispatch, their schema and their reference.

/// Declares the parameters of methods. One that is not declared is refused.
macro_rules! params {
    ($($(#[$about:meta])* struct $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$meta])* pub $field: $type,)*
        }
    )*};
}

mod back_ends;
mod bdev;
mod calls;
mod host_device;
mod hosts;
mod nfs;
mod reference;
mod replay;
mod srp;
mod status;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::calls::*;
pub use self::host_device::NbdStartDisk;
pub use self::reference::{reference_page, schema};
pub use self::replay::{SUBSYSTEMS, replay};
pub use self::status::*;
use crate::{BdevConfig, Cause, Config, ExportConfig, Key, Problem, SrpConfig};

/// A method that only edits the configuration. The daemon checks the result and makes it live.
pub trait Change {
    /// Gives the method's result. After an error, `config` is not to be used.
    fn apply(&self, config: &mut Config) -> Result<Value, Problem>;
}

pub enum Request {
    Addition(Box<dyn Change>),
    Removal(Box<dyn Change>),
    Call(Call),
}

pub struct Method {
    pub name: &'static str,
    pub about: &'static str,
    /// The error names the parameter.
    pub parse: fn(Value) -> Result<Request, String>,
    schema: fn(&mut SchemaGenerator) -> Schema,
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(params).map_err(|error| error.to_string())
}

macro_rules! methods {
    (
        additions { $(#[doc = $add_about:literal] $add:ident: $add_type:ty,)* }
        removals { $(#[doc = $remove_about:literal] $remove:ident: $remove_type:ty,)* }
        calls { $(#[doc = $call_about:literal] $call:ident: $variant:ident($call_type:ty),)* }
    ) => {
        /// A method that needs the running daemon.
        pub enum Call {
            $(#[doc = $call_about] $variant($call_type),)*
        }

        pub const METHODS: &[Method] = &[
            $(methods!(@one $add, $add_about, $add_type, |it| Request::Addition(Box::new(it))),)*
            $(methods!(@one $remove, $remove_about, $remove_type, |it| Request::Removal(Box::new(it))),)*
            $(methods!(@one $call, $call_about, $call_type, |it| Request::Call(Call::$variant(it))),)*
        ];
    };
    (@one $name:ident, $about:literal, $type:ty, $wrap:expr) => {
        Method {
            name: stringify!($name),
            about: $about.trim_ascii(),
            parse: |params| parse::<$type>(params).map($wrap),
            schema: <$type>::json_schema,
        }
    };
}

methods! {
    additions {
        /// Creates a bdev from the keys of a `[[bdev]]` table. Returns its name.
        bdev_create: BdevConfig,
        /// Grows a bdev, and its file; hosts are told.
        bdev_resize: bdev::Resize,
        /// Changes a bdev's limits.
        bdev_set_limits: bdev::SetLimits,
        /// Makes a remote LUN a bdev. Returns its name.
        bdev_srp_create: bdev::SrpCreate,
        /// Creates a RAM disk. Returns its name.
        bdev_malloc_create: bdev::VolatileCreate<bdev::Ram>,
        /// Creates a disk that reads zeroes and forgets writes. Returns its name.
        bdev_null_create: bdev::VolatileCreate<bdev::Null>,
        /// Grows a null disk.
        bdev_null_resize: bdev::ResizeKind<bdev::Null>,
        /// Serves an existing file or block device, through io_uring. Returns its name.
        bdev_aio_create: bdev::FileCreate,
        /// The same as `bdev_aio_create`.
        bdev_uring_create: bdev::FileCreate,
        /// Serves a drive of SPDK's, or any other vhost-user-blk socket. Returns a list of its name.
        bdev_virtio_attach_controller: back_ends::VirtioAttach,
        /// Serves an existing Ceph RBD image. Returns its name.
        bdev_rbd_create: back_ends::RbdCreate,
        /// Grows an RBD image; the hosts of all its gateways are told.
        bdev_rbd_resize: bdev::ResizeKind<bdev::Rbd>,
        /// Puts a bdev named `EE_<base_name>`, which fails on request, over another.
        bdev_error_create: bdev::ErrorCreate,
        /// Puts a slower bdev over another. Returns its name.
        bdev_delay_create: bdev::DelayCreate,
        /// Changes one of a delay bdev's latencies.
        bdev_delay_update_latency: bdev::DelayUpdate,
        /// Changes a bdev's limits. 0 removes one, and one that is left out stays.
        bdev_set_qos_limit: bdev::SetQos,
        /// Makes a bdev `/dev/ublkb<ublk_id>`. Returns the ID.
        ublk_start_disk: host_device::UblkStartDisk,
        /// Takes over the ublk device that a dead daemon left for a file bdev. Returns the ID.
        ublk_recover_disk: host_device::UblkRecoverDisk,
        /// Creates a target from the keys of an `[[srp]]` table.
        srp_create_target: SrpConfig,
        /// Serves a file or device to one host, creating the bdev and the target if need be. Returns `target`, `bdev` and `lun`.
        srp_export: srp::Export,
        /// Adds a LUN; hosts are told. Returns its number.
        srp_add_lun: srp::AddLun,
        /// Admits a host to the target's own LUNs.
        srp_allow_host: srp::AllowHost,
        /// Replaces a target's listeners. Sessions on those that stay are not disturbed.
        srp_set_listen: srp::SetListen,
        /// Exports a directory, from the keys of an `[[nfs.export]]` table.
        nfs_create_export: ExportConfig,
        /// Admits a host to a directory, exporting it if need be.
        nfs_allow_host: nfs::AllowHost,
        /// Changes an export's limits.
        nfs_set_limits: nfs::SetLimits,
        /// Replaces the NFS listeners.
        nfs_set_listen: nfs::SetListen,
        /// Names a host, or changes its addresses or limits.
        host_set: hosts::Set,
    }
    removals {
        /// Removes a bdev of any kind. Its file stays.
        bdev_delete: bdev::Delete,
        /// Removes a remote LUN's bdev, with all that uses it.
        bdev_srp_delete: bdev::DeleteKind<bdev::Srp>,
        /// Removes a RAM disk, with all that uses it.
        bdev_malloc_delete: bdev::DeleteKind<bdev::Ram>,
        /// Removes a null disk, with all that uses it.
        bdev_null_delete: bdev::DeleteKind<bdev::Null>,
        /// Removes a file's bdev, with all that uses it. The file stays.
        bdev_aio_delete: bdev::DeleteKind<bdev::File>,
        /// The same as `bdev_aio_delete`.
        bdev_uring_delete: bdev::DeleteKind<bdev::File>,
        /// Removes a vhost-user bdev, with all that uses it.
        bdev_virtio_detach_controller: bdev::DeleteKind<bdev::VhostUser>,
        /// Removes an RBD image's bdev, with all that uses it. The image stays.
        bdev_rbd_delete: bdev::DeleteKind<bdev::Rbd>,
        /// Removes an error bdev, with all that uses it.
        bdev_error_delete: bdev::DeleteKind<bdev::Error>,
        /// Removes a delay bdev, with all that uses it.
        bdev_delay_delete: bdev::DeleteKind<bdev::Delay>,
        /// Removes a ublk device, unless it is mounted.
        ublk_stop_disk: host_device::UblkStopDisk,
        /// Removes every ublk device.
        ublk_destroy_target: host_device::UblkDestroyTarget,
        /// Removes an NBD device, unless it is mounted.
        nbd_stop_disk: host_device::NbdStopDisk,
        /// Logs a target's hosts out and removes it. Its bdevs stay.
        srp_delete_target: srp::DeleteTarget,
        /// Removes a LUN. Its commands in flight end first, or are aborted.
        srp_remove_lun: srp::RemoveLun,
        /// Disconnects a host and keeps it out, by `deny` if a wider entry would still admit it.
        srp_revoke_host: srp::RevokeHost,
        /// Stops exporting a directory.
        nfs_delete_export: nfs::DeleteExport,
        /// Takes a host off an export. Refused if a wider entry would still admit it.
        nfs_revoke_host: nfs::RevokeHost,
        /// Forgets a host's name and limits.
        host_delete: hosts::Delete,
    }
    calls {
        /// Returns the pollers, bdevs, targets, exports and hosts, with their rates over an interval.
        get_status: GetStatus(GetStatus),
        /// Returns the NFS version 4 clients, with how many opens and locks each has.
        nfs_get_clients: GetNfsClients(Nothing),
        /// Ends a client's lease now, which frees its opens and locks.
        nfs_expire_client: ExpireNfsClient(ExpireClient),
        /// Reads the configuration file again, as SIGHUP does, and reports any error.
        config_reload: Reload(Nothing),
        /// Returns the running configuration.
        config_get: GetConfig(Nothing),
        /// Returns a JSON Schema for each method's parameters.
        rpc_get_schema: GetSchema(Nothing),
        /// Returns the names of the methods.
        rpc_get_methods: GetMethods(GetMethods),
        /// Returns `version`, and its `fields`.
        spdk_get_version: GetVersion(Nothing),
        /// Sends the daemon a signal.
        spdk_kill_instance: Kill(Kill),
        /// Returns true: the socket opens only once the daemon is ready.
        framework_wait_init: WaitInit(Nothing),
        /// Returns the subsystems, for `save_config`.
        framework_get_subsystems: GetSubsystems(Nothing),
        /// Returns the calls that would rebuild a subsystem, for `save_config`.
        framework_get_config: GetSubsystem(GetSubsystem),
        /// Returns each poller as a reactor. Ticks are nanoseconds.
        framework_get_reactors: GetReactors(Nothing),
        /// Returns each poller's busy and idle time.
        thread_get_stats: GetThreadStats(Nothing),
        /// Sets the least level that is logged.
        log_set_level: SetLogLevel(SetLogLevel),
        /// Returns that level.
        log_get_level: GetLogLevel(Nothing),
        /// The same as `log_set_level`.
        log_set_print_level: SetPrintLevel(SetLogLevel),
        /// The same as `log_get_level`.
        log_get_print_level: GetPrintLevel(Nothing),
        /// Returns a list of bdevs.
        bdev_get_bdevs: GetBdevs(GetBdevs),
        /// Returns the bdevs' counters since the last reset.
        bdev_get_iostat: GetIostat(GetIostat),
        /// Resets what `bdev_get_iostat` returns. Metrics count on.
        bdev_reset_iostat: ResetIostat(ResetIostat),
        /// Starts or ends a bdev's latency histogram.
        bdev_enable_histogram: EnableHistogram(EnableHistogram),
        /// Returns the latencies since it was enabled, as SPDK's `histogram.py` reads them.
        bdev_get_histogram: GetHistogram(Named),
        /// Takes up the new size of a file or device that has grown; hosts are told.
        bdev_aio_rescan: Rescan(Named),
        /// The same as `bdev_aio_rescan`.
        bdev_uring_rescan: RescanUring(Named),
        /// Makes an error bdev's next requests fail, wait or carry wrong data.
        bdev_error_inject_error: InjectError(InjectError),
        /// Lets an error bdev's pending requests go on.
        bdev_error_resume_pending: ResumePending(Named),
        /// Checks that the kernel has ublk; nothing else is needed.
        ublk_create_target: CreateUblkTarget(CreateUblkTarget),
        /// Returns a list of ublk devices.
        ublk_get_disks: GetUblkDisks(GetUblkDisks),
        /// Makes a bdev an NBD device. Returns its path.
        nbd_start_disk: StartNbdDisk(NbdStartDisk),
        /// Returns a list of NBD devices.
        nbd_get_disks: GetNbdDisks(GetNbdDisks),
    }
}

/// A feature of SPDK's that Millrace lacks. Its client sends some of them unasked, turned off.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Off;

impl TryFrom<Value> for Off {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let is_off = value.is_null() || value == false || value == 0;
        is_off.then_some(Self).ok_or("Millrace does not have this feature; leave it out")
    }
}

impl JsonSchema for Off {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Off".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({ "enum": [false, 0, null] })
    }
}

/// The result of most methods.
const DONE: Result<Value, Problem> = Ok(Value::Bool(true));

/// A refusal that concerns no key of the file.
pub fn refusal(cause: Cause, message: impl ToString) -> Problem {
    Key::default().problem(message).because(cause)
}

pub fn no_such(what: &str, name: impl std::fmt::Display) -> Problem {
    refusal(Cause::Missing, format!("there is no {what} {name}"))
}

/// Removes the entry that `is_it` picks.
fn take<T>(list: &mut Vec<T>, is_it: impl Fn(&T) -> bool) -> Option<T> {
    Some(list.remove(list.iter().position(is_it)?))
}

/// The entry that `is_it` picks, or else a new one.
fn find_or_add<T>(
    list: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> &mut T {
    let index = list.iter().position(is_it).unwrap_or(list.len());
    if index == list.len() {
        list.push(new());
    }
    &mut list[index]
}
