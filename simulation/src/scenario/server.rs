//! The life of the server's machine, whatever it serves.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use futures_lite::future::block_on;
use millrace_reactor::{Pollers, stats};
use millrace_scsi::UnitSettings;

use super::host::Host;
use super::{Patience, start_pollers};
use crate::chance;
use crate::fabric::{self, Fate, SERVER};
use crate::kernel::{self, Exclusive, Topic};
use crate::oracle::ledger;

static POLLERS: Exclusive<Option<Pollers>> = Exclusive::new(None);

pub trait Service {
    /// Ends what is in flight and disconnects, as the daemon does at SIGTERM.
    fn stop(&mut self);
}

/// Serves until the hosts are done. `start` is told what the daemon would know of its power.
pub fn serve<S: Service>(hosts: Vec<Host>, start: impl Fn(&Pollers, UnitSettings) -> S) {
    let (busy, mut power) = (&AtomicUsize::new(hosts.len()), UnitSettings::default());
    thread::scope(|scope| {
        for host in hosts {
            scope.spawn(move || {
                host.live();
                busy.fetch_sub(1, Relaxed);
                kernel::wake(Topic::Machine(SERVER));
            });
        }
        loop {
            let pollers = start_pollers(1 + chance::below(3));
            let mut service = start(&pollers, power.clone());
            POLLERS.with(|known| *known = Some(pollers.clone()));
            let is_over =
                || (fabric::fate(SERVER).is_some() || busy.load(Relaxed) == 0).then_some(());
            kernel::until(Topic::Machine(SERVER), is_over);
            POLLERS.with(Option::take);
            service.stop();
            wind_up(SERVER, &pollers);
            drop(service);
            match fabric::fate(SERVER) {
                None => break,
                Some(fate) => power.lost_power = fate == Fate::PowerCut,
            }
            if power.lost_power {
                power.power_cuts += 1;
                ledger(|it| it.lose_power());
            }
            thread::sleep(chance::outage() / 4);
            fabric::boot(SERVER);
        }
    });
}

/// Stops a process's pollers, but not so soon as to hide what they would never give back.
pub fn wind_up(machine: usize, pollers: &Pollers) {
    let mut patience = Patience::new();
    while fabric::fate(machine).is_none()
        && (fabric::queue_pairs(machine) > 0 || !block_on(hold_no_buffers(pollers)))
    {
        let complaint = format_args!("machine {machine} keeps a queue pair or a buffer to the end");
        thread::sleep(patience.pause(complaint));
    }
    pollers.stop();
}

async fn hold_no_buffers(pollers: &Pollers) -> bool {
    for poller in pollers.all() {
        if !poller.call(|| async { stats().cache.buffers_in_use == 0 }).await.unwrap_or(false) {
            return false;
        }
    }
    true
}

/// Whether the server is up, and has all its buffers back.
pub async fn is_at_rest() -> bool {
    match POLLERS.with(|pollers| pollers.clone()) {
        Some(pollers) => hold_no_buffers(&pollers).await,
        None => false,
    }
}
