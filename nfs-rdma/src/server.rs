//! Keeps listeners and exports matching a configuration.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use millrace_config::rpc::NfsClientStatus;
use millrace_config::{DaemonConfig, NfsConfig, NfsListen, Problem};
use millrace_reactor::Pollers;
use millrace_transport::WhenAbsent;

use crate::fs::ExportTable;
use crate::instructions::mount_command;
use crate::net::{Listening, Socket};
use crate::portmap::{self, Registration};
use crate::service::Service;
use crate::usage::{self, HostReport, Meters};

const TIDY_PERIOD: Duration = Duration::from_secs(1);
const STOP_LIMIT: Duration = Duration::from_secs(6);
const STOP_POLL: Duration = Duration::from_millis(5);

/// The NFS side of a daemon. It costs nothing until a configuration gives it a listener.
///
/// All methods but [`Self::hosts`] may block.
pub struct Server {
    pollers: Pollers,
    state_folder: PathBuf,
    meters: Arc<dyn Meters>,
    running: OnceLock<Running>,
    config: NfsConfig,
    listeners: HashMap<NfsListen, Listening>,
    /// Answer for rpcbind beside the TCP listeners at these addresses.
    stand_ins: HashMap<SocketAddr, Listening>,
}

struct Running {
    service: Arc<Service>,
    registration: Arc<Registration>,
    /// The thread that tidies ends when this is dropped.
    _tidying: mpsc::Sender<()>,
}

/// A checked configuration, with its ports bound and its directories open. Dropping it undoes that.
pub struct Plan {
    config: NfsConfig,
    sockets: Vec<(NfsListen, Socket)>,
    exports: ExportTable,
}

impl Running {
    fn start(state_folder: &Path, meters: Arc<dyn Meters>) -> io::Result<Self> {
        let service = Arc::new(Service::new(state_folder, meters)?);
        let registration = Arc::new(Registration::default());
        let (tidying, ended) = mpsc::channel();
        let shared = (service.clone(), registration.clone());
        std::thread::Builder::new().name("nfs-tidy".into()).spawn(move || {
            while ended.recv_timeout(TIDY_PERIOD) == Err(RecvTimeoutError::Timeout) {
                shared.0.tidy();
                shared.1.renew();
            }
        })?;
        Ok(Self { service, registration, _tidying: tidying })
    }
}

impl Server {
    pub fn new(pollers: Pollers, state_dir: &Path, meters: Arc<dyn Meters>) -> Self {
        Self {
            pollers,
            state_folder: state_dir.join("nfs"),
            meters,
            running: OnceLock::new(),
            config: NfsConfig::default(),
            listeners: HashMap::new(),
            stand_ins: HashMap::new(),
        }
    }

    /// Does all that can fail, and changes nothing that clients see.
    pub fn prepare(&self, config: &NfsConfig, when_absent: WhenAbsent) -> Result<Plan, Problem> {
        if self.running.get().is_none() && !config.listen.is_empty() {
            let problem = |error: io::Error| {
                DaemonConfig::key("state_dir").problem(&error).because((&error).into())
            };
            let _ = self
                .running
                .set(Running::start(&self.state_folder, self.meters.clone()).map_err(problem)?);
        }
        let exports = match self.running.get() {
            Some(running) => running.service.fs.prepare(&config.export)?,
            None => ExportTable::default(),
        };
        let new =
            config.listen.iter().enumerate().filter(|(_, it)| !self.listeners.contains_key(it));
        let sockets = new.map(|(index, &listen)| {
            let problem = |error: io::Error| {
                NfsConfig::listen_key(index).problem(&error).because((&error).into())
            };
            Ok((listen, Socket::bind(listen, when_absent).map_err(problem)?))
        });
        Ok(Plan { config: config.clone(), sockets: sockets.collect::<Result<_, _>>()?, exports })
    }

