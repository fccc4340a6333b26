//! Files like `/etc/exports`, as exports(5) describes them.

use std::collections::HashMap;

use super::{Draft, Flaw};
use crate::{AbsolutePath, ExportConfig, Network, Terms};

/// Options that decide nothing about who may do what, here.
const WITHOUT_EFFECT: [&str; 18] = [
    "sync",
    "wdelay",
    "no_wdelay",
    "hide",
    "nocrossmnt",
    "no_subtree_check",
    "secure_locks",
    "auth_nlm",
    "insecure_locks",
    "no_auth_nlm",
    "acl",
    "no_acl",
    "nordirplus",
    "pnfs",
    "no_pnfs",
    "mp",
    "mountpoint",
    "fsid",
];

/// Options whose effect is lost, and what holds in its place.
const NOT_KEPT: [(&str, &str); 7] = [
    ("async", "stable writes always reach the disk"),
    ("crossmnt", "export each file system beneath it by itself"),
    ("nohide", "mount this export by itself"),
    ("subtree_check", "handles are signed instead"),
    ("security_label", "labels are not served"),
    ("refer", "referrals are not served"),
    ("replicas", "referrals are not served"),
];

/// The ways to name clients, in the order in which they take precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Host,
    Subnet,
    WildcardOrNetgroup,
    Anyone,
}

#[derive(Clone)]
struct Options {
    terms: Terms,
    /// Whether plain AUTH_SYS is among the flavours; `None` until `sec=` lists some.
    takes_sys: Option<bool>,
    /// Whether the options being read apply to AUTH_SYS.
    reading_sys: bool,
    needs_tls: bool,
    lost: Vec<String>,
}

struct Rule {
    client: String,
    class: Class,
    /// `None` if it takes a name service to tell who is meant.
    hosts: Option<Network>,
    options: Options,
}

/// Each path's rules, in the order of the files.
#[derive(Default)]
pub(super) struct Rules {
    paths: Vec<AbsolutePath>,
    by_path: HashMap<AbsolutePath, Vec<Rule>>,
}

pub(super) fn read(text: &str, draft: &mut Draft) -> Result<(), Flaw> {
    let mut words = Vec::new();
    for (index, line) in text.lines().chain([""]).enumerate() {
        let flaw = |why| (Some(index + 1), why);
        if line.contains('\r') {
            return Err(flaw(
                "lines end in a bare carriage return; save the file with LF or CRLF".into(),
            ));
        }
        words.extend(split(line).map_err(flaw)?);
        let continued =
            words.last_mut().is_some_and(|last| last.pop_if(|byte| *byte == b'\\').is_some());
        words.retain(|word| !word.is_empty());
        if !continued && !words.is_empty() {
            let entry: Result<Vec<_>, _> = words.drain(..).map(String::from_utf8).collect();
            let entry = entry.map_err(|_| flaw("an escape gives text that is not UTF-8".into()))?;
            draft.exports.add(&entry).map_err(flaw)?;
        }
    }
    Ok(())
}

