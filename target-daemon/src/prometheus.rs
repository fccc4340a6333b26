//! The metrics page, and just enough HTTP to serve it.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use millrace_config::rpc::{Activity, Status};
use millrace_config::{DaemonConfig, Problem};
use millrace_reactor::warn_limited;
use millrace_srp::target::Counters;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::daemon::SharedDaemon;
use crate::status::{self, Sample};

const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The last scrape, from which load and percentiles are measured.
type LastScrape = Rc<RefCell<Option<Sample>>>;

pub async fn bind(address: SocketAddr) -> Result<TcpListener, Problem> {
    TcpListener::bind(address).await.map_err(|error| {
        let message =
            format!("cannot listen on {address}: {error}; choose another address or port");
        DaemonConfig::key("metrics").problem(message).because((&error).into())
    })
}

pub async fn serve(listener: TcpListener, daemon: SharedDaemon) {
    let last = LastScrape::default();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if Rc::strong_count(&last) > MAX_CLIENTS {
            warn_limited!("refused {peer} the metrics: {MAX_CLIENTS} clients are connected");
            continue;
        }
        tokio::task::spawn_local(tokio::time::timeout(
            CLIENT_PATIENCE,
            respond(stream, daemon.clone(), last.clone()),
        ));
    }
}

async fn respond(mut stream: TcpStream, daemon: SharedDaemon, last: LastScrape) -> io::Result<()> {
    let mut head = Vec::new();
    let wants_metrics = loop {
        let room = (MAX_REQUEST_BYTES - head.len()) as u64;
        let more = (&mut stream).take(room).read_buf(&mut head).await?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&head) {
            Ok(httparse::Status::Partial) if more > 0 => {}
            parsed => {
                let path = request.path.and_then(|path| path.split('?').next());
                break parsed.is_ok_and(|it| it.is_complete())
                    && request.method == Some("GET")
                    && path == Some("/metrics");
            }
        }
    };
    let (code, body) = match wants_metrics {
        true => ("200 OK", scrape(&daemon, &last).await),
        false => ("404 Not Found", "Only GET /metrics is served.\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {code}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await
}

async fn scrape(daemon: &SharedDaemon, last: &LastScrape) -> String {
    let daemon = daemon.lock().await;
    let (status, sample) = status::take(&daemon, last.take().as_ref()).await;
    last.replace(Some(sample));
    let srp = daemon.targets.counters().await;
    // A recorder for each scrape, so that hosts and disks that are gone leave no series behind.
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || publish(&status, &srp));
    recorder.handle().render()
}

/// The metrics of one poller, disk, export or host.
struct Series {
    prefix: &'static str,
    labels: Vec<Label>,
}

impl Series {
    fn new(prefix: &'static str) -> Self {
        Self { prefix, labels: Vec::new() }
    }

    fn by(&self, label: &'static str, value: impl ToString) -> Self {
        // The exporter takes a backslash to start an escape that is already made.
        let label = Label::new(label, value.to_string().replace('\\', "\\\\"));
        Self { prefix: self.prefix, labels: self.labels.iter().cloned().chain([label]).collect() }
    }

    fn count(&self, name: &str, help: &'static str, value: u64) {
        let name = format!("millrace_{}_{name}_total", self.prefix);
        describe_counter!(name.clone(), help);
        counter!(name, self.labels.clone()).absolute(value);
    }

    fn level(&self, name: &str, help: &'static str, value: f64) {
        let name = format!("millrace_{}_{name}", self.prefix);
        describe_gauge!(name.clone(), help);
        gauge!(name, self.labels.clone()).set(value);
    }

