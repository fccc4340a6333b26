//! What a daemon with root's privileges lets each caller do.

use std::{assert_matches, fs};

use millrace_lab::nfs::RpcClient;
use millrace_lab::nfs::v3::{ACCES, BADHANDLE, NOENT, STALE, XDEV, place};
use millrace_lab::{Daemon, sh, wait_until};

use super::{config, mount_tmpfs};

const LOCAL: &str = "allow = ['127.0.0.1']\nreserved_port = false";

fn client(ids: &[u32]) -> RpcClient {
    let mut client = RpcClient::connect(1, 2049);
    client.ids = ids.to_vec();
    client
}

pub fn callers_have_their_own_rights_and_no_more() {
    mount_tmpfs("/run/rules", "8m");
    sh("cd /run/rules; mkdir -m 777 usual squashed usual/mounted usual/moves; cd usual
        mount -t tmpfs tmpfs mounted
        echo root >roots; chmod 640 roots
        echo team >teams; chgrp 500 teams; chmod 660 teams
        echo suid >setuid; chmod 4777 setuid
        echo acl >acl; chmod 600 acl; setfacl -m u:1000:r acl");
    let squashed = format!("{LOCAL}\nall_squash = true\nanon_uid = 1500\nanon_gid = 1501");
    let mut daemon =
        Daemon::start(config(&[("/run/rules/usual", LOCAL), ("/run/rules/squashed", &squashed)]));
    let (mut root, mut user, mut member) =
        (client(&[0, 0, 0]), client(&[1000, 1000]), client(&[1001, 1001, 500]));
    let [usual, squashed] =
        ["usual", "squashed"].map(|name| root.mount(format!("/run/rules/{name}")).unwrap());
    let [roots, teams, setuid, acl, moves] =
        ["roots", "teams", "setuid", "acl", "moves"].map(|name| root.lookup(&usual, name).unwrap());

    for ids in [&[0, 0, 0][..], &[1000, 0], &[1000, 1000, 0], &[u32::MAX, u32::MAX]] {
        assert_eq!(client(ids).read(&roots, 9), Err(ACCES), "{ids:?}");
    }
    sh("cd /run/rules/usual; install -d -o 1000 -m 600 shut; touch shut/inside");
    let shut = user.lookup(&usual, "shut").unwrap();
    assert_eq!(
        (user.lookup(&shut, "inside"), root.lookup(&shut, "inside")),
        (Err(ACCES), Err(ACCES))
    );
    member.write(&teams, b"ours").unwrap();
    assert_eq!(user.write(&teams, b"mine"), Err(ACCES), "though the file is open by now");
    sh("chmod 640 /run/rules/usual/teams");
    assert_eq!(member.write(&teams, b"ours"), Err(ACCES));
    assert_eq!((user.read(&acl, 3), member.read(&acl, 3)), (Ok(b"acl".into()), Err(ACCES)));
    user.write(&setuid, b"evil").unwrap();
    root.create(&usual, "anonymous", 0o666).unwrap();
    let owned = user.create(&usual, "owned", 0o400).unwrap();
    user.write(&owned, b"by its owner").unwrap();
    user.create(&squashed, "service", 0o664).unwrap();
    assert_eq!(
        sh(
            "cd /run/rules; stat -c '%u:%g:%a' usual/{setuid,anonymous,owned} squashed/service | xargs"
        ),
        "0:0:777 65534:65534:666 1000:1000:400 1500:1501:664"
    );

    assert_eq!(user.lookup(&usual, "mounted"), Err(ACCES));
    assert_eq!(user.lookup(&usual, "..").unwrap(), usual);
    assert_eq!(user.rename(&place(&usual, "owned"), &place(&squashed, "owned")), Err(XDEV));
    let spliced = [&squashed[..8], &owned[8..]].concat();
    assert_matches!(user.getattr(&spliced), Err(STALE | BADHANDLE));
    fs::rename("/run/rules/usual/moves", "/run/rules/moved").unwrap();
    assert_eq!(user.lookup(&moves, ".."), Err(STALE));

    // The bare directories under a missing mount are not served, before or after a restart.
    sh("mkdir /run/aside; mount --move /run/rules /run/aside; mkdir /run/rules/usual");
    wait_until("the unmount to be noticed", || user.getattr(&usual) == Err(STALE));
    daemon.stop();
    daemon.restart();
    daemon.wait_for_line("no longer mounted on \"/run/rules\"");
    let mut user = client(&[1000, 1000]);
    assert_eq!(user.mount("/run/rules/usual"), Err(NOENT));
    sh("mount --move /run/aside /run/rules; mv /run/rules/usual/{owned,renamed}");
    wait_until("the mount to be noticed", || user.read(&owned, 2) == Ok(b"by".into()));
    assert_eq!(user.getattr(&moves), Err(STALE));
    daemon.stop();
}

pub fn a_daemon_that_is_not_root_lends_and_loses_no_capability() {
    let needed = "+setuid,+setgid,+dac_read_search,+dac_override,+chown,+fowner";
    let as_service = format!(
        "setpriv --reuid 1700 --regid 1700 --clear-groups --pdeathsig keep \
         --inh-caps {needed} --ambient-caps {needed}"
    );
    mount_tmpfs("/run/service", "8m");
    sh("cd /run/service; chmod 755 .; mkdir -m 777 open; echo root >roots; chmod 600 roots");
    let mut daemon = Daemon::start_under(
        &as_service,
        format!(
            "[nfs]\nlisten = ['tcp://127.0.0.1']\n\
             [[nfs.export]]\npath = '/run/service'\n{LOCAL}\nroot_squash = false"
        ),
    );
    let (mut root, mut namesake) = (client(&[0, 0]), client(&[1700, 1700]));
    let top = root.mount("/run/service").unwrap();
    let [roots, open] = ["roots", "open"].map(|name| root.lookup(&top, name).unwrap());

    assert_eq!(namesake.read(&roots, 4), Err(ACCES));
    assert_eq!(namesake.create(&top, "intruder", 0o666), Err(ACCES));
    namesake.create(&open, "own", 0o666).unwrap();

    for round in 0..20 {
        let file = root.create(&top, &format!("by-root-{round}"), 0o600).unwrap();
        root.write(&file, b"kept").unwrap();
        assert_eq!(root.read(&file, 4), Ok(b"kept".into()));
    }
    let held = sh(format!("grep -h CapEff /proc/{}/task/*/status | sort -u", daemon.pid()));
    assert_eq!(held.lines().count(), 1, "some threads have lost capabilities: {held}");
    daemon.stop();
}
