//! Ferrow as a contender: `ferrow perf` on both sides.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::job::{Figures, Job, Test};
use super::scratch::Scratch;
use crate::cores::Side;
use crate::{Child, Sample, hear};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    Tcp,
    /// TCP with a secret.
    Encrypted,
    Shm,
    /// Shared memory, with each side behind a router that also has an idle TCP route.
    RoutedShm,
    Fabric(Provider),
    /// The same with `+spin`.
    SpinningFabric(Provider),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Provider {
    Tcp,
    TcpRdm,
    Shm,
}

impl Provider {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::TcpRdm => "tcp+rdm",
            Self::Shm => "shm",
        }
    }

    pub(crate) fn address(self) -> String {
        format!("ofi+{}://127.0.0.1:0", self.name())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Api {
    /// The `Transport` trait, spinning on `poll`.
    Polled,
    /// The runtime's handles, with their default spin.
    Blocking,
    /// The same with no spin.
    Sleeping,
}

#[derive(Deserialize)]
struct Listening {
    address: String,
}

/// A contender, whose suite lists [`perf`] as the role `perf`.
pub(crate) fn contender(link: Link, job: Job, api: Api) -> impl FnMut() -> Result<Sample> {
    move || Ok(job.sample(figures(link, job, api)?, api == Api::Polled))
}

pub(crate) fn figures(link: Link, job: Job, api: Api) -> Result<Figures> {
    let routed = (link == Link::RoutedShm).then_some("--routed");
    let waiting = match api {
        Api::Polled => "--api polled",
        Api::Blocking => "--api blocking",
        Api::Sleeping => "--api blocking --spin 0",
    };
    let test = if job.test == Test::Loans { "stream --loan" } else { job.test.name() };
    let (size, seconds) = (job.size, job.duration.as_secs_f64());
    let flags = format!("--test {test} --size {size} --duration {seconds} {waiting}");
    let scratch = Scratch::new()?;
    let address = match link {
        Link::Tcp | Link::Encrypted => "tcp://127.0.0.1:0".into(),
        Link::Fabric(provider) => provider.address(),
        Link::SpinningFabric(provider) => provider.address().replace("://", "+spin://"),
        Link::Shm | Link::RoutedShm => scratch.shm_address(),
    };
    let secret = scratch.folder().join("secret");
    std::fs::write(&secret, ferrow::Secret::random()?.expose())?;
    let secret = (link == Link::Encrypted).then(|| format!("--secret-file={}", secret.display()));
    let both = routed.into_iter().chain(secret.as_deref());
    let listen: Vec<_> = ["listen", &address, "--once"].into_iter().chain(both.clone()).collect();
    let mut listener = Side::Listener.start(|| Child::role("perf", &listen))?;
    let Listening { address } = listener.hear()?;
    let flags = flags.split(' ').chain(both);
    let connect: Vec<_> = ["connect", &address].into_iter().chain(flags).collect();
    let figures = Side::Connector.start(|| Child::role("perf", &connect))?.result()?;
    listener.finish()?;
    Ok(figures)
}

/// The role of either side.
pub(crate) fn perf() -> Result<()> {
    let arguments = [vec!["perf".into()], hear::<Vec<String>>()?, vec!["--json".into()]].concat();
    let status = ferrow_cli::run(&[], arguments.into_iter().map(OsString::from));
    ensure!(status == 0, "`ferrow perf` ended with status {status}");
    Ok(())
}
