//! Answering one class of datagrams on one port.

use std::os::unix::fs::DirEntryExt;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use super::Mad;
use super::umad::{self, Agent, Role};
use crate::Gid;

/// How soon a dropped responder lets go of its port.
const STOP_LATENCY: Duration = Duration::from_secs(1);

/// Where a request came in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub device: String,
    pub port: u8,
    /// On RoCE, the address that was asked.
    pub gid: Option<Gid>,
}

/// The device and number of each port that has MADs.
pub fn answering_ports() -> Vec<(String, u8)> {
    umad::ports().into_iter().map(|port| (port.device, port.number)).collect()
}

/// Changes when a port that has MADs comes or goes. Far cheaper than [`answering_ports`].
#[derive(Default, PartialEq, Eq)]
pub struct PortsStamp(Vec<u64>);

impl PortsStamp {
    pub fn now() -> Self {
        let entries = fs::read_dir("/sys/class/infiniband_mad").into_iter().flatten().flatten();
        Self(entries.map(|entry| entry.ino()).collect())
    }
}

/// Answers on a thread of its own until dropped, or until its device goes.
pub struct Responder(Arc<()>);

impl Responder {
    pub fn start(
        (device, number): &(String, u8),
        class: u8,
        answer: impl Fn(&Mad, &Arrival) -> Mad + Send + 'static,
    ) -> io::Result<Self> {
        let port =
            umad::ports().into_iter().find(|it| (&it.device, it.number) == (device, *number));
        let port = port.ok_or(io::ErrorKind::NotFound)?;
        let agent = Agent::open(&port, class, 1, Role::Answers)?;
        let wanted = Arc::new(());
        let watched = Arc::downgrade(&wanted);
        let thread = std::thread::Builder::new().name("mad-responder".into());
        thread.spawn(move || serve(&port, &agent, &watched, answer))?;
        Ok(Self(wanted))
    }

    pub fn is_running(&self) -> bool {
        Arc::weak_count(&self.0) > 0
    }
}

fn serve(
    port: &umad::Port,
    agent: &Agent,
    wanted: &Weak<()>,
    answer: impl Fn(&Mad, &Arrival) -> Mad,
) {
    while wanted.strong_count() > 0 {
        let (sender, request) = match agent.receive(STOP_LATENCY) {
            Ok((sender, true, bytes)) => (sender, Mad::from_start(&bytes)),
            Ok(_) => continue,
            Err(error) if error.kind() == io::ErrorKind::TimedOut => continue,
            Err(_) if agent.has_lost_its_device() => return,
            Err(_) => {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            }
        };
        let (device, number, index) = (&port.device, port.number, sender.gid_index);
        let gid = (!port.is_infiniband && sender.has_route_header != 0)
            .then(|| format!("/sys/class/infiniband/{device}/ports/{number}/gids/{index}"))
            .and_then(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
        let arrival = Arrival { device: device.clone(), port: number, gid };
        // The asker tries again if this is lost.
        drop(agent.send(sender, &answer(&request, &arrival), Duration::ZERO));
    }
}
