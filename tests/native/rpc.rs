//! The JSON-RPC socket: SPDK's own client, and bad input.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use millrace_lab::{Daemon, read, sh, sh_fails};
use serde_json::{Value, json};

use crate::operations::{bench, client_tool};

fn spdk_line(daemon: &Daemon, arguments: &str) -> String {
    let arguments = arguments.replace("$DIR", &daemon.dir().to_string_lossy());
    format!("{} -s {} {arguments}", client_tool("spdk-rpc"), daemon.rpc_socket().display())
}

fn spdk(daemon: &Daemon, arguments: &str) -> Value {
    let output = sh(spdk_line(daemon, arguments));
    serde_json::from_str(&output).unwrap_or(output.into())
}

#[test]
fn spdks_client_builds_saves_and_restores_a_daemon() {
    let mut daemon = Daemon::start("");
    assert!(spdk(&daemon, "spdk_get_version")["fields"]["minor"].is_u64());
    assert!(spdk(&daemon, "rpc_get_methods").as_array().unwrap().contains(&json!("srp_export")));
    assert!(spdk(&daemon, "framework_get_reactors")["reactors"][0]["tid"].is_u64());
    assert!(spdk(&daemon, "thread_get_stats")["threads"][0]["idle"].as_u64() > Some(0));
    spdk(&daemon, "log_set_level DEBUG");
    assert_eq!(spdk(&daemon, "log_get_level"), "DEBUG");

    sh(format!("cd {}; truncate -s 4M a.img b.img", daemon.dir().display()));
    assert_eq!(spdk(&daemon, "bdev_malloc_create 8 512"), "Malloc0");
    for command in [
        "bdev_null_create null 16 4096 -u 11111111-2222-3333-4444-555555555555",
        "bdev_null_resize null 32",
        "bdev_aio_create $DIR/a.img aio 4096 --readonly",
        "bdev_uring_create $DIR/b.img uring",
        "bdev_error_create Malloc0",
        "bdev_delay_create -b EE_Malloc0 -d slow -r 1 --nine-nine-read-latency 2 -w 3 --nine-nine-write-latency 4",
        "bdev_delay_update_latency slow p99_write 40",
        "bdev_set_qos_limit null --rw-ios-per-sec 20000 --r-mbytes-per-sec 10",
    ] {
        spdk(&daemon, command);
    }
    sh(format!("truncate -s 8M {}/b.img", daemon.dir().display()));
    spdk(&daemon, "bdev_aio_rescan uring");
    daemon.manage("srp export $DIR/c.img --size 1M --to 192.0.2.7 --listen shm:$DIR/s.sock");
    daemon.manage("host limit 192.0.2.7 --bandwidth 100k");
    let null = &spdk(&daemon, "bdev_get_bdevs -b 11111111-2222-3333-4444-555555555555")[0];
    assert_eq!(
        [&null["num_blocks"], &null["assigned_rate_limits"]["rw_ios_per_sec"]],
        [8192, 20000]
    );
    assert_eq!(spdk(&daemon, "bdev_get_bdevs -b uring")[0]["num_blocks"], 16384);

    for (refused, code) in [
        ("bdev_malloc_create 8 512 -b null", "-17"),
        ("bdev_malloc_create 8 512 -m 8", "-32602"),
        ("bdev_malloc_delete null", "-19"),
        ("bdev_null_resize null 1", "-22"),
        ("bdev_error_create Malloc0", "-16"),
        ("bdev_error_inject_error EE_Malloc0 read nomem", "-32602"),
        ("nvmf_get_subsystems", "-32601"),
    ] {
        let output = sh_fails(spdk_line(&daemon, refused));
        assert!(output.contains(&format!("\"code\": {code}")), "{refused}: {output}");
    }

    let (saved, config) = (spdk(&daemon, "save_config"), daemon.manage("config show"));
    fs::write(daemon.dir().join("saved.json"), saved.to_string()).unwrap();
    spdk(&daemon, "spdk_kill_instance SIGTERM");
    assert!(daemon.wait().success());
    daemon.restart();
    assert_eq!(daemon.manage("config show"), config);

    daemon.stop();
    daemon.write_config("");
    daemon.restart();
    spdk(&daemon, "load_config <$DIR/saved.json");
    assert_eq!((spdk(&daemon, "save_config"), daemon.manage("config show")), (saved, config));
    spdk(&daemon, "bdev_malloc_delete Malloc0");
    assert_eq!(spdk(&daemon, "bdev_get_bdevs").as_array().unwrap().len(), 4);
}

