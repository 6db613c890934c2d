//! Mixed load and faults for a long time, under which no process may keep growing.
//!
//! ```text
//! this process ─┬─ Load ───────────────────┬─▶ the echo peer    (messages and RMA, each transport)
//!               ├─ a victim's Load, killed ┴─▶ the cache server (puts, loads, fetches, drops)
//!               └─ a seed of the cache's model, with a server of its own
//! ```

mod echo;
mod growth;
mod load;
mod stopwatch;

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use std::{mem, process, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ferrow::socket::Settings;
use ferrow::{Address, EndReason, RmaError, SendError, Transports, cache, runtime};
use ferrow_testkit::{Cut, Proxy, pattern};

pub(crate) use self::echo::Echo;
use self::growth::{FEWEST_SAMPLES, Sampler};
use self::load::Load;
pub(crate) use self::load::Victim;
use self::stopwatch::Stopwatch;
use crate::cache::{Episode, Serve, Tally};
use crate::role::{self, Role};

/// Lets connections that are ending end, before the processes are measured.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Soak {
    /// How long to run, not counting time spent suspended. It makes eight rounds at least
    #[arg(long, value_name = "N", default_value_t = 20)]
    minutes: u32,
    /// Where the load and the faults start from
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// The libfabric provider to add to tcp, unix and shm, or "none"
    #[arg(long, value_name = "NAME", default_value = "tcp")]
    provider: String,
    /// Lose memory, a descriptor and a thread in every round, to see the soak fail
    #[arg(long)]
    leak: bool,
}

impl Soak {
    pub(crate) fn run(self) -> Result<()> {
        let directory = tempfile::tempdir()?;
        let at = |scheme, file| format!("{scheme}://{}", directory.path().join(file).display());
        let mut arguments: Vec<String> =
            vec!["echo".into(), "tcp://127.0.0.1:0".into(), at("unix", "u"), at("shm", "s")];
        arguments.extend(
            (self.provider != "none").then(|| format!("ofi+{}://127.0.0.1:0", self.provider)),
        );
        let mut echo = Role::start(&arguments)?;
        let mut serve = Serve {
            spill_directory: directory.path().join("spill"),
            memory_bytes: 16 << 20,
            addresses: vec![at("unix", "cache").parse()?, "tcp://127.0.0.1:0".parse()?],
        };
        let mut server = serve.start()?;
        let mut cuts = Rng::with_seed(self.seed);
        let proxy = Proxy::start(&echo.addresses[0], move || {
            Cut::after(cuts.u64(..2 << 20), cuts.u64(..2 << 20))
        })?;
        let addresses = [&server.addresses[..], &echo.addresses, &[proxy.address()]].concat();

        let mut samplers =
            [("soak", process::id()), ("echo peer", echo.id()), ("cache server", server.id())]
                .map(|(name, process)| Sampler::new(name, process));
        let (mut load, mut tally) = (Load::new("soak", &addresses)?, Tally::new());
        let (stopwatch, mut rounds) = (Stopwatch::start(), 0);
        while rounds < FEWEST_SAMPLES || stopwatch.elapsed().as_secs() / 60 < self.minutes.into() {
            let (seed, started) = (self.seed.wrapping_add(rounds as u64), stopwatch.elapsed());
            match round(seed, &mut load, &addresses, &mut tally) {
                // Timeouts go on running in a suspended process. Wrong bytes have no such excuse.
                Err(error) if is_lost_peer(&error) && stopwatch.was_suspended_near(started) => {
                    *tally.entry("round cut short by a suspension").or_default() += 1;
                }
                outcome => outcome.with_context(|| format!("in round {rounds}"))?,
            }
            if self.leak {
                mem::forget((pattern(seed, 16 << 20), File::open("/dev/null")?));
                thread::spawn(|| thread::sleep(Duration::MAX));
            }
            thread::sleep(PAUSE);
            samplers.iter_mut().try_for_each(Sampler::sample)?;
            rounds += 1;
        }
        [&mut echo, &mut server].into_iter().try_for_each(Role::kill)?;

        tally.insert("cut socket", proxy.cuts());
        tally.iter().for_each(|(kind, count)| println!("{count:>9}  {kind}"));
        println!("\n{rounds} rounds in {} s", stopwatch.elapsed().as_secs());
        let grown = growth::report(&samplers);
        ensure!(grown.is_empty(), "these keep growing: {}", grown.join(", "));
        Ok(())
    }
}

fn round(seed: u64, load: &mut Load, addresses: &[Address], tally: &mut Tally) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let arguments = ["victim".into(), seed.to_string()]
        .into_iter()
        .chain(addresses.iter().map(Address::to_string));
    let mut victim = Role::start(&Vec::from_iter(arguments))?;
    load.round(&mut random, tally)?;
    victim.kill()?;
    *tally.entry("killed client").or_default() += 1;

    for (host, port) in
        addresses.iter().filter(|it| it.scheme() == "tcp").filter_map(Address::host_and_port)
    {
        // The listener may hang up before the last byte.
        _ = TcpStream::connect((host, port))?.write_all(&pattern(seed, random.usize(..200)));
        *tally.entry("junk for a handshake").or_default() += 1;
    }
    Episode::run(seed, &mut Tally::new()).context("in the cache's model")?;
    *tally.entry("seed of the cache's model").or_default() += 1;
    Ok(())
}

fn is_lost_peer(error: &anyhow::Error) -> bool {
    use cache::Error::{Connect, Disconnected, TimedOut};
    error.downcast_ref().is_some_and(is_lost_connection)
        || matches!(
            error.downcast_ref(),
            Some(Connect { .. } | Disconnected { .. } | TimedOut { .. })
        )
}

/// Whether a peer's silence or absence explains `error`.
fn is_lost_connection(error: &runtime::Error) -> bool {
    use runtime::Error::{Ended, Rma, Send, TimedOut};
    match error {
        Ended { reason, .. } => matches!(
            reason,
            EndReason::Aborted
                | EndReason::PeerAborted(_)
                | EndReason::Refused(_)
                | EndReason::TimedOut
                | EndReason::KeepaliveLapsed
                | EndReason::PeerRestarted
                | EndReason::PeerLost(_)
        ),
        TimedOut | Send(SendError::Closed) | Rma(RmaError::NotOpen | RmaError::Interrupted(_)) => {
            true
        }
        _ => false,
    }
}

/// What a killed client leaves behind is given up soon, so that it does not hide a leak.
fn transports() -> Transports {
    role::transports().settings(Settings::default().reconnect_timeout(Duration::from_secs(5)))
}
