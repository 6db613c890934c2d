//! `--routed`: what a router adds to a transport.

use anyhow::Result;
use ferrow::runtime::{Route, Router};
use ferrow::{Secret, Transport, TransportFactory, Transports};

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Routing {
    /// Put this side behind a router, which also has an idle TCP route that listens on loopback
    #[arg(long)]
    routed: bool,
}

impl Routing {
    pub(super) fn apply(self, transport: Box<dyn Transport>) -> Result<Box<dyn Transport>> {
        if !self.routed {
            return Ok(transport);
        }
        // Nobody knows this secret, so the idle route is no way around the other's checks.
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)?;
        let mut idle = Transports::new().secret(Secret::new(secret)?).create()?;
        idle.listen(&"tcp://127.0.0.1:0".parse()?)?;
        let idle = Route::new("tcp", 0, idle).reaching(|_| Err("it is kept idle".into()));
        Ok(Box::new(Router::new([Route::new("measured", 1, transport), idle])?))
    }
}
