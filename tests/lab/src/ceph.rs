//! A Ceph cluster of one monitor and one OSD, on loopback, with authentication.

use std::net::TcpListener;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Process, sh, wait_until, write};

/// It has the pool `rbd`, and the user `gateway` with Ceph's usual rights for RBD.
pub struct Ceph {
    pub osd: Process,
    _monitor: Process,
    folder: TempDir,
}

fn start_osd(folder: &TempDir) -> Process {
    Process::spawn(format!("ceph-osd -f -i 0 -c {}/ceph.conf", folder.path().display()))
}

impl Ceph {
    /// `store` is `bluestore`, which survives a kill, or `memstore`.
    pub fn start(store: &str) -> Self {
        let folder = TempDir::with_prefix("ceph-").expect("create a folder");
        let (dir, fsid) = (folder.path().display(), sh("cat /proc/sys/kernel/random/uuid"));
        let port =
            TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).expect("a port").port();
        let monitor = format!("[v2:127.0.0.1:{port}]");
        let settings = [
            "[global]".into(),
            format!("fsid = {fsid}\nmon_host = {monitor}\nkeyring = {dir}/keyring\nrun_dir = {dir}"),
            format!("mon_data = {dir}/mon\nosd_data = {dir}/osd\nlog_file = {dir}/$name.log\ncrash_dir = {dir}"),
            format!("mon_cluster_log_file = {dir}/cluster.log\nosd_objectstore = {store}"),
            "admin_socket =\nms_bind_msgr1 = false\nmon_data_avail_crit = 0".into(),
            "osd_pool_default_size = 1\nosd_crush_chooseleaf_type = 0\nosd_pool_default_pg_autoscale_mode = off".into(),
            "bluestore_block_size = 4G\nmemstore_device_bytes = 4G\npaxos_propose_interval = 0.1".into(),
            "[osd]\npublic_addr = 127.0.0.1\ncluster_addr = 127.0.0.1\n".into(),
        ];
        write(folder.path().join("ceph.conf"), settings.join("\n"));
        sh(format!(
            "cd {dir}; export CEPH_CONF={dir}/ceph.conf; mkdir mon osd
            ceph-authtool -C keyring -g -n mon. --cap mon 'allow *'
            ceph-authtool keyring -g -n client.admin --cap mon 'allow *' --cap osd 'allow *'
            ceph-authtool keyring -g -n client.gateway --cap mon 'profile rbd' --cap osd 'profile rbd'
            ceph-authtool keyring -g -n osd.0 --cap mon 'allow profile osd' --cap osd 'allow *'
            monmaptool --create --addv a '{monitor}' --fsid {fsid} monmap
            ceph-mon --mkfs -i a --monmap monmap --keyring keyring"
        ));
        let _monitor = Process::spawn(format!("ceph-mon -f -i a -c {dir}/ceph.conf"));
        sh(format!(
            "export CEPH_CONF={dir}/ceph.conf; uuid=$(cat /proc/sys/kernel/random/uuid)
            timeout 80 ceph osd create $uuid
            timeout 80 ceph osd pool create rbd 8
            timeout 80 ceph-osd -i 0 --mkfs --osd-uuid $uuid"
        ));
        let ceph = Self { osd: start_osd(&folder), _monitor, folder };
        wait_until("the pool", || crate::try_sh(ceph.command("rbd pool init rbd")).code == Some(0));
        ceph
    }

    pub fn conf(&self) -> PathBuf {
        self.folder.path().join("ceph.conf")
    }

    fn command(&self, line: &str) -> String {
        format!("CEPH_CONF={} timeout 80 {line}", self.conf().display())
    }

    /// Runs one of Ceph's commands against it.
    #[track_caller]
    pub fn run(&self, line: impl AsRef<str>) -> String {
        sh(self.command(line.as_ref()))
    }

    /// After it has been killed.
    pub fn restart_osd(&mut self) {
        self.osd = start_osd(&self.folder);
    }

    /// A `[[bdev]]` table named `disk`, to which more keys may be added.
    pub fn bdev(&self, image: &str) -> String {
        format!(
            "[[bdev]]\nname = 'disk'\nkind = 'rbd'\nimage = 'rbd/{image}'\nceph_user = 'gateway'\nceph_conf = {:?}\n",
            self.conf()
        )
    }
}
