//! A second RoCE link that can be cut. Traffic of `rxe0` to itself never reaches a queue that
//! could drop it.

use crate::guest::require_guest;
use crate::sh;

/// A veth pair with a Soft-RoCE device on each end.
pub struct Cable(());

impl Cable {
    pub const HOST_ADDRESS: &str = "198.51.100.2";
    pub const TARGET_ADDRESS: &str = "198.51.100.1";
    pub const HOST_DEVICE: &str = "rxe_host";
    pub const TARGET_DEVICE: &str = "rxe_target";

    /// One CPU takes in all packets, since two would reorder them, as a real link does not.
    pub fn lay() -> Self {
        require_guest();
        sh(format!(
            "modprobe -a veth sch_netem
            ip link add host mtu 9000 type veth peer name target mtu 9000
            ip address add {}/24 dev host
            ip address add {}/24 dev target
            for end in host target; do
              echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
              tc qdisc add dev $end root netem limit 100000
              ip link set $end up
              echo 1 | tee /sys/class/net/$end/queues/rx-*/rps_cpus
              rdma link add rxe_$end type rxe netdev $end
            done",
            Self::HOST_ADDRESS,
            Self::TARGET_ADDRESS
        ));
        Self(())
    }

    /// Drops every packet, with no notice to either end. Putting a queue in only now would fail a
    /// send, and so give notice.
    pub fn cut(&self) {
        self.impair("loss 100%");
    }

    pub fn mend(&self) {
        self.impair("loss 0%");
    }

    /// In both directions, with netem's words: `delay 1ms loss 2%`.
    pub fn impair(&self, how: &str) {
        let change = |end| format!("qdisc change dev {end} root netem limit 100000 {how}");
        sh(format!("printf '%s\\n' '{}' '{}' | tc -batch -", change("host"), change("target")));
    }
}
