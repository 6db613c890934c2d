//! Starting the local server, once however many processes want it.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use ferrow::EndReason;
use ferrow::cache::{Client, Error, local_directory};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyString};

use crate::errors::{Failure, ServerGone, exception};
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

/// A client of the local server, which `connect` reaches once it runs.
///
/// A server that is started gets `secret`, unless `FERROW_SECRET` has one.
pub(crate) fn ensure(
    py: Python<'_>,
    secret: Option<&str>,
    connect: impl Fn() -> Result<Client, Failure>,
) -> PyResult<Client> {
    let if_running = || match connect() {
        Err(Failure::Cache(Error::Connect { reason, .. })) if is_not_running(&reason) => Ok(None),
        connected => connected.map(Some),
    };
    if let Some(client) = if_running()? {
        return Ok(client);
    }
    let _lock = StartLock::take(py)?;
    if let Some(client) = if_running()? {
        return Ok(client);
    }
    match start(py, secret) {
        Ok(idle_timeout) => {
            let client = connect()?;
            announce(py, &client, &idle_timeout).map(|()| client)
        }
        // Somebody may have run the command at the same moment.
        Err(error) if error.is_instance_of::<ServerGone>(py) => if_running()?.ok_or(error),
        Err(error) => Err(error),
    }
}

/// Whether there is no server, or one that has just stopped.
fn is_not_running(reason: &EndReason) -> bool {
    match reason {
        EndReason::Refused(why) => !why.contains("denied"),
        EndReason::Unauthorized(_) | EndReason::Rejected(_) | EndReason::TimedOut => false,
        _ => true,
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

/// Runs `ferrow cache start`, and returns the idle timeout that it was given.
fn start(py: Python<'_>, secret: Option<&str>) -> PyResult<String> {
    let mut line: Vec<OsString> =
        py.import("ferrow._command")?.call_method0("program")?.extract()?;
    line.extend(["cache".into(), "start".into()]);
    let mut idle_timeout = DEFAULT_IDLE_TIMEOUT.into();
    for (variable, flag) in SETTINGS {
        let value = match (flag, setting(variable)) {
            ("--idle-timeout", value) => {
                idle_timeout = value.map_or(idle_timeout, |it| it.to_string_lossy().into_owned());
                idle_timeout.as_str().into()
            }
            // No shell has seen a value that a notebook or a service file set.
            ("--spill-dir", Some(path)) => {
                py.import("os.path")?.call_method1("expanduser", (path,))?.extract()?
            }
            (_, Some(value)) => value,
            (_, None) => continue,
        };
        line.push([flag.into(), "=".into(), value].into_iter().collect::<OsString>());
    }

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
    let problem = format!("cannot start a cache server: {stderr}");
    match ended.getattr("returncode")?.extract()? {
        0 => Ok(idle_timeout),
        USAGE_STATUS => Err(PyValueError::new_err(problem)),
        _ => Err(ServerGone::new_err(problem)),
    }
}

fn announce(py: Python<'_>, client: &Client, idle_timeout: &str) -> PyResult<()> {
    let server = crate::gil::call_client(py, || client.server_info())?;
    let (process, memory) = (server.pid, ferrow::text::size(server.memory_budget_bytes));
    let line = format!(
        "ferrow: started a cache server (process {process}, up to {memory} of memory). It exits \
         after {} without a client; `ferrow cache stop` ends it now.\n",
        idle_timeout.trim()
    );
    // A program whose standard error is closed still gets its cache.
    _ = py.import("sys")?.getattr("stderr")?.call_method1("write", (PyString::new(py, &line),));
    Ok(())
}
