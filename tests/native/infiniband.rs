//! `discover` on a simulated InfiniBand subnet, under a real subnet manager.
//!
//! The simulator carries MADs only, and cuts an answer off after one datagram. That holds three
//! paths, so the subnet is small. A process in it crashes on a MAD of a class that it does not
//! serve, so the manager sits apart, in another partition, and ignores rivals.

use std::sync::Arc;
use std::{env, fs};

use millrace_lab::{Process, sh, try_sh, wait_for};
use millrace_reactor::{PollerSettings, Pollers};
use millrace_scsi::LunMap;
use millrace_srp::target::{Admission, Advertiser, Applicant, Target, TargetSettings};
use millrace_transport::Endpoint;
use serde_json::Value;

const NAME: &str = "infiniband::discover_walks_the_subnet";
const SUBNET: &str = "Switch 4 \"switch\"\n[1] \"host\"[1]\n[2] \"store\"[1]\n
Hca 1 \"host\"\n[1] \"switch\"[1]\n
Hca 1 \"store\"\n[1] \"switch\"[2]\n";

const MANAGER: &str = "ignore_other_sm TRUE\nlog_file opensm.log\npartition_config_file partitions
dump_files_dir .\n";
const PARTITIONS: &str = "Default=0x7fff : ALL=limited, SELF=limited;\nstorage=1 : ALL_CAS=full;\n";

struct Nobody;

impl Admission for Nobody {
    fn admit(&self, _: &Applicant) -> Result<LunMap, String> {
        Err("the simulator carries no logins".into())
    }
}

/// The daemon itself cannot listen there, so this is its answering part alone.
fn answer_as_two_targets() {
    let pollers = Pollers::start(&PollerSettings::on([rustix::thread::sched_getcpu()])).unwrap();
    let listener = |(name, guid, max_it_iu_size): (&str, u64, u32)| {
        let settings = TargetSettings { name: name.into(), guid, max_it_iu_size };
        let endpoint = Endpoint::InfiniBand { device: "ibsim0".into(), port: 1 };
        (endpoint, Target::new(settings, Arc::new(Nobody), pollers.clone()))
    };
    let mut advertiser = Advertiser::default();
    advertiser.publish([("a", 0xa1, 8276), ("b", 0xb2, 4148)].map(listener).into());
    println!("answering");
    std::thread::sleep(std::time::Duration::from_secs(120));
}

#[test]
fn discover_walks_the_subnet() {
    if env::var_os("SIM_HOST").is_some() {
        return answer_as_two_targets();
    }
    let folder = tempfile::tempdir().unwrap();
    let dir = folder.path().display();
    for (name, text) in [("subnet", SUBNET), ("manager", MANAGER), ("partitions", PARTITIONS)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let shim = sh("dpkg -L libumad2sim0 | grep 'libumad2sim.so$'");
    // The shim lays out a false sysfs in the working folder.
    let simulated = format!("env -C {dir} IBSIM_SOCKNAME=millrace{} ", std::process::id());
    let on = |host: &str| format!("{simulated} LD_PRELOAD={} SIM_HOST={host}", shim.trim());
    let mut simulator = Process::spawn(format!("{simulated} stdbuf -oL ibsim -n -s subnet"));
    simulator.wait_for_line("Network simulator ready");
    let mut manager =
        Process::spawn(format!("{} OSM_CACHE_DIR=. stdbuf -oL opensm -F manager", on("switch")));
    manager.wait_for_line("Entering MASTER state");
    // The simulator gives requests only to a process that poses as a manager.
    let own = env::current_exe().unwrap();
    let mut store = Process::spawn(format!(
        "{} SIM_SET_ISSM=1 {own:?} --exact {NAME} --nocapture",
        on("store")
    ));
    store.wait_for_line("answering");

    let discover =
        |arguments: &str| try_sh(format!("{} millrace discover {arguments}", on("host")));
    let listed =
        |arguments: &str| serde_json::from_str::<Vec<Value>>(&discover(arguments).stdout).ok();
    let found = wait_for("the subnet to come up", || listed("--json"));
    let sizes: Vec<_> = found.iter().map(|it| it["max_it_iu_size"].as_u64().unwrap()).collect();
    assert_eq!(sizes, [8276, 4148]);
    let line = found[1]["add_target"].as_str().unwrap();
    assert!(
        line.starts_with("id_ext=00000000000000b2,ioc_guid=00000000000000b2,dgid=fe80"),
        "{line}"
    );
    assert!(line.ends_with(",pkey=8001,service_id=00000000013f15b3,max_it_iu_size=4148"), "{line}");

    let port =
        found[0]["url"].as_str().unwrap().strip_suffix("/00000000000000a1/0?pkey=8001").unwrap();
    assert_eq!(listed(&format!("--json '{port}?pkey=8001'")).as_ref(), Some(&found));
    assert!(discover("'srp+ib://[fe80::99]'").stderr.contains("no path to that GID"));
}
