//! The processes of a contender, and the lines of JSON that they exchange with it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

/// How long a child may take over one answer, or over exiting.
const PATIENCE: Duration = Duration::from_secs(120);

/// The suite whose roles [`Child::role`] starts.
pub(crate) static RUNNING_SUITE: Mutex<&str> = Mutex::new("");

/// The error of a contender that is not installed. It is reported, and the run goes on.
#[derive(Debug)]
pub struct Missing {
    /// The program or library that was not found.
    pub what: String,
    /// The command that installs it.
    pub install: String,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is missing; install it with `{}`", self.what, self.install)
    }
}

impl std::error::Error for Missing {}

/// A process that is killed when this is dropped, or when the run ends in any way.
pub struct Child {
    name: String,
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    /// Starts the running suite's role `name`, whose first [`hear`] returns `settings`.
    pub fn role(name: &str, settings: &impl Serialize) -> Result<Self> {
        // Unlike its path, this names the running program even after a rebuild.
        let mut command = Command::new("/proc/self/exe");
        command.args([*RUNNING_SUITE.lock(), "--role", name]);
        let mut child = Self::spawn(name.into(), &mut command)?;
        child.tell(settings)?;
        Ok(child)
    }

    /// Starts an outside program. If there is none, the error is a [`Missing`] with `install`.
    pub fn program(command: &mut Command, install: &str) -> Result<Self> {
        let what = command.get_program().to_string_lossy().into_owned();
        match Self::spawn(what.clone(), command) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Missing { what, install: install.into() }.into())
            }
            other => other.with_context(|| format!("cannot start {what}")),
        }
    }

    fn spawn(name: String, command: &mut Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = ferrow_os::die_with_parent(command).spawn()?;
        let output = BufReader::new(process.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Ok(Self { name, process, lines })
    }

    /// The process id, as for [`ferrow_os::proportional_memory`].
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Sends what the role's next [`hear`] returns.
    pub fn tell(&mut self, value: &impl Serialize) -> Result<()> {
        let input = self.process.stdin.as_mut().expect("it is open until `finish`");
        write_line(input, value).with_context(|| format!("cannot write to {}", self.name))
    }

    /// Waits for what the role passes to its next [`tell`].
    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.line()?;
        serde_json::from_str(&line).with_context(|| format!("{} said {line:?}", self.name))
    }

    /// Waits for the next line of standard output.
    pub fn line(&mut self) -> Result<String> {
        let line = self.line_by(Instant::now() + PATIENCE)?;
        line.with_context(|| format!("{} ended without an answer", self.name))
    }

    /// Waits for the role's last [`tell`], and for it to succeed.
    pub fn result<T: DeserializeOwned>(mut self) -> Result<T> {
        let value = self.hear()?;
        self.finish().map(|_| value)
    }

    /// Closes standard input, waits for the process to succeed, and returns its unread lines.
    pub fn finish(mut self) -> Result<Vec<String>> {
        drop(self.process.stdin.take());
        let deadline = Instant::now() + PATIENCE;
        let lines = std::iter::from_fn(|| self.line_by(deadline).transpose());
        let lines = lines.collect::<Result<_>>()?;
        loop {
            if let Some(status) = self.process.try_wait()? {
                ensure!(status.success(), "{} ended with {status}", self.name);
                return Ok(lines);
            }
            ensure!(Instant::now() < deadline, "{} did not exit in {PATIENCE:?}", self.name);
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn line_by(&self, deadline: Instant) -> Result<Option<String>> {
        match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Timeout) => bail!("{} did not answer in {PATIENCE:?}", self.name),
            line => Ok(line.ok()),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// In a role: waits for the settings, and after them for each [`Child::tell`].
pub fn hear<T: DeserializeOwned>() -> Result<T> {
    let line = io::stdin().lines().next().context("the contender has nothing more to say")??;
    Ok(serde_json::from_str(&line)?)
}

/// In a role: answers [`Child::hear`] or [`Child::result`].
pub fn tell(value: &impl Serialize) -> Result<()> {
    write_line(&mut io::stdout(), value)
}

/// The processor time that all threads of the calling process have used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).expect("Linux has this clock").into()
}

fn write_line(output: &mut impl Write, value: &impl Serialize) -> Result<()> {
    Ok(output.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_answers_and_is_gone_once_dropped() {
        let mut child = Child::program(&mut Command::new("cat"), "").unwrap();
        child.tell(&(7, "rows")).unwrap();
        assert_eq!(child.hear::<(u8, String)>().unwrap(), (7, "rows".into()));
        let entry = format!("/proc/{}", child.id());
        drop(child);
        assert!(!std::fs::exists(entry).unwrap());
    }

    #[test]
    fn a_child_that_fails_gives_no_result() {
        let child = Child::program(Command::new("sh").args(["-c", "echo 1; exit 3"]), "").unwrap();
        assert!(child.result::<u8>().unwrap_err().to_string().contains("exit status: 3"));
    }
}
