//! The files of one turn, which go even if its processes were killed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

/// A folder, and every shared-memory object whose name starts with the folder's.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix("ferrow-bench-").rand_bytes(12).tempdir()?))
    }

    pub(crate) fn folder(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.folder().join("socket")
    }

    pub(crate) fn shm_address(&self) -> String {
        format!("shm://{}", self.socket().display())
    }

    pub(crate) fn name(&self) -> &str {
        self.folder().file_name().and_then(|name| name.to_str()).expect("it was named in ASCII")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for object in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            if object.file_name().to_string_lossy().starts_with(self.name()) {
                _ = fs::remove_file(object.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_removes_its_own_shared_memory_and_no_other() {
        let turns = [Scratch::new().unwrap(), Scratch::new().unwrap()];
        let objects = turns.each_ref().map(|turn| format!("/dev/shm/{}.ring", turn.name()));
        objects.iter().for_each(|object| fs::write(object, "").unwrap());
        let [ended, _running] = turns;
        drop(ended);
        assert_eq!(objects.map(|object| fs::exists(object).unwrap()), [false, true]);
    }
}
