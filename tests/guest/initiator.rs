//! Our initiator over RDMA, against LIO and against our own target.

use millrace_bdev::Bdev;
use millrace_initiator::RemoteDisk;
use millrace_lab::load::{INITIATOR_ID, Load, connect, survive_cuts, try_connect};
use millrace_lab::{
    ADDRESS, ADDRESS_V6, Cable, Daemon, Lab, Lio, LioStore, in_guest, sh, sh_fails, wait_until,
};
use serde_json::Value;

const GUID: &str = "0002c90300a1b2c3";
const OTHER_GUID: &str = "0002c90300a1b2c4";

/// A target with one disk of `kind`.
fn target(name: &str, guid: &str, kind: &str, listen: &[&str], more: &str) -> String {
    let path = if kind == "file" { format!("path = '$DIR/{name}.img'") } else { String::new() };
    format!(
        "[[bdev]]\nname = '{name}'\nkind = '{kind}'\nsize = '16MiB'\n{path}
        [[srp]]\nname = '{name}'\nguid = '{guid}'\nlisten = {listen:?}
        luns = {{ 0 = '{name}' }}\nallow = ['any']\n{more}\n"
    )
}

fn discover(url: &str) -> Vec<Value> {
    serde_json::from_str(&sh(format!("millrace discover '{url}' --json"))).unwrap()
}

fn refusal(urls: &[&str]) -> String {
    try_connect(urls).err().expect("a refusal").to_string()
}

fn start_lio() -> Lio {
    let lio = Lio::start(5556, LioStore::Ram { size_mib: 16 });
    lio.allow(INITIATOR_ID);
    lio
}

fn lio_url(host: &str) -> String {
    format!("srp://{host}:5556/0?initiator_id={INITIATOR_ID}")
}

/// How many LIO has refused for the length of their IUs.
fn logins_too_long() -> usize {
    sh("dmesg").matches("rejected SRP_LOGIN_REQ because its length").count()
}

fn until_logins(disk: &RemoteDisk, count: u64) {
    wait_until("a new login", || disk.paths()[0].logins >= count && disk.paths()[0].is_up);
}

/// Immediate data, a direct descriptor, and a transfer of several chunks.
fn verify_sizes(disk: &std::sync::Arc<RemoteDisk>) {
    for (block_len, depth, count) in [(512, 16, 200), (4096, 16, 200), (3 << 20, 1, 4)] {
        let load = Load::start(disk, block_len, depth);
        load.wait_for_io(count);
        load.finish();
    }
}

#[test]
fn discovers_lio_and_fits_its_ius() {
    in_guest(|| {
        sh("modprobe ib_srpt srp_max_req_size=4148");
        let mut lio = start_lio();
        for host in [ADDRESS.into(), format!("[{ADDRESS_V6}]")] {
            let [found] = &discover(&format!("srp://{host}:5556"))[..] else { panic!("one") };
            assert_eq!(
                (&found["guid"], &found["max_it_iu_size"]),
                (&lio.guid().into(), &4148.into())
            );
        }
        let text = sh(format!("millrace discover srp://{ADDRESS}:5556"));
        assert!(
            text.contains("Linux SRP target") && text.contains("max_it_iu_size=4148"),
            "{text}"
        );
        assert!(lio.login().try_connect().is_err(), "the stock initiator asks for too much");

        let disk = connect(&[lio_url(ADDRESS)]);
        assert_eq!(disk.max_it_iu_size(), 4148);
        verify_sizes(&disk);
        assert_eq!(logins_too_long(), 1, "only the stock initiator had to be told");
        let load = Load::start(&disk, 4096, 8);
        for (logins, size) in [(2, 4148), (3, 1024), (4, 1024)] {
            load.wait_for_io(200);
            lio = lio.reload(&format!("srp_max_req_size={size}"));
            lio.allow(INITIATOR_ID);
            until_logins(&disk, logins);
            assert_eq!(disk.max_it_iu_size(), size);
        }
        // A module that loads between our question and our login may refuse it. A steady one must not.
        let refused = logins_too_long();
        lio.set_enabled(false);
        lio.set_enabled(true);
        until_logins(&disk, 5);
        assert_eq!((disk.max_it_iu_size(), logins_too_long()), (1024, refused));
        load.wait_for_io(200);
        load.finish();
        verify_sizes(&disk);
        disk.close();

        let stranger = format!("srp://{ADDRESS}:5556/0");
        assert!(refusal(&[&stranger]).contains("give the ID an ACL"));
        assert!(refusal(&[&lio_url(ADDRESS).replace("/0?", "/7?")]).contains("no disk at LUN 7"));

        // Ours serves on while LIO answers the MADs.
        let mut daemon = Daemon::start(target("a", GUID, "ram", &["192.0.2.1:5555"], ""));
        daemon.wait_for_line("cannot answer MADs on rxe0");
        let ours = format!("srp://{ADDRESS}/{GUID}/0");
        assert_eq!(connect(&[&ours]).max_it_iu_size(), 8260);
        assert!(refusal(&[&ours, &lio_url(ADDRESS)]).contains("different disk"));
    });
}

