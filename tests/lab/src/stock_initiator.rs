//! Linux's SRP initiator, ib_srp.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{fs, io};

use crate::guest::require_guest;
use crate::{ADDRESS, rdma_device, sh, wait_for, wait_until, write};

/// What to write to ib_srp's `add_target`.
#[derive(Clone)]
#[must_use]
pub struct Login {
    device: String,
    line: String,
}

impl Login {
    /// A login to `port` at the guest's IPv4 address. `guid` is 16 hex digits.
    pub fn new(port: u16, guid: &str) -> Self {
        Self::to(&format!("{ADDRESS}:{port}"), guid)
    }

    /// A login to `ADDRESS:PORT` or `[ADDRESS]:PORT`.
    pub fn to(destination: &str, guid: &str) -> Self {
        Self::from_line(&format!("id_ext={guid},ioc_guid={guid},dest={destination}"))
    }

    pub fn from_line(line: &str) -> Self {
        Self { device: rdma_device().into(), line: line.into() }
    }

    /// Adds options, such as `ch_count=2,max_sect=16384`.
    pub fn with(mut self, options: &str) -> Self {
        self.line = format!("{},{options}", self.line);
        self
    }

    /// Plays another host: `number` becomes the high half of the initiator ID.
    pub fn as_host(self, number: u64) -> Self {
        self.with(&format!("initiator_ext={number:016x}"))
    }

    /// Logs in from another RDMA device than the first.
    pub fn from_device(mut self, device: &str) -> Self {
        self.device = device.into();
        self
    }

    #[track_caller]
    pub fn connect(&self) -> Session {
        match self.try_connect() {
            Ok(session) => session,
            Err(error) => panic!("login {}: {error}\n{}", self.line, sh("dmesg | tail")),
        }
    }

    pub fn try_connect(&self) -> io::Result<Session> {
        static MODULES: Once = Once::new();
        require_guest();
        MODULES.call_once(|| drop(sh("modprobe -a ib_srp sd_mod sg")));
        let before = hosts();
        let add_target = format!("/sys/class/infiniband_srp/srp-{}-1/add_target", self.device);
        // ib_srp remembers a login for a moment after its SCSI host has gone.
        wait_for("an earlier login to end", || match fs::write(&add_target, &self.line) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => None,
            outcome => Some(outcome),
        })?;
        let host = hosts().into_iter().find(|host| !before.contains(host));
        Ok(Session { host: host.ok_or_else(|| io::Error::other("no SCSI host appeared"))? })
    }
}

fn names_in(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

fn hosts() -> Vec<u32> {
    let names = names_in("/sys/class/srp_host");
    names.filter_map(|name| name.strip_prefix("host")?.parse().ok()).collect()
}

/// A logged-in stock initiator. Dropping it does not log out.
#[derive(Debug)]
pub struct Session {
    host: u32,
}

impl Session {
    /// Waits for a LUN's block device, and returns its path.
    #[track_caller]
    pub fn disk(&self, lun: u16) -> String {
        wait_for(&format!("the disk of LUN {lun}"), || {
            let name = names_in(self.lun_dir(lun).join("block")).next()?;
            let path = format!("/dev/{name}");
            // The node appears a moment before it can be opened.
            fs::File::open(&path).is_ok().then_some(path)
        })
    }

    /// A LUN's SCSI generic device, which passes on commands that the disk driver would not.
    #[track_caller]
    pub fn generic(&self, lun: u16) -> String {
        let find = || names_in(self.lun_dir(lun).join("scsi_generic")).next();
        format!("/dev/{}", wait_for("a generic device", find))
    }

    /// The LUNs that the kernel has found, in order.
    pub fn luns(&self) -> Vec<u16> {
        let prefix = format!("{}:0:0:", self.host);
        let names = names_in("/sys/class/scsi_device");
        let mut luns: Vec<_> =
            names.filter_map(|n| n.strip_prefix(&prefix)?.parse().ok()).collect();
        luns.sort_unstable();
        luns
    }

    /// Looks for new LUNs.
    pub fn scan(&self) {
        write(self.host_dir().join("scan"), "- - -");
    }

    /// Makes the host hold its I/O and reconnect every second while the target is away.
    pub fn keep_retrying(&self) {
        write(self.port_dir().join("reconnect_delay"), "1");
        write(self.port_dir().join("fast_io_fail_tmo"), "off");
    }

    /// How often the disk driver repeats a failed command to LUN 0.
    pub fn limit_retries(&self, most: Option<u8>) {
        self.disk(0);
        let (most, dir) = (most.map_or(-1, i16::from), self.lun_dir(0));
        sh(format!("echo {most} | tee {}/scsi_disk/*/max_retries", dir.display()));
    }

    /// Logs out, and waits until the host is gone.
    #[track_caller]
    pub fn logout(self) {
        write(self.port_dir().join("delete"), "1");
        wait_until("the logout", || !self.host_dir().exists());
    }

    /// In sysfs, the SCSI device of a LUN.
    pub fn lun_dir(&self, lun: u16) -> PathBuf {
        format!("/sys/class/scsi_device/{}:0:0:{lun}/device", self.host).into()
    }

    /// In sysfs, the SCSI host: `ch_count`, `req_lim` and the like.
    pub fn host_dir(&self) -> PathBuf {
        format!("/sys/class/scsi_host/host{}", self.host).into()
    }

    /// In sysfs, the remote port: `state` and the timeouts.
    pub fn port_dir(&self) -> PathBuf {
        format!("/sys/class/srp_remote_ports/port-{}:1", self.host).into()
    }
}
