//! Where the server is, and connecting to it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{env, thread};

use ferrow::cache::{Client, Error, Servers, local_address};
use ferrow::socket::plaintext_from_environment;
use ferrow::{Address, Secret, Transports};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::autostart;
use crate::errors::{Failure, exception};
use crate::gil::call_client;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// All that tells one client from another: the servers, the secrets, and the settings.
type Identity = (String, Option<Secrets>, [Option<OsString>; 3]);

/// The clients in use, which this process's caches share. It is locked only under the GIL, which a
/// fork holds too.
static CLIENTS: Mutex<Vec<(Identity, Weak<Client>)>> = Mutex::new(Vec::new());

/// The `secret` argument.
#[derive(Clone, PartialEq, FromPyObject, IntoPyObjectRef)]
pub(crate) enum Secrets {
    #[pyo3(annotation = "str")]
    Shared(OsString),
    #[pyo3(annotation = "dict")]
    ByAddress(BTreeMap<String, OsString>),
}

#[derive(Clone)]
pub(crate) struct Location {
    /// One address, or a pool's with commas between.
    pub(crate) server: String,
    /// What the caller gave. A server for which it has none gets `FERROW_SECRET`.
    pub(crate) secret: Option<Secrets>,
    /// Whether nobody named a server, so that the local one is ours to start.
    is_default: bool,
}

impl Location {
    pub(crate) fn new(server: Option<String>, secret: Option<Secrets>) -> PyResult<Self> {
        let named = server.or_else(|| Some(setting("FERROW_SERVER")?.to_string_lossy().into()));
        let is_default = named.is_none();
        let server = named.map_or_else(|| local_address().map(|it| it.to_string()), Ok);
        Ok(Self { server: server.map_err(|error| exception(&error))?, secret, is_default })
    }

    /// Connects, after starting the local server if it is the one that is meant and is not there.
    pub(crate) fn connect_or_start(&self, py: Python<'_>) -> PyResult<Arc<Client>> {
        if self.is_default {
            autostart::ensure(py, None, || self.connect(py))
        } else {
            Ok(self.connect(py)?)
        }
    }

    /// This process's client of these servers, which have just answered.
    pub(crate) fn connect(&self, py: Python<'_>) -> Result<Arc<Client>, Failure> {
        let settings = ["FERROW_SECRET", "FERROW_PLAINTEXT", "FERROW_DIR"].map(setting);
        let identity = (self.server.clone(), self.secret.clone(), settings);
        let shared =
            CLIENTS.lock().iter().find(|it| it.0 == identity).and_then(|it| it.1.upgrade());
        if let Some(client) = shared {
            match call_client(py, || client.ping()) {
                Err(Failure::Cache(Error::Connect { .. } | Error::Disconnected { .. })) => {}
                answered => return answered.map(|_| client),
            }
        }
        let client = Arc::new(self.dial(py)?);
        let mut clients = CLIENTS.lock();
        clients.retain(|(other, client)| *other != identity && client.strong_count() > 0);
        clients.push((identity, Arc::downgrade(&client)));
        Ok(client)
    }

    /// The client cannot be interrupted while it connects, so another thread does that.
    fn dial(&self, py: Python<'_>) -> Result<Client, Failure> {
        let (servers, transports) = self.servers()?;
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

    fn servers(&self) -> PyResult<(Servers, Transports)> {
        let servers = Servers::resolve(Some(&self.server)).map_err(|error| {
            PyValueError::new_err(format!("cannot use `server` or FERROW_SERVER: {error}"))
        })?;
        let by_address = match &self.secret {
            None => return Ok((servers, transports(None, None)?)),
            Some(Secrets::Shared(secret)) => return Ok((servers, transports(Some(secret), None)?)),
            Some(Secrets::ByAddress(secrets)) => secrets,
        };
        let by_address = by_address.iter().map(|(text, secret)| Ok((address(text)?, secret)));
        let by_address = by_address.collect::<PyResult<BTreeMap<_, _>>>()?;
        // Each set of transports costs a thread, so those with the same secret share one.
        let mut by_secret = BTreeMap::<_, Vec<_>>::new();
        for address in servers.addresses() {
            by_secret.entry(by_address.get(address).copied()).or_default().push(address.clone());
        }
        let (first, addresses) = by_secret.pop_first().unwrap_or_default();
        let mut servers =
            local_address().into_iter().fold(Servers::new(addresses), Servers::with_local);
        for (secret, addresses) in by_secret {
            servers = servers.with_group(transports(secret, None)?, addresses);
        }
        Ok((servers, transports(first, None)?))
    }
}

/// Has the local server take clients at `at` too, and returns that as bound, with its secret.
///
/// A server that must first be started gets `secret`.
#[pyfunction]
pub(crate) fn share_server(py: Python<'_>, at: &str, secret: &str) -> PyResult<(String, OsString)> {
    let (at, local) = (address(at)?, local_address().map_err(|error| exception(&error))?);
    let location = Location::new(Some(local.to_string()), None)?;
    let client = autostart::ensure(py, Some(secret), || location.connect(py))?;
    let (bound, secret) = call_client(py, || client.listen(&at))?;
    Ok((bound.to_string(), OsStr::from_bytes(secret.expose()).into()))
}

pub(crate) fn address(text: &str) -> PyResult<Address> {
    text.parse().map_err(|error| PyValueError::new_err(format!("{error}")))
}

/// What is not given comes from the environment.
pub(crate) fn transports(
    secret: Option<&OsString>,
    plaintext: Option<bool>,
) -> PyResult<Transports> {
    let text = secret.cloned().or_else(|| setting("FERROW_SECRET"));
    let secret = text.map(|text| Secret::new(text.as_bytes())).transpose().map_err(|error| {
        PyValueError::new_err(format!("cannot use `secret` or FERROW_SECRET: {error}"))
    })?;
    let plaintext = plaintext
        .map_or_else(plaintext_from_environment, Ok)
        .map_err(|it| PyValueError::new_err(it.to_string()))?;
    Ok(secret.into_iter().fold(Transports::new().plaintext(plaintext), Transports::secret))
}

/// An environment variable, unless it is missing or blank.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|text| !text.as_bytes().trim_ascii().is_empty())
}
