//! Our target under Linux's own SRP initiator.

use millrace_lab::{
    Daemon, Fio, Lab, Login, in_guest, node_guid, read, sh, sh_fails, wait_for, wait_until, write,
};

pub const GUID: &str = "0002c90300a1b2c3";
const FILE: &str = "kind = 'file'\npath = '$DIR/disk.img'\nsize = '320MiB'";
const RAM: &str = "kind = 'ram'\nsize = '64MiB'";

/// Two pollers serving one disk to the guest itself.
pub fn one_disk(bdev_keys: &str) -> String {
    format!(
        "[daemon]
        cores = [0, 1]
        [[bdev]]
        name = 'disk0'
        {bdev_keys}
        [[srp]]
        name = 'store'
        guid = '{GUID}'
        listen = ['192.0.2.1:5555']
        luns = {{ 0 = 'disk0' }}
        allow = ['192.0.2.0/24']"
    )
}

/// The device identification page, as the target gives it now.
pub fn identity(disk: &str) -> String {
    sh(format!("sg_vpd --page=di --hex {disk}"))
}

#[track_caller]
fn sense(command: String, expected: &str) {
    let output = sh_fails(command);
    assert!(output.contains(expected), "{output}");
}

/// The `add_target` line that the daemon printed for the listener whose line has `text`.
fn printed_login(daemon: &mut Daemon, text: &str) -> Login {
    let line = daemon.wait_for_line(text);
    Login::from_line(&line[line.find("id_ext=").expect("an add_target line")..])
}

#[test]
fn a_file_system_survives_resets_and_a_crash() {
    in_guest(|| {
        let config = one_disk(FILE).replace(&format!("guid = '{GUID}'"), "");
        let mut daemon = Daemon::start(config);
        let session = printed_login(&mut daemon, "dest=192.0.2.1:5555").connect();
        let disk = session.disk(0);
        assert_eq!(read(disk.replace("/dev", "/sys/block") + "/queue/write_cache"), "write back");
        let tree = "/usr/include/linux/netfilter";
        sh(format!(
            "mkfs.xfs -q {disk}; mount {disk} /mnt; cp -r {tree} /mnt/tree; umount /mnt
            mount {disk} /mnt; diff -r {tree} /mnt/tree; umount /mnt"
        ));

        let file = daemon.dir().join("disk.img");
        let used_kib = || sh(format!("du -k {} | cut -f1", file.display())).parse::<u64>().unwrap();
        sh(format!("dd if=/dev/urandom of={disk} bs=1M count=4 oflag=direct"));
        assert!(used_kib() >= 4096);
        sh(format!("blkdiscard -f {disk}; cmp -n 4M {disk} /dev/zero"));
        assert_eq!(used_kib(), 0);

        session.keep_retrying();
        let before = identity(&disk);
        let mut load = Fio::background_load(&disk, 16);
        for reset in ["--device", "--device", "--host"] {
            sh(format!("sg_reset --no-escalate {reset} {disk}"));
            load.wait_for_io(&disk);
        }
        daemon.kill();
        daemon.restart();
        load.wait_for_io(&disk);
        load.stop();
        assert_eq!(identity(&disk), before);
        assert!(!sh("dmesg").contains("I/O error"));
        session.logout();
        daemon.stop();
    });
}

