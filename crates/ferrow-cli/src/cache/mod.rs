//! `ferrow cache`.

mod cat;
mod location;
mod manage;
mod serve;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use ferrow::EndReason;
use ferrow::cache::Error;
use indicatif::HumanBytes;

use self::location::ServerFlags;
use crate::{output, progress, source};

const SEE_THE_LIST: &str = "`ferrow cache list` shows the caches";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run the server, until Ctrl-C or SIGTERM
    Serve(serve::Serve),
    /// Load a folder, a .npy file or an IDX file as a new cache
    Load(Load),
    /// Write the data of rows to standard output
    Cat(cat::Cat),
    /// List the caches
    List(manage::List),
    /// Describe one cache
    Stat(manage::Stat),
    /// Remove a cache, and free its memory
    Drop(manage::Remove),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.run(),
            Self::Load(load) => load.run(),
            Self::Cat(cat) => cat.run(),
            Self::List(list) => list.run(),
            Self::Stat(stat) => stat.run(),
            Self::Drop(remove) => remove.run(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Load {
    /// The new cache's name
    name: String,
    /// A folder (a row for each file), or a .npy or IDX file, gzipped or not (a row for each
    /// first index); - reads such a file from standard input
    path: PathBuf,
    /// Describe the loaded cache as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Load {
    fn run(self) -> Result<()> {
        let start = Instant::now();
        let mut loader = self.server.connect()?.load(&self.name)?;
        source::read(&self.path, &progress::bar(), &mut |layout, rows, bytes| {
            Ok(loader.push_from(layout, rows, bytes)?)
        })?;
        let info = loader.finish()?;
        if self.json {
            return output::print(manage::to_json(&info));
        }
        let (rows, size) = (output::count(info.rows, "row"), HumanBytes(info.data_bytes));
        let seconds = start.elapsed().as_secs_f64();
        output::note(format_args!("loaded {:?}: {rows}, {size}, in {seconds:.2} s", info.name));
        Ok(())
    }
}

/// The way out of `error`, in this program's commands and flags.
pub(crate) fn help(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Connect { reason: EndReason::Refused(_), .. } => {
            "start a server with `ferrow cache serve`, or name one with --server or FERROW_SERVER"
        }
        Error::Connect { address, reason: EndReason::Unauthorized(_) }
            if address.path().is_none() =>
        {
            "give the server's secret, with --secret-file or in FERROW_SECRET"
        }
        Error::NoSuchCache { .. } => SEE_THE_LIST,
        Error::NoSuchRow { .. } => "ids start at 0, and `ferrow cache stat` counts the rows",
        Error::NameTaken { .. } => "choose another name, or `ferrow cache drop` this one first",
        Error::BudgetReached { .. } => "start the server with a larger --memory, or drop a cache",
        _ => return error.help(),
    })
}
