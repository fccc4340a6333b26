//! Live changes, persistence, limits and metrics, with hosts on shared memory.

use std::fs;
use std::net::TcpListener;

use millrace_lab::{
    Daemon, Process, Signal, read, sh, sh_fails, try_sh, wait_for, wait_until, write,
};
use serde_json::{Value, json};

/// An initiator ID, but for its last digit.
const ID: &str = "000000000000000100000000000000a";
const TWO_DISKS: &str = "[[bdev]]
name = 'first' # the one that must not notice
kind = 'ram'
size = '8 M'

[[bdev]]
name = 'second'
kind = 'file'
path = '$DIR/second.img'
size = '8MiB' # grows

# The only target.
[[srp]]
name = 'store'
listen = ['shm:$DIR/store.sock']
luns = { 0 = 'first', 1 = 'second' }
";

pub fn client_tool(name: &str) -> String {
    format!("{}/{name}", sh(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/clients")))
}

/// `millrace bench` on a LUN of `store.sock`. Its initiator ID ends in the LUN's number.
pub fn bench(daemon: &Daemon, lun: u8, options: &str) -> String {
    let socket = daemon.dir().join("store.sock");
    let url = format!("shm:{}?lun={lun}&initiator_id={ID}{lun}", socket.display());
    format!("millrace bench '{url}' --json {options}")
}

fn operations(daemon: &Daemon, bdev: usize) -> u64 {
    let counts = daemon.status()["bdevs"][bdev]["activity"]["operations"].take();
    ["read", "write"].iter().filter_map(|kind| counts[kind].as_u64()).sum()
}

fn load(daemon: &Daemon, lun: u8, bdev: usize) -> Process {
    let before = operations(daemon, bdev);
    let load = Process::spawn(bench(
        daemon,
        lun,
        "--rw randrw --bs 4k --iodepth 16 --runtime 600 --verify --overwrite",
    ));
    wait_until("I/O to flow", || operations(daemon, bdev) > before);
    load
}

/// Ends a load, which must have met no error.
fn finish(mut load: Process) {
    load.signal(Signal::INT);
    load.wait();
    let log = load.log();
    let report = serde_json::Deserializer::from_str(&log[log.find('{').expect("a report")..]);
    assert_eq!(report.into_iter::<Value>().next().unwrap().unwrap()["errors"], 0, "{log}");
}

#[test]
fn changes_are_live_and_keep_the_files_comments() {
    let mut daemon = Daemon::start(TWO_DISKS);
    let before = read(daemon.config_path());
    let (untouched, mut busy) = (load(&daemon, 0, 0), load(&daemon, 1, 1));
    let logins = |daemon: &Daemon| daemon.log().matches(&format!("{ID}0) logged in")).count();
    let first_logins = logins(&daemon);
    daemon.manage("bdev resize second 16M");
    assert_eq!(read(daemon.config_path()), before.replace("'8MiB'", "\"16MiB\""));
    assert_eq!(fs::metadata(daemon.dir().join("second.img")).unwrap().len(), 16 << 20);

    daemon.manage("bdev create third --kind null --size 1G");
    assert_eq!(daemon.manage("srp add-lun store third"), "2");
    sh(bench(&daemon, 2, "--runtime 20ms"));
    daemon.write_config(TWO_DISKS.replace("8MiB", "16MiB").replace("second.img", "other.img"));
    assert!(daemon.manage_fails("config reload").contains("would become another disk"));
    daemon.write_config(TWO_DISKS.replace("8MiB", "16MiB"));
    daemon.manage("config reload");

    assert!(daemon.manage_fails("bdev delete second").contains("used by target store"));
    daemon.manage("bdev delete second --force");
    busy.wait_for_line("no disk at LUN 1");
    daemon.manage("bdev create again $DIR/second.img");
    assert_eq!(daemon.manage("srp add-lun store again"), "2");
    let text = read(daemon.config_path());
    assert!(
        text.contains("'8 M'") && text.contains("# the one that") && text.contains("# The only"),
        "{text}"
    );

    daemon.write_config("[[bdev]]\nname = 7");
    let refusal = daemon.signal_and_wait_for_line(Signal::HUP, "the reload changed nothing");
    assert!(refusal.contains("millrace.toml:5: bdev[0].name"), "{refusal}");
    assert!(
        daemon
            .manage_fails("bdev delete again --force")
            .contains("has been edited since it was loaded")
    );
    daemon.write_config(format!("[daemon]\npinned_memory = '1G'\n{TWO_DISKS}"));
    assert!(daemon.manage_fails("config reload").contains("restart"));
    write(daemon.config_path(), "");
    assert!(daemon.manage_fails("config reload").contains("the file is empty"));
    finish(untouched);
    assert_eq!(logins(&daemon), first_logins);
    daemon.stop();
}

#[test]
fn a_revoked_host_is_disconnected_and_stays_out() {
    let daemon = Daemon::start(TWO_DISKS);
    let (untouched, revoked) = (load(&daemon, 0, 0), load(&daemon, 1, 1));
    let id = format!("{ID}1");
    daemon.manage(format!("host name db {id}"));
    assert!(
        daemon
            .manage("status")
            .lines()
            .any(|line| line.starts_with("db ") && line.contains("store/1=second"))
    );
    daemon.manage(format!("srp revoke store {id}"));
    assert_eq!(daemon.status()["hosts"].as_array().unwrap().len(), 1);
    drop(revoked);
    sh_fails(bench(&daemon, 1, "--rw read"));
    daemon.manage(format!("srp allow store {id} --read-only"));
    sh(bench(&daemon, 1, "--runtime 20ms"));
    sh_fails(bench(&daemon, 1, "--rw write --overwrite"));
    finish(untouched);
}

#[test]
fn exporting_to_one_host_gives_no_other_host_more() {
    let daemon = Daemon::start(format!("{TWO_DISKS}allow = ['192.0.2.0/24']"));
    let printed = daemon.manage("srp export $DIR/db.img --size 1M --to 192.0.2.7");
    assert!(printed.starts_with("db is LUN 2 of target store"), "{printed}");
    daemon.manage("srp export $DIR/db.img --to 198.51.100.1 --read-only");
    daemon.manage("srp revoke store 192.0.2.9");
    let listing = daemon.manage("srp list | tr -s ' ' | tail -n 4");
    let expected = [
        "store 192.0.2.0/24 0=first 1=second",
        "store 192.0.2.7 0=first 1=second 2=db",
        "store 198.51.100.1 0=db(ro)",
        "store 192.0.2.9 denied",
    ];
    assert_eq!(listing.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_failed_change_leaves_everything_as_it_was() {
    let mut daemon = Daemon::start(TWO_DISKS);
    let dir = daemon.dir().display().to_string();
    let state = |daemon: &Daemon| {
        let files = sh(format!(
            "cd {dir}; find . -type f -printf '%p %s\n' | sort; cat *.toml state/*.json"
        ));
        (files, daemon.manage("config show"))
    };
    let before = state(&daemon);
    daemon.manage_fails("srp export $DIR/new.img --size 1M --to any --listen ib:absent/1");
    daemon.manage_fails("srp export $DIR/second.img --size 1G --to any --lun 20000");
    daemon.manage_fails("bdev resize second 1M");
    assert_eq!(state(&daemon), before);

    // The identities are written after the new file is made, and the other one grown.
    let obstacle = daemon.dir().join("state/.identities.json.new");
    fs::create_dir(&obstacle).unwrap();
    let changes = json!([
        { "id": 1, "method": "srp_export", "params": { "path": format!("{dir}/new.img"), "size": "1M", "host": "any" } },
        { "id": 2, "method": "srp_export", "params": { "path": format!("{dir}/second.img"), "size": "1G", "host": "any", "target": "other", "listen": [format!("shm:{dir}/other.sock")] } },
    ]);
    let replies = daemon.exchange(changes.to_string());
    assert!(replies[0]["error"].is_object() && replies[1]["error"].is_object(), "{replies}");
    assert_eq!(state(&daemon), before);
    fs::remove_dir(obstacle).unwrap();

    for round in 0..10 {
        let socket = daemon.rpc_socket().display().to_string();
        let changes = format!(
            "for n in {{1..999}}; do millrace -s {socket} srp export {dir}/{round}-$n.img --size 1M --to any; done"
        );
        let changer = std::thread::spawn(move || try_sh(changes));
        wait_until("a change", || daemon.dir().join(format!("{round}-2.img")).exists());
        daemon.kill();
        let acknowledged = changer.join().unwrap().stdout.matches("is LUN").count();
        daemon.restart();
        let kept = daemon.manage("config show").matches(&format!("name = \"{round}-")).count();
        assert!(
            [acknowledged, acknowledged + 1].contains(&kept),
            "{acknowledged} made, {kept} kept"
        );
    }
}

#[test]
fn without_persistence_the_file_is_never_written() {
    let daemon = Daemon::start("[daemon]\npersist = false");
    let before = read(daemon.config_path());
    daemon.manage("bdev create disk --kind null --size 1G");
    assert_eq!(read(daemon.config_path()), before);
    daemon.manage("config reload");
    assert_eq!(daemon.status()["bdevs"], json!([]));
}

#[test]
fn limits_hold_across_pollers_and_show_in_the_metrics() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = TWO_DISKS.replace("'file'\npath = '$DIR/second.img'", "'ram'");
    let daemon =
        Daemon::start(format!("[daemon]\ncores = [0, 1]\nmetrics = '{address}'\n{config}"));
    daemon.manage(format!("host name both {ID}0 {ID}1"));
    daemon.manage("host limit both --iops 3000");
    let loads = [load(&daemon, 0, 0), load(&daemon, 1, 1)];
    // A busy machine can only lower a rate, so any second at the limit shows that it is the bound.
    let settles_at = |list: &str, count: usize, expected: f64| {
        wait_for(&format!("{expected} IOPS"), || {
            let status = daemon.call("get_status", json!({ "interval_ms": 1000 }));
            let entries = status[list].as_array().unwrap().iter().take(count);
            let iops: f64 = entries.map(|it| it["activity"]["iops"].as_f64().unwrap()).sum();
            assert!(iops < expected * 1.25, "{iops} IOPS");
            ((iops / expected - 1.0).abs() < 0.05).then_some(status)
        })
    };
    let status = settles_at("hosts", 2, 3000.0);
    assert!(status["hosts"][0]["activity"]["stalls"]["limit"].as_u64() > Some(0), "{status}");
    daemon.manage("bdev limit first --bandwidth 4MiB");
    daemon.manage("host limit both --iops 9000");
    settles_at("bdevs", 1, 1024.0);

    let page = daemon.dir().join("metrics");
    let get = |path| {
        sh(format!(
            "exec 3<>/dev/tcp/127.0.0.1/{}; printf 'GET {path} HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3",
            address.port()
        ))
    };
    assert!(get("/other").starts_with("HTTP/1.1 404"));
    let metrics = get("/metrics").split_once("\r\n\r\n").unwrap().1.to_owned() + "\n";
    write(&page, &metrics);
    sh(format!("{} check metrics <{}", client_tool("promtool"), page.display()));
    assert!(
        metrics.contains(r#"millrace_host_stalls_total{host="both",protocol="srp""#),
        "{metrics}"
    );
    let dashboard = read(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/grafana.json"));
    let charted = dashboard
        .split(|c: char| !c.is_ascii_alphabetic() && c != '_')
        .filter(|it| it.starts_with("millrace_"));
    for name in charted {
        assert!(
            metrics.contains(&format!("# TYPE {} ", name.replace("_export_", "_bdev_"))),
            "{name}"
        );
    }
    loads.into_iter().for_each(finish);
}

#[test]
fn the_package_holds_a_working_program_and_its_manual() {
    let daemon = Daemon::start("");
    let (dir, source) = (daemon.dir().display(), env!("CARGO_MANIFEST_DIR"));
    sh(format!(
        "cd {dir}; dpkg-deb -x $({source}/packaging/deb $(command -v millrace) .) root; cd root
        usr/bin/millrace config check etc/millrace/millrace.toml
        sed -n '5,$s/^# //p' etc/millrace/millrace.toml >example.toml
        usr/bin/millrace config check --print example.toml | grep -c nfs.export
        zgrep -c 'read.-only' usr/share/man/man1/millrace-srp-export.1.gz
        bash -n usr/share/bash-completion/completions/millrace"
    ));
}