#[test]
fn statistics_faults_and_delays_apply_to_real_io() {
    let daemon = Daemon::start(
        "bdev = [
            { name = 'ram', kind = 'ram', size = '1MiB' },
            { name = 'faulty', kind = 'error', base = 'ram' },
            { name = 'slow', kind = 'delay', base = 'faulty', latency_us = { read = 2000 } },
        ]
        srp = [{ name = 'store', listen = ['shm:$DIR/store.sock'], luns = { 0 = 'slow' } }]
        [daemon]",
    );
    let verified =
        bench(&daemon, 0, "--rw write --bs 64k --iodepth 4 --runtime 50ms --verify --overwrite");
    spdk(&daemon, "bdev_enable_histogram --histogram slow");
    sh(&verified);
    let stats = &spdk(&daemon, "bdev_get_iostat --names slow")["bdevs"][0];
    let count = |name: &str| stats[name].as_u64().unwrap();
    assert!(count("num_write_ops") >= 4 && count("num_read_ops") >= 4);
    assert_eq!(count("bytes_written"), count("num_write_ops") << 16);
    assert!(stats["min_read_latency_ticks"].as_u64() >= Some(2_000_000), "{stats}");
    let histogram = spdk(&daemon, "bdev_get_histogram slow");
    let counts = sh(format!("base64 -d <<<{} | od -An -v -tu8", histogram["histogram"]));
    let counts: Vec<u64> = counts.split_whitespace().map(|count| count.parse().unwrap()).collect();
    assert_eq!(counts.len() as u64, (histogram["max_range"].as_u64().unwrap() + 1) << 4);
    assert!(counts.iter().sum::<u64>() >= count("num_write_ops") + count("num_read_ops"));
    spdk(&daemon, "bdev_reset_iostat");
    let channel = &spdk(&daemon, "bdev_get_iostat --names slow -c")["channels"][0];
    assert_eq!(
        [&channel["thread_id"], &channel["num_read_ops"], &channel["max_read_latency_ticks"]],
        [1, 0, 0]
    );

    for fault in
        ["write failure", "read corrupt_data -o 100 -v 1", "write corrupt_data -o 100 -v 1"]
    {
        spdk(&daemon, &format!("bdev_error_inject_error faulty {fault} -n 999999"));
        sh_fails(&verified);
        spdk(&daemon, "bdev_error_inject_error faulty clear failure");
    }
    spdk(&daemon, "bdev_error_inject_error faulty read pending");
    let mut held = millrace_lab::Process::spawn(&verified);
    millrace_lab::wait_until("a read to be held", || {
        let status = daemon.status();
        status["bdevs"][1]["activity"]["in_flight"] == 1
            && status["hosts"][0]["activity"]["waiting"] == json!({ "disk": 1 })
    });
    spdk(&daemon, "bdev_error_resume_pending faulty");
    assert!(held.wait().success());
}

#[test]
fn bad_requests_get_the_right_error() {
    let daemon = Daemon::start("");
    assert_eq!(fs::metadata(daemon.rpc_socket()).unwrap().permissions().mode() & 0o777, 0o600);
    let with_params =
        |params: &str| format!(r#"{{"id": 1, "method": "bdev_null_create", "params": {params}}}"#);
    for (request, code) in [
        ("{broken}".into(), -32700),
        ("nonsense".into(), -32700),
        (r#"{"id": [1}"#.into(), -32700),
        (r#"{"id": 1, "method": "#.into(), -32700),
        ("42".into(), -32600),
        ("[]".into(), -32600),
        (r#"{"id": 1, "method": 7}"#.into(), -32600),
        (r#"{"id": 1, "jsonrpc": "1.0", "method": "spdk_get_version"}"#.into(), -32600),
        (with_params(&format!("\"{}\"", "x".repeat(3 << 20))), -32600),
        (with_params(&"[".repeat(100_000)), -32600),
        (r#"{"id": "é😀", "method": "é"}"#.into(), -32601),
        (with_params("[1]"), -32602),
        (with_params(r#"{"num_blocks": "many", "block_size": 512}"#), -32602),
        (with_params(r#"{"num_blocks": 8, "block_size": 512, "colour": 1}"#), -32602),
        (with_params(r#"{"num_blocks": 8, "block_size": 512, "name": "a\"]\n[x"}"#), -32602),
        (with_params(r#"{"num_blocks": 18446744073709551615, "block_size": 512}"#), -22),
    ] {
        assert_eq!(daemon.exchange(&request)["error"]["code"], code, "{request:.200}");
    }

    let create = |id: Value, name| json!({ "id": id, "method": "bdev_create", "params": { "name": name, "kind": "null", "size": 512 } });
    let mut notification = create(Value::Null, "c");
    notification.as_object_mut().unwrap().remove("id");
    let batch = json!([
        create(json!(1), "a"),
        create(json!("é😀"), "a"),
        notification,
        create(json!(3), "b"),
        7
    ]);
    let replies = daemon.exchange(batch.to_string());
    let verdict = |reply: &Value| {
        json!([reply["id"], reply.get("result").unwrap_or(&reply["error"]["code"])])
    };
    let verdicts: Value = replies.as_array().unwrap().iter().map(verdict).collect();
    assert_eq!(verdicts, json!([[1, "a"], ["é😀", -17], [3, "b"], [null, -32600]]));
    assert_eq!(read(daemon.config_path()).matches("[[bdev]]").count(), 3);
}

#[test]
fn a_client_that_never_reads_stalls_only_itself() {
    let mut daemon = Daemon::start("");
    let mut deaf = UnixStream::connect(daemon.rpc_socket()).unwrap();
    deaf.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
    while deaf.write_all(br#"{"id": 1, "method": "rpc_get_methods"}"#).is_ok() {}
    daemon.manage("bdev create disk --kind null --size 1G");
    assert!(daemon.resident_kib() < 64 << 10);
    daemon.stop();
}

#[test]
fn the_reference_page_is_current() {
    let page = read(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/rpc.md"));
    assert!(page == sh("millrace rpc --reference"), "run: millrace rpc --reference >docs/rpc.md");
}
