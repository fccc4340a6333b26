//! What people write: the configuration, management requests, URLs, exports and saveconfig.json.

use std::io::Write;
use std::path::Path;

use millrace_config::import::{Given, import};
use millrace_config::rpc::{self, Request, SUBSYSTEMS};
use millrace_config::{ConfigFile, Guid};
use millrace_initiator::{LunUrl, Place, TargetUrl};
use millrace_target_daemon::fuzzing::requests;

const CONFIG: &str = r#"# A comment that must stay.
[daemon]
cores = [0]
metrics = "127.0.0.1:9477"

[[bdev]]
name = "a"
kind = "file"
path = "/srv/a.img"
size = "1.5 GiB"
limits = { iops = 1000, bandwidth = "10M" }

[[bdev]]
name = "b"
kind = "ram"
size = 4096

[[bdev]]
name = "d"
kind = "rbd"
image = "pool/space/image"
ceph_options = { mon_host = "192.0.2.9" }

[[srp]]
name = "store"
guid = "0002c90300a1b2c3"
listen = ["192.0.2.1:5555", "shm:/run/store.sock", "ib:mlx5_0/1"]
luns = { 0 = "a" }
allow = ["192.0.2.0/24", "fe80::1", "any"]

[nfs]
listen = ["rdma://192.0.2.1", "tcp://[2001:db8::1]:2049"]

[[nfs.export]]
path = "/srv/data"
allow = ["192.0.2.0/24"]
"#;

const FILE: u8 = b'c';
const REQUESTS: u8 = b'r';
const IMPORT: u8 = b'i';
const URL: u8 = b'u';

fn parse(text: &str) -> Option<ConfigFile> {
    ConfigFile::parse(Path::new("f"), text.into()).inspect_err(assert_printable).ok()
}

fn assert_printable(message: &impl ToString) {
    let message = message.to_string();
    assert!(!message.contains(|it: char| it.is_control() && it != '\n'), "{message:?}");
}

pub fn run(input: &[u8]) {
    let Some((&kind, rest)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(rest);
    match kind {
        FILE => parse(&text).into_iter().for_each(|file| check_file(&file)),
        REQUESTS => change(rest),
        IMPORT => check_import(rest),
        URL => {
            // Escapes can take a long one past the limit of length.
            if let (Ok(mut url), ..1000) = (text.parse::<LunUrl>(), text.len()) {
                let printed = url.to_string();
                if let Place::Ip { port, .. } = &mut url.place {
                    port.get_or_insert(Place::DEFAULT_PORT);
                }
                assert_eq!(printed.parse::<LunUrl>().ok(), Some(url));
            }
            drop(text.parse::<TargetUrl>());
        }
        _ => {}
    }
}

/// What was read can be written, and means the same then.
fn check_file(file: &ConfigFile) {
    let written = file.config().to_toml();
    assert_eq!(parse(&written).as_ref().map(ConfigFile::config), Some(file.config()), "{written}");
    assert!(SUBSYSTEMS.iter().all(|(name, _)| rpc::replay(file.config(), name).is_some()));
}

fn change(stream: &[u8]) {
    let changes = requests(stream).into_iter().filter_map(|request| match request {
        Request::Addition(change) | Request::Removal(change) => Some(change),
        Request::Call(_) => None,
    });
    let mut file = None;
    for change in changes {
        let file = file.get_or_insert_with(|| parse(CONFIG).expect("a sound file"));
        let mut config = file.config().clone();
        if change.apply(&mut config).is_ok()
            && config.check().is_ok()
            && let Ok(changed) = file.with(&config)
        {
            assert!(changed.text().contains("# A comment that must stay."));
            *file = changed;
        }
    }
}

fn check_import(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().expect("a file");
    file.write_all(bytes).expect("room for it");
    let listen = vec!["192.0.2.1:5555".parse().expect("a listener")];
    match import(&[file.path().into()], &Given { listen, guid: Some(Guid(1)) }) {
        Ok(imported) if imported.toml.contains("FILL-IN") => {}
        Ok(imported) => assert!(parse(&imported.toml).is_some(), "{}", imported.toml),
        Err(error) => assert_printable(&error),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let config = parse(CONFIG).expect("a sound file").config().clone();
    let saved: serde_json::Value =
        serde_json::from_str(include_str!("../../tests/samples/saveconfig.json")).expect("JSON");
    let mut seeds = vec![
        (FILE, CONFIG.into()),
        (IMPORT, include_str!("../../tests/samples/exports").into()),
        (IMPORT, saved.to_string()),
        (URL, "srp://[2001:db8::1]:5555/0002c90300a1b2c3/1?max_it_iu_size=4148".into()),
        (URL, "srp+ib://[fe80::1]/0002c90300a1b2c3/0".into()),
        (URL, format!("shm:/run/a%20b.sock?lun=1&initiator_id={}", "ab".repeat(16))),
    ];
    let calls = SUBSYSTEMS.iter().flat_map(|(name, _)| rpc::replay(&config, name)).flatten();
    seeds.extend(calls.map(|call| (REQUESTS, call.to_string().replace("\"a\"", "\"c\""))));
    let shapes =
        [r#"{"name":"b"}"#, r#"{"target":"store","host":"192.0.2.7"}"#, r#"{"path":"/srv/data"}"#];
    for (method, params) in
        rpc::METHODS.iter().flat_map(|it| shapes.map(|params| (it.name, params)))
    {
        seeds.push((REQUESTS, format!(r#"{{"id":1,"method":"{method}","params":{params}}}"#)));
    }
    seeds.into_iter().map(|(kind, text)| [&[kind], text.as_bytes()].concat()).collect()
}
