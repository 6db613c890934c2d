//! `ferrow demo`: the main job from end to end, on a private server.
//!
//! This process loads the rows, and keeps them in a plain array as the baseline. The server and
//! each reader are this program again, started in a [`Role`].

mod baseline;
mod children;
mod epoch;
mod role;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::cache::{CacheInfo, Client, Error};
use ferrow::text;
use ferrow::{Secret, Transports};
use ferrow_os::memory_limit;

use self::baseline::PlainArray;
use self::children::{ChildProcess, Children};
use self::epoch::{Epoch, Plan};
use self::role::{Addresses, ReaderSettings, Role, ServerSettings};
use crate::failure::Help;
use crate::{output, progress, secret, source};

const CACHE: &str = "demo";
const LOCAL_READERS: usize = 4;
const TCP_READERS: usize = 2;
/// Each timed epoch has its own shuffle.
const SEEDS: [u64; 3] = [1, 2, 3];

#[derive(clap::Args)]
pub(crate) struct Demo {
    /// A folder, or a .npy or IDX file, gzipped or not [default: generated rows]
    path: Option<PathBuf>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(serde::Serialize)]
struct Results {
    rows: u64,
    data_bytes: u64,
    batch_rows: usize,
    plain_rows_per_second: u64,
    local_rows_per_second: u64,
    tcp_rows_per_second: u64,
    processes: usize,
    memory_bytes: u64,
}

impl Demo {
    pub(crate) fn run(self, program: &[OsString]) -> Result<()> {
        if let Some(role) = self.role {
            return role.run();
        }
        let results = self.measure(&Children::new(program)?)?;
        if self.json { output::print(serde_json::to_string(&results)?) } else { results.print() }
    }

    fn measure(&self, children: &Children) -> Result<Results> {
        let secret = secret::random_text()?;
        // The plain array takes as much again.
        let settings = ServerSettings { secret: secret.clone(), budget: memory_limit() / 3 };
        let mut server = children.start(Role::Server, &settings)?;
        let Addresses { local, tcp } = server.receive()?;
        let transports = Transports::new().secret(Secret::new(&secret)?);
        let (info, array) = self.load(&Client::connect(transports, &local.parse()?)?)?;

        let plan = Plan::new(info.rows, array.largest_row());
        let mut readers = Vec::new();
        for address in [vec![local; LOCAL_READERS], vec![tcp; TCP_READERS]].concat() {
            let settings = ReaderSettings { address, secret: secret.clone(), plan };
            readers.push(children.start(Role::Reader, &settings)?);
        }
        output::note(format_args!(
            "reading shuffled epochs in {LOCAL_READERS} local processes, and in {TCP_READERS} over TCP"
        ));
        let [plain, local, tcp] = time_epochs(plan, array, &mut readers)?;

        let others = readers.iter().chain([&server]).map(ChildProcess::id);
        let processes: Vec<u32> = others.chain([std::process::id()]).collect();
        let memory = processes.iter().map(|&id| ferrow_os::proportional_memory(id));
        let rate = |time: Duration| (info.rows as f64 / time.as_secs_f64()) as u64;
        Ok(Results {
            rows: info.rows,
            data_bytes: info.data_bytes,
            batch_rows: plan.batch_rows,
            plain_rows_per_second: rate(plain),
            local_rows_per_second: rate(local),
            tcp_rows_per_second: rate(tcp),
            processes: processes.len(),
            memory_bytes: memory.sum::<Result<_, _>>()?,
        })
    }

    /// Reads the source once, into both the cache and a plain array.
    fn load(&self, client: &Client) -> Result<(CacheInfo, PlainArray)> {
        let start = Instant::now();
        let (mut loader, mut array) = (client.load(CACHE)?, PlainArray::default());
        let sink: &mut source::Sink = &mut |layout, rows, bytes| {
            loader.push_from(layout, rows, array.recording(bytes))?;
            array.mark_rows(rows, layout.row_bytes());
            Ok(())
        };
        let filled = match &self.path {
            Some(path) => source::read(path, &progress::bar(), sink),
            None => {
                output::note("no PATH was given, so the rows are generated: random 28×28 images");
                baseline::generate(sink)
            }
        };
        let info = match filled.and_then(|()| Ok(loader.finish()?)) {
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(Error::Full { loaded_rows: Some(_), .. })
                ) =>
            {
                Err(error)
                    .help("the demo holds the rows twice; `ferrow cache load` holds them once")
            }
            info => info,
        }?;
        ensure!(
            info.rows > 0,
            "there are no rows to read in {:?}",
            self.path.clone().unwrap_or_default()
        );
        let (rows, size) = (output::count(info.rows, "row"), text::size(info.data_bytes));
        let seconds = start.elapsed().as_secs_f64();
        output::note(format_args!("loaded {rows}, {size}, in {seconds:.2} s"));
        Ok((info, array))
    }
}

/// The median time of an epoch for the plain array, a local reader and a reader over TCP.
fn time_epochs(
    plan: Plan,
    array: PlainArray,
    readers: &mut [ChildProcess],
) -> Result<[Duration; 3]> {
    let plain = |seed| plan.run(seed, |ids, out| Ok(array.gather(ids, out)));
    let check = |reader: &mut ChildProcess, expected: &Epoch| {
        let epoch: Epoch = reader.receive()?;
        ensure!(
            epoch.digest == expected.digest,
            "a reader got bytes that differ from the source's"
        );
        Ok(epoch.time)
    };

    // The first epoch maps the pages, in all readers at once.
    readers.iter().try_for_each(|reader| reader.send(&0))?;
    let expected = plain(0)?;
    readers.iter_mut().try_for_each(|reader| check(reader, &expected).map(drop))?;

    // The timed ones take turns, so that the results do not depend on the number of cores.
    let mut times = [(); 3].map(|()| Vec::new());
    for seed in SEEDS {
        let expected = plain(seed)?;
        times[0].push(expected.time);
        for (index, reader) in readers.iter_mut().enumerate() {
            reader.send(&seed)?;
            times[if index < LOCAL_READERS { 1 } else { 2 }].push(check(reader, &expected)?);
        }
    }
    Ok(times.map(|mut times| {
        times.sort();
        times[times.len() / 2]
    }))
}

impl Results {
    fn print(&self) -> Result<()> {
        let row = |reader: &str, rate: u64| {
            let ratio = rate as f64 / self.plain_rows_per_second as f64;
            let rate = text::count(rate);
            [reader.into(), format!("{rate:>11} rows/s"), format!("{ratio:.2}×")]
        };
        output::print(format_args!("\nShuffled batches of {}:", self.batch_rows))?;
        output::table([
            row("  a plain array, in process", self.plain_rows_per_second),
            row("  the cache, a local reader", self.local_rows_per_second),
            row("  the cache, a reader over TCP", self.tcp_rows_per_second),
        ])?;
        let (memory, copy) = (text::size(self.memory_bytes), text::size(self.data_bytes));
        output::print(format_args!(
            "\nAll {} processes together hold {memory} (summed PSS); one copy of the rows is {copy}.\n\
             Every byte of every epoch matched the source.",
            self.processes
        ))
    }
}
