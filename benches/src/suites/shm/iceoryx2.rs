//! iceoryx2 as a contender.

use anyhow::Result;

use crate::Sample;
use crate::suites::messaging::job::{Job, Test};
use crate::suites::messaging::package::Package;

static PACKAGE: Package = Package::new("iceoryx2");

pub(super) fn contender(job: Job) -> impl FnMut() -> Result<Sample> {
    let depth = match job.test {
        Test::Latency => 1,
        _ if job.is_small() => 1024,
        _ => 2,
    };
    move || PACKAGE.turn(&[("PEER_DEPTH", depth.to_string())], job, true)
}
