//! `ferrow cache serve`.

use std::io;

use anyhow::Result;
use ferrow::cache::{Server, memory_limit};
use ferrow::{Address, TransportFactory};
use indicatif::HumanBytes;

use super::location::local_address;
use crate::failure::{Help, with_help};
use crate::secret::{self, SecretFlags};
use crate::{output, signals, size};

/// Below this a budget is far more likely to lack its unit than to be meant.
const SMALLEST_BUDGET: u64 = 64 << 10;

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Listen here too, beside the local socket; port 0 picks a free port. May be repeated
    #[arg(long, value_name = "ADDR")]
    listen: Vec<Address>,
    /// The most memory that caches may hold: a size such as 8GiB, or a share of what this machine
    /// or container has
    #[arg(long, value_name = "SIZE", default_value = "50%", value_parser = parse_budget)]
    #[arg(allow_hyphen_values = true)]
    memory: u64,
    #[command(flatten)]
    secret: SecretFlags,
}

impl Serve {
    pub(super) fn run(self) -> Result<()> {
        let secret = self.secret.read()?;
        if secret.is_none()
            && let Some(address) = self.listen.iter().find(|address| address.path().is_none())
        {
            return Err(with_help(
                format!("cannot listen on {address} without a shared secret"),
                "put a long random text in a file for --secret-file, or in FERROW_SECRET",
            ));
        }
        let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        _ = log.log_internal_errors(false).try_init();

        let transport = secret::transports(secret).create()?;
        let mut server = Server::builder(transport).memory_budget(self.memory).build()?;
        let handle = server.stop_handle();
        signals::on_stop(move |_| handle.stop())?;

        let local = local_address()?;
        let mut bound = vec![server.listen(&local).help("use that server, or another FERROW_DIR")?];
        for address in self.listen.iter().filter(|&address| *address != local) {
            bound.push(server.listen(address).help("give --listen another address")?);
        }
        bound.iter().for_each(|address| output::note(format_args!("listening on {address}")));
        if self.memory > memory_limit() {
            let limit = HumanBytes(memory_limit());
            output::note(format_args!("warning: --memory is more than the {limit} available"));
        }
        output::note(format_args!("ready, with a memory budget of {}", HumanBytes(self.memory)));
        Ok(server.run()?)
    }
}

fn parse_budget(text: &str) -> Result<u64, String> {
    match size::parse_or_share(text, memory_limit())? {
        bytes @ ..SMALLEST_BUDGET => {
            Err(format!("that is {bytes} bytes, and the least is 64KiB; is a unit missing?"))
        }
        bytes => Ok(bytes),
    }
}
