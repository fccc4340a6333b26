//! Starting and stopping the daemon: what it refuses, and what it remembers.

use std::fs;
use std::path::Path;

use millrace_lab::{Daemon, read, sh, sh_fails, write};

fn file_disk(name: &str, path: &str, size: &str) -> String {
    format!("[[bdev]]\nname = '{name}'\nkind = 'file'\npath = '{path}'\n{size}\n")
}

fn serve_fails(daemon: &Daemon) -> String {
    sh_fails(format!("timeout -k 1 60 millrace serve --config {}", daemon.config_path().display()))
}

/// The NAA identifier that is stored for a file in the daemon's folder.
fn stored_identity(daemon: &Daemon, name: &str) -> String {
    let state = read(daemon.dir().join("state/identities.json"));
    let state: serde_json::Value = serde_json::from_str(&state).unwrap();
    let path = daemon.dir().join(name).display().to_string();
    let candidates = state["disks"][state["paths"][&path].as_str().unwrap()].as_array().unwrap();
    candidates.iter().find(|disk| disk["path"] == path).unwrap()["naa"].to_string()
}

#[test]
fn a_refused_start_creates_and_changes_nothing() {
    let mut daemon = Daemon::start("");
    daemon.stop();
    let dir = daemon.dir().display().to_string();
    sh(format!("cd {dir}; rm -r state; truncate -s 1M old.img; ln -s old.img same.img"));
    let listing =
        || sh(format!("find {dir} -mindepth 1 ! -name '*.toml' -printf '%p %s\n' | sort"));
    let before = listing();
    let good = file_disk("new", "$DIR/new.img", "size = '8M'")
        + &file_disk("old", "$DIR/old.img", "size = '8M'");
    for (bad, expected) in [
        (file_disk("c", "$DIR/absent.img", ""), "toml:17: bdev[2].path: "),
        (file_disk("c", "$DIR/no/such.img", "size = '1M'"), "does not exist"),
        (file_disk("c", "/dev/no-such-disk", "size = '1M'"), "does not exist; correct the path"),
        (file_disk("c", "$DIR", ""), "neither a regular file nor a block device"),
        (file_disk("c", "$DIR/same.img", ""), "is in use"),
        ("[[bdev]]\nname = 'c'\nkind = 'ram'\nsize = '4PiB'".into(), "not enough free memory"),
        ("[[srp]]\nname = 's'\nlisten = ['ib:absent_0/1']".into(), "RDMA device"),
    ] {
        daemon.write_config(good.clone() + &bad);
        let refusal = serve_fails(&daemon);
        assert!(refusal.contains(expected), "{refusal}");
        assert_eq!(listing(), before, "{bad}");
    }
    let refusal = Daemon::refuses("[daemon]\ncores = [999]");
    assert!(refusal.contains("toml:4: daemon.cores: core 999") && refusal.contains("choose from"));
}

#[test]
fn identity_follows_the_file_and_a_missing_one_is_never_remade() {
    let mut daemon = Daemon::start(file_disk("a", "$DIR/a.img", "size = '1M'"));
    assert!(serve_fails(&daemon).contains("another millrace is using"));
    let (dir, first) = (daemon.dir().to_owned(), stored_identity(&daemon, "a.img"));
    daemon.stop();

    fs::rename(dir.join("a.img"), dir.join("moved.img")).unwrap();
    assert!(serve_fails(&daemon).contains("was served before and is now missing"));
    assert!(!Path::exists(&dir.join("a.img")));

    fs::copy(dir.join("moved.img"), dir.join("a.img")).unwrap();
    daemon.write_config(
        file_disk("a", "$DIR/a.img", "size = '2M'")
            + &file_disk("b", "$DIR/moved.img", "size = '4k'"),
    );
    daemon.restart();
    assert_eq!(stored_identity(&daemon, "moved.img"), first);
    assert_ne!(stored_identity(&daemon, "a.img"), first);
    let sizes = ["a.img", "moved.img"].map(|name| fs::metadata(dir.join(name)).unwrap().len());
    assert_eq!(sizes, [2 << 20, 1 << 20]);
    daemon.stop();

    write(dir.join("state/identities.json"), r#"{"version": 2}"#);
    assert!(serve_fails(&daemon).contains("it has version 2"));
}

#[test]
fn a_power_cut_is_counted_once_and_for_good() {
    let mut daemon = Daemon::start(file_disk("a", "$DIR/a.img", "size = '1M'"));
    let path = daemon.dir().join("state/identities.json");
    let stored = || serde_json::from_str::<serde_json::Value>(&read(&path)).unwrap();
    daemon.kill();
    // The first release kept no count.
    let mut state = stored();
    assert_eq!(state.as_object_mut().unwrap().remove("power_cuts"), Some(0.into()));
    state["unflushed_boot"] = "an earlier one".into();
    write(&path, state.to_string());
    for _ in 0..2 {
        daemon.restart();
        assert_eq!(stored()["power_cuts"], 1);
        daemon.kill();
    }
}