#[test]
fn every_descriptor_form_carries_verified_data() {
    in_guest(|| {
        let mut daemon = Daemon::start(one_disk(FILE));
        let login = Login::new(5555, GUID).with("ch_count=2,max_sect=16384,sg_tablesize=2048");
        let small_table = login.clone().as_host(1).with("cmd_sg_entries=1,allow_ext_sg=1");
        let mut jobs = Fio::verified("/dev/null");
        for login in [login.with("cmd_sg_entries=255"), small_table] {
            let session = login.connect();
            let disk = session.disk(0);
            assert_eq!(read(session.host_dir().join("ch_count")), "2");
            write(disk.replace("/dev", "/sys/block") + "/queue/max_sectors_kb", "8192");
            // A job's CPU picks its channel.
            for (number, job) in [
                "bs=512 iodepth=1 size=64k",
                "bs=4k iodepth=64 size=2m",
                "bsrange=512-16k iodepth=8 size=2m",
                "bsrange=512-1m iodepth=32 size=8m",
                "bs=64k iodepth=64 size=8m iomem_align=512",
                "bs=8m iodepth=1 size=8m",
                "bs=8m iodepth=3 size=24m",
            ]
            .into_iter()
            .enumerate()
            {
                jobs = jobs.job(format!("filename={disk} cpus_allowed={} {job}", number % 2));
            }
        }
        jobs.run();
        daemon.stop();
        let counters = daemon.counters_at_exit();
        for form in ["direct", "indirect", "external_tables", "immediate"] {
            assert!(counters.get(form) > 0, "no {form} descriptor: {counters:?}");
        }
        assert!(counters.each("cache_hits").all(|hits| hits > 100), "{counters:?}");
    });
}

