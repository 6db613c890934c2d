//! The addresses at which local clients have asked a running server to listen.

use std::collections::HashMap;

use ferrow_core::{Address, Secret, Transport};

use crate::model::Error;
use crate::protocol::{Refusal, Reply};

const MAX_LISTENERS: usize = 64;

pub(crate) struct Listeners {
    secret: Option<Secret>,
    /// By the address that was asked for, so that asking twice for port 0 takes one port.
    bound: HashMap<Address, Address>,
}

impl Listeners {
    pub(crate) fn new(secret: Option<Secret>) -> Self {
        Self { secret, bound: HashMap::new() }
    }

    pub(crate) fn listen(
        &mut self,
        transport: &mut dyn Transport,
        address: &str,
    ) -> Result<Reply, Refusal> {
        let refused = |problem: &str| Refusal::Invalid(format!("cannot listen: {problem}"));
        let secret = self.secret.as_ref().ok_or_else(|| refused("the server shares no secret"))?;
        let address: Address = address.parse().map_err(|_| refused("that is no address"))?;
        if address.host_and_port().is_none_or(|(host, _)| host.len() > 255) {
            return Err(refused("the address must be a host and a port"));
        }
        if !self.bound.contains_key(&address) {
            if self.bound.len() >= MAX_LISTENERS {
                return Err(refused(&format!("the limit is {MAX_LISTENERS} addresses")));
            }
            let bound = transport.listen(&address).map_err(Error::from)?;
            tracing::info!(address = %bound, "listening, as a local client asked");
            self.bound.insert(address.clone(), bound);
        }
        let address = self.bound[&address].to_string();
        Ok(Reply::Listening { address, secret: secret.expose().to_vec() })
    }
}
