//! What this machine lacks, and the command that mends each.

use std::fs;
use std::net::{IpAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::Path;

use millrace_config::{ByteSize, Config, Listen};
use millrace_reactor::{DEFAULT_PINNED_BYTES, Reactor};
use millrace_transport::{Endpoint, LinkKind, Listener, PortInfo, ports};
use serde::Serialize;

use crate::memlock;
use crate::portals::endpoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Something is slower, or an optional feature is missing.
    Warning,
    /// The daemon cannot serve as configured.
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub verdict: Verdict,
    pub found: String,
    pub mend: Option<String>,
}

struct Examination<'a> {
    config: Option<&'a Config>,
    findings: Vec<Finding>,
}

/// Changes nothing. With a configuration, it also looks at that one's cores and listeners.
pub fn examine(config: Option<&Config>) -> Vec<Finding> {
    let (mut exam, ports) =
        (Examination { config, findings: Vec::new() }, ports().unwrap_or_default());
    exam.devices(&ports);
    exam.modules(&ports);
    exam.memlock();
    exam.io_uring();
    exam.huge_pages();
    exam.numa(&ports);
    exam.listeners(&ports);
    exam.findings
}

fn setting(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

impl Examination<'_> {
    fn ok(&mut self, topic: &'static str, found: impl ToString) {
        self.findings.push(Finding {
            topic,
            verdict: Verdict::Ok,
            found: found.to_string(),
            mend: None,
        });
    }

    fn lacks(
        &mut self,
        verdict: Verdict,
        topic: &'static str,
        found: impl ToString,
        mend: impl ToString,
    ) {
        self.findings.push(Finding {
            topic,
            verdict,
            found: found.to_string(),
            mend: Some(mend.to_string()),
        });
    }

    /// How much it matters that RDMA cannot work.
    fn without_rdma(&self) -> Verdict {
        if self.config.is_none_or(memlock::uses_rdma) { Verdict::Problem } else { Verdict::Warning }
    }

    fn devices(&mut self, ports: &[PortInfo]) {
        let in_kernel = fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
        match (ports, in_kernel) {
            ([], 0) => self.lacks(
                self.without_rdma(),
                "devices",
                "no RDMA device; only shm: and tcp:// listeners can work",
                "load the NIC's driver (modprobe mlx5_ib), or: rdma link add rxe0 type rxe netdev INTERFACE",
            ),
            ([], _) => self.lacks(
                self.without_rdma(),
                "devices",
                "the kernel has an RDMA device that this process cannot open",
                "apt install ibverbs-providers; modprobe rdma_ucm; in a container, pass /dev/infiniband",
            ),
            _ => {}
        }
        for PortInfo { port, active, gids, .. } in ports {
            let name = format!("{}/{} ({:?})", port.device, port.number, port.link);
            let mut addresses: Vec<_> =
                gids.iter().map(|&(_, gid)| IpAddr::from(gid).to_canonical().to_string()).collect();
            addresses.dedup();
            match (active, port.link) {
                (true, _) => self.ok("ports", format!("{name} is up")),
                (false, LinkKind::InfiniBand) => {
                    self.lacks(
                        Verdict::Warning,
                        "ports",
                        format!("{name} is down"),
                        "check the cable, and start a subnet manager: systemctl start opensm",
                    );
                }
                _ => self.lacks(
                    Verdict::Warning,
                    "ports",
                    format!("{name} is down"),
                    "check the cable; ip link set INTERFACE up",
                ),
            }
            if port.link == LinkKind::Roce
                && gids.iter().all(|(_, gid)| gid.is_unicast_link_local())
            {
                self.lacks(
                    Verdict::Warning,
                    "GIDs",
                    format!("{name} has no routable GID"),
                    "ip address add ADDRESS/PREFIX dev INTERFACE",
                );
            } else if port.link != LinkKind::Iwarp {
                self.ok("GIDs", format!("{name}: {}", addresses.join(", ")));
            }
        }
    }

    fn modules(&mut self, ports: &[PortInfo]) {
        let needs_mads = ports.is_empty() || ports.iter().any(|it| it.port.link != LinkKind::Iwarp);
        for (module, present, verdict, purpose) in [
            (
                "rdma_ucm",
                exists("/dev/infiniband/rdma_cm"),
                self.without_rdma(),
                "RDMA connections",
            ),
            (
                "ib_umad",
                exists("/sys/class/infiniband_mad") || !needs_mads,
                Verdict::Warning,
                "discovery",
            ),
            ("ublk_drv", exists("/dev/ublk-control"), Verdict::Warning, "attach"),
            ("nbd", exists("/sys/module/nbd"), Verdict::Warning, "attach --nbd"),
        ] {
            match present {
                true => self.ok("modules", format!("{module}, for {purpose}")),
                false => self.lacks(
                    verdict,
                    "modules",
                    format!("no {module}, so no {purpose}"),
                    format!("modprobe {module}"),
                ),
            }
        }
        if exists("/sys/module/ib_srpt") {
            self.lacks(
                Verdict::Warning,
                "ib_srpt",
                "the kernel's SRP target is loaded, and answers discovery in our place",
                "targetctl clear; rmdir /sys/kernel/config/target/srpt; modprobe -r ib_srpt",
            );
        } else {
            self.ok("ib_srpt", "not loaded");
        }
    }

    fn memlock(&mut self) {
        let needed = ByteSize(memlock::needed(self.config.unwrap_or(&Config::default())));
        match memlock::limit().map(ByteSize) {
            None => self.ok("memlock", "unlimited"),
            Some(limit) if limit >= needed => {
                self.ok("memlock", format!("{limit}, of which {needed} is needed"))
            }
            Some(limit) => self.lacks(
                self.without_rdma(),
                "memlock",
                format!("the limit is {limit}, and {needed} is needed"),
                "sudo prlimit --pid $$ --memlock=unlimited; in a unit, LimitMEMLOCK=infinity",
            ),
        }
    }

    fn io_uring(&mut self) {
        let is_disabled =
            setting("/proc/sys/kernel/io_uring_disabled").is_some_and(|value| value != "0");
        match Reactor::new(DEFAULT_PINNED_BYTES) {
            Ok(_) => self.ok("io_uring", "works"),
            Err(error) if is_disabled => {
                self.lacks(Verdict::Problem, "io_uring", error, "sysctl kernel.io_uring_disabled=0")
            }
            Err(error) => self.lacks(
                Verdict::Problem,
                "io_uring",
                error,
                "use Linux 5.19 or later; in a container, --security-opt seccomp=unconfined",
            ),
        }
    }

    fn huge_pages(&mut self) {
        let free = setting("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
        match free.filter(|free| free != "0") {
            Some(free) => self.ok("huge pages", format!("{free} of 2 MiB are free")),
            None => self.lacks(
                Verdict::Warning,
                "huge pages",
                "none is free, so buffers take more of the NIC's address cache",
                format!(
                    "sysctl vm.nr_hugepages={}",
                    memlock::needed(self.config.unwrap_or(&Config::default())).div_ceil(2 << 20)
                ),
            ),
        }
    }

    fn numa(&mut self, ports: &[PortInfo]) {
        let nodes = setting("/sys/devices/system/node/online").unwrap_or_else(|| "0".into());
        if nodes == "0" {
            return self.ok("NUMA", "one node");
        }
        self.ok("NUMA", format!("nodes {nodes}"));
        let cores = self.config.and_then(|config| config.daemon.cores.clone()).unwrap_or(vec![0]);
        for (device, node) in
            ports.iter().filter_map(|it| Some((&it.port.device, it.port.numa_node?)))
        {
            let folder = format!("/sys/devices/system/node/node{node}");
            if !cores.iter().any(|core| exists(&format!("{folder}/cpu{core}"))) {
                let near = setting(&format!("{folder}/cpulist")).unwrap_or_default();
                let found = format!("{device} is on node {node}, where there is no poller");
                self.lacks(
                    Verdict::Warning,
                    "NUMA",
                    found,
                    format!("under [daemon], add one of {near} to cores"),
                );
            }
        }
    }

    fn listeners(&mut self, ports: &[PortInfo]) {
        let socket = self.config.unwrap_or(&Config::default()).daemon.rpc_socket();
        if UnixStream::connect(&socket).is_ok() {
            return self.ok("listeners", format!("held by the daemon at {}", socket.display()));
        }
        let (mut rdma, mut tcp, mut verdict) = (Vec::new(), Vec::new(), Verdict::Problem);
        if let Some(config) = self.config {
            let srp = config.srp.iter().flat_map(|target| &target.listen);
            rdma.extend(srp.filter(|listen| !matches!(listen, Listen::Shm(_))).map(endpoint));
            rdma.extend(config.nfs.listen.iter().filter_map(|it| it.rdma()).map(Endpoint::Ip));
            tcp.extend(
                config.nfs.listen.iter().filter_map(|it| it.tcp()).chain(config.daemon.metrics),
            );
        } else if !ports.is_empty() {
            verdict = Verdict::Warning;
            rdma.extend([5555, 20049].map(|port| Endpoint::Ip(([0; 4], port).into())));
        }
        for endpoint in rdma {
            match Listener::bind(&endpoint) {
                Ok(_) => self.ok("listeners", format!("RDMA {endpoint} is free")),
                Err(error) => self.lacks(
                    verdict,
                    "listeners",
                    error,
                    "change the listener, or stop what holds it",
                ),
            }
        }
        for address in tcp {
            match TcpListener::bind(address) {
                Ok(_) => self.ok("listeners", format!("TCP {address} is free")),
                Err(error) => {
                    let mend = format!("ss -ltnp sport = {} shows who has it", address.port());
                    self.lacks(
                        verdict,
                        "listeners",
                        format!("cannot listen on TCP {address}: {error}"),
                        mend,
                    );
                }
            }
        }
    }
}
