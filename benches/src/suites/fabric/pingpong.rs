//! libfabric's own `fi_pingpong`.

use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result};

use super::{MEAN, Provider};
use crate::suites::messaging::job::Job;
use crate::suites::messaging::program::wait_for_listener;
use crate::{Child, Sample};

/// It counts round trips, so the job's time becomes a count at about this many in a second.
fn rate(provider: Provider) -> f64 {
    if provider == Provider::Shm { 1e6 } else { 1e5 }
}

pub(super) fn turn(provider: Provider, job: Job) -> Result<Sample> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let count = (job.duration.as_secs_f64() * rate(provider)) as u64;
    let endpoint = match provider {
        Provider::Tcp => "-p tcp -e msg -d lo",
        Provider::TcpRdm => "-p tcp -e rdm -d lo",
        Provider::Shm => "-p shm -e rdm",
    };
    let start = |side: String| {
        let flags = format!("{endpoint} -S {} -I {count} {side}", job.size);
        Child::program(
            Command::new("fi_pingpong").args(flags.split(' ')),
            "apt install libfabric-bin",
        )
    };
    let server = start(format!("-B {port}"))?;
    wait_for_listener("fi_pingpong", port)?;
    let lines = start(format!("-P {port} 127.0.0.1"))?.finish()?;
    server.finish()?;
    // The last but one column is the time for one way.
    let one_way = lines.last().and_then(|line| line.split_whitespace().nth_back(1));
    let one_way: f64 = one_way.context("fi_pingpong printed no figures")?.parse()?;
    Ok(Sample::new().with(MEAN, 2.0 * one_way))
}
