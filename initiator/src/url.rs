//! The URLs that name a target or one of its LUNs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use millrace_config::{Guid, InitiatorId};
use millrace_srp::protocol::{MIN_IT_IU_LEN, PortId};
use millrace_transport::Gid;
use percent_encoding::percent_decode_str;

/// The last that SCSI's flat addressing can name.
const LAST_LUN: u16 = 16383;
const MAX_URL_LEN: usize = 4096;
const MAX_SECONDS: u64 = 366 * 24 * 3600;
const FORMS: &str =
    "write srp://HOST[:PORT]/[GUID/]LUN, srp+ib://[GID]/[GUID/]LUN or shm:PATH?lun=N";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{url:?} is not a valid URL: {why}")]
pub struct UrlError {
    url: String,
    why: String,
}

/// Where a target listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// `port` is `None` if it was left out.
    Ip {
        host: String,
        port: Option<u16>,
        source: Option<IpAddr>,
    },
    /// What is left out is found by MAD.
    InfiniBand {
        gid: Gid,
        pkey: Option<u16>,
        service_id: Option<u64>,
    },
    Shm(PathBuf),
}

impl Place {
    pub const DEFAULT_PORT: u16 = 5555;
}

/// One path to a LUN. docs/initiator.md lists the forms and options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LunUrl {
    pub place: Place,
    /// Found by MAD if left out.
    pub guid: Option<u64>,
    /// Found by MAD, or else the same as the GUID.
    pub id_ext: Option<u64>,
    pub lun: u16,
    pub initiator_id: Option<PortId>,
    pub max_it_iu_size: Option<u32>,
    pub command_timeout: Option<Duration>,
    pub no_path_timeout: Option<Duration>,
}

impl LunUrl {
    /// With no options.
    pub fn new(place: Place, lun: u16) -> Self {
        Self {
            place,
            guid: None,
            id_ext: None,
            lun,
            initiator_id: None,
            max_it_iu_size: None,
            command_timeout: None,
            no_path_timeout: None,
        }
    }
}

/// A URL with no LUN, as `discover` takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetUrl(pub Place);

struct Parts<'a> {
    place: Place,
    segments: Vec<&'a str>,
    /// Those that are not the place's own.
    options: Vec<(String, String)>,
}

fn decoded(text: &str) -> Result<String, String> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| "it is not UTF-8")?;
    Ok(text.into_owned())
}

fn number<T: TryFrom<u64>>(name: &str, text: &str, least: u64, most: u64) -> Result<T, String> {
    let value = text.parse().ok().filter(|value| (least..=most).contains(value));
    value
        .and_then(|value| T::try_from(value).ok())
        .ok_or_else(|| format!("{name} must be a number from {least} to {most}, not {text:?}"))
}

fn hex<T: TryFrom<u64>>(name: &str, text: &str) -> Result<T, String> {
    let value = u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| {
        format!("{name} must be at most {} hex digits, not {text:?}", 2 * size_of::<T>())
    })
}

