//! `ferrow cache start` and `stop`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use ferrow::cache::{Client, Error, Member, local_directory};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout};
use procfs::ProcError;
use procfs::process::Process;

use super::location::ServerFlags;
use super::serve::Serve;
use crate::output;

/// How long a server that has closed its connections may take to give its memory back.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Start {
    #[command(flatten)]
    serve: Serve,
    /// Append the log here [default: cache.log, beside the local socket]
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// Be the server, and not the process that starts it.
    #[arg(long, hide = true)]
    detached: bool,
}

impl Start {
    /// The server shares this process's standard error until it is ready, and so reports its own
    /// errors.
    pub(super) fn run(self, invocation: &[OsString]) -> Result<()> {
        if self.detached {
            return self.run_detached();
        }
        let mut command = Command::new(&invocation[0]);
        command.args(&invocation[1..]).arg("--detached").stdout(Stdio::piped());
        let mut server = command.spawn().context("cannot start the server")?;
        let mut lines = BufReader::new(server.stdout.take().expect("it was piped")).lines();
        if lines.next().is_none() {
            bail!("the server did not start ({})", server.wait()?);
        }
        Ok(())
    }

    fn run_detached(self) -> Result<()> {
        let path =
            self.log_file.map_or_else(|| local_directory().map(|it| it.join("cache.log")), Ok)?;
        let log = File::options().append(true).create(true).mode(0o600).open(&path);
        let log = log.with_context(|| format!("cannot open the log {path:?}"))?;
        self.serve.run(|| {
            let process = std::process::id();
            output::note(format_args!(
                "process {process} logs to {path:?}; `ferrow cache stop` ends it"
            ));
            // Up to here Ctrl-C reaches it along with its starter.
            ferrow_os::detach_as_shared_server()?;
            env::set_current_dir("/")?;
            let null = File::options().read(true).write(true).open("/dev/null")?;
            dup2_stdin(&null).and(dup2_stderr(log))?;
            output::print("ready")?;
            Ok(dup2_stdout(null)?)
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Stop {
    #[command(flatten)]
    server: ServerFlags,
}

impl Stop {
    pub(super) fn run(self) -> Result<()> {
        let start = Instant::now();
        let (count, local) = match self.server.connect() {
            Ok(client) => stop_members(&client)?,
            Err(error) => {
                (1, vec![error.downcast_ref().and_then(stop_other_version).ok_or(error)?])
            }
        };
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while local.iter().any(|&process| is_server(process)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let which = if count == 1 { "the server".into() } else { output::count(count, "server") };
        output::note(format_args!("stopped {which} in {:.2} s", start.elapsed().as_secs_f64()));
        Ok(())
    }
}

/// Stops the servers that answer. Returns how many they are, and the processes of the local ones.
fn stop_members(client: &Client) -> Result<(u64, Vec<i32>)> {
    let (mut count, mut local) = (0, Vec::new());
    for Member { address, client, .. } in client.members() {
        count += u64::from(client.is_ok());
        // Seen from another machine or container, that number is some other process's.
        if let Some(client) = client.ok().filter(|_| address.path().is_some()) {
            local.push(client.server_info()?.pid.cast_signed());
        }
    }
    local.retain(|&process| is_server(process));
    client.stop_server()?;
    Ok((count, local))
}

/// A local server that has outlived an upgrade takes no requests, but stops in order on SIGTERM.
/// Returns its process, if `error` is from such a server and it was signalled.
fn stop_other_version(error: &Error) -> Option<i32> {
    let Error::Connect { address, .. } = error else { return None };
    let socket = address.path().filter(|_| error.is_other_version())?;
    let process = ferrow_os::listening_process(socket)?.cast_signed();
    let process = is_server(process).then_some(process)?;
    kill(Pid::from_raw(process), Signal::SIGTERM).ok().map(|()| process)
}

/// Whether `process` runs this program's server. One that has exited has no command line.
fn is_server(process: i32) -> bool {
    match Process::new(process).and_then(|process| process.cmdline()) {
        Ok(words) => {
            words.windows(2).any(|it| it == ["cache", "serve"] || it == ["cache", "start"])
        }
        // One whose arguments are not UTF-8 may be the server.
        Err(error) => matches!(error, ProcError::Io(it, _) if it.kind() == ErrorKind::InvalidData),
    }
}
