//! Starts the demo's processes, and sees that none outlives it.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::role::Role;
use crate::signals;

pub(super) struct Children<'a> {
    program: &'a [OsString],
    running: Arc<Mutex<Vec<(Role, Child)>>>,
}

pub(super) struct ChildProcess<'a> {
    children: &'a Children<'a>,
    index: usize,
    role: Role,
    output: BufReader<ChildStdout>,
}

impl<'a> Children<'a> {
    pub(super) fn new(program: &'a [OsString]) -> Result<Self> {
        let children = Self { program, running: Arc::default() };
        let running = Arc::clone(&children.running);
        signals::on_stop(move |signal| {
            // Held to the end, so that the main thread cannot report the deaths as errors.
            let mut running = running.lock();
            stop_all(&mut running);
            signal.end_process();
        })?;
        Ok(children)
    }

    pub(super) fn start(&self, role: Role, settings: &impl Serialize) -> Result<ChildProcess<'_>> {
        let (program, arguments) = self.program.split_first().context("no program to start")?;
        let mut command = Command::new(program);
        command.args(arguments).args(["demo", "--role", role.name()]);
        // In a group of its own, it is stopped by this process and not by the terminal.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        if role == Role::Reader {
            ferrow_os::die_with_parent(&mut command);
        }

        let mut running = self.running.lock();
        let mut child = command.spawn().with_context(|| format!("cannot start {program:?}"))?;
        let output = BufReader::new(child.stdout.take().expect("it was piped"));
        let process = ChildProcess { children: self, index: running.len(), role, output };
        running.push((role, child));
        drop(running);
        process.send(settings).map(|()| process)
    }
}

impl Drop for Children<'_> {
    fn drop(&mut self) {
        stop_all(&mut self.running.lock());
    }
}

/// Readers go first. The server has files to remove, and does so when its input ends.
fn stop_all(running: &mut [(Role, Child)]) {
    for (role, child) in running.iter_mut().rev() {
        if *role == Role::Reader {
            _ = child.kill();
        }
        drop(child.stdin.take());
        _ = child.wait();
    }
}

impl ChildProcess<'_> {
    pub(super) fn id(&self) -> u32 {
        self.children.running.lock()[self.index].1.id()
    }

    pub(super) fn send(&self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        let running = self.children.running.lock();
        let mut input = running[self.index].1.stdin.as_ref().with_context(|| self.gone())?;
        input.write_all(line.as_bytes()).with_context(|| self.gone())
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, self.gone());
        Ok(serde_json::from_str(&line)?)
    }

    fn gone(&self) -> String {
        format!("the demo's {} ended early", self.role.name())
    }
}
