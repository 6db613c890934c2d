//! `ferrow perf`: round trips and streams between two processes, at any address.

mod answer;
mod channel;
mod loan;
mod measure;
mod plan;
mod routing;

use std::time::Duration;

use anyhow::{Context, Result};
use ferrow::{ConnectionId, Event, Transport};
use indicatif::{DecimalBytes, HumanCount};

use self::channel::{BUSY, Watch};
use self::measure::Report;
use self::plan::{Api, LARGEST_SIZE, LONGEST_SPIN_US, Plan, Test};
use self::routing::Routing;
use crate::failure::with_help;
use crate::interrupt::Interrupt;
use crate::{duration, output, sides, size};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Answer tests, one at a time, until stopped
    Listen(Listen),
    /// Choose a test, run it against a listener, and report
    Connect(Connect),
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Listen {
    #[command(flatten)]
    side: sides::Listen,
    /// Exit after one test
    #[arg(long)]
    once: bool,
    /// Say where it listens as JSON, on standard output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    routing: Routing,
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Connect {
    /// What to measure
    #[arg(long, default_value = "latency")]
    test: Test,
    /// The size of each message, from 0 to 1GiB
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true)]
    size: usize,
    /// How both sides wait
    #[arg(long, default_value = "polled")]
    api: Api,
    /// How long a blocking call polls before it sleeps [default: 50us, or 0 with one CPU]
    #[arg(long, value_name = "TIME", value_parser = parse_spin)]
    spin: Option<u64>,
    /// How long to measure, after a warm-up of a tenth of that
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration::parse)]
    duration: Duration,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    routing: Routing,
    #[command(flatten)]
    side: sides::Connect,
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        Interrupt::around(|interrupt| match self {
            Self::Listen(listen) => listen.run(interrupt),
            Self::Connect(connect) => connect.run(interrupt),
        })
    }
}

impl Listen {
    fn run(self, interrupt: &Interrupt) -> Result<()> {
        let (transport, address) = self.side.start(LARGEST_SIZE)?;
        let mut transport = self.routing.apply(transport)?;
        if self.json {
            output::print(serde_json::json!({ "address": address.to_string() }))?;
        } else {
            output::note(format_args!("listening on {address}"));
        }
        loop {
            let (id, plan) = next_request(&mut *transport, interrupt)?;
            let Some(caller) = transport.peer_info(id).map(|peer| peer.address) else { continue };
            let watch = Watch::new(interrupt, self.side.peer.timeout);
            let outcome;
            (transport, outcome) = answer::run(transport, id, &plan, watch)?;
            interrupt.check()?;
            match outcome.with_context(|| format!("the test from {caller} failed")) {
                outcome if self.once => return outcome,
                Ok(()) => output::note(format_args!("answered {caller}: {plan}")),
                Err(error) => output::note(format_args!("{error:#}")),
            }
        }
    }
}

fn next_request(
    transport: &mut dyn Transport,
    interrupt: &Interrupt,
) -> Result<(ConnectionId, Plan)> {
    loop {
        let mut chosen = None;
        for event in interrupt.turn(transport)? {
            match &event {
                Event::Requested { connection, payload } if chosen.is_none() => {
                    match Plan::decode(payload) {
                        Ok(plan) => chosen = Some((*connection, plan)),
                        Err(why) => sides::turn_away(transport, &event, &why.to_string()),
                    }
                }
                _ => sides::turn_away(transport, &event, BUSY),
            }
        }
        if let Some(request) = chosen {
            return Ok(request);
        }
    }
}

impl Connect {
    fn run(self, interrupt: &Interrupt) -> Result<()> {
        let Self { test, size, api, spin, duration, json, routing, side } = self;
        if spin.is_some() && api == Api::Polled {
            return Err(with_help(
                "the polled API always spins",
                "give --spin with --api blocking",
            ));
        }
        let plan = Plan { test, size, api, spin_us: spin };
        let watch = Watch::new(interrupt, side.peer.timeout);
        let transport = routing.apply(side.transport(LARGEST_SIZE)?)?;
        let report = measure::run(transport, &side, plan, duration, watch)?;
        if json { output::print(serde_json::to_string(&report)?) } else { show(&report) }
    }
}

fn show(report: &Report) -> Result<()> {
    let round_trip = (report.round_trip_us.zip(report.round_trip_p99_us))
        .map(|(median, p99)| ("round trip", format!("{median:.2} µs median, {p99:.2} µs p99")));
    let messages = match report.messages_per_second {
        rate @ ..100.0 => format!("{rate:.2}"),
        rate => HumanCount(rate as u64).to_string(),
    };
    let bytes = DecimalBytes(report.bytes_per_second as u64);
    let rows = [
        Some(("test", report.plan.to_string())),
        round_trip,
        Some(("rate", format!("{messages} messages/s, {bytes}/s"))),
        Some(("CPU", format!("{:.3} µs a message, both sides", report.cpu_us_per_message))),
    ];
    output::table(rows.into_iter().flatten().map(|(name, value)| [name.into(), value]))
}

fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = usize::try_from(size::parse(text)?).ok();
    bytes.filter(|&bytes| bytes <= LARGEST_SIZE).ok_or("the most is 1GiB".into())
}

fn parse_spin(text: &str) -> Result<u64, String> {
    let micros = duration::parse(text)?.as_micros() as u64;
    (micros <= LONGEST_SPIN_US).then_some(micros).ok_or("the most is 100ms; write 50us, say".into())
}
