//! Calls that try to leave the export, and calls that are malformed.

use std::assert_matches;
use std::fs;
use std::os::unix::fs::symlink;

use millrace_lab::nfs::Xdr;
use millrace_lab::nfs::v3::{ACCES, BADHANDLE, EXIST, INVAL, NFS, NOTDIR, STALE, place};
use millrace_lab::{sh, wait_until};

use super::Served;

#[test]
fn nothing_outside_the_export_is_reached() {
    let served = Served::new();
    let outside = served.folder.path();
    symlink(outside, served.export.join("up")).unwrap();
    symlink(outside.join("secret"), served.export.join("link")).unwrap();
    fs::create_dir(served.export.join("moves")).unwrap();
    sh(format!("mkfifo {}/fifo", served.export.display()));
    let (mut client, root) = served.mounted();

    assert_eq!(client.lookup(&root, "..").unwrap(), root);
    assert_eq!(client.mount(served.export.join("..")).unwrap(), root);
    assert_eq!(client.mount(outside), Err(ACCES));
    assert_eq!(client.mount(served.export.join("up")), Err(NOTDIR));
    for name in ["../secret", "up/secret", "/etc", "", "a\0b"] {
        assert_eq!(client.lookup(&root, name), Err(ACCES), "{name:?}");
        assert_eq!(client.create(&root, name, 0o644), Err(ACCES), "{name:?}");
    }
    assert_eq!(client.rename(&place(&root, "link"), &place(&root, "../taken")), Err(ACCES));
    assert_eq!(client.rename(&place(&root, ".."), &place(&root, "taken")), Err(INVAL));
    for name in ["up", "link", "fifo"] {
        let file = client.lookup(&root, name).unwrap();
        assert_eq!(client.lookup(&file, "secret"), Err(NOTDIR));
        assert_eq!(client.read(&file, 100), Err(INVAL));
        assert_eq!(client.write(&file, b"x"), Err(INVAL));
        assert_eq!(client.create(&root, name, 0o644), Err(EXIST));
    }
    let (link, before) = (client.lookup(&root, "link").unwrap(), outside.join("secret").metadata());
    client.nfs3(2, &Xdr::new().opaque(link).words(&[1, 0o777, 0, 0, 0, 0, 2, 5, 0, 0])).unwrap();
    let (before, after) = (before.unwrap(), outside.join("secret").metadata().unwrap());
    assert_eq!(before.permissions(), after.permissions());
    assert_eq!((before.modified().unwrap(), 6), (after.modified().unwrap(), after.len()));

    let moved = client.lookup(&root, "moves").unwrap();
    fs::rename(served.export.join("moves"), outside.join("moved")).unwrap();
    assert_eq!(client.lookup(&moved, ".."), Err(STALE));
    wait_until("the moved directory to go stale", || client.getattr(&moved) == Err(STALE));

    for index in 0..root.len() {
        let mut forged = root.clone();
        forged[index] ^= 1;
        assert_matches!(client.getattr(&forged), Err(STALE | BADHANDLE), "byte {index}");
        assert_matches!(client.getattr(&root[..index]), Err(STALE | BADHANDLE));
    }
}

#[test]
fn malformed_calls_get_the_errors_of_the_rfc() {
    let served = Served::new();
    let (mut client, root) = served.mounted();
    let file = client.create(&root, "file", 0o644).unwrap();
    let none = Xdr::new();
    assert_eq!(client.call([100_227, 3, 0], &none), Err(1), "PROG_UNAVAIL");
    assert_eq!(client.call([NFS, 2, 0], &none), Err(2), "PROG_MISMATCH");
    assert_eq!(client.call([NFS, 3, 22], &none), Err(3), "PROC_UNAVAIL");
    for procedure in 1..=21 {
        for args in [none.clone(), Xdr::new().words(&[u32::MAX; 9]), Xdr::new().opaque([1; 65])] {
            assert_eq!(client.call([NFS, 3, procedure], &args), Err(4), "GARBAGE_ARGS");
        }
    }
    let write = Xdr::new().opaque(&file).long(0);
    for tail in [[u32::MAX, 0, u32::MAX, 0], [100, 0, 100, 0], [8, 0, 4, 0], [4, 3, 4, 0]] {
        assert_eq!(client.call([NFS, 3, 7], &write.clone().words(&tail)), Err(4));
    }
    let far = Xdr::new().opaque(&file).long(u64::MAX).words(&[1, 0]).opaque("x");
    assert_eq!(client.nfs3(7, &far), Err(27), "FBIG");
    assert_eq!(client.lookup(&root, &"n".repeat(256)), Err(63), "NAMETOOLONG");
    assert_eq!(client.nfs3(16, &Xdr::new().opaque(&root).words(&[0, 0, 0, 0, 8])), Err(10005));

    client.send(&Xdr::new().words(&[1, 0, 3, NFS, 3, 0, 0, 0, 0, 0]));
    assert_eq!(client.receive().unwrap().0, Xdr::new().words(&[1, 0, 2, 2]).0, "RPC_MISMATCH");
    client.ids = vec![0; 2 + 17];
    client.send(&client.message([NFS, 3, 0], &none));
    assert_eq!(client.receive().unwrap().0, Xdr::new().words(&[1, 1, 1]).0, "AUTH_BADCRED");

    // A call in many fragments is whole again.
    let mut client = served.client();
    let message = client.message([NFS, 3, 7], &write.words(&[5, 0]).opaque("hello"));
    for piece in message.0.chunks(4) {
        client.send_raw(&Xdr::new().words(&[4]).raw(piece).0);
    }
    client.send(&none);
    client.results().unwrap().status().unwrap();
    assert_eq!(client.read(&file, u32::MAX).unwrap(), b"hello");

    client.send_raw(&[0xff; 4]);
    assert_eq!(client.receive(), None, "a 2 GiB record ends the connection");
    assert!(served.daemon.resident_kib() < 64 << 10);
}

#[test]
fn a_client_that_never_reads_stalls_only_itself() {
    let served = Served::new();
    fs::write(served.export.join("large"), vec![7; 1 << 20]).unwrap();
    let (mut client, root) = served.mounted();
    let file = client.lookup(&root, "large").unwrap();
    let mut stalled = served.client();
    for _ in 0..300 {
        stalled
            .send(&stalled.message([NFS, 3, 6], &Xdr::new().opaque(&file).words(&[0, 0, 1 << 20])));
    }
    for _ in 0..20 {
        assert_eq!(client.read(&file, 1 << 20).unwrap().len(), 1 << 20);
    }
    assert!(served.daemon.resident_kib() < 64 << 10);
}
