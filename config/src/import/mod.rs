//! Turns the kernel's configuration files into ours.

mod exports;
mod lio;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::file::read_text;
use crate::{Config, ConfigError, Guid, Key, Listen, NfsListen, Printable};

/// Stands in the output for what the input does not say. No check lets it pass.
const BLANK: &str = "FILL-IN";

/// A listener for what is imported.
#[derive(Clone, Debug)]
pub enum Listener {
    Srp(Listen),
    Nfs(NfsListen),
}

impl FromStr for Listener {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") { text.parse().map(Self::Nfs) } else { text.parse().map(Self::Srp) }
    }
}

/// What the files being imported lack.
#[derive(Default)]
pub struct Given {
    /// Unless one is for NFS, NFS takes its usual ports at each SRP listener's address.
    pub listen: Vec<Listener>,
    pub guid: Option<Guid>,
}

pub struct Imported {
    pub toml: String,
    /// What was left out or changed, and what must be filled in. They head `toml` too.
    pub notes: Vec<String>,
}

/// What has been read so far.
#[derive(Default)]
struct Draft {
    config: Config,
    notes: Vec<String>,
    exports: exports::Rules,
}

/// What is wrong with an input, and on which line.
type Flaw = (Option<usize>, String);

/// Each file is a targetcli `saveconfig.json`, or is like `/etc/exports`.
pub fn import(files: &[PathBuf], given: &Given) -> Result<Imported, ConfigError> {
    let error = |path: &Path, (line, message): Flaw| ConfigError {
        path: path.into(),
        line,
        problem: Key::default().problem(message),
    };
    let mut draft = Draft::default();
    for path in files {
        let text = read_text(path).map_err(|why| error(path, (None, why.to_string())))?;
        let read = if text.trim_start().starts_with('{') { lio::read } else { exports::read };
        read(&text, &mut draft).map_err(|flaw| error(path, flaw))?;
    }
    let Draft { mut config, mut notes, exports } = draft;
    config.nfs.export = exports.convert(&mut notes);
    let blanks = Blanks::fill(&mut config, given, &mut notes);
    let last = files.last().map_or(Path::new(""), PathBuf::as_path);
    if config == Config::default() && notes.is_empty() {
        return Err(error(last, (None, "there is nothing in it to import".into())));
    }
    config
        .check()
        .map_err(|problem| error(last, (None, format!("cannot be served: {problem}"))))?;

    let notes: Vec<_> = notes.iter().map(|note| Printable(note).to_string()).collect();
    let header: String = notes.iter().map(|note| format!("# {note}\n")).collect();
    let gap = if header.is_empty() { "" } else { "\n" };
    Ok(Imported { toml: header + gap + &blanks.mark(config.to_toml()), notes })
}

/// Well-formed values that hold the place of missing ones until the text is written.
struct Blanks(Vec<String>);

impl Blanks {
    fn fill(config: &mut Config, given: &Given, notes: &mut Vec<String>) -> Self {
        let (mut srp, mut nfs) = (Vec::new(), Vec::new());
        for listener in given.listen.iter().cloned() {
            match listener {
                Listener::Srp(listen) => srp.push(listen),
                Listener::Nfs(listen) => nfs.push(listen),
            }
        }
        if nfs.is_empty() {
            nfs = srp
                .iter()
                .filter_map(|listen| match listen {
                    Listen::Ip(address) => Some(address.ip()),
                    _ => None,
                })
                .flat_map(NfsListen::usual)
                .collect();
        }
        let nowhere = SocketAddr::from(([255, 255, 255, 255], u16::MAX));
        let mut blanks = Self(vec![nowhere.to_string(), NfsListen::Tcp(nowhere).to_string()]);
        let mut guid = given.guid;
        for (target, serial) in config.srp.iter_mut().zip(0..) {
            let name = &target.name;
            target.listen = std::mem::take(&mut srp);
            if target.listen.is_empty() {
                target.listen.push(Listen::Ip(nowhere));
                notes.push(format!("{BLANK}: where target {name} listens, as ADDRESS:PORT or ib:DEVICE/PORT (--listen)"));
            }
            target.guid = guid.take().or_else(|| {
                notes.push(format!(
                    "{BLANK}: target {name}'s guid, which is the ioc_guid in its hosts' add_target lines (--guid)"
                ));
                Some(Guid(u64::MAX - serial)).inspect(|blank| blanks.0.push(blank.to_string()))
            });
        }
        if !config.nfs.export.is_empty() {
            if nfs.is_empty() {
                nfs.push(NfsListen::Tcp(nowhere));
                notes.push(format!(
                    "{BLANK}: where NFS listens, as rdma://ADDRESS and tcp://ADDRESS (--listen)"
                ));
            }
            config.nfs.listen = nfs;
        }
        blanks
    }

    fn mark(&self, toml: String) -> String {
        self.0.iter().fold(toml, |toml, blank| {
            toml.replace(&format!("\"{blank}\""), &format!("\"{BLANK}\""))
        })
    }
}
