//! Cluster SCSI through stock ib_srp: libiscsi's suite, fencing, COMPARE AND WRITE and ALUA.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::thread;

use millrace_lab::*;

const GUID: &str = "0002c90300a1b2c3";

/// Serves `path` as LUN 0 and a RAM disk as LUN 1, on two ports and two pollers.
fn config(disk: &str, more: &str) -> String {
    format!(
        r#"
        [daemon]
        cores = [0, 1]

        [[bdev]]
        name = "disk"
        kind = "file"
        {disk}

        [[bdev]]
        name = "other"
        kind = "ram"
        size = "16MiB"

        [[srp]]
        name = "store"
        guid = "{GUID}"
        listen = ["192.0.2.1:5555", "192.0.2.1:5556"]
        luns = {{ 0 = "disk", 1 = "other" }}
        allow = ["192.0.2.1"]
        {more}
        "#
    )
}

const FILE: &str = "path = \"$DIR/disk.img\"\nsize = \"256MiB\"";

#[test]
fn libiscsi_finds_no_fault() {
    in_guest(|| {
        let mut daemon = Daemon::start(config(FILE, "").replace("cores = [0, 1]", ""));
        let session = Login::new(5555, GUID).with("sg_tablesize=2048,max_sect=16384").connect();
        let (score, log) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/scsi-score"), out_dir());
        let report = sh(format!(
            "SCORE_TIMEOUT=550 SCORE_LOG={log:?}/libiscsi.log {score:?} {}",
            session.disk(0)
        ));
        write(log.join("score.log"), &report);
        let totals: Vec<_> = report.lines().last().unwrap().split(' ').collect();
        assert!(totals[1].parse::<u32>().unwrap() >= 160 && totals[3] == "0", "{report}");
        session.logout();
        daemon.stop();
    });
}

/// `struct sg_io_hdr`.
#[repr(C)]
struct Passthrough {
    interface: i32,
    direction: i32,
    cdb_len: u8,
    sense_len: u8,
    segments: u16,
    data_len: u32,
    data: *mut u8,
    cdb: *const u8,
    sense: *mut u8,
    timeout_ms: u32,
    _options: [u32; 5],
    status: [u8; 4],
    host_status: u16,
    _rest: [u16; 7],
}

#[derive(Debug, PartialEq)]
enum Answer {
    Good,
    Conflict,
    Miscompare,
}

/// A host's disk. Starting an sg3-utils command takes far longer than sending one.
struct Disk {
    path: String,
    file: File,
}

impl Disk {
    fn of(session: &Session) -> Self {
        let path = session.disk(0);
        Self { file: File::open(&path).unwrap(), path }
    }

    /// Sends a 16-byte command for one block, until no unit attention is in its way.
    fn send(&self, opcode: u8, lba: u8, data: &mut [u8]) -> Answer {
        let (cdb, mut sense) = ([opcode, 0, 0, 0, 0, 0, 0, 0, 0, lba, 0, 0, 0, 1, 0, 0], [0; 32]);
        let mut header = Passthrough {
            interface: 'S' as i32,
            direction: if opcode == READ { -3 } else { -2 },
            cdb_len: 16,
            sense_len: 32,
            segments: 0,
            data_len: data.len().try_into().unwrap(),
            data: data.as_mut_ptr(),
            cdb: cdb.as_ptr(),
            sense: sense.as_mut_ptr(),
            timeout_ms: 120_000,
            _options: [0; 5],
            status: [0; 4],
            host_status: 0,
            _rest: [0; 7],
        };
        // SAFETY: SG_IO takes this header, and the buffers that it names outlive the call.
        let sent = unsafe { libc::ioctl(self.file.as_raw_fd(), 0x2285, &raw mut header) };
        assert_eq!(sent, 0);
        match (header.status[0], sense[2], header.host_status) {
            (0x00, _, 0) => Answer::Good,
            (0x18, ..) => Answer::Conflict,
            (0x02, 0x0e, _) => Answer::Miscompare,
            (0x02, 0x06, _) => self.send(opcode, lba, data),
            other => panic!("{} answered {other:x?}", self.path),
        }
    }

    fn block(&self, lba: u8) -> [u8; 512] {
        let mut block = [0; 512];
        assert_eq!(self.send(READ, lba, &mut block), Answer::Good);
        block
    }

