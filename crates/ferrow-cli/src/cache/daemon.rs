//! `ferrow cache start` and `stop`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use ferrow::cache::{Member, local_directory};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::location::ServerFlags;
use super::serve::Serve;
use crate::output;

/// How long a server that has closed its connections may take to give its memory back.
const EXIT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Start {
    #[command(flatten)]
    serve: Serve,
    /// Append the log here [default: cache.log, beside the local socket]
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// This process is the one that stays.
    #[arg(long, hide = true)]
    detached: bool,
}

impl Start {
    /// The server shares this process's standard error until it is ready, and so speaks for itself.
    pub(super) fn run(self, invocation: &[OsString]) -> Result<()> {
        if self.detached {
            return self.stay();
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

    fn stay(self) -> Result<()> {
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
            setsid()?;
            env::set_current_dir("/")?;
            let nothing = File::options().read(true).write(true).open("/dev/null")?;
            dup2_stdin(&nothing).and(dup2_stderr(log))?;
            output::print("ready")?;
            Ok(dup2_stdout(nothing)?)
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
        let client = self.server.connect()?;
        let (start, mut near, mut count) = (Instant::now(), Vec::new(), 0);
        for Member { address, client, .. } in client.members() {
            count += u64::from(client.is_ok());
            // Seen from another machine or container, that number is some other process's.
            if let Some(client) = client.ok().filter(|_| address.path().is_some()) {
                near.push(client.server_info()?.pid);
            }
        }
        near.retain(|&process| is_server(process));
        client.stop_server()?;
        let deadline = Instant::now() + EXIT_PATIENCE;
        while near.iter().any(|&process| is_server(process)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let which = if count == 1 { "the server".into() } else { output::count(count, "server") };
        output::note(format_args!("stopped {which} in {:.2} s", start.elapsed().as_secs_f64()));
        Ok(())
    }
}

/// Whether `process` runs this program's server. One that has exited has no command line.
fn is_server(process: u32) -> bool {
    let command = fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    command.windows(12).any(|words| words == b"\0cache\0serve" || words == b"\0cache\0start")
}
