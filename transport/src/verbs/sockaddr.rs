//! Socket addresses in the forms that RDMA-CM takes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::Gid;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_IB: u16 = 27;

/// A `sockaddr_storage`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Sockaddr(pub [u8; 128]);

impl Sockaddr {
    fn of(fields: &[&[u8]]) -> Self {
        let (mut bytes, fields) = ([0; 128], fields.concat());
        bytes[..fields.len()].copy_from_slice(&fields);
        Self(bytes)
    }

    pub fn ip(address: SocketAddr) -> Self {
        let port = address.port().to_be_bytes();
        match address {
            SocketAddr::V4(v4) => Self::of(&[&AF_INET.to_ne_bytes(), &port, &v4.ip().octets()]),
            SocketAddr::V6(v6) => {
                let scope = v6.scope_id().to_ne_bytes();
                Self::of(&[&AF_INET6.to_ne_bytes(), &port, &[0; 4], &v6.ip().octets(), &scope])
            }
        }
    }

    /// A `sockaddr_ib` that matches exactly one service ID.
    pub fn infiniband(gid: Gid, pkey: u16, service_id: u64) -> Self {
        let (family, flow, mask) = (AF_IB.to_ne_bytes(), [0; 4], [0xff; 8]);
        let service_id = service_id.to_be_bytes();
        Self::of(&[&family, &pkey.to_be_bytes(), &flow, &gid.octets(), &service_id, &mask])
    }

    pub fn to_ip(self) -> Option<IpAddr> {
        match u16::from_ne_bytes(*self.0.first_chunk()?) {
            AF_INET => Some(Ipv4Addr::from(*self.0[4..].first_chunk::<4>()?).into()),
            AF_INET6 => Some(Ipv6Addr::from(*self.0[8..].first_chunk::<16>()?).to_canonical()),
            _ => None,
        }
    }

    pub fn as_ptr(&mut self) -> *mut libc::sockaddr {
        self.0.as_mut_ptr().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ip_addresses_round_trip() {
        for text in ["192.0.2.1:5555", "[2001:db8::1]:5555"] {
            let address: SocketAddr = text.parse().unwrap();
            assert_eq!(Sockaddr::ip(address).to_ip(), Some(address.ip()));
            assert_eq!(Sockaddr::ip(address).0[2..4], [0x15, 0xb3]);
        }
    }

    #[test]
    fn an_infiniband_address_has_the_kernels_layout() {
        let gid: Gid = "fe80::2:c903:a1:b2c3".parse().unwrap();
        let address = Sockaddr::infiniband(gid, 0x8001, crate::ib_service_id(5555));
        assert_eq!(i32::from(u16::from_ne_bytes([address.0[0], address.0[1]])), libc::AF_IB);
        assert_eq!(address.0[2..8], [0x80, 1, 0, 0, 0, 0]);
        assert_eq!(address.0[8..24], gid.octets());
        assert_eq!(address.0[24..32], [0, 0, 0, 0, 1, 0x3f, 0x15, 0xb3]);
        assert_eq!(address.0[32..40], [0xff; 8]);
        assert_eq!(address.to_ip(), None);
    }
}
