//! A cache server in a process of its own.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ferrow::cache::Server;
use ferrow::{Address, TransportFactory};

use crate::role::{self, Role};

#[derive(clap::Args)]
pub(crate) struct Serve {
    pub(crate) spill_directory: PathBuf,
    pub(crate) memory_bytes: u64,
    pub(crate) addresses: Vec<Address>,
}

impl Serve {
    /// Starts the process. Later starts use the ports that this one got.
    pub(crate) fn start(&mut self) -> Result<Role> {
        let settings = [
            "cache-server".into(),
            self.spill_directory.display().to_string(),
            self.memory_bytes.to_string(),
        ];
        let addresses = self.addresses.iter().map(Address::to_string);
        let server = Role::start(&Vec::from_iter(settings.into_iter().chain(addresses)))?;
        self.addresses.clone_from(&server.addresses);
        Ok(server)
    }

    pub(crate) fn run(self) -> Result<()> {
        let mut server = Server::builder(role::transports().create()?)
            .memory_budget(self.memory_bytes)
            .spill_directory(self.spill_directory)
            // So that whose a row is does not depend on how fast the trial runs.
            .claim_patience(Duration::from_secs(3600))
            .build()?;
        let bound: Result<Vec<_>, _> = self.addresses.iter().map(|it| server.listen(it)).collect();
        role::announce(&bound?);
        Ok(server.run()?)
    }
}
