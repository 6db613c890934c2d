//! Bare loops over libfabric, in C.

use anyhow::Result;

use super::Provider;
use crate::Sample;
use crate::compiler::{Library, compile};
use crate::suites::messaging::compiled::Peer;
use crate::suites::messaging::job::Job;
use crate::suites::messaging::program;

const OFI: Library =
    Library { flag: "-lfabric", header: "rdma/fabric.h", package: "libfabric-dev" };

macro_rules! messages {
    (on_shm: $shm:literal) => {
        Peer::new(concat!(
            concat!("#define SHM ", $shm, "\n#define CAPABILITIES FI_MSG\n"),
            include_str!("c/endpoint.h"),
            include_str!("c/messages.c"),
        ))
        .spinning()
        .linking(OFI)
    };
}

pub(super) const TCP: Peer = messages!(on_shm: false);
pub(crate) const SHM: Peer = messages!(on_shm: true);

pub(super) fn rma(provider: Provider, writes: bool, job: Job) -> impl FnMut() -> Result<Sample> {
    let source = format!(
        "#define SHM {}\n#define WRITES {writes}\n#define CAPABILITIES FI_MSG | FI_RMA\n{}{}",
        provider == Provider::Shm,
        include_str!("c/endpoint.h"),
        include_str!("c/rma.c"),
    );
    let mut built = None;
    move || {
        let sources = [("peer.h", include_str!("../messaging/c/peer.h")), ("peer.c", &source)];
        let folder = built.take().map_or_else(|| compile(&sources, Some(OFI)), Ok)?;
        program::turn(&built.insert(folder).path().join("peer"), job, true)
    }
}
