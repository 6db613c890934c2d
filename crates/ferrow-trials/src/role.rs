//! Other processes of this program, which play a part in a trial.

use std::io::{self, BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{env, process, thread};

use anyhow::{Result, ensure};
use ferrow::{Address, Secret, Transports};

const SIGKILL: i32 = 9;

/// A running process. It is killed when this is dropped, and leaves when its parent dies.
pub(crate) struct Role {
    child: Child,
    /// Where it listens.
    pub(crate) addresses: Vec<Address>,
}

impl Role {
    /// Returns once the process has called [`announce`].
    pub(crate) fn start(arguments: &[String]) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut role, mut line) = (Self { child, addresses: Vec::new() }, String::new());
        BufReader::new(role.child.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
        ensure!(!line.is_empty(), "`{}` did not start", arguments.join(" "));
        role.addresses = line
            .split_terminator(['\t', '\n'])
            .skip(1)
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        Ok(role)
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Fails if it has ended by itself.
    pub(crate) fn kill(&mut self) -> Result<()> {
        let status = self.child.try_wait()?;
        ensure!(status.is_none(), "process {} has ended by itself: {status:?}", self.id());
        self.child.kill()?;
        let status = self.reap()?;
        ensure!(status.signal() == Some(SIGKILL), "process {} ended with {status}", self.id());
        Ok(())
    }

    /// Waits for an end that it was asked to make, and fails unless that is a success.
    pub(crate) fn wait(&mut self) -> Result<()> {
        let status = self.reap()?;
        ensure!(status.success(), "process {} ended with {status}", self.id());
        Ok(())
    }

    fn reap(&mut self) -> io::Result<ExitStatus> {
        // `wait` would close its standard input, and so end it at once.
        let _lifeline = self.child.stdin.take();
        self.child.wait()
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        _ = self.kill();
    }
}

/// Tells the parent that this process is ready, and ties its life to the parent's.
pub(crate) fn announce(addresses: &[Address]) {
    println!("ready{}", String::from_iter(addresses.iter().map(|it| format!("\t{it}"))));
    thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
}

/// A loopback address of this process's own. Survivors go on dialling a killed role's port, and
/// its successor listens there again, so no other program may be given that port meanwhile.
pub(crate) fn own_loopback() -> Ipv4Addr {
    // A process id has at most 22 bits.
    Ipv4Addr::from_bits(0x7f40_0000 | process::id())
}

/// With the secret that all roles share. They listen only on loopback, or on hosts of their own.
pub(crate) fn transports() -> Transports {
    Transports::new().secret(Secret::from_key(*b"the secret of Ferrow's own trial"))
}
