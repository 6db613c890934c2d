//! How a cache has been used, in words.

use std::time::{Duration, UNIX_EPOCH};

use ferrow::cache::CacheInfo;
use ferrow::text;

use crate::duration;

/// A list shows this many characters of a program's name.
const PROGRAM_CHARACTERS: usize = 32;

/// Seconds since 1970, if the server knows.
pub(super) fn last_used_unix_seconds(cache: &CacheInfo) -> Option<u64> {
    let since = cache.last_used.duration_since(UNIX_EPOCH).ok();
    since.filter(|since| !since.is_zero()).map(|since| since.as_secs())
}

/// How long ago it was last used, if the server knows.
pub(super) fn idle_time(cache: &CacheInfo) -> Option<Duration> {
    last_used_unix_seconds(cache).map(|_| cache.last_used.elapsed().unwrap_or_default())
}

/// As in "now" and "3 h ago".
pub(super) fn last_use(cache: &CacheInfo) -> String {
    match idle_time(cache) {
        _ if cache.clients > 0 => "now".into(),
        Some(idle) => format!("{} ago", duration::roughly(Duration::from_secs(idle.as_secs()))),
        None => "unknown".into(),
    }
}

/// As in "1,200 of 50,000".
pub(super) fn rows(cache: &CacheInfo) -> String {
    let total = cache.total_rows.map(|total| format!(" of {}", text::count(total)));
    format!("{}{}", text::count(cache.rows), total.unwrap_or_default())
}

/// It is rounded down, so that "100%" means no miss.
pub(super) fn hit_rate(cache: &CacheInfo) -> Option<String> {
    let [hits, misses] = [cache.hits, cache.misses].map(u128::from);
    (100 * hits).checked_div(hits + misses).map(|percent| format!("{percent}%"))
}

pub(super) fn time_saved(cache: &CacheInfo) -> Option<String> {
    (!cache.time_saved.is_zero()).then(|| duration::roughly(cache.time_saved))
}

pub(super) fn short_program(cache: &CacheInfo) -> Option<String> {
    match cache.program.chars().count() {
        0 => None,
        1..=PROGRAM_CHARACTERS => Some(cache.program.clone()),
        _ => Some(cache.program.chars().take(PROGRAM_CHARACTERS - 1).chain(['…']).collect()),
    }
}
