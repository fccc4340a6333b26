//! Linux's SRP target: LIO with ib_srpt.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::guest::require_guest;
use crate::{Login, node_guid, rdma_device, read, sh, write};

const ROOT: &str = "/sys/kernel/config/target";

/// What stands behind a LUN of LIO's.
pub enum LioStore<'a> {
    Ram {
        size_mib: u64,
    },
    /// An existing file, at its present size, through the page cache.
    File(&'a Path),
}

/// LIO, listening on every address of the guest's first RDMA device.
///
/// For module options, run `modprobe ib_srpt OPTIONS` before [`Lio::start`].
pub struct Lio {
    port: u16,
    group: PathBuf,
    store: PathBuf,
}

impl Lio {
    /// The unit serial number of LUN 0.
    pub const SERIAL: &str = "6f1c2b9e-5d34-4a87-9b10-3c7e8f2a4d65";

    /// Serves `store` as LUN 0, to the stock initiator's default ID.
    pub fn start(port: u16, store: LioStore) -> Self {
        require_guest();
        sh("modprobe -a target_core_mod target_core_file ib_srpt");
        let store = create_store(store);
        // Without this folder, reservations report failure.
        make_dir(Path::new(&read(format!("{ROOT}/dbroot"))).join("pr"));
        Self::listen(port, store)
    }

    fn listen(port: u16, store: PathBuf) -> Self {
        make_dir(format!("{ROOT}/srpt"));
        write(format!("{ROOT}/srpt/discovery_auth/rdma_cm_port"), port.to_string());
        Self::serve(port, store, rdma_device())
    }

    /// Serves the same LUN on another RDMA device too, with ACLs of its own.
    pub fn on_device(&self, device: &str) -> Self {
        Self::serve(self.port, self.store.clone(), device)
    }

    fn serve(port: u16, store: PathBuf, device: &str) -> Self {
        let gid = read(format!("/sys/class/infiniband/{device}/ports/1/gids/0"));
        let group = make_dir(format!("{ROOT}/srpt/0x{}/tpgt_1", gid.replace(':', "")));
        symlink(&store, make_dir(group.join("lun/lun_0")).join("disk")).expect("link the LUN");
        let lio = Self { port, group, store };
        lio.allow(&format!("{:016x}{}", 0, &gid.replace(':', "")[16..]));
        lio.set_enabled(true);
        lio
    }

    /// Unloads ib_srpt, and serves the same LUN again with other module options and no ACL added.
    pub fn reload(self, module_options: &str) -> Self {
        self.set_enabled(false);
        sh(format!(
            "cd {}
            rm acls/*/lun_0/disk; rmdir acls/*/lun_0 acls/*; rm lun/lun_0/disk; rmdir lun/lun_0
            cd {ROOT}; rmdir srpt/0x*/tpgt_1 srpt/0x* srpt
            rmmod ib_srpt; modprobe ib_srpt {module_options}",
            self.group.display()
        ));
        Self::listen(self.port, self.store)
    }

    /// Admits an initiator port ID, given as 32 hex digits.
    pub fn allow(&self, initiator_id: &str) {
        let mapping = make_dir(self.group.join(format!("acls/0x{initiator_id}/lun_0")));
        symlink(self.group.join("lun/lun_0"), mapping.join("disk")).expect("map the LUN");
    }

    /// Disabling drops every session and rejects logins.
    pub fn set_enabled(&self, enabled: bool) {
        write(self.group.join("enable"), if enabled { "1" } else { "0" });
    }

    /// Both halves of the target port ID.
    pub fn guid(&self) -> String {
        node_guid()
    }

    /// The stock initiator's login to this target.
    pub fn login(&self) -> Login {
        Login::new(self.port, &self.guid())
    }

    /// In configfs, the backing store.
    pub fn store_dir(&self) -> &Path {
        &self.store
    }
}

fn create_store(store: LioStore) -> PathBuf {
    let (driver, control) = match store {
        LioStore::Ram { size_mib } => ("rd_mcp_0", format!("rd_pages={}", size_mib * 256)),
        LioStore::File(path) => {
            let size = fs::metadata(path).expect("LIO's backing file").len();
            let path = path.display();
            ("fileio_0", format!("fd_dev_name={path},fd_dev_size={size},fd_buffered_io=1"))
        }
    };
    let folder = make_dir(format!("{ROOT}/core/{driver}/disk"));
    write(folder.join("control"), control);
    write(folder.join("enable"), "1");
    if matches!(store, LioStore::File(_)) {
        write(folder.join("attrib/emulate_tpu"), "1");
        write(folder.join("attrib/emulate_tpws"), "1");
    }
    write(folder.join("wwn/vpd_unit_serial"), Lio::SERIAL);
    folder
}

fn make_dir(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    fs::create_dir_all(&path).unwrap_or_else(|error| panic!("create {path:?}: {error}"));
    path
}
