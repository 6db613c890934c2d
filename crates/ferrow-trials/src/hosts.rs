//! Several hosts on one machine, as `ci/hosts.sh` makes them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci/hosts.sh");

/// Network namespaces on one bridge, numbered from 0. They end, and so does whatever runs in them,
/// when this is dropped or its process dies.
#[derive(Debug)]
pub struct Hosts {
    script: Child,
    answers: BufReader<ChildStdout>,
    /// For each host its address, and then the words that start a command there.
    hosts: Vec<Vec<String>>,
}

impl Hosts {
    /// Makes `count` hosts. This takes root, or a kernel that allows user namespaces.
    pub fn new(count: usize) -> Result<Self> {
        let mut command = Command::new(SCRIPT);
        command.arg(count.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut script = command.spawn().with_context(|| format!("cannot run {SCRIPT}"))?;
        let answers = BufReader::new(script.stdout.take().expect("it is piped"));
        let mut made = Self { script, answers, hosts: Vec::new() };
        for _ in 0..count {
            let words = made.answer()?.split_whitespace().map(String::from).collect();
            made.hosts.push(words);
        }
        Ok(made)
    }

    /// The IP address of `host`.
    pub fn address(&self, host: usize) -> &str {
        &self.hosts[host][0]
    }

    /// A command that runs `program` on `host`. The child is the program itself.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&self.hosts[host][1]);
        command.args(&self.hosts[host][2..]).arg(program);
        command
    }

    /// From now on packets in this one direction vanish, and the sender is not told.
    pub fn drop_packets(&mut self, from: usize, to: usize) -> Result<()> {
        self.order(&format!("drop {} {}", self.address(from), self.address(to)))
    }

    /// All packets arrive again.
    pub fn heal(&mut self) -> Result<()> {
        self.order("heal")
    }

    fn order(&mut self, order: &str) -> Result<()> {
        writeln!(self.script.stdin.as_ref().expect("it is piped"), "{order}")?;
        self.answer().map(drop)
    }

    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "{SCRIPT} failed: see its message");
        Ok(line)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        _ = self.script.wait();
    }
}