#[test]
fn discovers_our_targets_and_rides_through_their_restart() {
    in_guest(|| {
        let config = |size| {
            let listen = ["192.0.2.1:5555", "[2001:db8::1]:5557"];
            target("a", GUID, "file", &listen, &format!("max_it_iu_size = {size}"))
                + &target("b", OTHER_GUID, "ram", &["0.0.0.0:5558"], "")
        };
        let mut daemon = Daemon::start(config(4200));
        let urls = |url: &str| {
            discover(url).iter().map(|it| it["url"].to_string()).collect::<Vec<_>>().join(" ")
        };
        let [a, b] = [
            format!("\"srp://{ADDRESS}:5555/{GUID}/0\""),
            format!("\"srp://{ADDRESS}:5558/{OTHER_GUID}/0\""),
        ];
        assert_eq!(urls("srp://192.0.2.1"), format!("{a} {b}"));
        assert_eq!(urls("srp://192.0.2.1:5558"), b);
        assert_eq!(urls("srp://[2001:db8::1]"), format!("\"srp://[2001:db8::1]:5557/{GUID}/0\""));
        assert!(
            sh_fails("millrace discover srp://192.0.2.1:9").contains("no SRP target is listed")
        );
        assert!(sh_fails("millrace discover").contains("no active InfiniBand port"));
        let line = discover("srp://192.0.2.1:5555")[0]["add_target"].as_str().unwrap().to_owned();
        sh(format!(
            "modprobe ib_srp; echo {line} >/sys/class/infiniband_srp/srp-rxe0-1/add_target"
        ));

        assert!(refusal(&["srp://192.0.2.1:9/0"]).contains("give it in the URL"));
        assert!(refusal(&[&format!("srp://192.0.2.1:9/{GUID}/0")]).contains("nothing listens"));
        assert!(refusal(&["srp://192.0.2.77/0"]).contains("srp://192.0.2.77:5555/0: "));
        assert!(refusal(&["srp://203.0.113.1/0"]).contains("no RDMA device leads there"));

        let (file, ram) =
            (connect(&["srp://[2001:db8::1]:5557/0"]), connect(&["srp://192.0.2.1:5558/0"]));
        assert_eq!((file.max_it_iu_size(), ram.max_it_iu_size()), (4200, 8260));
        verify_sizes(&ram);
        let load = Load::start(&file, 4096, 8);
        load.wait_for_io(200);
        daemon.kill();
        daemon.write_config(config(1024).replace("16MiB", "32MiB"));
        daemon.restart();
        load.wait_for_io(200);
        load.finish();
        assert_eq!((file.max_it_iu_size(), file.geometry().bytes()), (1024, 32 << 20));
        // A RAM disk is a new one after a restart.
        let refused = || ram.paths()[0].trouble.iter().any(|it| it.contains("different disk"));
        wait_until("the refusal", refused);
        assert!(!ram.paths()[0].is_up);
    });
}

#[test]
fn steps_down_and_does_without_windows_on_iwarp() {
    Lab::new().iwarp().test(|| {
        let _daemon =
            Daemon::start(target("a", GUID, "ram", &["192.0.2.1:5555"], "max_it_iu_size = 2200"));
        assert!(refusal(&["srp://192.0.2.1/0"]).contains("give it in the URL"));
        let disk = connect(&[format!("srp://192.0.2.1/{GUID}/0")]);
        assert_eq!(disk.max_it_iu_size(), 2116);
        verify_sizes(&disk);
    });
}

#[test]
fn fails_over_and_back_when_a_path_is_cut() {
    in_guest(|| {
        let cable = Cable::lay();
        let (far, near) = (Cable::TARGET_ADDRESS, Cable::HOST_ADDRESS);
        let mut daemon = Daemon::start(target("a", GUID, "file", &["0.0.0.0:5555"], ""));
        survive_cuts(
            &cable,
            4096,
            1,
            &[format!("srp://{far}/0?src={near}"), format!("srp://{ADDRESS}/0")],
        );
        daemon.stop();

        start_lio().on_device(Cable::TARGET_DEVICE).allow(INITIATOR_ID);
        survive_cuts(&cable, 4096, 1, &[format!("{}&src={near}", lio_url(far)), lio_url(ADDRESS)]);
    });
}