/// The host without its brackets, and the port.
fn authority(text: &str) -> Result<(&str, Option<&str>), String> {
    let (host, rest) = match text.strip_prefix('[') {
        Some(inner) => inner.split_once(']').ok_or("its [ is never closed")?,
        None if text.matches(':').count() > 1 => {
            return Err("an IPv6 address or GID goes in brackets".into());
        }
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._:%".contains(letter);
    match rest.strip_prefix(':') {
        _ if host.is_empty() || !host.chars().all(allowed) => {
            Err(format!("it has no valid host; {FORMS}"))
        }
        None if !rest.is_empty() => Err(FORMS.into()),
        port => Ok((host, port)),
    }
}

impl<'a> Parts<'a> {
    fn parse(url: &'a str) -> Result<Self, String> {
        if url.len() > MAX_URL_LEN {
            return Err(format!("it is longer than {MAX_URL_LEN} bytes"));
        }
        let (url, query) = url.split_once('?').unwrap_or((url, ""));
        let mut options: Vec<(String, String)> = Vec::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) =
                option.split_once('=').ok_or_else(|| format!("{option:?} has no = and value"))?;
            let name = name.to_ascii_lowercase();
            if options.iter().any(|(known, _)| *known == name) {
                return Err(format!("{name:?} is given twice"));
            }
            options.push((name, decoded(value)?));
        }
        let mut take = |name: &str| options.extract_if(.., |it| it.0 == name).next().map(|it| it.1);
        let (scheme, rest) = url.split_once(':').ok_or(FORMS)?;
        let network = || {
            let mut segments =
                rest.strip_prefix("//").ok_or(FORMS)?.trim_end_matches('/').split('/');
            Ok::<_, String>((authority(segments.next().unwrap_or(""))?, segments.collect()))
        };
        let (place, segments) = match scheme.to_ascii_lowercase().as_str() {
            "srp" => {
                let ((host, port), segments) = network()?;
                let port = port.map(|port| number("the port", port, 1, 65535)).transpose()?;
                let source = take("src").map(|text| {
                    let address = text.trim_matches(['[', ']']).parse();
                    address.map_err(|_| format!("src must be an IP address, not {text:?}"))
                });
                let host = host.replace("%25", "%");
                (Place::Ip { host, port, source: source.transpose()? }, segments)
            }
            "srp+ib" => {
                let ((host, None), segments) = network()? else {
                    return Err("InfiniBand has no port; give service_id= if it is needed".into());
                };
                let plain = (host.len() == 32).then(|| u128::from_str_radix(host, 16).ok());
                let gid = plain.flatten().map(Ipv6Addr::from_bits).or(host.parse().ok());
                let gid = gid
                    .ok_or_else(|| format!("{host:?} is not a GID, such as [fe80::2:c903:1:2]"))?;
                let pkey = take("pkey").map(|text| hex("pkey", &text)).transpose()?;
                let service_id = take("service_id").map(|it| hex("service_id", &it)).transpose()?;
                (Place::InfiniBand { gid, pkey, service_id }, segments)
            }
            "shm" if rest.is_empty() => {
                return Err("it names no socket; write shm:PATH?lun=N".into());
            }
            "shm" => {
                let path = rest.strip_prefix("//").filter(|it| it.starts_with('/')).unwrap_or(rest);
                (Place::Shm(decoded(path)?.into()), Vec::new())
            }
            _ => return Err(FORMS.into()),
        };
        Ok(Self { place, segments, options })
    }

    fn into_lun(self) -> Result<LunUrl, String> {
        let is_shm = matches!(self.place, Place::Shm(_));
        let lun = |text| number("the LUN", text, 0, LAST_LUN.into());
        let guid = |text: &str| text.parse::<Guid>().map(|guid| guid.0);
        let (guid_given, lun_given) = match self.segments[..] {
            [] if is_shm => (None, 0),
            [only] if guid(only).is_err() => (None, lun(only)?),
            [] | [_] => return Err("it names no LUN; add /0 for the first".into()),
            [first, second] => (Some(guid(first)?), lun(second)?),
            _ => return Err(FORMS.into()),
        };
        let mut url = LunUrl { guid: guid_given, ..LunUrl::new(self.place, lun_given) };
        for (name, value) in &self.options {
            let seconds = |least| number(name, value, least, MAX_SECONDS).map(Duration::from_secs);
            match name.as_str() {
                "lun" if is_shm => url.lun = lun(value)?,
                "guid" if is_shm => url.guid = Some(guid(value)?),
                "id_ext" => url.id_ext = Some(guid(value)?),
                "initiator_id" => url.initiator_id = Some(PortId(value.parse::<InitiatorId>()?.0)),
                "max_it_iu_size" => {
                    url.max_it_iu_size = Some(number(name, value, MIN_IT_IU_LEN.into(), 1 << 20)?);
                }
                "command_timeout" => url.command_timeout = Some(seconds(1)?),
                "no_path_timeout" => url.no_path_timeout = Some(seconds(0)?),
                _ => {
                    let own = match url.place {
                        Place::Ip { .. } => "src",
                        Place::InfiniBand { .. } => "pkey, service_id",
                        Place::Shm(_) => "lun, guid",
                    };
                    return Err(format!(
                        "there is no option {name:?}; there are {own}, id_ext, initiator_id, \
                         max_it_iu_size, command_timeout and no_path_timeout"
                    ));
                }
            }
        }
        Ok(url)
    }
}

