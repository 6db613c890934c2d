//! A peer that sends back every message, and lends a region to whoever asks.

use std::thread;

use anyhow::Result;
use ferrow::runtime::{Connection, Endpoint, Error};
use ferrow::{Access, Address, Region};

use crate::role;

/// The tag that asks for a new region in place of the last. The answer is its handle.
pub(super) const LEND: u64 = u64::MAX;
pub(super) const REGION_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Echo {
    addresses: Vec<Address>,
}

impl Echo {
    pub(crate) fn run(self) -> Result<()> {
        let endpoint = super::transports().endpoint()?;
        let bound: Result<Vec<_>, _> =
            self.addresses.iter().map(|it| endpoint.listen(it)).collect();
        role::announce(&bound?);
        loop {
            let (connection, endpoint) = (endpoint.accept()?, endpoint.clone());
            thread::spawn(move || {
                let mut lent = None;
                while answer(&endpoint, &connection, &mut lent).is_ok() {}
                lent.map(|region| endpoint.deregister(&region))
            });
        }
    }
}

fn answer(
    endpoint: &Endpoint,
    connection: &Connection,
    lent: &mut Option<Region>,
) -> Result<(), Error> {
    let message = connection.recv()?;
    if message.tag() != LEND {
        return connection.send_owned(&message);
    }
    lent.take().map_or(Ok(()), |region| endpoint.deregister(&region))?;
    let region = lent.insert(Region::new(REGION_BYTES, Access::ReadWrite)?);
    endpoint.register(region)?;
    connection.send(&region.handle().to_bytes())
}
