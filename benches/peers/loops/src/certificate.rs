//! The certificate of a listener that speaks TLS.

use std::path::PathBuf;
use std::{env, fs};

use crate::{Job, Result};

/// The PEM files of a self-signed certificate for 127.0.0.1.
pub struct Certificate {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Certificate {
    /// The listener makes the files in `PEER_FOLDER`, where the connector finds them.
    pub fn of(job: Job) -> Result<Self> {
        let folder = PathBuf::from(env::var("PEER_FOLDER")?);
        let files = Self { certificate: folder.join("cert.pem"), key: folder.join("key.pem") };
        if job.connect.is_none() {
            let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
            fs::write(&files.certificate, made.cert.pem())?;
            fs::write(&files.key, made.signing_key.serialize_pem())?;
        }
        Ok(files)
    }
}