    fn activity(&self, activity: &Activity) {
        for (kind, &count) in &activity.operations {
            self.by("kind", kind).count("operations", "Operations that succeeded.", count);
        }
        self.count("read_bytes", "Bytes read.", activity.read_bytes);
        self.count("written_bytes", "Bytes written.", activity.written_bytes);
        self.count("errors", "Operations that failed.", activity.errors);
        for (cause, &count) in &activity.stalls {
            let (series, waiting) =
                (self.by("cause", cause), activity.waiting.get(cause).copied().unwrap_or(0));
            series.count("stalls", "Operations that had to wait.", count);
            series.level("waiting", "Operations that wait now.", waiting as f64);
        }
        let Some(latency) = activity.latency_ns else { return };
        for (percentile, nanoseconds) in
            [("50", latency.p50), ("99", latency.p99), ("99.9", latency.p999)]
        {
            let help = "Latency inside the daemon, since the previous scrape.";
            self.by("percentile", percentile).level(
                "latency_seconds",
                help,
                nanoseconds as f64 / 1e9,
            );
        }
    }
}

fn publish(status: &Status, srp: &Counters) {
    for poller in &status.pollers {
        let series = Series::new("poller").by("core", poller.core);
        series.level(
            "busy_ratio",
            "The share of time with work, since the previous scrape.",
            poller.busy_ratio,
        );
        series.level("connections", "Connections on the poller.", poller.connections as f64);
        series.level("pinned_bytes", "What is taken of pinned_memory.", poller.pinned_bytes as f64);
        series.level(
            "buffers_in_use",
            "Cached buffers that requests hold.",
            poller.buffers_in_use as f64,
        );
        series.count("allocations", "Heap allocations on the poller.", poller.allocations);
        let cache = Series { prefix: "mkey_cache", ..series };
        cache.count("registrations", "Memory regions made and registered.", poller.registrations);
        for (entry, hits, misses) in [
            ("buffer", poller.cache_hits, poller.cache_misses),
            ("window", poller.window_hits, poller.window_misses),
        ] {
            cache.by("entry", entry).count("hits", "Entries that were ready.", hits);
            cache.by("entry", entry).count("misses", "Entries that were waited for.", misses);
        }
    }
    for bdev in &status.bdevs {
        let series = Series::new("bdev").by("bdev", &bdev.name);
        series.level("size_bytes", "Capacity.", bdev.bytes as f64);
        series.activity(&bdev.activity);
    }
    for bdev in &status.absent_bdevs {
        let help = "1 for a bdev whose back end has not come.";
        Series::new("bdev").by("bdev", &bdev.name).level("absent", help, 1.0);
    }
    for export in &status.exports {
        Series::new("export").by("export", &export.path).activity(&export.activity);
    }
    for host in &status.hosts {
        let series = Series::new("host")
            .by("host", &host.name)
            .by("protocol", host.protocol.name())
            .by("address", host.address.map_or_default(|it| it.to_string()))
            .by("initiator_id", host.initiator_id.map_or_default(|it| it.to_string()));
        series.level("connections", "Open connections.", host.connections as f64);
        series.activity(&host.activity);
    }
    publish_nfs_clients(status);
    for (name, value) in srp.named() {
        Series::new("srp").by("event", name).count("events", "Events on all SRP channels.", value);
    }
}

/// By address, since clients choose their names and get new IDs at every mount.
fn publish_nfs_clients(status: &Status) {
    let nfs = Series::new("nfs");
    nfs.level(
        "grace",
        "1 while clients may reclaim their locks.",
        u8::from(status.nfs_grace).into(),
    );
    for clients in status.nfs_clients.chunk_by(|one, other| one.address == other.address) {
        let series = nfs.by("address", clients[0].address);
        let (opens, locks) = (clients.iter().map(|it| it.opens), clients.iter().map(|it| it.locks));
        series.level(
            "clients",
            "Version 4 clients whose leases are running.",
            clients.len() as f64,
        );
        series.level("opens", "Files that they have open.", opens.sum::<usize>() as f64);
        series.level("locks", "Byte ranges that they have locked.", locks.sum::<usize>() as f64);
    }
}
