//! The command with which a client mounts an export.

use std::net::SocketAddr;
use std::path::Path;

use millrace_config::{NfsListen, Printable};

/// Prefers RDMA. Version 4 needs neither rpcbind nor MOUNT.
pub fn mount_command(listen: &[NfsListen], path: &Path) -> Option<String> {
    let rdma = listen.iter().find_map(|listen| Some(("rdma", listen.rdma()?)));
    let (protocol, address) = rdma.or_else(|| Some(("tcp", listen.first()?.tcp()?)))?;
    let (family, port) = (if address.is_ipv6() { "6" } else { "" }, address.port());
    let source = quoted(format!("{}:{}", host(address), Printable(path.display())));
    Some(format!("mount -t nfs -o vers=4.2,proto={protocol}{family},port={port} {source} /mnt"))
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
            mount_command(&listen, Path::new("/srv/it's $HOME")).unwrap(),
            "mount -t nfs -o vers=4.2,proto=rdma6,port=20049 \
             '[2001:db8::1]:/srv/it'\\''s $HOME' /mnt"
        );
    }
}
