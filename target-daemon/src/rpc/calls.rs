//! The methods that ask or command the running daemon.

use std::path::Path;
use std::time::{Duration, Instant};

use millrace_config::rpc::{self, Call, Change, METHODS, SUBSYSTEMS, SignalName, no_such, refusal};
use millrace_config::{Cause, HostDriver};
use millrace_initiator::host::Driver;
use millrace_reactor::stats;
use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::bdevs::{self, TICK_RATE, ticks};
use super::envelope::{Outcome, RpcError};
use crate::daemon::{Daemon, SharedDaemon};
use crate::status;

const DONE: Outcome = Ok(Value::Bool(true));
/// Lets the reply to `spdk_kill_instance` out first.
const KILL_DELAY: Duration = Duration::from_millis(50);
const APPEARANCE_POLL: Duration = Duration::from_millis(20);

pub async fn answer(call: Call, shared: &SharedDaemon) -> Outcome {
    let mut earlier = None;
    // Whatever waits does so without the lock.
    match &call {
        Call::GetStatus(rpc::GetStatus { interval_ms: Some(interval @ 1..) }) => {
            earlier = Some(status::take(&*shared.lock().await, None).await.1);
            sleep(Duration::from_millis((*interval).into())).await;
        }
        Call::GetBdevs(rpc::GetBdevs { name: Some(name), timeout: Some(timeout) }) => {
            let deadline = Instant::now() + Duration::from_millis((*timeout).into());
            while bdevs::list(&*shared.lock().await, Some(name)).is_err()
                && Instant::now() < deadline
            {
                sleep(APPEARANCE_POLL).await;
            }
        }
        _ => {}
    }
    let daemon = &mut *shared.lock().await;
    match call {
        Call::GetStatus(_) => Ok(json!(status::take(daemon, earlier.as_ref()).await.0)),
        Call::Reload(_) => match daemon.reload().await {
            Ok(()) => DONE,
            Err(error) => Err(refusal(error.problem.cause, &error).into()),
        },
        Call::GetNfsClients(_) => Ok(json!(daemon.nfs.clients())),
        Call::ExpireNfsClient(params) => match daemon.nfs.expire_client(&params.id) {
            true => DONE,
            false => Err(no_such("NFS client", params.id).into()),
        },
        Call::GetConfig(_) => Ok(json!(daemon.config)),
        Call::GetSchema(_) => Ok(rpc::schema()),
        Call::GetMethods(_) => Ok(METHODS.iter().map(|method| method.name).collect()),
        Call::GetVersion(_) => Ok(version()),
        Call::Kill(params) => kill(params.sig_name),
        Call::WaitInit(_) => DONE,
        Call::GetSubsystems(_) => Ok(SUBSYSTEMS
            .iter()
            .map(|(name, needs)| json!({ "subsystem": name, "depends_on": needs }))
            .collect()),
        Call::GetSubsystem(params) => match rpc::replay(&daemon.config, &params.name) {
            Some(calls) if params.with_batches == Some(true) && calls.len() > 1 => {
                Ok(json!([calls]))
            }
            Some(calls) => Ok(calls.into()),
            None => Err(RpcError::invalid_params(no_such("subsystem", params.name))),
        },
        Call::GetReactors(_) => {
            let reactors: Vec<_> =
                pollers(daemon).await.into_iter().map(|(reactor, _)| reactor).collect();
            Ok(json!({ "tick_rate": TICK_RATE, "pid": std::process::id(), "reactors": reactors }))
        }
        Call::GetThreadStats(_) => {
            let threads: Vec<_> =
                pollers(daemon).await.into_iter().map(|(_, thread)| thread).collect();
            Ok(json!({ "tick_rate": TICK_RATE, "threads": threads }))
        }
        Call::SetLogLevel(params) | Call::SetPrintLevel(params) => {
            daemon.log.set_level(params.level);
            DONE
        }
        Call::GetLogLevel(_) | Call::GetPrintLevel(_) => Ok(json!(daemon.log.level())),
        Call::GetBdevs(params) => bdevs::list(daemon, params.name.as_deref()),
        Call::GetIostat(params) => bdevs::iostat(daemon, params),
        Call::ResetIostat(params) => bdevs::reset_iostat(daemon, params).and(DONE),
        Call::EnableHistogram(params) => bdevs::enable_histogram(daemon, &params).and(DONE),
        Call::GetHistogram(params) => bdevs::histogram(daemon, &params.name),
        Call::Rescan(params) | Call::RescanUring(params) => {
            bdevs::rescan(daemon, &params.name).and(DONE)
        }
        Call::InjectError(params) => bdevs::inject(daemon, &params).and(DONE),
        Call::ResumePending(params) => {
            bdevs::faulty(daemon, &params.name).map(|it| it.resume()).and(DONE)
        }
        Call::CreateUblkTarget(_) => {
            Driver::Ublk.check().map_err(|why| refusal(Cause::Missing, why).into()).and(DONE)
        }
        Call::GetUblkDisks(params) => host_devices(
            daemon,
            HostDriver::Ublk,
            params.ublk_id.map(|id| HostDriver::Ublk.path(id)),
        ),
        Call::GetNbdDisks(params) => host_devices(daemon, HostDriver::Nbd, params.nbd_device),
        Call::StartNbdDisk(mut params) => {
            params.nbd_device.get_or_insert_with(|| first_free_nbd(daemon));
            Ok(daemon.change([&params as &dyn Change]).await?.remove(0))
        }
    }
}

