//! Every kind of client at once, each under a [`Witness`].

use std::fs;

use super::witness::{Stable, Witness};
use crate::nfs::Mount;
use crate::{Cable, Login, Process, Session, rdma_device, sh, wait_for, wait_until, write};

pub const GUID: &str = "0002c90300a1b2c3";
/// Holds the folders `stock`, `ours` and `nfs`.
pub const STORE: &str = "/run/store";
pub const OUR_LUN: u16 = 1;
pub const RAM_LUN: u16 = 2;

/// A daemon's configuration for [`Clients`]. It starts with the `[daemon]` table.
pub fn config(address: &str) -> String {
    format!(
        "[daemon]
        wait_for_devices = true
        [[bdev]]
        name = 'stock'
        kind = 'file'
        path = '{STORE}/stock/disk.img'
        size = '4MiB'
        [[bdev]]
        name = 'ours'
        kind = 'file'
        path = '{STORE}/ours/disk.img'
        size = '4MiB'
        [[bdev]]
        name = 'ram'
        kind = 'ram'
        size = '4MiB'
        [[srp]]
        name = 'store'
        guid = '{GUID}'
        listen = ['{address}:5555']
        luns = {{ 0 = 'stock', {OUR_LUN} = 'ours', {RAM_LUN} = 'ram' }}
        allow = ['any']
        [nfs]
        listen = ['rdma://{address}', 'tcp://{address}']
        [[nfs.export]]
        path = '{STORE}/nfs'
        allow = ['192.0.2.0/24', '198.51.100.0/24']
        root_squash = false
        "
    )
}

/// How the clients reach the daemon.
pub struct Way<'a> {
    pub from_device: &'a str,
    pub from: &'a str,
    pub to: &'a str,
}

impl Way<'_> {
    pub fn within_the_guest() -> Self {
        Self { from_device: rdma_device(), from: crate::ADDRESS, to: crate::ADDRESS }
    }

    pub fn over(_: &Cable) -> Self {
        let (from, to) = (Cable::HOST_ADDRESS, Cable::TARGET_ADDRESS);
        // A mount cannot name its source address, so the target's must not look local to senders.
        sh(format!(
            "ip rule add pref 2 lookup local; ip rule add pref 1 iif lo to {to} lookup 7
            ip route add {to} dev host src {from} table 7; ip rule delete pref 0"
        ));
        Self { from_device: Cable::HOST_DEVICE, from, to }
    }

    /// Patient: it never gives up on a target or a command.
    pub fn log_in(&self) -> Session {
        // With the default of seven, Soft-RoCE retries for ever.
        let options = format!("ch_count=1,tl_retry_count=3,src={}", self.from);
        let login = Login::to(&format!("{}:5555", self.to), GUID).from_device(self.from_device);
        let session = login.with(&options).connect();
        session.keep_retrying();
        session.limit_retries(None);
        session
    }
}

/// The stock SRP initiator, ours behind ublk, and Linux's NFS client with versions 3 and 4.2.
pub struct Clients {
    pub session: Session,
    pub attach: Process,
    /// In that order.
    pub witnesses: Vec<Witness>,
    device: String,
    _mounts: [Mount; 2],
}

impl Clients {
    /// `options` go into our initiator's URL, each after an `&`. No I/O flows yet.
    pub fn connect(way: &Way, options: &str) -> Self {
        let Way { from, to, .. } = way;
        sh("modprobe ublk_drv");
        let url = format!("srp://{to}/{GUID}/{OUR_LUN}?src={from}{options}");
        // A first login has 4 s, which a guest on a busy host may need to read the program in.
        let (attach, device) = wait_for("a device", || {
            let mut attach = Process::spawn(format!("millrace attach '{url}'"));
            let line = attach.wait_for_line("");
            assert!(line.starts_with("/dev/") || line.contains("no answer"), "{line}");
            line.starts_with("/dev/").then_some((attach, line))
        });
        let session = way.log_in();
        // Writes longer than wsize are sent unstable, and committed.
        let mounts = ["vers=3,nolock,port=20049", "vers=4.2"].map(|version| {
            Mount::by(&format!("mount -t nfs -o {version},proto=rdma,wsize=32768 {to}:{STORE}/nfs"))
        });
        let mut witnesses = vec![
            Witness::new("the stock initiator", &session.disk(0), Stable::WhenFlushedBeforeACut),
            Witness::new("our initiator", &device, Stable::WhenFlushed),
        ];
        for (name, mount) in ["NFSv3", "NFSv4.2"].into_iter().zip(&mounts) {
            let path = mount.join(name);
            write(&path, "");
            let sized = fs::File::options().write(true).open(&path);
            sized.and_then(|file| file.set_len(Witness::LEN)).expect("size a file");
            witnesses.push(Witness::new(name, &path.to_string_lossy(), Stable::AtOnce));
        }
        Self { session, attach, witnesses, device, _mounts: mounts }
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.witnesses.iter_mut().for_each(Witness::start);
        self.wait_for_io();
    }

    /// Waits until every thread has ended the request that it is in, and has written again.
    #[track_caller]
    pub fn wait_for_io(&self) {
        let before: Vec<_> = self.witnesses.iter().map(Witness::writes).collect();
        for (witness, before) in self.witnesses.iter().zip(before) {
            wait_until(&format!("I/O from {}", witness.name()), || witness.has_written(before, 4));
        }
    }

    pub fn expect_errors(&self, expected: bool) {
        self.witnesses.iter().for_each(|witness| witness.expect_errors(expected));
    }

    /// Checks all data once more, and disconnects.
    #[track_caller]
    pub fn finish(mut self) {
        self.witnesses.into_iter().for_each(Witness::finish);
        sh(format!("millrace detach {}", self.device));
        assert!(self.attach.wait().success());
        self.session.logout();
    }
}