fn parse<T>(url: &str, finish: impl FnOnce(Parts<'_>) -> Result<T, String>) -> Result<T, UrlError> {
    let error = |why| UrlError { url: url[..url.floor_char_boundary(200)].into(), why };
    Parts::parse(url.trim()).and_then(finish).map_err(error)
}

impl FromStr for LunUrl {
    type Err = UrlError;

    fn from_str(url: &str) -> Result<Self, UrlError> {
        parse(url, |parts| parts.into_lun())
    }
}

impl FromStr for TargetUrl {
    type Err = UrlError;

    fn from_str(url: &str) -> Result<Self, UrlError> {
        parse(url, |parts| match parts.place {
            Place::Shm(_) => {
                Err("shared memory has no MADs; attach shm:PATH?lun=N directly".into())
            }
            _ if !parts.segments.is_empty() || !parts.options.is_empty() => {
                Err("write only srp://HOST[:PORT] or srp+ib://[GID]".into())
            }
            place => Ok(Self(place)),
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip { host, port, .. } => {
                let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
                write!(out, "srp://{open}{host}{close}:{}", port.unwrap_or(Self::DEFAULT_PORT))
            }
            Self::InfiniBand { gid, .. } => write!(out, "srp+ib://[{gid}]"),
            Self::Shm(path) => {
                let escaped = path.to_string_lossy().replace('%', "%25").replace('?', "%3F");
                let escape = percent_encoding::utf8_percent_encode;
                write!(out, "shm:{}", escape(&escaped, percent_encoding::CONTROLS))
            }
        }
    }
}

/// Parses back to the same URL, with the default port written out.
impl fmt::Display for LunUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let guid = self.guid.map(|guid| Guid(guid).to_string());
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs().to_string());
        self.place.fmt(out)?;
        if !matches!(self.place, Place::Shm(_)) {
            guid.iter().try_for_each(|guid| write!(out, "/{guid}"))?;
            write!(out, "/{}", self.lun)?;
        }
        let own = match &self.place {
            Place::Ip { source, .. } => vec![("src", source.map(|source| source.to_string()))],
            Place::InfiniBand { pkey, service_id, .. } => vec![
                ("pkey", pkey.map(|pkey| format!("{pkey:04x}"))),
                ("service_id", service_id.map(|id| format!("{id:016x}"))),
            ],
            Place::Shm(_) => vec![("lun", Some(self.lun.to_string())), ("guid", guid)],
        };
        let common = [
            ("id_ext", self.id_ext.map(|id| Guid(id).to_string())),
            ("initiator_id", self.initiator_id.map(|id| id.to_string())),
            ("max_it_iu_size", self.max_it_iu_size.map(|size| size.to_string())),
            ("command_timeout", seconds(self.command_timeout)),
            ("no_path_timeout", seconds(self.no_path_timeout)),
        ];
        let given = own.into_iter().chain(common).filter_map(|(name, value)| Some((name, value?)));
        given.enumerate().try_for_each(|(index, (name, value))| {
            write!(out, "{}{name}={value}", if index == 0 { '?' } else { '&' })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_type_them_come_to_one_form() {
        for (typed, plain) in [
            ("srp://store/3", "srp://store:5555/3"),
            (
                " SRP://192.0.2.1:7/0002:C903:00A1:B2C3/0/\r\n",
                "srp://192.0.2.1:7/0002c90300a1b2c3/0",
            ),
            ("srp://[fe80::1%25lab0]/0?SRC=[fe80::2]", "srp://[fe80::1%lab0]:5555/0?src=fe80::2"),
            (
                "srp+ib://fe800000000000000002c90300a1b2c3/0002c90300a1b2c3/1?pkey=0x8001",
                "srp+ib://[fe80::2:c903:a1:b2c3]/0002c90300a1b2c3/1?pkey=8001",
            ),
            ("shm:///run/a%3fb c.sock", "shm:/run/a%3Fb c.sock?lun=0"),
            ("shm:a?no_path_timeout=0&lun=300", "shm:a?lun=300&no_path_timeout=0"),
        ] {
            assert_eq!(typed.parse::<LunUrl>().unwrap().to_string(), plain);
            assert_eq!(plain.parse::<LunUrl>().unwrap().to_string(), plain);
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (url, cause) in [
            ("192.0.2.1", "write srp://"),
            ("iscsi://a/0", "write srp://"),
            ("srp:///0", "no valid host"),
            ("srp://a\u{1b}b/0", "no valid host"),
            ("srp://2001:db8::1/0", "in brackets"),
            ("srp://a:99999/0", "the port must be"),
            ("srp://a", "names no LUN"),
            ("srp://a/0002c90300a1b2c3", "names no LUN"),
            ("srp://a/0000000000000001", "names no LUN"),
            ("srp://a/16384", "the LUN must be"),
            ("srp://a/xyz/0", "is not a GUID"),
            ("srp://a/0?lun=1", "no option \"lun\""),
            ("srp://a/0?initiator_id=12", "32 hex digits"),
            ("srp://a/0?max_it_iu_size=63", "from 64"),
            ("shm:a?lun=1&lun=2", "twice"),
            ("srp+ib://store/0", "not a GID"),
        ] {
            let message = url.parse::<LunUrl>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains('\u{1b}'), "{message}");
        }
    }
}
