//! Version 3's promises across retries, renames and restarts.

use std::fs;

use millrace_lab::nfs::v3::{ACCES, EXIST, NFS, NOENT, ROFS, STALE, place};
use millrace_lab::nfs::{RpcClient, Xdr};
use millrace_lab::{Daemon, Signal, wait_until};

use super::{OPEN, Served, config, export, free_port};

#[test]
fn a_change_sent_again_on_a_new_connection_is_answered_and_not_repeated() {
    let served = Served::new();
    let (mut client, root) = served.mounted();
    client.create(&root, "file", 0o644).unwrap();
    let remove = client.message([NFS, 3, 12], &place(&root, "file"));
    client.send(&remove);
    let first = client.results().unwrap().status().unwrap();
    fs::write(served.export.join("file"), "a newer one").unwrap();

    let mut client = served.client();
    client.send(&remove);
    assert_eq!(client.results().unwrap().status(), Ok(first));
    assert!(served.export.join("file").exists());
    client.nfs3(12, &place(&root, "file")).unwrap();
    assert_eq!(client.nfs3(12, &place(&root, "file")), Err(NOENT));
}

#[test]
fn handles_survive_renames_and_restarts_but_not_their_files() {
    let mut served = Served::new();
    fs::create_dir_all(served.export.join("a/b")).unwrap();
    let (mut client, root) = served.mounted();
    let directory = client.mount(served.export.join("a/b")).unwrap();
    let [kept, lost] = ["kept", "lost"].map(|name| client.create(&directory, name, 0o444).unwrap());
    let verifier = client.write(&kept, b"old").unwrap();
    let exclusive = |verifier| place(&root, "once").words(&[2]).long(verifier);
    client.nfs3(8, &exclusive(7)).unwrap();

    served.daemon.kill();
    fs::rename(served.export.join("a/b"), served.export.join("c")).unwrap();
    fs::remove_file(served.export.join("c/lost")).unwrap();
    fs::write(served.export.join("c/lost"), "may get the same inode").unwrap();
    served.daemon.restart();

    let mut client = served.client();
    assert_ne!(client.write(&kept, b"new").unwrap(), verifier, "its owner may write to it");
    assert_eq!(client.read(&kept, 100).unwrap(), b"new");
    assert_eq!(client.lookup(&directory, "kept").unwrap(), kept);
    assert_eq!(client.lookup(&directory, "..").unwrap(), root);
    assert_eq!(client.getattr(&lost), Err(STALE));
    assert!(client.nfs3(8, &exclusive(7)).is_ok());
    assert_eq!(client.nfs3(8, &exclusive(8)), Err(EXIST));
    served.daemon.stop();
}

#[test]
fn changes_on_the_server_are_seen_and_idle_files_are_closed() {
    let served = Served::new();
    let (mut client, root) = served.mounted();
    let idle = served.daemon.open_descriptors();
    let files: Vec<_> =
        (0..200).map(|n| client.create(&root, &n.to_string(), 0o666).unwrap()).collect();
    fs::write(served.export.join("0"), "local").unwrap();
    assert_eq!(client.read(&files[0], 100).unwrap(), b"local");
    fs::remove_file(served.export.join("0")).unwrap();
    assert_eq!(client.read(&files[0], 100), Err(STALE));
    wait_until("idle files to be closed", || served.daemon.open_descriptors() < idle + 10);
    assert_eq!(client.getattr(&files[1]), Ok(()));
}

#[test]
fn each_host_gets_the_terms_of_its_closest_rule() {
    let served = Served::with(
        "allow = ['127.0.0.0/30']\nreserved_port = false\n\
         [[nfs.export.access]]\nallow = ['127.0.0.2']\nread_only = true\n\
         [[nfs.export.access]]\nallow = ['127.0.0.3']\nreserved_port = true",
    );
    let (mut client, root) = served.mounted();
    let file = client.create(&root, "file", 0o666).unwrap();

    let mut reader = RpcClient::connect(2, served.port);
    assert_eq!(reader.read(&file, 1), Ok(vec![]));
    assert_eq!(reader.write(&file, b"no"), Err(ROFS));
    assert_eq!(reader.create(&root, "file", 0o666), Err(ROFS));
    assert_eq!(reader.rename(&place(&root, "file"), &place(&root, "other")), Err(ROFS));
    let chmod = Xdr::new().opaque(&file).words(&[1, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(reader.nfs3(2, &chmod), Err(ROFS));

    for (host, why) in [(3, "port is not below 1024"), (4, "not in `allow`")] {
        let mut refused = RpcClient::connect(host, served.port);
        assert_eq!(refused.mount(&served.export), Err(ACCES));
        assert_eq!(refused.read(&file, 1), Err(ACCES), "even with a valid handle");
        assert!(served.daemon.log().contains(why), "{}", served.daemon.log());
    }
    let exports = RpcClient::connect(4, served.port).call([100_005, 3, 5], &Xdr::new());
    assert_eq!(exports.unwrap().word(), 0, "an empty list");
}

#[test]
fn without_privileges_it_names_the_capability() {
    let folder = tempfile::TempDir::new().unwrap();
    let exports = export(folder.path(), "").replace("single_user = true", "");
    let mut daemon = Daemon::launch_unprivileged(config(free_port(), &exports));
    assert_eq!(daemon.wait().code(), Some(1));
    let refusal = daemon.log();
    assert!(
        refusal.contains("CAP_DAC_READ_SEARCH") && refusal.contains("single_user"),
        "{refusal}"
    );
    let missing = export(&folder.path().join("missing"), "");
    let refusal = Daemon::refuses(config(free_port(), &missing));
    assert!(refusal.contains("missing\": No such file"), "{refusal}");
}

#[test]
fn new_terms_bind_a_connection_that_is_already_at_work() {
    let mut served = Served::new();
    let (mut client, root) = served.mounted();
    let file = client.create(&root, "file", 0o666).unwrap();
    client.write(&file, b"old").unwrap();
    let read_only = export(&served.export, &format!("{OPEN}\nread_only = true"));
    served.daemon.write_config(config(served.port, &read_only));
    served.daemon.signal(Signal::HUP);
    wait_until("writes to be refused", || client.write(&file, b"old") == Err(ROFS));
    assert_eq!(client.read(&file, 100).unwrap(), b"old");
}

#[test]
fn files_made_by_the_poller_itself_are_closed_as_fast() {
    let (folder, port) = (tempfile::TempDir::new_in("/dev/shm").unwrap(), free_port());
    let daemon = Daemon::start(config(port, &export(folder.path(), OPEN)));
    let mut client = RpcClient::connect(1, port);
    let (root, idle) = (client.mount(folder.path()).unwrap(), daemon.open_descriptors());
    let mut files = Vec::new();
    for number in 0..15_000 {
        files.push(client.create(&root, &number.to_string(), 0o666).unwrap());
    }
    // The cache holds 8,192, and each of its 16 parts may be a quarter and one over.
    assert!(daemon.open_descriptors() <= idle + 8192 / 4 * 5 + 16);
    assert_eq!(client.lookup(&root, "0").unwrap(), files[0]);
    client.nfs3(12, &place(&root, "0")).unwrap();
    assert_eq!(client.getattr(&files[0]), Err(STALE));
    assert_eq!(client.lookup(&root, "0"), Err(NOENT));
}
