//! `--routed`: what a router adds to a transport. It is for the benchmarks, and so is hidden.

use anyhow::Result;
use ferrow::{Route, Router, Transport, TransportFactory, Transports};

#[derive(clap::Args, Clone, Copy)]
pub(super) struct RouterFlag {
    /// Put this side behind a router, which also has an idle TCP route that listens on loopback
    #[arg(long, hide = true)]
    routed: bool,
}

impl RouterFlag {
    pub(super) fn apply(self, transport: Box<dyn Transport>) -> Result<Box<dyn Transport>> {
        if !self.routed {
            return Ok(transport);
        }
        // Nobody knows this secret, so the idle route is no way around the other's checks.
        let mut idle = Transports::new().secret(ferrow::Secret::random()?).create()?;
        idle.listen(&"tcp://127.0.0.1:0".parse()?)?;
        let idle = Route::new("tcp", 0, idle).reaching(|_| Err("it is kept idle".into()));
        Ok(Box::new(Router::new([Route::new("measured", 1, transport), idle])?))
    }
}
