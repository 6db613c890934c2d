//! UCX as a contender, through its own `ucx_perftest`.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::job::{self, Job, Test};
use crate::{Child, Sample};

/// A contender that may use only `transports`, as `UCX_TLS` names them.
pub(crate) fn contender(transports: &'static str, job: Job) -> impl FnMut() -> Result<Sample> {
    move || match job.test {
        // It reports half a round trip, and one percentile a run.
        Test::Latency => {
            let round_trip =
                |rank| run(transports, job, "tag_lat", rank).map(|it| 2.0 * it.half_us);
            Ok(job::latency(round_trip("50")?, round_trip("99")?))
        }
        Test::Stream => Ok(job.rate(run(transports, job, "tag_bw", "50")?.messages_per_second)),
    }
}

struct Totals {
    half_us: f64,
    messages_per_second: f64,
}

fn run(transports: &str, job: Job, test: &str, percentile: &str) -> Result<Totals> {
    // It counts messages and not time, so this aims at the job's duration.
    let count = (job.duration.as_secs_f64() / (8e-6 + job.size as f64 / 4e9)) as u64;
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let start = |server: &[&str]| {
        let mut command = Command::new("ucx_perftest");
        command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo");
        if job.test == Test::Stream && job.is_small() {
            // It writes each message by itself, so it gains from the kernel gathering them.
            command.env("UCX_TCP_NODELAY", "n");
        }
        command.args(server).args(["-f", "-v", "-t", test, "-R", percentile]);
        let numbers =
            [("-p", port.into()), ("-s", job.size as u64), ("-n", count), ("-w", count / 10)];
        for (flag, number) in numbers {
            command.arg(flag).arg(number.to_string());
        }
        Child::program(&mut command, "apt install ucx-utils")
    };
    let server = start(&[])?;
    wait_for_listener(port)?;
    let lines = start(&["127.0.0.1"])?.finish()?;
    server.finish()?;
    let totals = lines.iter().rev().find_map(|line| totals(line));
    totals.with_context(|| format!("ucx_perftest printed no totals: {lines:?}"))
}

fn totals(line: &str) -> Option<Totals> {
    let numbers: Option<Vec<f64>> = line.split(',').map(|it| it.trim().parse().ok()).collect();
    match numbers?[..] {
        [_, half_us, .., messages_per_second] => Some(Totals { half_us, messages_per_second }),
        _ => None,
    }
}

/// The server says nothing in time, and would take a probing connection for its client.
fn wait_for_listener(port: u16) -> Result<()> {
    let (entry, start) = (format!(":{port:04X} 00000000:0000 0A"), Instant::now());
    while !fs::read_to_string("/proc/net/tcp")?.contains(&entry) {
        ensure!(start.elapsed().as_secs() < 10, "ucx_perftest does not listen on port {port}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
