//! `ferrow perf`: round trips and streams between two processes, at any address.

mod borrowed;
mod channel;
mod client;
mod executor;
mod handles;
mod histogram;
mod payload;
mod polled;
mod protocol;
mod router;
mod server;

use std::time::Duration;

use anyhow::{Context, Result};
use ferrow::{ConnectionId, Event, Transport, text};
use indicatif::DecimalBytes;

use self::channel::{BUSY, Watchdog};
use self::client::Report;
use self::protocol::{Api, MAX_SIZE_BYTES, MAX_SPIN_US, Plan, Test};
use self::router::RouterFlag;
use crate::failure::{describe, with_help};
use crate::interrupt::Interrupt;
use crate::{duration, output, peers, size};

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
    flags: peers::Listen,
    /// Exit after one test
    #[arg(long)]
    once: bool,
    /// Say where it listens as JSON, on standard output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    router: RouterFlag,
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
    /// Write each message into a new loan, and read all of it in place
    #[arg(long)]
    loan: bool,
    /// How long a blocking call polls before it sleeps [default: 50us]
    #[arg(long, value_name = "TIME", value_parser = parse_spin)]
    spin: Option<u64>,
    /// How long to measure, after a warm-up of a tenth of that
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration::parse)]
    duration: Duration,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    router: RouterFlag,
    #[command(flatten)]
    flags: peers::Connect,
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
        let (transport, address) = self.flags.start(MAX_SIZE_BYTES)?;
        let mut transport = self.router.apply(transport)?;
        if self.json {
            output::print(serde_json::json!({ "address": address.to_string() }))?;
        } else {
            output::note(format_args!("listening on {address}"));
        }
        loop {
            let (id, plan) = next_request(&mut *transport, interrupt)?;
            let Some(caller) = transport.peer_info(id).map(|peer| peer.address) else { continue };
            let watchdog = Watchdog::new(interrupt, self.flags.peer.timeout);
            let outcome;
            (transport, outcome) = server::run(transport, id, &plan, watchdog)?;
            interrupt.check()?;
            match outcome.with_context(|| format!("the test from {caller} failed")) {
                outcome if self.once => return outcome,
                Ok(()) => output::note(format_args!("answered {caller}: {plan}")),
                Err(error) => output::note(describe(&error)),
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
        for event in interrupt.poll(transport)? {
            match &event {
                Event::Requested { connection, payload } if chosen.is_none() => {
                    match Plan::decode(payload) {
                        Ok(plan) => chosen = Some((*connection, plan)),
                        Err(why) => peers::reject(transport, &event, &why.to_string()),
                    }
                }
                _ => peers::reject(transport, &event, BUSY),
            }
        }
        if let Some(request) = chosen {
            return Ok(request);
        }
    }
}

impl Connect {
    fn run(self, interrupt: &Interrupt) -> Result<()> {
        let Self { test, size, api, loan, spin, duration, json, router, flags } = self;
        if spin.is_some() && api != Api::Blocking {
            let why = "the polled API always spins, and the async API never does";
            return Err(with_help(why, "give --spin with --api blocking"));
        }
        let plan = Plan { test, size, api, spin_us: spin, loan };
        let watchdog = Watchdog::new(interrupt, flags.peer.timeout);
        let transport = router.apply(flags.transport(MAX_SIZE_BYTES)?)?;
        let report = client::run(transport, &flags, plan, duration, watchdog)?;
        if json { output::print(serde_json::to_string(&report)?) } else { show(&report) }
    }
}

fn show(report: &Report) -> Result<()> {
    let round_trip = (report.round_trip_us.zip(report.round_trip_p99_us))
        .map(|(median, p99)| ("round trip", format!("{median:.2} µs median, {p99:.2} µs p99")));
    let messages = match report.messages_per_second {
        rate @ ..100.0 => format!("{rate:.2}"),
        rate => text::count(rate as u64),
    };
    let bytes = DecimalBytes(report.bytes_per_second as u64);
    let rows = [
        Some(("test", report.plan.to_string())),
        Some(("traffic", if report.encrypted { "encrypted" } else { "not encrypted" }.into())),
        round_trip,
        Some(("rate", format!("{messages} messages/s, {bytes}/s"))),
        Some(("CPU", format!("{:.3} µs a message, both sides", report.cpu_us_per_message))),
    ];
    output::table(rows.into_iter().flatten().map(|(name, value)| [name.into(), value]))
}

fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = usize::try_from(size::parse(text)?).ok();
    bytes.filter(|&bytes| bytes <= MAX_SIZE_BYTES).ok_or("the most is 1GiB".into())
}

fn parse_spin(text: &str) -> Result<u64, String> {
    let micros = duration::parse(text)?.as_micros() as u64;
    (micros <= MAX_SPIN_US).then_some(micros).ok_or("the most is 100ms; write 50us, say".into())
}
