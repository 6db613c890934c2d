//! The test kit's worker, on whichever transport serves its address.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use ferrow::oob::{Channel, Session};
use ferrow::runtime::{Route, Router};
use ferrow::{Address, Error, Transport, TransportFactory, Transports};
use ferrow_testkit::scenario::{Tuning, serve};

#[derive(clap::Args)]
pub(crate) struct Worker {
    /// Where to listen
    address: Address,
    /// As in "queue=4096 window=512 short-timeouts"
    #[arg(long, default_value_t)]
    tuning: Tuning,
    /// Be a router, named by its unix:// address, that prefers unix (0), tcp (1) or shm (2)
    #[arg(long, value_name = "INDEX")]
    router: Option<usize>,
    /// Where a router's tcp route listens
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST, requires = "router")]
    host: Ipv4Addr,
    /// For oob://JOB:RANK, the directory that holds the job's session
    #[arg(long, value_name = "DIR")]
    sessions: Option<PathBuf>,
}

impl Worker {
    pub(crate) fn run(self) -> Result<()> {
        Ok(serve(&self, &self.address)?)
    }

    fn transports(&self) -> Transports {
        Transports::new().settings(self.tuning.settings())
    }

    /// Routers that prefer different routes make their dials cross on two. The second of every
    /// three is deaf on shm, so that its peer has to fall back.
    fn router(&self, index: usize) -> Result<Router> {
        let mut routes = Vec::new();
        let by_preference = ["unix", "tcp", "shm"].into_iter().cycle().skip(index % 3);
        for (priority, scheme) in (0..3).rev().zip(by_preference) {
            let mut transport = self.transports().create()?;
            match address_on(scheme, &self.address) {
                _ if scheme == "shm" && index % 3 == 1 => {}
                Ok(address) => _ = transport.listen(&address)?,
                Err(_) => {
                    let bound = transport.listen(&format!("tcp://{}:0", self.host).parse()?)?;
                    fs::write(beside(&self.address, "tcp")?, bound.to_string())?;
                }
            }
            let reach = move |peer: &Address| address_on(scheme, peer).map_err(|it| it.to_string());
            routes.push(Route::new(scheme, priority, transport).reaching(reach));
        }
        Ok(Router::new(routes)?.named(self.address.clone()).backlog_bytes(self.tuning.queue_bytes))
    }

    /// Listening claims the rank.
    fn channel(&self) -> Result<Box<dyn Transport>> {
        let root = self.sessions.as_ref().context("an oob:// address needs --sessions")?;
        let job = self.address.host_and_port().context("write oob://JOB:RANK")?.0.parse()?;
        let builder = Channel::builder().session(Session::new(root, &job));
        Ok(builder.settings(self.tuning.settings()).open()?.1)
    }

    fn transport(&self) -> Result<Box<dyn Transport>> {
        Ok(match (self.router, self.address.scheme()) {
            (Some(index), _) => Box::new(self.router(index)?),
            (None, "oob") => self.channel()?,
            (None, _) => self.transports().create()?,
        })
    }
}

impl TransportFactory for Worker {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        self.transport().map_err(|why| Error::io("make the transport", io::Error::other(why)))
    }
}

fn beside(router: &Address, extension: &str) -> Result<PathBuf> {
    Ok(router.path().context("a router's name is a unix:// address")?.with_extension(extension))
}

/// Where a router listens on one route. A file beside its name tells the TCP port.
fn address_on(scheme: &str, router: &Address) -> Result<Address> {
    let path = beside(router, scheme)?;
    Ok(match scheme {
        "tcp" => fs::read_to_string(path)?.parse()?,
        _ => format!("{scheme}://{}", path.display()).parse()?,
    })
}
