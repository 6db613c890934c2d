//! Starting the local server, once however many processes want it, with the settings that the
//! environment asks for.

use std::ffi::{OsStr, OsString};
use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferrow::EndReason;
use ferrow::cache::{Client, Error, ServerInfo, local_address, local_directory};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::errors::{Failure, ServerGone, exception};
use crate::gil::call_client;
use crate::location::setting;

const DEFAULT_IDLE_TIMEOUT: &str = "1h";
/// How long another process may take to start the server, which may be reading its disk.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const LOCK_INTERVAL: Duration = Duration::from_millis(10);
/// What the command exits with when it cannot make sense of a flag.
const USAGE_STATUS: i32 = 2;

/// Each environment variable, with the flag of `ferrow cache start` that takes its value.
const SETTINGS: [(&str, &str); 4] = [
    ("FERROW_MEMORY", "--memory"),
    ("FERROW_SPILL_DIR", "--spill-dir"),
    ("FERROW_DISK", "--disk"),
    ("FERROW_IDLE_TIMEOUT", "--idle-timeout"),
];

/// The run of a server that was last given settings by this process, and those. It is locked only
/// under the GIL.
static APPLIED: Mutex<(u64, Vec<OsString>)> = Mutex::new((0, Vec::new()));

/// A client of the local server, which `connect` reaches once it runs.
///
/// A server that is started gets `secret`, unless `FERROW_SECRET` has one.
pub(crate) fn ensure(
    py: Python<'_>,
    secret: Option<&str>,
    connect: impl Fn() -> Result<Arc<Client>, Failure>,
) -> PyResult<Arc<Client>> {
    let if_running = || match connect() {
        Err(Failure::Cache(error)) if is_not_running(&error) => Ok(None),
        connected => connected.map_err(PyErr::from).and_then(|it| configure(py, it)).map(Some),
    };
    if let Some(client) = if_running()? {
        return Ok(client);
    }
    let _lock = StartLock::take(py)?;
    if let Some(client) = if_running()? {
        return Ok(client);
    }
    let idle_timeout = setting("FERROW_IDLE_TIMEOUT").unwrap_or(DEFAULT_IDLE_TIMEOUT.into());
    let room = room_flags(py)?;
    let flags = [&room[..], &[flag("--idle-timeout", &idle_timeout)]].concat();
    match run(py, "start", flags, secret)? {
        (0, _) => {
            let client = connect()?;
            let server = call_client(py, || client.server_info())?;
            *APPLIED.lock() = (server.run, room);
            announce(py, &server, &idle_timeout.to_string_lossy());
            Ok(client)
        }
        (status, problem) => {
            let problem = format!("cannot start a cache server: {problem}");
            match status {
                USAGE_STATUS => Err(PyValueError::new_err(problem)),
                // Somebody may have run the command at the same moment.
                _ => if_running()?.ok_or_else(|| ServerGone::new_err(problem)),
            }
        }
    }
}

/// Gives a server that runs already the room that the environment asks for. If that changes it, or
/// cannot be done, a line says what is in force.
fn configure(py: Python<'_>, client: Arc<Client>) -> PyResult<Arc<Client>> {
    let room = room_flags(py)?;
    if room.is_empty() {
        return Ok(client);
    }
    let wanted = (call_client(py, || client.server_info())?.run, room.clone());
    if *APPLIED.lock() != wanted {
        let local = local_address().map_err(|error| exception(&error))?.to_string();
        let flags = [room, vec!["--quiet".into(), flag("--server", local.as_ref())]].concat();
        match run(py, "configure", flags, None)? {
            (USAGE_STATUS, problem) => return Err(PyValueError::new_err(problem)),
            (_, said) if said.is_empty() => {}
            (_, said) => tell(py, &said.replace('\n', "; ")),
        }
        *APPLIED.lock() = wanted;
    }
    Ok(client)
}

/// Whether there is no server, or one that has just stopped.
fn is_not_running(error: &Error) -> bool {
    let Error::Connect { reason, .. } = error else { return false };
    match reason {
        EndReason::Refused(why) => !why.contains("denied"),
        EndReason::Unauthorized(_) | EndReason::Rejected(_) | EndReason::TimedOut => false,
        _ => !error.is_other_version(),
    }
}