/// The words before any comment, with quotes and octal escapes resolved.
fn split(line: &str) -> Result<Vec<Vec<u8>>, String> {
    let (mut words, mut word, mut quoted, mut rest) =
        (Vec::new(), Vec::new(), false, line.as_bytes());
    while let Some(&byte) = rest.split_off_first() {
        let octal = || u8::from_str_radix(str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        match (byte, if byte == b'\\' { octal() } else { None }) {
            (_, Some(escaped)) => {
                word.push(escaped);
                rest = &rest[3..];
            }
            (b'"', _) => quoted = !quoted,
            (b'#', _) if !quoted && word.is_empty() => break,
            _ if !quoted && byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    if quoted { Err("a quote is not closed; close it".into()) } else { Ok(words) }
}

impl Options {
    /// exports(5) differs from our defaults only in `ro`.
    fn new() -> Self {
        let terms = Terms { read_only: true, ..Terms::default() };
        Self { terms, takes_sys: None, reading_sys: true, needs_tls: false, lost: Vec::new() }
    }

    fn with(mut self, list: &str) -> Result<Self, String> {
        for option in list.split(',').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let lists = |wanted: &[&str]| value.split(':').any(|it| wanted.contains(&it));
            let id = || {
                let signed = value.parse().map(i32::cast_unsigned);
                signed
                    .or(value.parse())
                    .map_err(|_| format!("{option} has no usable ID; give a number"))
            };
            match name {
                "sec" => {
                    self.reading_sys = lists(&["sys", "unix"]);
                    self.takes_sys = Some(self.reading_sys || self.takes_sys == Some(true));
                }
                "xprtsec" => self.needs_tls = !lists(&["none"]),
                // After `sec=`, these apply to the flavours that it lists.
                "ro" | "rw" | "root_squash" | "no_root_squash" | "all_squash" | "no_all_squash"
                    if !self.reading_sys => {}
                "ro" | "rw" => self.terms.read_only = name == "ro",
                "root_squash" | "no_root_squash" => self.terms.root_squash = name == "root_squash",
                "all_squash" | "no_all_squash" => self.terms.all_squash = name == "all_squash",
                "secure" | "insecure" => self.terms.reserved_port = name == "secure",
                "anonuid" => self.terms.anon_uid = id()?,
                "anongid" => self.terms.anon_gid = id()?,
                "fsid" if lists(&["0", "root"]) => {
                    self.lost.push(format!("{option}; version 4 clients mount by the full path"));
                }
                _ if WITHOUT_EFFECT.contains(&name) => {}
                _ => {
                    let known = NOT_KEPT.iter().find(|(known, _)| *known == name);
                    let (_, instead) = known.ok_or_else(|| {
                        format!("{option:?} is not an option of exports(5); correct it")
                    })?;
                    self.lost.push(format!("{name}; {instead}"));
                }
            }
        }
        Ok(self)
    }
}

impl Rule {
    fn new(client: &str, options: Options) -> Self {
        let address = client.replace(['[', ']'], "");
        let (class, hosts) = match address.parse() {
            _ if client == "*" => (Class::Anyone, Some(Network::Any)),
            _ if client.starts_with("gss/") => (Class::Anyone, None),
            // The kernel ignores the host part of a subnet.
            _ if client.contains('/') => (Class::Subnet, Network::enclosing(&address)),
            Ok(hosts @ Network::Subnet(_)) => (Class::Host, Some(hosts)),
            _ if client.contains(['@', '*', '?', '[']) => (Class::WildcardOrNetgroup, None),
            _ => (Class::Host, None),
        };
        Self { client: client.into(), class, hosts, options }
    }

    fn needs_more_than_sys(&self) -> bool {
        self.options.takes_sys == Some(false) || self.options.needs_tls
    }

    fn why_unenforceable(&self) -> Option<&'static str> {
        match self.hosts {
            _ if self.needs_more_than_sys() || self.client.starts_with("gss/") => {
                Some("Kerberos and TLS are not supported")
            }
            None => Some("host names, wildcards and netgroups are not looked up; give addresses"),
            Some(_) => None,
        }
    }

    /// Whether a host of this rule, with the rule gone, could get more from `later`.
    fn shields_from(&self, later: &Self) -> bool {
        let overlap = match (self.hosts, later.hosts) {
            (Some(own), Some(other)) => own.covers(&other) || other.covers(&own),
            _ => !self.client.starts_with("gss/"),
        };
        let (own, other) = (self.options.terms, later.options.terms);
        let gives_more = own.read_only && !other.read_only
            || own.root_squash && !other.root_squash
            || own.all_squash && !other.all_squash
            || own.reserved_port && !other.reserved_port
            || (own.anon_uid, own.anon_gid) != (other.anon_uid, other.anon_gid);
        overlap && (gives_more || self.needs_more_than_sys())
    }
}

impl Rules {
    fn add(&mut self, entry: &[String]) -> Result<(), String> {
        let path: AbsolutePath = entry[0].parse()?;
        let (mut defaults, mut rules) = (Options::new(), Vec::new());
        for word in &entry[1..] {
            if let Some(list) = word.strip_prefix('-') {
                defaults = defaults.with(list)?;
                continue;
            }
            let (client, list) = word.split_once('(').unwrap_or((word, ")"));
            if client.is_empty() {
                return Err(format!(
                    "{word} follows a space, so it applies to every host in the world; remove the \
                     space, or write *{word}"
                ));
            }
            let list = list.strip_suffix(')').ok_or_else(|| {
                format!("{word:?} lacks its closing bracket; write the options with no space")
            })?;
            rules.push(Rule::new(client, defaults.clone().with(list)?));
        }
        if rules.is_empty() {
            return Err(format!(
                "{path} names no host, so it is open to the world; name some, or write *"
            ));
        }
        if !self.by_path.contains_key(&path) {
            self.paths.push(path.clone());
        }
        self.by_path.entry(path).or_default().extend(rules);
        Ok(())
    }

    pub fn convert(mut self, notes: &mut Vec<String>) -> Vec<ExportConfig> {
        let convert = |path| convert(&path, self.by_path.remove(&path)?, notes);
        self.paths.into_iter().filter_map(convert).collect()
    }
}

/// The kernel takes the first rule that matches, by class and then by order; we take the
/// narrowest. They agree once the rules that an earlier one covers are gone.
fn convert(
    path: &AbsolutePath,
    mut rules: Vec<Rule>,
    notes: &mut Vec<String>,
) -> Option<ExportConfig> {
    rules.sort_by_key(|rule| rule.class);
    let mut export = ExportConfig::new(path.clone());
    let (mut earlier, mut left_out, mut lost) =
        (Vec::<&Rule>::new(), Vec::<&Rule>::new(), Vec::new());
    for rule in &rules {
        let covers =
            |it: &&&Rule| it.hosts.zip(rule.hosts).is_some_and(|(wide, own)| wide.covers(&own));
        if let Some(first) = earlier.iter().find(covers) {
            notes.push(format!(
                "left out: {} in {path}: {} comes first and covers it",
                rule.client, first.client
            ));
            continue;
        }
        earlier.push(rule);
        if let Some(why) = rule.why_unenforceable() {
            notes.push(format!("left out: {} in {path}: {why}", rule.client));
            left_out.push(rule);
        } else if let Some(shield) = left_out.iter().find(|it| it.shields_from(rule)) {
            notes.push(format!(
                "left out: all of {path}: without its rule, {} would get what {} gets",
                shield.client, rule.client
            ));
            return None;
        } else {
            if export.allow.is_empty() {
                export.set_terms(rule.options.terms);
            }
            export.admit(rule.hosts?, rule.options.terms);
            lost.extend(
                rule.options.lost.iter().map(|option| format!("not kept in {path}: {option}")),
            );
        }
    }
    if export.allow.is_empty() {
        notes.push(format!("left out: all of {path}: none of its rules is left"));
        return None;
    }
    lost.sort_unstable();
    lost.dedup();
    notes.extend(lost);
    Some(export)
}
