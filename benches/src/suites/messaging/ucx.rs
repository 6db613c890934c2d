//! UCX as a contender, through its own `ucx_perftest`.

use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result};

use super::job::{self, Job, Test};
use super::program::wait_for_listener;
use crate::cores::Side;
use crate::{Child, Sample};

/// One way to run UCX.
#[derive(Clone, Copy)]
pub(crate) struct Ucx {
    /// Its environment, which names its transports in `UCX_TLS`.
    pub(crate) settings: &'static [(&'static str, &'static str)],
    /// How the names of its tests start: `tag`, or `ucp_am` for active messages.
    pub(crate) interface: &'static str,
}

struct Totals {
    half_us: f64,
    messages_per_second: f64,
}

impl Ucx {
    pub(crate) fn contender(self, job: Job) -> impl FnMut() -> Result<Sample> {
        let mut known_count = None;
        move || {
            let count = *known_count.insert(known_count.map_or_else(|| self.count(job), Ok)?);
            if job.test != Test::Latency {
                return Ok(job.rate(self.run(job, count, "50")?.messages_per_second));
            }
            // It reports half a round trip, and one percentile a run. That covers only the run's
            // last 2,048, so the median goes last, right before the cores are checked again.
            let p99 = self.run(job, count.div_ceil(4), "99")?.half_us;
            Ok(job::latency(2.0 * self.run(job, count, "50")?.half_us, 2.0 * p99))
        }
    }

    /// It counts messages and not time, so a trial finds how many fill the job's duration.
    fn count(self, job: Job) -> Result<u64> {
        let trial = self.run(job, ((200 << 20) / job.size as u64).clamp(500, 50_000), "50")?;
        // A round trip counts as two messages.
        let each = if job.test == Test::Latency { 2.0 } else { 1.0 };
        Ok((job.duration.as_secs_f64() * trial.messages_per_second / each).ceil() as u64)
    }

    fn run(self, job: Job, count: u64, percentile: &str) -> Result<Totals> {
        let measure = if job.test == Test::Latency { "lat" } else { "bw" };
        let test = format!("{}_{measure}", self.interface);
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let start = |side: Side, server: &[&str]| {
            let mut command = Command::new("ucx_perftest");
            command.envs(self.settings.iter().copied()).env("UCX_NET_DEVICES", "lo");
            if job.test == Test::Stream && job.is_small() {
                // Over TCP it writes each message by itself, so it gains from the kernel gathering them.
                command.env("UCX_TCP_NODELAY", "n");
            }
            command.args(server).args(["-f", "-v", "-t", &test, "-R", percentile]);
            let numbers =
                [("-p", port.into()), ("-s", job.size as u64), ("-n", count), ("-w", count / 10)];
            for (flag, number) in numbers {
                command.arg(flag).arg(number.to_string());
            }
            side.start(|| Child::program(&mut command, "apt install ucx-utils"))
        };
        let server = start(Side::Listener, &[])?;
        wait_for_listener("ucx_perftest", port)?;
        let lines = start(Side::Connector, &["127.0.0.1"])?.finish()?;
        server.finish()?;
        let totals = lines.iter().rev().find_map(|line| totals(line));
        totals.with_context(|| format!("ucx_perftest printed no totals: {lines:?}"))
    }
}

fn totals(line: &str) -> Option<Totals> {
    let numbers: Option<Vec<f64>> = line.split(',').map(|it| it.trim().parse().ok()).collect();
    match numbers?[..] {
        [_, half_us, .., messages_per_second] => Some(Totals { half_us, messages_per_second }),
        _ => None,
    }
}