fn version() -> Value {
    let number = |text: &str| text.parse::<u32>().unwrap_or(0);
    json!({
        "version": concat!("Millrace v", env!("CARGO_PKG_VERSION")),
        "fields": {
            "major": number(env!("CARGO_PKG_VERSION_MAJOR")),
            "minor": number(env!("CARGO_PKG_VERSION_MINOR")),
            "patch": number(env!("CARGO_PKG_VERSION_PATCH")),
            "suffix": env!("CARGO_PKG_VERSION_PRE"),
        },
    })
}

fn kill(name: SignalName) -> Outcome {
    let signal = match name {
        SignalName::Sigint => Signal::INT,
        SignalName::Sigterm => Signal::TERM,
        SignalName::Sigquit => Signal::QUIT,
        SignalName::Sighup => Signal::HUP,
        SignalName::Sigkill => Signal::KILL,
        SignalName::Sigusr1 => Signal::USR1,
    };
    tokio::spawn(async move {
        sleep(KILL_DELAY).await;
        kill_process(getpid(), signal)
    });
    DONE
}

/// Each poller as a reactor, and as that reactor's one thread.
async fn pollers(daemon: &Daemon) -> Vec<(Value, Value)> {
    let mut described = Vec::new();
    for poller in daemon.pollers.all() {
        let stats = poller.call(|| async { stats() }).await.unwrap_or_default();
        let (busy, idle, id) = (ticks(stats.busy), ticks(stats.idle), poller.index() + 1);
        let name = format!("poller-{}", poller.index());
        let cpumask = format!("{:x}{}", 1 << (poller.core() % 4), "0".repeat(poller.core() / 4));
        let reactor = json!({
            "lcore": poller.core(),
            "numa_id": poller.numa_node().map_or(-1, i64::from),
            "tid": poller.thread_id(),
            "busy": busy,
            "idle": idle,
            "in_interrupt": false,
            "lw_threads": [{ "name": name, "id": id, "cpumask": cpumask, "elapsed": busy + idle }],
        });
        let thread = json!({
            "name": name, "id": id, "cpumask": cpumask, "busy": busy, "idle": idle,
            "active_pollers_count": poller.connections(), "timed_pollers_count": 0, "paused_pollers_count": 0,
        });
        described.push((reactor, thread));
    }
    described
}

fn host_devices(daemon: &Daemon, driver: HostDriver, only: Option<String>) -> Outcome {
    let wanted = daemon.config.host_devices().filter(|(_, own, device)| {
        *own == driver
            && daemon.host_devices.is_live(driver, device.id)
            && only.as_ref().is_none_or(|path| *path == driver.path(device.id))
    });
    let described: Vec<_> = wanted
        .map(|(.., device)| match driver {
            HostDriver::Nbd => {
                json!({ "nbd_device": driver.path(device.id), "bdev_name": device.bdev })
            }
            HostDriver::Ublk => {
                let queues = format!("/sys/block/ublkb{}/mq", device.id);
                json!({
                    "ublk_device": driver.path(device.id),
                    "id": device.id,
                    "queue_depth": crate::host_devices::queue_depth(device),
                    "num_queues": std::fs::read_dir(queues).map_or(0, Iterator::count),
                    "bdev_name": device.bdev,
                })
            }
        })
        .collect();
    match only {
        Some(path) if described.is_empty() => Err(no_such("disk", path).into()),
        _ => Ok(described.into()),
    }
}

/// Chosen before the change, so that the file names the device that the caller was told.
fn first_free_nbd(daemon: &Daemon) -> String {
    let is_taken = |id: &u32| {
        daemon.config.nbd.iter().any(|device| device.id == *id)
            || Path::new(&format!("/sys/block/nbd{id}/pid")).exists()
    };
    HostDriver::Nbd.path((0..).find(|id| !is_taken(id)).unwrap_or(0))
}
