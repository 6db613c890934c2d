//! A directory of a test's own, and the program running in it.

use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferrow::cache::Client;
use ferrow::{Address, Transports};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    pub(crate) fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        fs::create_dir(sandbox.path("tmp")).unwrap();
        sandbox
    }

    /// A sandbox with a local server running in it.
    pub(crate) fn serving() -> (Self, Running) {
        let sandbox = Self::new();
        let server = sandbox.serve(&[]);
        (sandbox, server)
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// The program, which sees nothing of the tester's own servers or secrets.
    pub(crate) fn ferrow(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrow"));
        command.args(arguments).current_dir(self.0.path()).stdin(Stdio::null());
        command.env("FERROW_DIR", self.path("run")).env("TMPDIR", self.path("tmp"));
        command.env_remove("FERROW_SERVER").env_remove("FERROW_SECRET");
        ferrow_os::die_with_parent(&mut command);
        command
    }

    /// `ferrow cache`.
    pub(crate) fn cache(&self, arguments: &[&str]) -> Command {
        self.ferrow(&[&["cache"], arguments].concat())
    }

    /// Starts `ferrow cache serve`, and waits until it is ready.
    pub(crate) fn serve(&self, flags: &[&str]) -> Running {
        let mut server = self.cache(&["serve"]).args(flags).start();
        server.says("ready");
        server
    }

    /// A client of the local server.
    pub(crate) fn client(&self) -> Client {
        Client::connect(Transports::new(), Address::unix(self.path("run/cache.sock"))).unwrap()
    }

    /// The names of the local server's caches.
    pub(crate) fn caches(&self) -> Vec<String> {
        let list = self.cache(&["list", "--json"]).json();
        list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
    }
}

pub(crate) trait Run {
    /// Runs to a successful end, and returns standard output.
    fn succeeds(&mut self) -> Vec<u8>;
    /// Runs to a successful end, and returns standard error.
    fn notes(&mut self) -> String;
    /// Runs to an orderly failure whose message has all of `phrases`, with no output.
    fn fails(&mut self, phrases: &[&str]);
    fn start(&mut self) -> Running;

    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        serde_json::from_slice(&self.succeeds()).unwrap()
    }
}

impl Run for Command {
    #[track_caller]
    fn succeeds(&mut self) -> Vec<u8> {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    fn notes(&mut self) -> String {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, phrases: &[&str]) {
        let output = self.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{self:?}: {output:?}");
        assert!(phrases.iter().all(|it| message.contains(it)), "{phrases:?} not in: {message}");
        assert_eq!(output.stdout, b"");
    }

    fn start(&mut self) -> Running {
        let mut child = self.stderr(Stdio::piped()).spawn().unwrap();
        let messages = BufReader::new(child.stderr.take().unwrap()).lines();
        Running { child, messages, said: Vec::new() }
    }
}

/// A process that is killed when this is dropped.
pub(crate) struct Running {
    pub(crate) child: Child,
    messages: Lines<BufReader<ChildStderr>>,
    said: Vec<String>,
}

impl Running {
    /// Waits for a message with `phrase` in it, and returns the message from there on.
    #[track_caller]
    pub(crate) fn says(&mut self, phrase: &str) -> String {
        loop {
            if let Some(found) = self.said.iter().find_map(|line| Some(&line[line.find(phrase)?..]))
            {
                return found.into();
            }
            let Some(line) = self.messages.next() else { panic!("no {phrase:?}: {:?}", self.said) };
            self.said.push(line.unwrap());
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for the process, and for all that share its standard error, to end.
    pub(crate) fn end(&mut self) -> (ExitStatus, String) {
        self.said.extend(self.messages.by_ref().map(Result::unwrap));
        (self.child.wait().unwrap(), self.said.join("\n"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_millis(5));
    }
}
