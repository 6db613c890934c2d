//! The contenders in C.

use anyhow::Result;
use tempfile::TempDir;

use super::job::Job;
use super::program;
use crate::Sample;
use crate::compiler::{Library, compile};

#[derive(Clone, Copy)]
pub(crate) struct Peer {
    source: &'static str,
    library: Option<Library>,
    spins: bool,
}

impl Peer {
    /// A peer that sleeps, and needs no library. `source` defines what `c/peer.h` declares.
    pub(crate) const fn new(source: &'static str) -> Self {
        Self { source, library: None, spins: false }
    }

    pub(crate) const fn spinning(self) -> Self {
        Self { spins: true, ..self }
    }

    pub(crate) const fn linking(self, library: Library) -> Self {
        Self { library: Some(library), ..self }
    }

    pub(crate) fn contender(self, job: Job) -> impl FnMut() -> Result<Sample> {
        let mut built = None;
        move || {
            let folder = built.take().map_or_else(|| self.compile(), Ok)?;
            program::turn(&built.insert(folder).path().join("peer"), job, self.spins)
        }
    }

    fn compile(&self) -> Result<TempDir> {
        let sources = [
            ("peer.h", include_str!("c/peer.h")),
            ("segment.h", include_str!("c/segment.h")),
            ("loops.c", include_str!("c/loops.c")),
            ("peer.c", self.source),
        ];
        compile(&sources, self.library)
    }
}