    /// Makes a plan live. A host that no export allows any more is disconnected.
    pub fn commit(&mut self, Plan { config, sockets, exports }: Plan) {
        let Some(Running { service, registration, .. }) = self.running.get() else { return };
        service.fs.commit(exports);
        service.state.lease_seconds.store(config.lease_seconds(), SeqCst);
        service.changed.notify(usize::MAX);
        let start = |socket: Socket| {
            let started = socket.start(service.clone(), self.pollers.clone());
            started
                .inspect_err(|error| tracing::error!("NFS: cannot start a listener: {error}"))
                .ok()
        };
        self.listeners.retain(|listen, _| config.listen.contains(listen));
        let started =
            sockets.into_iter().filter_map(|(listen, socket)| Some((listen, start(socket)?)));
        self.listeners.extend(started);

        let tcp = config.listen.iter().filter_map(|listen| listen.tcp());
        let announced: Vec<_> = tcp.filter(|_| config.rpcbind != Some(false)).collect();
        self.stand_ins.retain(|address, _| announced.contains(address));
        registration.announce(announced.clone());
        let standard = announced.into_iter().filter(|it| it.port() == NfsListen::TCP_PORT);
        for address in standard.filter(|_| !portmap::rpcbind_runs()) {
            let beside = SocketAddr::new(address.ip(), portmap::PORT);
            let stand_in =
                Socket::bind_tcp(beside, address.port(), WhenAbsent::Wait).ok().and_then(start);
            self.stand_ins.extend(stand_in.map(|listening| (address, listening)));
        }

        let before = std::mem::replace(&mut self.config, config);
        self.print_instructions(&before);
    }

    /// Logs how to mount each export that is new, or is reached in a new way.
    fn print_instructions(&self, before: &NfsConfig) {
        let known = before.export.iter().filter(|_| before.listen == self.config.listen);
        let known: std::collections::HashSet<&Path> = known.map(|export| &*export.path).collect();
        for export in self.config.export.iter().filter(|export| !known.contains(&*export.path)) {
            if let Some(command) = self.mount_command(&export.path) {
                tracing::info!("NFS: to mount: {command}");
            }
        }
    }

    /// What to type on a client to mount `path`.
    pub fn mount_command(&self, path: &Path) -> Option<String> {
        mount_command(&self.config.listen, path)
    }

    /// The hosts that are connected. One with connections on several pollers has a report from each.
    pub async fn hosts(&self) -> Vec<HostReport> {
        let Some(running) = self.running.get() else { return Vec::new() };
        let mut reports = Vec::new();
        for poller in self.pollers.all() {
            let exports = running.service.fs.exports();
            let report = poller.call(move || async move { usage::report(&exports) });
            reports.extend(report.await.unwrap_or_default());
        }
        reports
    }

    /// The version 4 clients, connected or not, whose leases are running, in order of address.
    pub fn clients(&self) -> Vec<NfsClientStatus> {
        self.running.get().map_or_default(|running| running.service.state.clients())
    }

    /// Ends a version 4 client's lease, which frees its opens and locks. False if it is not known.
    pub fn expire_client(&self, id: &str) -> bool {
        let Ok(id) = u64::from_str_radix(id, 16) else { return false };
        self.running.get().is_some_and(|running| running.service.state.expire(id))
    }

    /// Whether new opens and locks are waiting for clients to reclaim their old ones.
    pub fn in_grace(&self) -> bool {
        self.running.get().is_some_and(|running| running.service.state.recovery.in_grace())
    }

    /// Answers the calls in flight, disconnects, and syncs what was written. Call it before the
    /// pollers stop.
    pub fn stop(&mut self) {
        self.listeners.clear();
        self.stand_ins.clear();
        let Some(Running { service, registration, .. }) = self.running.take() else { return };
        registration.announce(Vec::new());
        service.stopping.store(true, SeqCst);
        service.changed.notify(usize::MAX);
        let deadline = Instant::now() + STOP_LIMIT;
        while service.hosts.connections() > 0 && Instant::now() < deadline {
            std::thread::sleep(STOP_POLL);
        }
        service.fs.close_all();
    }
}
