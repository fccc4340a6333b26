//! `millrace attach` and `millrace detach`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use millrace_initiator::host::{
    self, Driver, HostDevice, HostError, HostSettings, Recovery, WhenBusy,
};
use millrace_initiator::{ConnectSettings, LunUrl};

use crate::connect::{self, Connection, Interruptions};

const UNMOUNT_CHECK_PERIOD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Attach {
    /// The LUN. Several are paths to one LUN, of which the first is preferred.
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Use the NBD driver, where the kernel has no ublk. Such a device cannot be recovered.
    #[arg(long)]
    nbd: bool,
    /// The number of queues, each with a core of its own as far as there are cores. By default
    /// one, or one for each of --cores.
    #[arg(long, conflicts_with = "nbd", value_parser = clap::value_parser!(u16).range(1..=4096))]
    queues: Option<u16>,
    /// The requests that each queue holds.
    #[arg(long, conflicts_with = "nbd", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=4096))]
    depth: u16,
    /// The cores to poll on, such as 2,3. By default, the last ones.
    #[arg(long, value_delimiter = ',')]
    cores: Vec<usize>,
    /// The N of a new /dev/ublkbN or /dev/nbdN. By default, the first that is free.
    #[arg(long, value_name = "N")]
    number: Option<u32>,
}

/// The paths, whatever their order and options.
fn origin(urls: &[LunUrl]) -> String {
    let name = |url: &LunUrl| format!("{} {:?} {}", url.place, url.initiator_id, url.lun);
    let mut paths: Vec<_> = urls.iter().map(name).collect();
    paths.sort();
    paths.join(" ")
}

impl Attach {
    pub fn run(self) -> anyhow::Result<()> {
        let urls = connect::parse_urls(&self.urls)?;
        let driver = if self.nbd { Driver::Nbd } else { Driver::Ublk };
        driver.check()?;
        connect::log_to_stderr(tracing::Level::INFO);
        host::become_io_flusher();
        let cores = match self.cores.is_empty() {
            true => connect::last_cores(self.queues.unwrap_or(1).into()),
            false => self.cores,
        };
        connect::block_on(async {
            let settings =
                ConnectSettings { purpose: "attach".into(), ..ConnectSettings::default() };
            let connection = Connection::open(&urls, settings, cores).await?;
            host::stay_resident();
            let disk = &connection.disk;
            let recovery = Some(Recovery { identity: disk.identity(), origin: origin(&urls) });
            let settings = HostSettings {
                driver,
                number: self.number,
                queues: self.queues,
                depth: self.depth,
                recovery,
            };
            let mut interruptions = Interruptions::catch()?;
            let on_recovery = || disk.inherit_cached_writes();
            let device = HostDevice::start_or_recover(
                disk.clone(),
                &connection.pollers,
                &settings,
                on_recovery,
            )?;
            // A reader that has gone away must not end the device.
            let _ = writeln!(stdout(), "{}", device.path().display());
            drop(sd_notify::notify(&[sd_notify::NotifyState::Ready]));
            if device.is_recovered() {
                tracing::info!(
                    "{} carries on where an earlier process stopped",
                    device.path().display()
                );
            }
            tokio::select! {
                () = device.ended() => {}
                () = interruptions.next() => {
                    if stop(&device, driver).await? == Stopped::Abandoned {
                        // Logging out would fail the I/O in flight; dying has it sent again.
                        std::process::exit(0);
                    }
                }
            }
            connection.close();
            Ok(())
        })
    }
}

#[derive(PartialEq, Eq)]
enum Stopped {
    Detached,
    Abandoned,
}

/// Never takes a disk away from under a file system.
async fn stop(device: &HostDevice, driver: Driver) -> Result<Stopped, HostError> {
    let (path, mut has_warned) = (device.path(), false);
    loop {
        match device.stop(WhenBusy::Refuse) {
            Ok(()) => return Ok(Stopped::Detached),
            Err(HostError::InUse(_)) if driver == Driver::Ublk => {
                tracing::warn!(
                    "{} is in use, so it stays; its I/O waits until this command is run again",
                    path.display()
                );
                return Ok(Stopped::Abandoned);
            }
            Err(HostError::InUse(_)) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "{} is in use; it is detached as soon as it is unmounted",
                        path.display()
                    );
                }
                tokio::time::sleep(UNMOUNT_CHECK_PERIOD).await;
            }
            Err(error) => return Err(error),
        }
    }
}

#[derive(clap::Args)]
pub struct Detach {
    /// What `attach` printed.
    device: PathBuf,
    /// Even if it is mounted or cannot be flushed. Whatever was not written yet is lost.
    #[arg(long)]
    force: bool,
}

impl Detach {
    pub fn run(self) -> anyhow::Result<()> {
        Ok(host::detach(&self.device, if self.force { WhenBusy::Force } else { WhenBusy::Refuse })?)
    }
}
