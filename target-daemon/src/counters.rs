//! One log line that shows what the daemon has done, and what it holds.

use std::fmt::Write;

use millrace_reactor::{Region, stats};
use millrace_transport::{census, window_stats};

use crate::daemon::Daemon;

pub async fn log(daemon: &Daemon) {
    let held = census();
    let mut line = format!(
        "counters: {} queue_pairs={} completion_queues={} memory_regions={} memory_windows={} mappings={}",
        daemon.targets.counters().await,
        held.queue_pairs,
        held.completion_queues,
        held.memory_regions,
        held.memory_windows,
        Region::live(),
    );
    for poller in daemon.pollers.all() {
        let Ok((stats, windows)) = poller.call(|| async { (stats(), window_stats()) }).await else {
            continue;
        };
        let _ = write!(
            line,
            "; poller {}: allocations={} cache_hits={} cache_misses={} registrations={} \
             window_hits={} window_misses={} buffers_in_use={} pinned_bytes={} sleeps={}",
            poller.index(),
            stats.allocations,
            stats.cache.hits,
            stats.cache.misses,
            stats.cache.registrations,
            windows.hits,
            windows.misses,
            stats.cache.buffers_in_use,
            stats.cache.pinned_bytes,
            stats.sleeps,
        );
    }
    tracing::info!("{line}");
}
