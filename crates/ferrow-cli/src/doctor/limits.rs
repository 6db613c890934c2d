//! What bounds a cache, a job or a fabric's registrations here.

use std::fs;

use anyhow::Result;
use ferrow::cache::local_directory;
use ferrow::text::{count, size};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::{Finding, State};

/// Enough for a server with a thousand clients.
const ENOUGH_FILES: u64 = 4096;

pub(super) fn all() -> Vec<Finding> {
    let directory = || Ok(local_directory()?.display().to_string());
    let memory = ferrow_os::memory_limit();
    let (limit, budget) = (size(memory), size(memory / 2));
    let detail =
        format!("{limit} for this process; a cache server takes up to {budget} by default");
    vec![
        Finding::new("memory", State::Ok, detail),
        huge_pages(),
        resource("locked memory", Resource::RLIMIT_MEMLOCK, memory / 2, size).help_if_low(
            "only RDMA cards need more: ulimit -l unlimited, or LimitMEMLOCK=infinity",
        ),
        resource("open files", Resource::RLIMIT_NOFILE, ENOUGH_FILES, count)
            .help_if_low("each connection takes one: raise it with ulimit -n, or LimitNOFILE"),
        Finding::of("FERROW_DIR", directory(), "set it to a folder that only you can write to"),
    ]
}

impl Finding {
    fn help_if_low(self, help: &str) -> Self {
        if matches!(self.state, State::Low) { self.help(help) } else { self }
    }
}

fn resource(subject: &str, resource: Resource, enough: u64, show: fn(u64) -> String) -> Finding {
    match getrlimit(resource) {
        Ok((RLIM_INFINITY, _)) => Finding::new(subject, State::Ok, "unlimited"),
        Ok((limit, _)) if limit >= enough => Finding::new(subject, State::Ok, show(limit)),
        Ok((limit, _)) => Finding::new(subject, State::Low, show(limit)),
        Err(cause) => Finding::new(subject, State::Found, format!("unknown: {cause}")),
    }
}

fn huge_pages() -> Finding {
    let setting = || -> Result<_> {
        // Any other setting leaves a segment free to ask for them.
        let choices = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled")?;
        anyhow::ensure!(!choices.contains("[deny]"), "they are denied to shared memory");
        Ok("the cache may ask for them")
    };
    let help =
        "the cache works without, more slowly: see transparent_hugepage/shmem_enabled in /sys";
    Finding::of("huge pages", setting(), help)
}
