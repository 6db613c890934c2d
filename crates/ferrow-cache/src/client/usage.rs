//! Telling the server what a cache is for, and what its rows cost.

use std::time::Duration;

use super::Cache;
use super::attachment::Attachment;
use super::source::Source;
use crate::Error;
use crate::model::usage::shortened;
use crate::protocol::Operation;

impl Cache {
    /// Says which program the cache is for, and how many rows it has when it is full.
    ///
    /// The first `program` that is not empty stays, cut to 255 bytes. A later `total_rows` replaces
    /// an earlier one, unless it is `None`. Both are only shown, in [`CacheInfo`](crate::CacheInfo).
    ///
    /// # Errors
    /// Only those of every call.
    pub fn describe(&self, program: &str, total_rows: Option<u64>) -> Result<(), Error> {
        self.order(|| Operation::Describe { program: shortened(program).into(), total_rows })
    }

    /// Reports that computing `rows` rows took `time`, from which the server estimates
    /// [the time saved](crate::CacheInfo::time_saved).
    ///
    /// It never waits. The report is left out if the connection has no room for it, or if this
    /// process has not used the cache's connection since a fork or a restart.
    pub fn report_compute_time(&self, rows: u64, time: Duration) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let report =
            |it: &Attachment| _ = it.notify(Operation::Computed { rows, nanos }, Duration::ZERO);
        match &self.source {
            Source::Server(attachment) => report(attachment),
            Source::Pool(shares) => shares.on_each_at_hand(report),
        }
    }
}

/// The name that `ps` shows for this process.
pub(super) fn process_name() -> String {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end_matches('\n').into()
}
