//! The entries of an `allow` list.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

use crate::InitiatorId;

/// `any`, one address, or a subnet. An InfiniBand GID is written as an IPv6 address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Network {
    Any,
    Subnet(IpNet),
}

text_type!(Network, "An address, a subnet such as 192.0.2.0/24, or \"any\".");

impl Network {
    /// `None` if `address` is outside; otherwise a rank that is higher for a smaller network.
    pub fn specificity(&self, address: IpAddr) -> Option<u8> {
        match self {
            Self::Any => Some(0),
            Self::Subnet(net) => {
                net.contains(&address.to_canonical()).then(|| net.prefix_len() + 1)
            }
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.specificity(address).is_some()
    }

    /// Whether every host of `other` is in this one.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Subnet(own), Self::Subnet(other)) => own.contains(other),
            _ => *self == Self::Any,
        }
    }

    /// The subnet of `ADDRESS/MASK`, whatever the host part of the address.
    pub(crate) fn enclosing(text: &str) -> Option<Self> {
        with_mask(text).map(|net| Self::Subnet(without_ipv4_mapping(net.trunc())))
    }
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Self {
        Self::Subnet(address.to_canonical().into())
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || {
            format!(
                "{text:?} is not an address or subnet; write it like 192.0.2.7, 192.0.2.0/24 or \
                 2001:db8::/64, or \"any\" (host names are not looked up)"
            )
        };
        if text.trim().eq_ignore_ascii_case("any") {
            return Ok(Self::Any);
        }
        if let Ok(address) = text.trim().parse::<IpAddr>() {
            return Ok(address.into());
        }
        let net = with_mask(text.trim()).ok_or_else(malformed)?;
        let address = net.addr();
        if net != net.trunc() {
            return Err(format!(
                "{text:?} is ambiguous; write {address} for the one host, or {} for its subnet",
                net.trunc()
            ));
        }
        Ok(Self::Subnet(without_ipv4_mapping(net)))
    }
}

fn with_mask(text: &str) -> Option<IpNet> {
    let (address, mask) = text.split_once('/')?;
    let address: IpAddr = address.parse().ok()?;
    match (mask.parse::<u8>(), mask.parse::<IpAddr>()) {
        (Ok(prefix_len), _) => IpNet::new(address, prefix_len).ok(),
        (_, Ok(mask)) if mask.is_ipv4() == address.is_ipv4() => {
            IpNet::with_netmask(address, mask).ok()
        }
        _ => None,
    }
}

/// The GID of an IPv4 RoCE port is its address mapped into IPv6.
fn without_ipv4_mapping(net: IpNet) -> IpNet {
    match net.addr().to_canonical() {
        IpAddr::V4(address) if net.addr().is_ipv6() => {
            IpNet::new(address.into(), net.prefix_len() - 96).unwrap_or(net)
        }
        _ => net,
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Subnet(net) if net.prefix_len() == net.max_prefix_len() => net.addr().fmt(f),
            Self::Subnet(net) => net.fmt(f),
        }
    }
}

/// A way to name SRP hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HostPattern {
    Network(Network),
    Initiator(InitiatorId),
}

text_type!(HostPattern, "An address, subnet, GID, initiator port ID (32 hex digits), or \"any\".");

impl HostPattern {
    /// Whether every host that `other` names is certainly named by this too.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network(own), Self::Network(other)) => own.covers(other),
            _ => self == other || *self == Self::Network(Network::Any),
        }
    }

    /// Whether one host could match both. Any address may present any ID.
    pub fn may_overlap(&self, other: &Self) -> bool {
        std::mem::discriminant(self) != std::mem::discriminant(other)
            || self.covers(other)
            || other.covers(self)
    }

    /// `None` if it does not match; otherwise a rank that is higher for a closer match.
    pub fn specificity(&self, address: Option<IpAddr>, id: Option<InitiatorId>) -> Option<u8> {
        match self {
            Self::Network(network) => network.specificity(address?),
            Self::Initiator(own) => (id == Some(*own)).then_some(u8::MAX),
        }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_start_matches("0x");
        let meant_as_id = digits.len() > 8 && digits.bytes().all(|b| b.is_ascii_hexdigit());
        match text.parse() {
            Ok(id) => Ok(Self::Initiator(id)),
            Err(why) if meant_as_id => Err(why),
            Err(_)
                if text.trim().parse() == Ok(Ipv6Addr::UNSPECIFIED) || text.trim() == "0.0.0.0" =>
            {
                Err(format!("{text:?} matches no host; write \"any\" to admit all"))
            }
            Err(_) => text.parse().map(Self::Network),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(network) => network.fmt(f),
            Self::Initiator(id) => id.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contains(network: &str, address: &str) -> bool {
        network.parse::<Network>().unwrap().contains(address.parse().unwrap())
    }

    #[test]
    fn matches_only_what_was_typed() {
        assert!(contains("192.0.2.0/25", "192.0.2.127"));
        assert!(!contains("192.0.2.0/255.255.255.128", "192.0.2.128"));
        assert!(contains("192.0.2.7", "::ffff:192.0.2.7"));
        assert!(contains("0000:0000:0000:0000:0000:ffff:c000:0207", "192.0.2.7"));
        assert!(contains("::ffff:192.0.2.0/120", "192.0.2.7"));
        assert!(!contains("::/0", "::ffff:192.0.2.7"));
        assert!(!contains("0.0.0.0/0", "2001:db8::1"));
        assert!(contains("ANY", "2001:db8::1"));
    }

    #[test]
    fn doubtful_patterns_are_refused() {
        for text in ["", "*", "db1", "192.0.2.7/24", "192.0.2.0/33", "192.0.2", "192.0.2.010"] {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
        assert!("0002c90300a1b2c3".parse::<HostPattern>().unwrap_err().contains("32 hex digits"));
    }
}