#[test]
fn hosts_get_only_what_was_typed() {
    in_guest(|| {
        let id = |host: u64| format!("{host:016x}{}", node_guid());
        let mut daemon = Daemon::start(format!(
            "[[bdev]]
            name = 'data'
            {RAM}
            [[bdev]]
            name = 'golden'
            {RAM}
            [[srp]]
            name = 'store'
            guid = '{GUID}'
            listen = ['192.0.2.1:5555']
            luns = {{ 0 = 'data', 1 = {{ bdev = 'golden', read_only = true }} }}
            allow = ['198.51.100.0/24', '{}']
            [[srp.access]]
            allow = ['{}']
            read_only = true
            [[srp.access]]
            allow = ['{}']
            luns = {{ 7 = 'golden' }}",
            id(1),
            id(2),
            id(3),
        ));
        let login = |host| Login::new(5555, GUID).as_host(host);
        assert!(login(9).try_connect().is_err());
        let refusal = daemon.wait_for_line(&id(9));
        assert!(refusal.contains(r#"allow = ["192.0.2.1"]"#), "{refusal}");

        let [writer, reader, keeper] = [1, 2, 3].map(|host| login(host).connect());
        assert_eq!(
            [writer.luns(), reader.luns(), keeper.luns()],
            [vec![0, 1], vec![0, 1], vec![7]]
        );
        let fill = |disk| format!("sg_raw -s 512 -i /bin/bash {disk} 2a 0 0 0 0 0 0 0 1 0");
        for (session, lun) in [(&writer, 1), (&reader, 0), (&reader, 1)] {
            let (disk, generic) = (session.disk(lun), session.generic(lun));
            assert_eq!(sh(format!("blockdev --getro {disk}")), "1");
            sense(fill(generic.clone()), "Data Protect");
            sense(format!("sg_unmap -v -f -l 0 -n 8 {generic}"), "Data Protect");
            sh(format!("cmp -n 4096 {disk} /dev/zero"));
        }
        for (written, seen) in [(writer.disk(0), reader.disk(0)), (keeper.disk(7), writer.disk(1))]
        {
            sh(fill(written));
            sh(format!("dd if={seen} bs=512 count=1 iflag=direct | cmp -n 512 - /bin/bash"));
        }
        daemon.stop();
    });
}

#[test]
fn logins_leave_nothing_behind_and_steady_io_allocates_nothing() {
    in_guest(|| {
        let mut daemon = Daemon::start(one_disk(RAM));
        let login = Login::new(5555, GUID).with("ch_count=2");
        // Queue pairs, memory regions and completion queues as the kernel counts them for user
        // space; then descriptors, buffers and mappings.
        let holdings = |daemon: &mut Daemon| {
            let in_kernel =
                |kind| sh(format!("rdma resource show {kind}")).matches(" pid ").count() as u64;
            let (counters, descriptors) = (daemon.counters(), daemon.open_descriptors() as u64);
            let [qps, mrs, cqs] = ["qp", "mr", "cq"].map(in_kernel);
            [qps, mrs, cqs, descriptors, counters.get("buffers_in_use"), counters.get("mappings")]
        };
        // The first login opens the device and registers the RAM disk, which stays so.
        let first = login.connect();
        sh(format!("cmp -n 4k {} /dev/zero", first.disk(0)));
        assert!(holdings(&mut daemon)[..3].iter().all(|&count| count >= 2));
        first.logout();
        let at_rest = wait_for("the first session to end", || {
            Some(holdings(&mut daemon)).filter(|now| now[..3] == [0, 1, 0])
        });
        for _ in 0..50 {
            Login::new(5555, GUID).with("ch_count=1").connect().logout();
        }
        wait_until(&format!("the daemon to hold no more than {at_rest:?}"), || {
            holdings(&mut daemon).iter().zip(at_rest).all(|(now, then)| *now <= then)
        });

        let disk = login.connect().disk(0);
        let mut load = Fio::background_load(&disk, 16);
        // Caches grow at first. Reading the counters allocates, which an idle reading measures.
        wait_until("2,000 writes with no allocation or registration", || {
            let [first, second] = [daemon.counters(), daemon.counters()];
            (0..20).for_each(|_| load.wait_for_io(&disk));
            let third = daemon.counters();
            let reading = second.get("allocations") - first.get("allocations");
            third.get("allocations") - second.get("allocations") <= reading.min(32)
                && third.get("registrations") == second.get("registrations")
        });
        load.stop();
        daemon.stop();
    });
}

#[test]
fn ipv6_two_devices_and_every_sort_of_disk() {
    in_guest(|| {
        sh("ip link add lab1 mtu 9000 type dummy; ip addr add 198.51.100.1/24 dev lab1
            ip link set lab1 up; rdma link add rxe1 type rxe netdev lab1
            modprobe loop; truncate -s 32M /run/loop.img; losetup --sector-size 4096 /dev/loop0 /run/loop.img");
        let mut daemon = Daemon::start(
            "bdev = [
                { name = 'large', kind = 'file', path = '$DIR/large.img', size = '3TiB' },
                { name = 'native', kind = 'ram', size = '32MiB', block_size = 4096 },
                { name = 'device', kind = 'file', path = '/dev/loop0' },
                { name = 'nothing', kind = 'null', size = '1GiB' },
            ]
            [daemon]
            [[srp]]
            name = 'first'
            listen = ['[2001:db8::1]:5555']
            luns = { 0 = 'large', 1 = 'native' }
            allow = ['2001:db8::/64']
            [[srp]]
            name = 'second'
            listen = ['198.51.100.1:5556']
            luns = { 0 = 'device', 300 = 'nothing' }
            allow = ['198.51.100.1']",
        );
        let first = printed_login(&mut daemon, "dest=[2001:db8::1]:5555").connect();
        let second =
            printed_login(&mut daemon, "dest=198.51.100.1:5556").from_device("rxe1").connect();
        let (large, native, device) = (first.disk(0), first.disk(1), second.disk(0));
        let geometry = |disk| sh(format!("blockdev --getss --getsize64 {disk}"));
        assert_eq!(geometry(&large), format!("512\n{}", 3u64 << 40));
        assert_eq!(geometry(&native), format!("4096\n{}", 32 << 20));
        assert_eq!(geometry(&device), format!("4096\n{}", 32 << 20));
        assert_ne!(identity(&native), identity(&device));
        Fio::verified(&large)
            .options("bsrange=4k-128k iodepth=16 size=4m")
            .job("offset=2600g")
            .job(format!("filename={native}"))
            .job(format!("filename={device} end_fsync=1"))
            .run();
        let file = daemon.dir().join("large.img");
        sh(format!(
            "cmp -i 2600G -n 4M {large} {}; cmp -n 4M {device} /run/loop.img",
            file.display()
        ));
        sh(format!("cmp -i 552G -n 4M {large} /dev/zero"));
        assert_eq!(second.luns().len(), 2);
        sh(format!("cmp -n 1M {} /dev/zero", second.disk(second.luns()[1])));
        daemon.stop();
    });
}

#[test]
fn iwarp_carries_verified_data() {
    Lab::new().iwarp().test(|| {
        let mut daemon = Daemon::start(one_disk(FILE).replace("192.0.2.0/24", "192.0.2.1"));
        let session = Login::new(5555, GUID).connect();
        Fio::verified(session.disk(0))
            .job("bs=4k iodepth=32 size=2m")
            .job("bsrange=512-512k iodepth=16 size=16m")
            .run();
        session.logout();
        daemon.stop();
    });
}

#[test]
fn a_bad_store_is_refused_or_reported() {
    in_guest(|| {
        sh("modprobe -a loop dm_mod; truncate -s 320M /run/loop.img; losetup /dev/loop0 /run/loop.img
            mkfs.xfs -q /dev/loop0; mount /dev/loop0 /mnt");
        let refusal = Daemon::refuses(one_disk("kind = 'file'\npath = '/dev/loop0'"));
        assert!(
            refusal.contains("millrace.toml:8: bdev[0].path: \"/dev/loop0\" is mounted or in use"),
            "{refusal}"
        );
        let refusal = Daemon::refuses(one_disk(RAM).replace("192.0.2.1:", "192.0.2.9:"));
        assert!(
            refusal.contains("srp[0].listen[0]") && refusal.contains("RDMA device"),
            "{refusal}"
        );

        // One MiB of this device fails, and the small file system fills up.
        sh("umount /mnt; mount -t tmpfs -o size=1M tmpfs /mnt
            printf '0 65536 linear /dev/loop0 0\n65536 2048 error\n67584 65536 linear /dev/loop0 65536\n' |
                DM_DISABLE_UDEV=1 dmsetup create failing");
        let config = one_disk("kind = 'file'\npath = '/mnt/thin.img'\nsize = '64MiB'")
            .replace("0 = 'disk0'", "0 = 'disk0', 1 = 'failing'")
            + "\n[[bdev]]\nname = 'failing'\nkind = 'file'\npath = '/dev/dm-0'";
        let mut daemon = Daemon::start(config);

        let unprivileged = format!(
            "ulimit -l 1024; sed 's/5555/5556/; s|/state|/other|; s|/rpc.sock|/other.sock|' {} >/run/other.toml
            setpriv --bounding-set -ipc_lock millrace serve --config /run/other.toml",
            daemon.config_path().display()
        );
        let refusal = sh_fails(unprivileged);
        assert!(refusal.contains("memlock") && refusal.contains("ulimit -l"), "{refusal}");

        let session = Login::new(5555, GUID).connect();
        let (thin, failing) = (session.disk(0), session.disk(1));
        sense(
            format!("sg_raw -r 1024 {thin} 28 0 0 1 ff ff 0 0 2 0"),
            "Logical block address out of range",
        );
        sense(format!("sg_raw -r 512 {failing} 28 0 0 1 0 0 0 0 1 0"), "Unrecovered read error");
        sense(format!("sg_raw -s 512 -i /bin/bash {failing} 2a 0 0 1 0 0 0 0 1 0"), "Write error");
        sense(
            format!("dd if=/dev/urandom of={thin} bs=256k count=8 oflag=direct"),
            "No space left",
        );
        sense(
            format!("sg_raw -s 512 -i /bin/bash {thin} 2a 0 0 1 0 0 0 0 1 0"),
            "Space allocation failed",
        );
        sh(format!(
            "blkdiscard -f {thin}; dd if=/bin/bash of={thin} bs=64k count=1 oflag=direct conv=fsync"
        ));
        sh(format!("cmp -n 64k {thin} /bin/bash"));
        daemon.stop();
    });
}
