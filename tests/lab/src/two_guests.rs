//! Two guests joined by a cable, for what takes two hosts.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::{env, thread};

use tempfile::TempDir;

use crate::guest::test_arguments;
use crate::{Lab, Outcome, sh, try_sh, wait_for};

/// The first guest's address on the cable, where it has a second RDMA device.
pub const FIRST_ADDRESS: &str = "198.51.100.1";
pub const SECOND_ADDRESS: &str = "198.51.100.2";
const COMMAND_PORT: u16 = 7000;

/// The second guest, as the first sees it. Dropping this cuts its power.
pub struct SecondGuest(());

/// Runs `body` in a guest, beside a second one that runs its commands. Call it as
/// [`Lab::test`] is called.
pub fn in_two_guests(body: impl FnOnce(SecondGuest)) {
    let (name, arguments) = test_arguments();
    let sockets =
        env::var_os("LAB_GUEST").is_none().then(|| TempDir::new().expect("create a folder"));
    let folder = sockets.as_ref().map(|it| it.path().display().to_string()).unwrap_or_default();
    let end = |own: u8, other: u8| {
        Lab::new().qemu_args(&format!(
            "-netdev dgram,id=cable,local.type=unix,local.path={folder}/{own},\
             remote.type=unix,remote.path={folder}/{other} \
             -device virtio-net-pci,netdev=cable,mac=52:54:00:00:00:0{own},romfile="
        ))
    };
    let (second, second_name, second_arguments) =
        (end(2, 1), format!("{name}.second"), arguments.clone());
    thread::scope(|scope| {
        scope.spawn(move || {
            second.cpus(1).memory_mib(1024).enter(&second_name, second_arguments, obey)
        });
        end(1, 2).enter(&name, arguments, || {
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
    for stream in listener.incoming() {
        let (mut stream, mut script) = (stream.expect("accept"), String::new());
        if stream.read_to_string(&mut script).expect("read a script") == 0 {
            return;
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
        let connect = || TcpStream::connect((SECOND_ADDRESS, COMMAND_PORT)).ok();
        let mut stream = wait_for("the second guest", connect);
        stream.write_all(script.as_bytes()).and(stream.shutdown(Shutdown::Write)).expect("send");
        stream
    }

    /// Starts a script there, and does not wait for it.
    pub fn spawn(&self, script: impl AsRef<str>) {
        Self::send(script.as_ref());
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
