//! Where the server is, and connecting to it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use ferrow::cache::{Client, Servers, local_address};
use ferrow::{Secret, Transports};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{Failure, exception};
use crate::start;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Location {
    /// One address, or a pool's with commas between.
    pub(crate) server: String,
    /// One that the caller gave. Without it, `FERROW_SECRET` is read.
    pub(crate) secret: Option<OsString>,
    /// Whether nobody named a server, so that the local one is ours to start.
    is_default: bool,
}

impl Location {
    pub(crate) fn new(server: Option<String>, secret: Option<OsString>) -> PyResult<Self> {
        let named = server.or_else(|| Some(setting("FERROW_SERVER")?.to_string_lossy().into()));
        let is_default = named.is_none();
        let server = named.map_or_else(|| local_address().map(|it| it.to_string()), Ok);
        Ok(Self { server: server.map_err(|error| exception(&error))?, secret, is_default })
    }

    /// Connects, after starting the local server if it is the one that is meant and is not there.
    pub(crate) fn connect_or_start(&self, py: Python<'_>) -> PyResult<Client> {
        if self.is_default { start::ensure(py, || self.connect(py)) } else { Ok(self.connect(py)?) }
    }

    /// The client cannot be interrupted while it connects, so another thread does that.
    pub(crate) fn connect(&self, py: Python<'_>) -> Result<Client, Failure> {
        let (servers, transports) = (self.servers()?, self.transports()?);
        let (sender, mut receiver) = mpsc::channel();
        let connecting = thread::Builder::new().name("ferrow-connect".into());
        let connecting =
            connecting.spawn(move || _ = sender.send(Client::connect(transports, servers)));
        let connecting = connecting.map_err(PyErr::from)?;
        loop {
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL)) {
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                client => {
                    _ = connecting.join();
                    return Ok(client.expect("connecting does not panic")?);
                }
            }
        }
    }

    fn servers(&self) -> PyResult<Servers> {
        Servers::resolve(Some(&self.server)).map_err(|error| {
            PyValueError::new_err(format!("cannot use `server` or FERROW_SERVER: {error}"))
        })
    }

    fn transports(&self) -> PyResult<Transports> {
        let text = self.secret.clone().or_else(|| setting("FERROW_SECRET"));
        let secret =
            text.map(|text| Secret::new(text.as_bytes())).transpose().map_err(|error| {
                PyValueError::new_err(format!("cannot use `secret` or FERROW_SECRET: {error}"))
            })?;
        Ok(secret.into_iter().fold(Transports::new(), Transports::secret))
    }
}

/// An environment variable, unless it is missing or blank.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|text| !text.as_bytes().trim_ascii().is_empty())
}
