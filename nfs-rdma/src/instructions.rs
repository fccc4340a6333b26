//! The command with which a client mounts an export.

use std::net::SocketAddr;
use std::path::Path;

use millrace_config::{NfsListen, Printable};

/// Prefers RDMA. `None` if there is no TCP listener, which MOUNT needs.
///
/// `rpcbind` says whether a client that asks rpcbind for MOUNT's port is told ours.
pub fn mount_command(listen: &[NfsListen], path: &Path, rpcbind: bool) -> Option<String> {
    let rdma = listen.iter().find_map(|listen| listen.rdma());
    let tcp = || listen.iter().filter_map(|listen| listen.tcp());
    let beside_rdma = tcp().find(|tcp| rdma.is_some_and(|rdma| rdma.ip() == tcp.ip()));
    let tcp = beside_rdma.or_else(|| tcp().next())?;
    let (protocol, data) = rdma.map_or(("tcp", tcp), |rdma| ("rdma", rdma));
    let mut options = format!("vers=3,proto={},port={}", netid(protocol, data), data.port());
    if !rpcbind {
        options += &format!(",mountproto={},mountport={}", netid("tcp", tcp), tcp.port());
    }
    if tcp.ip() != data.ip() && !tcp.ip().is_unspecified() {
        options += &format!(",mounthost={}", tcp.ip());
    }
    let source = quoted(format!("{}:{}", host(data), Printable(path.display())));
    Some(format!("mount -t nfs -o {options} {source} /mnt"))
}

fn netid(protocol: &str, address: SocketAddr) -> String {
    format!("{protocol}{}", if address.is_ipv6() { "6" } else { "" })
}

fn host(address: SocketAddr) -> String {
    match address {
        _ if address.ip().is_unspecified() => {
            rustix::system::uname().nodename().to_string_lossy().into_owned()
        }
        SocketAddr::V4(address) => address.ip().to_string(),
        SocketAddr::V6(address) => format!("[{}]", address.ip()),
    }
}

fn quoted(word: String) -> String {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/:._-".contains(c));
    if plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_can_be_pasted_into_a_shell() {
        let listen =
            ["tcp://[2001:db8::1]:12049", "rdma://[2001:db8::1]"].map(|it| it.parse().unwrap());
        assert_eq!(
            mount_command(&listen, Path::new("/srv/it's $HOME"), false).unwrap(),
            "mount -t nfs -o vers=3,proto=rdma6,port=20049,mountproto=tcp6,mountport=12049 \
             '[2001:db8::1]:/srv/it'\\''s $HOME' /mnt"
        );
    }
}
