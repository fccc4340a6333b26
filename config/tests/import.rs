//! Importing the kernel's files.

use std::path::{Path, PathBuf};

use millrace_config::import::{Given, Imported, import};
use millrace_config::{Config, ConfigError, ConfigFile};

fn given() -> Given {
    Given { listen: vec!["192.0.2.1".parse().unwrap()], guid: "181954fffec983cd".parse().ok() }
}

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/samples").join(name)
}

fn from_text(text: &str) -> Result<Imported, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    import(&[file.path().into()], &given())
}

fn parse(imported: &Imported) -> Config {
    ConfigFile::parse(Path::new("imported"), imported.toml.clone()).unwrap().config().clone()
}

/// Each rule as `PATH HOSTS OPTIONS`, in exports(5)'s words.
fn rules(imported: &Imported) -> Vec<String> {
    let config = parse(imported);
    let describe = |export: &millrace_config::ExportConfig| -> Vec<_> {
        export
            .rules()
            .map(|(hosts, terms)| {
                let options = [
                    (true, if terms.read_only { "ro" } else { "rw" }),
                    (!terms.root_squash, "no_root_squash"),
                    (
                        terms.all_squash,
                        &format!("all_squash={}:{}", terms.anon_uid, terms.anon_gid),
                    ),
                    (!terms.reserved_port, "insecure"),
                ];
                let options: Vec<_> = options.iter().filter(|it| it.0).map(|it| it.1).collect();
                format!("{} {hosts} {}", export.path, options.join(","))
            })
            .collect()
    };
    config.nfs.export.iter().flat_map(describe).collect()
}

#[test]
fn lio_keeps_its_luns_maps_and_identities() {
    let config = parse(&import(&[sample("saveconfig.json")], &given()).unwrap());
    let bdev = |name: &str| config.bdev.iter().find(|bdev| *bdev.name == *name).unwrap();
    let golden = bdev("golden");
    assert_eq!(golden.naa.unwrap().to_string(), "600140515eb9361955d405d9b13aea04");
    assert_eq!(golden.serial.as_ref().unwrap().to_string(), "15eb9361-955d-405d-9b13-aea0459a8b08");
    assert_eq!((u32::from(golden.block_size.unwrap()), golden.size.unwrap().0), (4096, 32 << 20));
    assert_eq!((bdev("ram0").naa, bdev("scratch").size), (None, None));
    let luns = |extension: &str| {
        let id = format!("{extension:0>16}181954fffec983cd").parse().unwrap();
        let grant = config.srp[0].grant("192.0.2.9".parse().ok(), id)?;
        Some(
            grant
                .luns
                .iter()
                .map(|(&number, lun)| lun.describe(number, false))
                .collect::<Vec<_>>()
                .join(" "),
        )
    };
    assert_eq!(luns("b2").unwrap(), "0=db01 5=golden(ro)");
    assert_eq!(luns("0").unwrap(), "0=db01 1=logs 2=scratch");
    assert_eq!(luns("1"), None);
}

#[test]
fn what_was_not_given_is_marked_and_cannot_be_served() {
    let imported =
        import(&[sample("saveconfig.json"), sample("exports")], &Given::default()).unwrap();
    assert_eq!(imported.toml.matches("\"FILL-IN\"").count(), 3);
    let refusal = ConfigFile::parse(Path::new("imported"), imported.toml).unwrap_err();
    assert!(refusal.to_string().contains("FILL-IN"));
}

#[test]
fn exports_mean_what_exportfs_says() {
    let imported = import(&[sample("exports")], &given()).unwrap();
    let expected = [
        "/srv/nfs/projects 192.0.2.0/24 rw,insecure",
        "/srv/nfs/home 192.0.2.10 rw,no_root_squash",
        "/srv/nfs/home 192.0.2.0/24 rw",
        "/srv/nfs/scratch 192.0.2.0/25 rw,insecure",
        "/srv/nfs/scratch 2001:db8:10::/64 rw,insecure",
        "/srv/nfs/scratch 198.51.100.0/24 ro,insecure",
        "/srv/nfs/instrument data 192.0.2.0/28 rw,all_squash=1500:1500,insecure",
        "/srv/nfs/old iso any ro",
    ];
    assert_eq!(rules(&imported), expected);
    for reported in ["@builders", "*.hpc.example.com", "all of /srv/nfs/finance", "async"] {
        assert!(imported.notes.iter().any(|note| note.contains(reported)), "{reported}");
    }
    let retyped = format!(
        "\u{feff}{}",
        std::fs::read_to_string(sample("exports")).unwrap().replace('\n', "\r\n")
    );
    assert_eq!(from_text(&retyped).unwrap().toml, imported.toml);
}

#[test]
fn nobody_gains_access() {
    for (text, expected) in [
        ("/a 192.0.2.1", &["/a 192.0.2.1 ro"][..]),
        ("/a @guests(ro) *(rw)", &[]),
        ("/a 192.0.2.0/24(rw) db1(ro)", &[]),
        ("/a @admins(rw) *(ro)", &["/a any ro"]),
        ("/a @guests(ro) 192.0.2.0/24(rw)", &["/a 192.0.2.0/24 rw"]),
        ("/a 192.0.2.7(sec=krb5,rw) 192.0.2.0/24(ro)", &[]),
        ("/a 192.0.2.0/24(sec=krb5) 198.51.100.9/24(rw)", &["/a 198.51.100.0/24 rw"]),
        ("/a 192.0.2.7(sec=sys,ro,sec=krb5,rw)", &["/a 192.0.2.7 ro"]),
        ("/a 192.0.2.7(rw,xprtsec=mtls)", &[]),
        ("/a 192.0.2.0/24(ro)\n/a 192.0.2.0/25(rw)", &["/a 192.0.2.0/24 ro"]),
        ("/a any(rw)", &[]),
    ] {
        assert_eq!(rules(&from_text(text).unwrap()), expected, "{text}");
    }
    for (text, expected) in [
        ("\n/a db1 (rw)", ":2: (rw) follows a space"),
        ("/a 192.0.2.1(rw, sync)", ":1: \"192.0.2.1(rw,\" lacks its closing bracket"),
        ("/a 192.0.2.1(readonly)", ":1: \"readonly\" is not an option"),
        ("/a", ":1: /a names no host"),
        ("{\"subsystems\": []}", ":1: this is not targetcli's saveconfig.json"),
    ] {
        let refusal = from_text(text).err().unwrap().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}
