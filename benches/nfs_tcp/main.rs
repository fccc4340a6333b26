//! NFS 3 over loopback TCP through libnfs, beside NFS-Ganesha, for each second of the server's CPU.
//! Ganesha needs root. Both export the file system that holds Cargo's `target` folder.

mod libnfs;

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, iter};

use libnfs::{BLOCK_LEN, Call, Client, File};
use millrace_lab::bench::{Comparison, seconds};
use millrace_lab::{Daemon, Process, sh, wait_for, write};

const TRANSFERS: [&str; 4] = [
    "4 KiB read, depth 32",
    "4 KiB write, depth 32",
    "4 KiB read, depth 1",
    "4 KiB write, depth 1",
];
const ISOLATED: &str = "MILLRACE_ISOLATED";
const FILE_LEN: u64 = 64 << 20;
const FILES_PER_SECOND_OF_RUN: usize = 2000;
const LISTED_FILES: usize = 20_000;

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).expect("a port").port()
}

fn populate(export: &Path) {
    fs::create_dir_all(export.join("listed")).expect("a folder");
    sh(format!("cd {export:?}; head -c {FILE_LEN} /dev/urandom >data"));
    sh(format!("cd {export:?}/listed; seq {LISTED_FILES} | xargs touch; sync"));
}

fn mount(export: &Path, nfs_port: u16, mount_port: u16) -> Client {
    let url =
        format!("nfs://127.0.0.1{}?nfsport={nfs_port}&mountport={mount_port}", export.display());
    wait_for("the mount", || Client::mount(&url).ok())
}

fn ganesha(folder: &Path, export: &Path) -> (Process, Client) {
    let (nfs_port, mount_port) = (free_port(), free_port());
    let config = format!(
        "NFS_CORE_PARAM {{ NFS_Port = {nfs_port}; MNT_Port = {mount_port};
            Protocols = 3; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }}
        NFSV4 {{ Graceless = true; RecoveryRoot = {folder:?}; }}
        EXPORT {{ Export_Id = 1; Path = {export:?}; Protocols = 3; Access_Type = RW;
            Squash = No_Root_Squash; FSAL {{ Name = VFS; }} }}"
    );
    write(folder.join("conf"), config);
    let server =
        Process::spawn(format!("ganesha.nfsd -F -L STDERR -f {folder:?}/conf -p {folder:?}/pid"));
    (server, mount(export, nfs_port, mount_port))
}

fn millrace(export: &Path) -> (Daemon, Client) {
    let port = free_port();
    let daemon = Daemon::start(format!(
        "[nfs]
        listen = ['tcp://127.0.0.1:{port}']
        rpcbind = false
        [[nfs.export]]
        path = {export:?}
        allow = ['127.0.0.1']
        root_squash = false"
    ));
    (daemon, mount(export, port, port))
}

/// Ganesha will not start without rpcbind, so all of this runs on a network of its own.
fn main() {
    if env::var_os(ISOLATED).is_some() {
        sh("ip link set lo up; mount -t tmpfs tmpfs /run; mkdir /run/rpcbind; rpcbind");
        return compare();
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--pid", "--mount-proc", "--kill-child"]).env(ISOLATED, "1");
    let status = unshare.arg(env::current_exe().expect("own path")).status();
    assert!(status.expect("unshare").success(), "this benchmark needs root");
}

fn compare() {
    let folder = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder");
    let exports = ["theirs", "ours"].map(|name| folder.path().join(name));
    exports.iter().for_each(|export| populate(export));
    let (theirs, ours) = (ganesha(folder.path(), &exports[0]), millrace(&exports[1]));
    let compare = |rows: &[&str], measure: fn(&Round) -> Vec<f64>| {
        Comparison::new("Per second of the server's CPU", rows)
            .contender("NFS-Ganesha", rounds(&theirs.0, &theirs.1, measure))
            .contender("Millrace", rounds(&ours.0, &ours.1, measure))
            .run();
    };
    compare(&TRANSFERS, transfers);
    // No file is removed until all are made: ext4 without a journal searches past every inode that
    // was freed in the last seconds, which would make one round pay for the one before.
    compare(&["create, depth 32"], |it| vec![it.rate(|| it.client.create(32, it.paths()))]);
    compare(&["stat, depth 32", "unlink, depth 32", "list, entries"], names);
}

struct Round<'a> {
    server: &'a Process,
    client: &'a Client,
    number: usize,
}

fn rounds<'a>(
    server: &'a Process,
    client: &'a Client,
    measure: fn(&Round) -> Vec<f64>,
) -> impl FnMut() -> Vec<f64> + 'a {
    let mut round = Round { server, client, number: 0 };
    move || {
        round.number += 1;
        measure(&round)
    }
}

impl Round<'_> {
    /// `work` says how many calls it has made.
    fn rate(&self, work: impl FnOnce() -> usize) -> f64 {
        let before = cpu_time(self.server);
        work() as f64 / (cpu_time(self.server) - before).as_secs_f64()
    }

    fn paths(&self) -> impl Iterator<Item = String> {
        (0..FILES_PER_SECOND_OF_RUN * seconds()).map(|file| format!("/{}-{file}", self.number))
    }
}

/// The CPU time of all of a process's threads, also those that have ended.
fn cpu_time(server: &Process) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call fills in the one value that it is given.
    unsafe {
        assert_eq!(libc::clock_getcpuclockid(server.pid().cast_signed(), &raw mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &raw mut time), 0);
    }
    Duration::new(time.tv_sec.cast_unsigned(), time.tv_nsec.try_into().expect("under a second"))
}

fn transfers(round: &Round) -> Vec<f64> {
    let file = round.client.open("/data");
    let transfer = |depth, call: fn(File, u64) -> Call| {
        let end = Instant::now() + Duration::from_secs(seconds() as u64);
        let block = || fastrand::u64(..FILE_LEN / BLOCK_LEN) * BLOCK_LEN;
        let next = || (Instant::now() < end).then(|| call(file, block()));
        round.rate(|| round.client.call(depth, iter::from_fn(next)))
    };
    vec![
        transfer(32, Call::Read),
        transfer(32, Call::Write),
        transfer(1, Call::Read),
        transfer(1, Call::Write),
    ]
}

fn names(round: &Round) -> Vec<f64> {
    let each = |call: fn(String) -> Call| round.client.call(32, round.paths().map(call));
    let list = || {
        assert_eq!(round.client.list("/listed"), LISTED_FILES + 2);
        LISTED_FILES
    };
    vec![round.rate(|| each(Call::Stat)), round.rate(|| each(Call::Unlink)), round.rate(list)]
}
