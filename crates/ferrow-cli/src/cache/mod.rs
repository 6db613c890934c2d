//! `ferrow cache`.

mod admin;
mod cat;
mod configure;
mod daemon;
mod describe;
mod load;
mod location;
mod members;
mod pattern;
mod removal;
mod selection;
mod serve;
mod session;
mod usage;

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::Result;
use ferrow::EndReason;
use ferrow::cache::{Decline, Directory, Error, Missing, Rejection};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run the server, until Ctrl-C or SIGTERM
    Serve(serve::Serve),
    /// Start the server in the background, and wait until it is ready
    Start(daemon::Start),
    /// Stop the server, and wait until it has flushed and gone
    Stop(daemon::Stop),
    /// Give a running server larger budgets, or its first spill directory
    Configure(configure::Configure),
    /// Describe the server, and time a heartbeat
    Info(describe::Info),
    /// Load a folder, a .npy file or an IDX file as a new cache
    Load(load::Load),
    /// Write the data of rows to standard output
    Cat(cat::Cat),
    /// List the caches
    List(describe::List),
    /// Describe one cache
    Stat(describe::Stat),
    /// List the ids that have no row
    Missing(admin::Missing),
    /// Print the schema that a cache's rows must fit
    Schema(admin::CacheArgs),
    /// Wait until a cache has finished loading
    Wait(admin::Wait),
    /// Switch the writing of rows to a cache off or on
    Writing(admin::Writing),
    /// Wait until every row in the spill directory is durable
    Flush(admin::Flush),
    /// Remove caches by name or pattern, and free their memory and disk
    Drop(removal::Drop),
    /// Remove the recomputable caches that nobody has open
    Prune(removal::Prune),
    /// Create, list and drop sessions, which are groups of caches
    #[command(subcommand)]
    Session(session::Command),
}

impl Command {
    /// `invocation` is the whole command line that would run this command again.
    pub(crate) fn run(self, invocation: &[OsString]) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.run(|| Ok(())),
            Self::Start(start) => start.run(invocation),
            Self::Stop(stop) => stop.run(),
            Self::Configure(configure) => configure.run(),
            Self::Info(info) => info.run(),
            Self::Load(load) => load.run(),
            Self::Cat(cat) => cat.run(),
            Self::List(list) => list.run(),
            Self::Stat(stat) => stat.run(),
            Self::Missing(missing) => missing.run(),
            Self::Schema(cache) => cache.print_schema(),
            Self::Wait(wait) => wait.run(),
            Self::Writing(writing) => writing.run(),
            Self::Flush(flush) => flush.run(),
            Self::Drop(drop) => drop.run(),
            Self::Prune(prune) => prune.run(),
            Self::Session(command) => command.run(),
        }
    }
}

/// The way out of `error`, in this program's commands and flags.
pub(crate) fn help(error: &Error) -> Option<&'static str> {
    const SHARE: &str = "run as the server's user, or start it with --group and one of your groups";
    Some(match error {
        Error::Connect { reason: EndReason::Refused(why), .. } if why.contains("denied") => SHARE,
        Error::Connect { reason: EndReason::Refused(_), .. } => {
            "start a server with `ferrow cache serve` or `start`, or name one with --server or \
             FERROW_SERVER"
        }
        Error::Connect { reason: EndReason::Unauthorized(why), .. }
            if why.contains("plaintext") =>
        {
            "give --plaintext to both the server and this command, or to neither"
        }
        Error::Connect { address, reason: EndReason::Unauthorized(_), .. } => {
            match address.path() {
                None => "give the server's secret, with --secret-file or in FERROW_SECRET",
                Some(_) => SHARE,
            }
        }
        Error::NotFound(Missing::Session(_)) => {
            "`ferrow cache session list` shows them, and `create` makes one"
        }
        Error::NotFound(Missing::Cache(_)) => "`ferrow cache list` shows the caches",
        Error::Ambiguous { .. } => "choose one with --fingerprint; `ferrow cache list` shows all",
        Error::NotFound(Missing::Row(..)) => {
            "ids start at 0; see `ferrow cache stat` and `missing`"
        }
        Error::NotFound(Missing::Share(..)) => {
            "`ferrow cache stat` shows each member; bring it back, or drop the cache with \
             --give-up-lost-members and load it again"
        }
        Error::Rejected { reason: Rejection::Standalone(_), .. } => {
            "`ferrow cache drop` it with only that --server, or choose another name"
        }
        Error::Rejected { reason: Rejection::NameTaken, .. } => {
            "choose another name, or `ferrow cache drop` this one first"
        }
        Error::StillLoading(_) => "`ferrow cache wait` returns once the load has finished",
        Error::Rejected { reason: Rejection::NoSpillDirectory, .. } => {
            "run `ferrow cache configure --spill-dir DIR`, or leave out --spill"
        }
        Error::Full { reason, .. } => match reason {
            Decline::MemoryBudget(_) => {
                "run `ferrow cache configure` with a larger --memory or a --spill-dir, or drop a cache"
            }
            Decline::CacheLimit(_) => "give a larger --memory-limit, or let the cache spill",
            Decline::DiskBudget(_) => {
                "run `ferrow cache configure` with a larger --disk, or drop a cache"
            }
            Decline::DiskFailed(_) => "free space on that disk, drop a cache, or use --no-spill",
            Decline::Descriptors(_) => "drop a cache, or raise the server's `ulimit -n`",
            _ => "free some memory, or run `ferrow cache configure --spill-dir DIR`",
        },
        Error::Io { directory: Some(Directory::Spill), source, .. } => match source.kind() {
            ErrorKind::ResourceBusy => "stop that server, or give --spill-dir another directory",
            ErrorKind::Unsupported => "use the newer ferrow, or give --spill-dir another directory",
            _ => "give --spill-dir a directory that you can write to",
        },
        _ => return error.help(),
    })
}
