//! The line with which Linux's initiator logs in.

use std::fmt::Write;

use millrace_transport::Destination;

/// What ib_srp asks for unless told less: 8 KiB of immediate data and its header.
const STOCK_IT_IU_LEN: u32 = 8260;

/// What to write to `/sys/class/infiniband_srp/*/add_target`; `None` where Linux cannot go.
pub fn add_target_line(
    id_ext: u64,
    ioc_guid: u64,
    destination: &Destination,
    max_it_iu_len: u32,
) -> Option<String> {
    let mut line = format!("id_ext={id_ext:016x},ioc_guid={ioc_guid:016x},");
    match destination {
        Destination::Ip { to, .. } => write!(line, "dest={to}"),
        Destination::InfiniBand { gid, pkey, service_id } => {
            write!(line, "dgid={:032x},pkey={pkey:04x},service_id={service_id:016x}", gid.to_bits())
        }
        Destination::Shm(_) => return None,
    }
    .ok()?;
    if max_it_iu_len < STOCK_IT_IU_LEN {
        write!(line, ",max_it_iu_size={max_it_iu_len}").ok()?;
    }
    // The limit does not lower ib_srp's count of 12 descriptors in an IU, so that is given too.
    let descriptors = max_it_iu_len.saturating_sub(84) / 16;
    if descriptors < 12 {
        write!(line, ",cmd_sg_entries={}", descriptors.max(1)).ok()?;
    }
    Some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_name_the_path_and_any_small_limit() {
        let to = Destination::Ip { to: "[2001:db8::1]:5555".parse().unwrap(), from: None };
        let ids = "id_ext=0000000000000001,ioc_guid=0000000000000002";
        let line = |to, len| add_target_line(1, 2, to, len).unwrap().replace(ids, "");
        assert_eq!(line(&to, 8276), ",dest=[2001:db8::1]:5555");
        assert_eq!(line(&to, 4148), ",dest=[2001:db8::1]:5555,max_it_iu_size=4148");
        assert!(line(&to, 128).ends_with(",max_it_iu_size=128,cmd_sg_entries=2"));
        let gid = "fe80::2:c903:a1:b2c3".parse().unwrap();
        assert_eq!(
            line(&Destination::InfiniBand { gid, pkey: 0xffff, service_id: 0x013f_15b3 }, 8276),
            ",dgid=fe800000000000000002c90300a1b2c3,pkey=ffff,service_id=00000000013f15b3"
        );
    }
}