/// The right to start the server. It ends with its process, so nothing is ever left to clean up.
struct StartLock(File);

impl StartLock {
    fn take(py: Python<'_>) -> PyResult<Self> {
        let path = local_directory().map_err(|error| exception(&error))?.join("start.lock");
        let failed = |cause: &dyn std::fmt::Display| {
            ServerGone::new_err(format!("cannot lock {path:?} to start a cache server: {cause}"))
        };
        let file = File::create(&path).map_err(|cause| failed(&cause))?;
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) if start.elapsed() < START_TIMEOUT => {
                    py.detach(|| thread::sleep(LOCK_INTERVAL));
                    py.check_signals()?;
                }
                Err(cause) => return Err(failed(&cause)),
            }
        }
    }
}

impl Drop for StartLock {
    /// Closing is not enough if another thread has forked meanwhile.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

fn flag(name: &str, value: &OsStr) -> OsString {
    [name.as_ref(), "=".as_ref(), value].into_iter().collect()
}

/// The flags for the budgets and the spill directory that the environment asks for.
fn room_flags(py: Python<'_>) -> PyResult<Vec<OsString>> {
    let given =
        SETTINGS[..3].iter().filter_map(|(variable, name)| Some((*name, setting(variable)?)));
    let expand = |path| py.import("os.path")?.call_method1("expanduser", (path,))?.extract();
    given
        .map(|(name, value)| match name {
            // No shell has seen a value that a notebook or a service file set.
            "--spill-dir" => expand(value).map(|path: OsString| flag(name, &path)),
            _ => Ok(flag(name, &value)),
        })
        .collect()
}

/// Runs a command of `ferrow cache`. Returns its status and what it said, in terms of the variables.
fn run(
    py: Python<'_>,
    command: &str,
    flags: Vec<OsString>,
    secret: Option<&str>,
) -> PyResult<(i32, String)> {
    let mut line: Vec<OsString> =
        py.import("ferrow._command")?.call_method0("program")?.extract()?;
    line.extend(["cache".into(), command.into()].into_iter().chain(flags));

    // Python's way closes every other descriptor. A pipe that the server kept would never end.
    let subprocess = py.import("subprocess")?;
    let streams = [("stdin", "DEVNULL"), ("stdout", "DEVNULL"), ("stderr", "PIPE")];
    let streams = streams.map(|(stream, to)| Ok((stream, subprocess.getattr(to)?)));
    let options = streams.into_iter().collect::<PyResult<Vec<_>>>()?.into_py_dict(py)?;
    if let (Some(secret), None) = (secret, setting("FERROW_SECRET")) {
        let environment = py.import("os")?.getattr("environ")?.call_method0("copy")?;
        environment.set_item("FERROW_SECRET", secret)?;
        options.set_item("env", environment)?;
    }
    let ended = subprocess.call_method("run", (line,), Some(&options))?;
    let stderr = String::from_utf8_lossy(ended.getattr("stderr")?.extract()?).into_owned();
    let stderr =
        stderr.split("\n\n").next().unwrap_or_default().trim().trim_start_matches("error: ");
    let stderr = (SETTINGS.iter())
        .fold(stderr.to_owned(), |stderr, (variable, flag)| stderr.replace(flag, variable));
    Ok((ended.getattr("returncode")?.extract()?, stderr))
}

fn announce(py: Python<'_>, server: &ServerInfo, idle_timeout: &str) {
    let (process, memory) = (server.pid, ferrow::text::size(server.memory_budget_bytes));
    let line = format!(
        "started a cache server (process {process}, up to {memory} of memory). It exits after {} \
         without a client, unless it has the only copy of some rows; `ferrow cache stop` ends it now.",
        idle_timeout.trim()
    );
    tell(py, &line);
}

/// A program whose standard error is closed still gets its cache.
fn tell(py: Python<'_>, line: &str) {
    let stderr = py.import("sys").and_then(|sys| sys.getattr("stderr"));
    _ = stderr.and_then(|stderr| stderr.call_method1("write", (format!("ferrow: {line}\n"),)));
}