    fn rights(&self) -> &'static str {
        match [READ, WRITE].map(|opcode| self.send(opcode, 9, &mut [0; 512])) {
            [Answer::Good, Answer::Good] => "rw",
            [Answer::Good, Answer::Conflict] => "r",
            [Answer::Conflict, Answer::Conflict] => "",
            other => panic!("{other:?}"),
        }
    }

    fn persist(&self, arguments: &str) -> String {
        self.rights();
        sh(format!("sg_persist --no-inquiry {arguments} {}", self.path))
    }
}

const READ: u8 = 0x88;
const COMPARE_AND_WRITE: u8 = 0x89;
const WRITE: u8 = 0x8a;

fn every_type_gives_its_rights([holder, registrant, stranger]: &[Disk; 3]) {
    for (kind, registrants, strangers) in
        [(1, "r", "r"), (3, "", ""), (5, "rw", "r"), (6, "rw", ""), (7, "rw", "r"), (8, "rw", "")]
    {
        holder.persist(&format!("--out --reserve --param-rk=a --prout-type={kind}"));
        let rights = [holder.rights(), registrant.rights(), stranger.rights()];
        assert_eq!(rights, ["rw", registrants, strangers], "type {kind}");
        holder.persist(&format!("--out --release --param-rk=a --prout-type={kind}"));
    }
}

