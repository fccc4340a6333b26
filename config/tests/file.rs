//! The file as users write it, rightly and wrongly.

use std::path::Path;

use millrace_config::{ConfigError, ConfigFile, InitiatorId};

const GOOD: &str = r#"[daemon]
cores = [0, 1]

[[bdev]]
name = "disk0"
kind = "file"
path = "/srv/disk0.img"
size = "256MiB"

[[bdev]]
name = "golden"
kind = "ram"
size = "1G"
block_size = 4096

[[srp]]
name = "store"
guid = "0002c90300a1b2c3"
listen = ["192.0.2.1:5555", "shm:/run/store.sock", "ib:mlx5_0/1"]
luns = { 0 = "disk0", 1 = { bdev = "golden", read_only = true } }
allow = ["192.0.2.0/24", "198.51.100.7"]

[[srp.access]]
allow = ["192.0.2.128/25", "198.51.100.0/24"]
read_only = true

[[srp.access]]
allow = ["00000000000000b2181954fffec983cd"]
luns = { 5 = "golden" }
"#;

fn parse(text: &str) -> Result<ConfigFile, ConfigError> {
    ConfigFile::parse(Path::new("m.toml"), text.into())
}

#[test]
fn each_mistake_names_its_line_key_and_mend() {
    let cases = [
        ("cores = [0, 1]", "cores = [0, 0]", "2: daemon.cores: core 0 is listed twice"),
        ("cores =", "core =", "2: daemon.core: unknown key `core`, expected one of `cores`"),
        ("kind = \"file\"", "kind = file", "6: `kind = file` is not TOML"),
        (
            "kind = \"file\"",
            "kind = \"disk\"",
            "6: bdev[0].kind: \"disk\" is not a kind of bdev; use",
        ),
        ("kind = \"file\"", "", "4: bdev[0]: `kind` is missing; add it"),
        ("path = \"/srv/disk0.img\"", "", "4: bdev[0].path: a file bdev needs this; add path ="),
        (
            "\"/srv/disk0.img\"",
            "\"disk0.img\"",
            "7: bdev[0].path: \"disk0.img\" is not an absolute",
        ),
        ("\"256MiB\"", "\"256MB\"", "8: bdev[0].size: \"256MB\" could count in thousands"),
        ("\"256MiB\"", "256", "8: bdev[0].size: 256 bytes is not a whole number of 512-byte"),
        ("name = \"golden\"", "name = \"disk0\"", "11: bdev[1].name: bdev disk0 already has"),
        ("size = \"1G\"", "path = \"/x\"", "13: bdev[1].path: a ram bdev has no path; remove it"),
        ("4096", "1000", "14: bdev[1].block_size: 1000 is not a supported block size; use 512"),
        ("[[srp]]", "[srp]", "16: srp: this is a list of tables; write its header with double"),
        ("a1b2c3\"", "a1b2\"", "18: srp[0].guid: \"0002c90300a1b2\" is not a GUID; write 16"),
        (
            "\"192.0.2.1:5555\"",
            "\"2001:db8::1:5555\"",
            "19: srp[0].listen[0]: \"2001:db8::1:5555\" is not",
        ),
        ("0 = \"disk0\"", "0 = \"disk9\"", "20: srp[0].luns.0: no bdev is named disk9; add one"),
        ("read_only = true }", "readonly = true }", "20: srp[0].luns.1.readonly: unknown key"),
        ("192.0.2.0/24", "192.0.2.7/24", "21: srp[0].allow[0]: \"192.0.2.7/24\" is ambiguous"),
        (
            "192.0.2.128/25",
            "192.0.2.0/24",
            "24: srp[0].access[0].allow[0]: 192.0.2.0/24 is allowed twice",
        ),
        (
            "read_only = true\n",
            "read_only = \"yes\"\n",
            "25: srp[0].access[0].read_only: invalid type",
        ),
        (
            "name = \"store\"",
            "name = \"\\u001b[2J\"",
            "17: srp[0].name: \"\\u{1b}[2J\" is not a name",
        ),
        (
            "name = \"store\"",
            "name = \"s\"\nmax_it_iu_size = 8192",
            "18: srp[0].max_it_iu_size: Linux",
        ),
    ];
    for (right, wrong, expected) in cases {
        let message = parse(&GOOD.replacen(right, wrong, 1)).unwrap_err().to_string();
        assert!(message.starts_with(&format!("m.toml:{expected}")), "{message}\nnot: {expected}");
    }
}

#[test]
fn other_spellings_mean_the_same() {
    let retyped = GOOD
        .replace('\n', "\r\n\r\n")
        .replace("\"file\"", "'File'")
        .replace("256MiB", "256 m")
        .replace("4096", "\"4k\"")
        .replace("0002c90300a1b2c3", "0002:C903:00A1:B2C3")
        .replace("192.0.2.1:5555", "192.0.2.1")
        .replace("00000000000000b2", "0x00000000000000B2");
    assert_eq!(parse(&retyped).unwrap().config(), parse(GOOD).unwrap().config());
}

#[test]
fn the_closest_entry_decides_what_a_host_gets() {
    let file = parse(GOOD).unwrap();
    let grant = |address: &str, id: InitiatorId| {
        let grant = file.config().srp[0].grant(address.parse().ok(), id)?;
        Some((grant.luns.keys().map(|&lun| lun.into()).collect::<Vec<u16>>(), grant.read_only))
    };
    let (anybody, named) =
        (InitiatorId([1; 16]), "00000000000000b2181954fffec983cd".parse().unwrap());
    assert_eq!(grant("192.0.2.9", anybody), Some((vec![0, 1], false)));
    assert_eq!(grant("192.0.2.200", anybody), Some((vec![0, 1], true)));
    assert_eq!(grant("198.51.100.7", anybody), Some((vec![0, 1], false)));
    assert_eq!(grant("198.51.100.8", anybody), Some((vec![0, 1], true)));
    assert_eq!(grant("192.0.2.9", named), Some((vec![5], false)));
    assert_eq!(grant("203.0.113.1", anybody), None);
    assert_eq!(grant("local", anybody), Some((vec![0, 1], false)));
}

#[test]
fn a_long_run_of_syntax_errors_is_one_error() {
    let text = format!("a={{{}}}\n[", r#"""0,"#.repeat(90));
    assert!(parse(&text).unwrap_err().to_string().contains("is not TOML"));
}
