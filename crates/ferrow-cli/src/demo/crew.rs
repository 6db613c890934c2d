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

pub(super) struct Crew<'a> {
    program: &'a [OsString],
    children: Arc<Mutex<Vec<(Role, Child)>>>,
}

pub(super) struct Member<'a> {
    crew: &'a Crew<'a>,
    place: usize,
    role: Role,
    answers: BufReader<ChildStdout>,
}

impl<'a> Crew<'a> {
    pub(super) fn new(program: &'a [OsString]) -> Result<Self> {
        let crew = Self { program, children: Arc::default() };
        let children = Arc::clone(&crew.children);
        signals::on_stop(move |signal| {
            // Held to the end, so that the main thread cannot report the deaths as errors.
            let mut children = children.lock();
            dismiss(&mut children);
            signal.end_process();
        })?;
        Ok(crew)
    }

    pub(super) fn start(&self, role: Role, settings: &impl Serialize) -> Result<Member<'_>> {
        let (program, arguments) = self.program.split_first().context("no program to start")?;
        let mut command = Command::new(program);
        command.args(arguments).args(["demo", "--role", role.name()]);
        // In a group of its own, it is stopped by this process and not by the terminal.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        if role == Role::Reader {
            ferrow_os::die_with_parent(&mut command);
        }

        let mut children = self.children.lock();
        let mut child = command.spawn().with_context(|| format!("cannot start {program:?}"))?;
        let answers = BufReader::new(child.stdout.take().expect("it was piped"));
        let member = Member { crew: self, place: children.len(), role, answers };
        children.push((role, child));
        drop(children);
        member.tell(settings).map(|()| member)
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        dismiss(&mut self.children.lock());
    }
}

/// Readers go first. The server has files to remove, and does so when its input ends.
fn dismiss(children: &mut [(Role, Child)]) {
    for (role, child) in children.iter_mut().rev() {
        if *role == Role::Reader {
            _ = child.kill();
        }
        drop(child.stdin.take());
        _ = child.wait();
    }
}

impl Member<'_> {
    pub(super) fn id(&self) -> u32 {
        self.crew.children.lock()[self.place].1.id()
    }

    pub(super) fn tell(&self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        let children = self.crew.children.lock();
        let mut input = children[self.place].1.stdin.as_ref().with_context(|| self.gone())?;
        input.write_all(line.as_bytes()).with_context(|| self.gone())
    }

    pub(super) fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, self.gone());
        Ok(serde_json::from_str(&line)?)
    }

    fn gone(&self) -> String {
        format!("the demo's {} ended early", self.role.name())
    }
}