fn no_increment_is_lost(hosts: &[Disk]) {
    const EACH: u16 = 200;
    let race = |disk: &Disk| {
        let (mut won, mut lost) = (0, 0);
        while won < EACH {
            let old = disk.block(1);
            let new = (u16::from_le_bytes([old[0], old[1]]) + 1).to_le_bytes().repeat(256);
            match disk.send(COMPARE_AND_WRITE, 1, &mut [&old, &new[..]].concat()) {
                Answer::Good => won += 1,
                _ => lost += 1,
            }
        }
        lost
    };
    let collisions: u32 = thread::scope(|scope| {
        let racers: Vec<_> = hosts.iter().map(|disk| scope.spawn(|| race(disk))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert!(collisions > 0, "the hosts never raced");
    assert_eq!(hosts[0].block(1)[..], (2 * EACH).to_le_bytes().repeat(256));
}

fn a_held_write_ends_before_the_fence_returns([victim, fencer, _]: &[Disk; 3]) {
    victim.persist("--out --reserve --param-rk=a --prout-type=5");
    fencer.rights();
    sh("DM_DISABLE_UDEV=1 dmsetup suspend --nolockfs held");
    thread::scope(|scope| {
        let write = scope.spawn(|| victim.send(WRITE, 2, &mut [0xaa; 512]));
        // A suspended device takes the write, and keeps the worker that submitted it waiting.
        wait_until("the write to be held", || {
            sh("cat /sys/kernel/tracing/trace").lines().any(|line| line.contains(" WS 2 + 1 "))
        });
        let arguments = "--out --preempt-abort --param-rk=b --param-sark=a --prout-type=5";
        let mut fence = Process::spawn(format!("sg_persist -n {arguments} {}", fencer.path));
        wait_until("the reservation to pass", || {
            sh(format!("sg_persist -n --read-reservation {}", fencer.path)).contains("Key=0xb")
        });
        assert!(fence.is_running() && !write.is_finished());
        sh("DM_DISABLE_UDEV=1 dmsetup resume held");
        assert!(fence.wait().success());
        assert_eq!(fencer.send(WRITE, 2, &mut [0xbb; 512]), Answer::Good);
        write.join().unwrap();
    });
    assert_eq!((victim.rights(), fencer.block(2)), ("r", [0xbb; 512]));
}

#[test]
fn hosts_share_a_disk_and_fence_each_other() {
    in_guest(|| {
        sh("modprobe -a dm_mod brd
            DM_DISABLE_UDEV=1 dmsetup create held --table '0 32768 linear /dev/ram0 0'");
        let mut daemon = Daemon::start(config("path = \"/dev/dm-0\"", ""));
        // Each login goes to the poller with the fewest.
        let sessions =
            [1, 2, 3].map(|host| Login::new(5555, GUID).as_host(host).with("ch_count=1").connect());
        sessions.iter().for_each(Session::keep_retrying);
        let hosts = sessions.each_ref().map(Disk::of);
        hosts[0].persist("--out --register --param-sark=a");
        hosts[1].persist("--out --register-ignore --param-sark=b --param-aptpl");
        every_type_gives_its_rights(&hosts);
        no_increment_is_lost(&hosts[..2]);

        let ram = sessions[0].disk(1);
        sh(format!(
            "mkdir /dev/block; for disk in {0} {ram}; do ln -s $disk /dev/block/$(stat -c %Hr:%Lr $disk); done
            sg_turs {ram} || true; sg_xcopy bs=512 count=4096 bpt=1024 if={0} of={ram}",
            hosts[0].path
        ));
        assert_eq!(sh(format!("od -An -tu2 -j512 -N2 {ram}")), "400");

        sh("mount -t tracefs tracefs /sys/kernel/tracing
            echo 1 >/sys/kernel/tracing/events/block/block_bio_queue/enable");
        a_held_write_ends_before_the_fence_returns(&hosts);

        daemon.kill();
        daemon.restart();
        for (session, disk) in sessions.iter().zip(&hosts) {
            sh(format!("dd if={} of=/dev/null count=1 iflag=direct", disk.path));
            assert_eq!(read(session.port_dir().join("state")), "running");
        }
        assert_eq!(hosts.each_ref().map(Disk::rights), ["r", "rw", "r"]);
        let status = hosts[2].persist("--read-full-status");
        assert!(status.contains("Key=0xb") && status.contains("Reservation holder"), "{status}");
        sessions.into_iter().for_each(Session::logout);
        daemon.stop();
    });
}

fn groups(first: &str, second: &str) -> String {
    let group = |id, port, state| {
        format!(
            "[[srp.port_group]]\nid = {id}\nlisten = [\"192.0.2.1:{port}\"]\nstate = \"{state}\"\n"
        )
    };
    config(FILE, &(group(1, 5555, first) + &group(2, 5556, second)))
}

#[test]
fn multipathd_follows_the_port_groups() {
    in_guest(|| {
        let mut daemon = Daemon::start(groups("optimized", "standby"));
        write(
            "/etc/multipath.conf",
            "defaults {\n polling_interval 1\n max_polling_interval 1\n find_multipaths no\n}\n\
             devices {\n device {\n vendor MILLRACE\n product .*\n path_grouping_policy group_by_prio\n \
             prio alua\n failback immediate\n no_path_retry 60\n }\n}\n",
        );
        sh("modprobe -a scsi_dh_alua dm_multipath dm_service_time");
        let _udev = Process::spawn("/lib/systemd/systemd-udevd");
        wait_until("udev", || try_sh("udevadm control --ping").code == Some(0));
        let paths = [5555, 5556]
            .map(|port| Login::new(port, GUID).as_host(port.into()).with("ch_count=1").connect());
        let disks = paths.each_ref().map(|session| session.disk(0));
        sh("udevadm settle");
        let _multipathd = Process::spawn("multipathd -d");
        let holder = |disk: &String| try_sh(format!("ls /sys/block/{}/holders", &disk[5..])).stdout;
        let map = wait_for("one device on both paths", || {
            let [first, second] = disks.each_ref().map(holder);
            (first == second && !first.is_empty()).then(|| format!("/dev/{first}"))
        });

        let mut load = Fio::background_load(&map, 32);
        let reaches = |path: usize, state: &str| {
            wait_until(state, || read(paths[path].lun_dir(0).join("access_state")) == state);
        };
        reaches(0, "active/optimized");
        load.wait_for_io(&disks[0]);
        sh(format!("sg_turs {0} || true; sg_stpg --tp=1,2 --state=s,ao {0}", disks[1]));
        reaches(1, "active/optimized");
        load.wait_for_io(&disks[1]);
        // Linux optimizes a group as it starts to use it, so only this state is sure to last.
        daemon.write_config(groups("non-optimized", "unavailable"));
        daemon.signal_and_wait_for_line(Signal::HUP, "reloaded");
        reaches(1, "unavailable");
        load.wait_for_io(&disks[0]);
        load.stop();
        wait_until("udev to let go of the maps", || try_sh("multipath -F").code == Some(0));
        paths.into_iter().for_each(Session::logout);
        daemon.stop();
    });
}
