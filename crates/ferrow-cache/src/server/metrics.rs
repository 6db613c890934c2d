//! The server's figures in Prometheus's text format.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use super::ops::ServerState;
use crate::model::CacheInfo;
use crate::store::User;
use ferrow_core::text::printable;

type CacheMetric = fn(&CacheInfo) -> u64;

const CACHE_METRICS: &[(&str, &str, CacheMetric)] = &[
    ("rows_in_memory", "Rows in shared memory.", CacheInfo::rows_in_memory),
    ("rows_on_disk", "Rows that are only on disk.", CacheInfo::rows_on_disk),
    ("data_bytes", "The summed size of the rows.", |cache| cache.data_bytes),
    ("memory_bytes", "Shared memory held, with the index.", |cache| cache.memory_bytes),
    ("disk_bytes", "Space held in the spill directory.", |cache| cache.disk_bytes),
    ("clients", "How many times the cache is open.", |cache| cache.clients),
    ("hits_total", "Rows asked for and found.", |cache| cache.hits),
    ("misses_total", "Rows asked for and not found.", |cache| cache.misses),
    ("declined_rows_total", "Rows offered and not stored.", |cache| cache.declined_rows),
    ("damaged_rows_total", "Rows found damaged on disk.", |cache| cache.damaged_rows),
];

pub(super) fn render(state: &ServerState) -> String {
    let server = state.info(0, User::OWNER);
    let disk = server.disk.as_ref().map(|it| [it.budget_bytes, it.used_bytes, it.failures]);
    let [disk_budget, disk_used, disk_failures] = disk.unwrap_or_default();
    let mut page = String::new();
    for (name, help, value) in [
        (
            "memory_budget_bytes",
            "The most shared memory that it will hold.",
            server.memory_budget_bytes,
        ),
        ("memory_bytes", "Shared memory held.", server.memory_used_bytes),
        ("disk_budget_bytes", "The most that it will keep on disk.", disk_budget),
        ("disk_bytes", "Space held in the spill directory.", disk_used),
        ("disk_failures_total", "Writes that failed.", disk_failures),
        ("evictions_total", "Caches dropped to make room.", state.store.evictions.load(Relaxed)),
        ("caches", "Caches held.", server.caches),
        ("clients", "Clients connected.", server.clients),
        ("uptime_seconds", "How long it has run.", server.uptime.as_secs()),
    ] {
        family(&mut page, &format!("ferrow_server_{name}"), help, [("", value)]);
    }
    let entries: Vec<_> = state.store.catalog.lock().visible().cloned().collect();
    let caches: Vec<_> =
        entries.iter().map(|entry| entry.info()).map(|it| (labels(&it), it)).collect();
    for (name, help, value) in CACHE_METRICS {
        let samples = caches.iter().map(|(labels, cache)| (labels.as_str(), value(cache)));
        family(&mut page, &format!("ferrow_cache_{name}"), help, samples);
    }
    page
}

fn family<'a>(
    page: &mut String,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (&'a str, u64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
    samples.into_iter().for_each(|(labels, value)| _ = writeln!(page, "{name}{labels} {value}"));
}

/// A backslash is doubled before control characters are spelled out, so that no two names meet.
fn labels(cache: &CacheInfo) -> String {
    let escape = |text: &str| {
        printable(&text.replace('\\', "\\\\")).replace('\\', "\\\\").replace('"', "\\\"")
    };
    let [session, name, fingerprint] =
        [cache.key.session(), cache.key.name(), cache.key.fingerprint()].map(escape);
    format!("{{session=\"{session}\",name=\"{name}\",fingerprint=\"{fingerprint}\"}}")
}
