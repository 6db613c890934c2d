//! Zenoh as a contender, with the settings that were the fastest for each kind of work.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::job::{Job, Test};
use super::package::Package;
use crate::{Child, Sample};

static PACKAGE: Package = Package::new("zenoh");

/// One thread for all of Zenoh's own work, which halves its round trip.
const RUNTIME: &str = "(rx: (worker_threads: 1), tx: (handover: rx), net: (handover: rx), \
                       acc: (handover: rx), app: (handover: rx))";
/// From this size on, shared memory is faster than a pipe.
const SHARED_BYTES: usize = 16 << 10;

/// One way to run Zenoh. `benches/peers/zenoh` explains the settings.
#[derive(Clone, Copy)]
pub(crate) struct Zenoh {
    link: &'static str,
    buffers: usize,
}

impl Zenoh {
    pub(crate) const OVER_TCP: Self = Self { link: "tcp", buffers: 0 };
    pub(crate) const OVER_TLS: Self = Self { link: "tls", buffers: 0 };

    pub(crate) fn within_machine(job: Job) -> Self {
        Self { link: "unixpipe", buffers: if job.size < SHARED_BYTES { 0 } else { 4 } }
    }

    pub(crate) fn contender(self, job: Job) -> impl FnMut() -> Result<Sample> {
        // That transport writes from the caller's thread, so a full buffer does not wait in a
        // queue while the next is filled. In a callback, as in a round trip, it is the slower one.
        let low_latency = self.buffers > 0 && job.test != Test::Latency;
        let (batches, buffer_bytes) =
            if job.is_small() || self.buffers > 0 { (2, 65_535) } else { (16, 2 << 20) };
        let config = json!({ "transport": {
            "unicast": { "lowlatency": low_latency, "qos": { "enabled": false } },
            "link": {
                "tx": { "queue": { "size": { "data": batches } } },
                "rx": { "buffer_size": buffer_bytes },
            },
            "shared_memory": {
                "enabled": self.buffers > 0,
                "transport_optimization": { "enabled": false },
            },
        }});
        let settings = [
            ("ZENOH_RUNTIME", RUNTIME.into()),
            ("PEER_LINK", self.link.into()),
            ("PEER_CONFIG", config.to_string()),
            ("PEER_BUFFERS", self.buffers.to_string()),
            ("PEER_CALLBACK", "true".into()),
        ];
        move || {
            let sample = PACKAGE.turn(&settings, job, false);
            if self.buffers > 0 {
                Child::program(Command::new(PACKAGE.program()?).arg("clean"), "")?.finish()?;
            }
            sample
        }
    }
}
