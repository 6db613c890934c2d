//! Passing a pool's secrets between ranks, over a channel that others can read.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use ferrow::socket::KeyPair;
use ferrow::{Error, Secret};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn exception(error: Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn parse(secret: &OsString) -> PyResult<Secret> {
    Secret::new(secret.as_bytes()).map_err(exception)
}

fn key_text(secret: Result<Secret, Error>) -> PyResult<String> {
    Ok(String::from_utf8_lossy(secret.map_err(exception)?.expose()).into())
}

/// A new secret that nobody can guess.
#[pyfunction]
pub(crate) fn random_secret() -> PyResult<String> {
    key_text(Secret::random())
}

/// The key to which others seal what only the holders of `secret` may open.
#[pyfunction]
pub(crate) fn public_key(secret: OsString) -> PyResult<String> {
    Ok(KeyPair::of(&parse(&secret)?).public_key())
}

/// `secret`, for the owner of `public_key` alone.
#[pyfunction]
pub(crate) fn seal_secret(secret: OsString, public_key: &str) -> PyResult<String> {
    KeyPair::seal(&parse(&secret)?, public_key).map_err(exception)
}

/// A secret that is as good as the one that was sealed to the public key of `own`.
#[pyfunction]
pub(crate) fn open_secret(sealed: &str, own: OsString) -> PyResult<String> {
    key_text(KeyPair::of(&parse(&own)?).open(sealed))
}
