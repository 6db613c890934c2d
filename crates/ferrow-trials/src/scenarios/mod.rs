//! `cargo xtask scenarios`: the test kit's driver, on each of Ferrow's transports.

mod launcher;
mod worker;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use ferrow_testkit::scenario::{Driver, Script};

use self::launcher::Target;
pub(crate) use self::worker::Worker;

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Scenarios {
    /// How many seeds to run [default: 10000 in the simulator, else 200]
    #[arg(long, value_name = "N")]
    seeds: Option<u64>,
    /// The first seed
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// sim, tcp, unix, shm, oob, router or ofi+PROVIDER
    #[arg(long, value_name = "NAME", default_value = "sim")]
    transport: Target,
    /// Run this script, and print its trace
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seed", "seeds"])]
    script: Option<PathBuf>,
    /// Print the script of the first seed, and run nothing
    #[arg(long, conflicts_with_all = ["script", "seeds"])]
    print: bool,
}

impl Scenarios {
    pub(crate) fn run(self) -> Result<()> {
        if self.print {
            return Ok(write!(io::stdout(), "{}", Script::generate(self.seed))?);
        }
        let mut driver = self.transport.driver()?;
        show_only_the_first_panic();
        match &self.script {
            Some(path) => replay(&mut driver, path),
            None => self.run_seeds(&mut driver),
        }
    }

    fn run_seeds(&self, driver: &mut Driver) -> Result<()> {
        let target = &self.transport;
        let count = self.seeds.unwrap_or(if *target == Target::Simulator { 10_000 } else { 200 });
        let end = self.seed.checked_add(count).context("the last seed is past 2^64")?;
        let started = Instant::now();
        let result = driver.check(self.seed..end);
        let seconds = started.elapsed().as_secs_f64();

        let mut output = io::stdout();
        write!(output, "{}", driver.coverage())?;
        result.map_err(|failure| {
            let replay = format!("cargo xtask scenarios --transport {target} --script FILE");
            anyhow!("{failure}\nTo replay it, save the script and run: {replay}")
        })?;
        let unreached = driver.coverage().unreached();
        if !unreached.is_empty() {
            writeln!(output, "not reached: {}", unreached.join(", "))?;
        }
        let (seeds, rate) = (self.seed..end, count as f64 / seconds);
        writeln!(
            output,
            "seeds {seeds:?} passed on {target} in {seconds:.1} s, {rate:.0} a second"
        )?;
        Ok(())
    }
}

fn replay(driver: &mut Driver, path: &Path) -> Result<()> {
    let read = || -> Result<Script> {
        let mut text = String::new();
        let bytes =
            std::fs::File::open(path)?.take(MAX_SCRIPT_BYTES + 1).read_to_string(&mut text)?;
        anyhow::ensure!(bytes as u64 <= MAX_SCRIPT_BYTES, "it is over {MAX_SCRIPT_BYTES} bytes");
        Ok(text.parse()?)
    };
    let script = read().with_context(|| format!("cannot read the script {path:?}"))?;
    let result = driver.run(&script);
    write!(io::stdout(), "{}", result.as_ref().unwrap_or_else(|failure| failure.trace()))?;
    result.map(drop).map_err(|failure| anyhow!("{failure}"))
}

/// Shrinking repeats a simulated worker's panic hundreds of times.
fn show_only_the_first_panic() {
    let (show, first) = (std::panic::take_hook(), std::sync::Once::new());
    std::panic::set_hook(Box::new(move |panic| first.call_once(|| show(panic))));
}
