//! Two guests joined by a cable, for what takes two hosts.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::guest::{POWER_CUT, test_arguments};
use crate::{Lab, Outcome, out_dir, read, sh, try_sh, wait_for, write};

/// The first guest's address on the cable, where it has a second RDMA device.
pub const FIRST_ADDRESS: &str = "198.51.100.1";
pub const SECOND_ADDRESS: &str = "198.51.100.2";
const COMMAND_PORT: u16 = 7000;
const DISK_LEN: u64 = 320 << 20;
/// The kernel's taints for a bad page, an oops and a warning.
const KERNEL_TROUBLE: u32 = 32 | 128 | 512;

/// The second guest, as the first sees it. It has three blank virtio disks. Dropping this ends it.
pub struct SecondGuest(());

/// Runs `body` in a guest, beside a second one that runs its commands. Call it as
/// [`Lab::test`] is called.
pub fn in_two_guests(body: impl FnOnce(SecondGuest)) {
    let (name, arguments) = test_arguments();
    let sockets =
        env::var_os("LAB_GUEST").is_none().then(|| TempDir::new().expect("create a folder"));
    let folder = sockets.as_ref().map_or_default(|it| it.path().display().to_string());
    let disk = |name| {
        if sockets.is_some() {
            let made = fs::File::create(format!("{folder}/{name}"));
            made.and_then(|file| file.set_len(DISK_LEN)).expect("create a disk");
        }
        format!(" -drive file={folder}/{name},if=virtio,format=raw,cache=unsafe")
    };
    let end = |own: u8, other: u8, more: &str| {
        Lab::new().qemu_args(&format!(
            "-netdev dgram,id=cable,local.type=unix,local.path={folder}/{own},\
             remote.type=unix,remote.path={folder}/{other} \
             -device virtio-net-pci,netdev=cable,mac=52:54:00:00:00:0{own},romfile={more}"
        ))
    };
    let (second, second_name, second_arguments) = (
        end(2, 1, &["a", "b", "c"].map(disk).concat()),
        format!("{name}.second"),
        arguments.clone(),
    );
    thread::scope(|scope| {
        scope.spawn(move || {
            second.cpus(1).memory_mib(1024).enter(&second_name, second_arguments, obey)
        });
        end(1, 2, "").enter(&name, arguments, || {
            plug_in("first", FIRST_ADDRESS);
            body(SecondGuest(()));
        });
    });
}

fn plug_in(host_name: &str, address: &str) {
    sh(format!(
        "echo {host_name} >/proc/sys/kernel/hostname; modprobe virtio_net
         ip address add {address}/24 dev eth0; ip link set eth0 mtu 9000 up
         rdma link add rxe1 type rxe netdev eth0"
    ));
}

/// Runs a script for each connection, until an empty one.
fn obey() {
    plug_in("second", SECOND_ADDRESS);
    let listener = TcpListener::bind((SECOND_ADDRESS, COMMAND_PORT)).expect("listen");
    loop {
        let (mut stream, mut script) = (listener.accept().expect("accept").0, String::new());
        if stream.read_to_string(&mut script).expect("read a script") == 0 {
            return;
        } else if script == POWER_CUT {
            let taints: u32 = read("/proc/sys/kernel/tainted").parse().expect("a number");
            assert_eq!(taints & KERNEL_TROUBLE, 0, "the kernel warned");
            write(out_dir().join(POWER_CUT), "");
            drop((listener, stream));
            // A reset with no sync and no goodbye, at which QEMU exits.
            return write("/proc/sysrq-trigger", "b");
        }
        thread::spawn(move || {
            let Outcome { code, stdout, stderr } = try_sh(script);
            let _the_first_may_be_gone =
                stream.write_all(serde_json::json!([code, stdout, stderr]).to_string().as_bytes());
        });
    }
}

impl SecondGuest {
    fn send(script: &str) -> TcpStream {
        let address = SocketAddr::new(SECOND_ADDRESS.parse().expect("an address"), COMMAND_PORT);
        let connect = || TcpStream::connect_timeout(&address, Duration::from_secs(1)).ok();
        let mut stream = wait_for("the second guest", connect);
        stream.write_all(script.as_bytes()).and(stream.shutdown(Shutdown::Write)).expect("send");
        stream
    }

    /// Starts a script there, and does not wait for it.
    pub fn spawn(&self, script: impl AsRef<str>) {
        Self::send(script.as_ref());
    }

    /// It keeps nothing but what has reached its disks. The next script waits until it is back.
    pub fn cut_power(&self) {
        let mut stream = Self::send(POWER_CUT);
        stream.set_read_timeout(Some(Duration::from_secs(10))).expect("set a timeout");
        let _closed_or_gone = stream.read(&mut [0]);
        thread::sleep(Duration::from_millis(500));
    }

    /// Like [`sh`], there.
    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> String {
        let (code, stdout, stderr): (Option<i32>, String, String) =
            serde_json::from_reader(Self::send(script.as_ref())).expect("an outcome");
        assert!(code == Some(0), "`{}` ended with {code:?}\n{stdout}\n{stderr}", script.as_ref());
        stdout
    }
}

impl Drop for SecondGuest {
    fn drop(&mut self) {
        Self::send("");
    }
}
