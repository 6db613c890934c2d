use std::io;

use procfs_core::FromRead;
use procfs_core::process::SmapsRollup;

/// The bytes of memory that `process` holds, with each shared page split evenly among the
/// processes that map it (its PSS). A sum over processes therefore counts every page once.
///
/// # Errors
/// When the process is gone, is another user's, or `/proc` is not mounted.
pub fn proportional_memory(process: u32) -> io::Result<u64> {
    let path = format!("/proc/{process}/smaps_rollup");
    let rollup = SmapsRollup::from_file(&path).map_err(io::Error::other)?.memory_map_rollup;
    let pss = rollup.iter().find_map(|map| map.extension.map.get("Pss").copied());
    pss.ok_or_else(|| io::Error::other(format!("{path} has no Pss line")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn written_pages_are_counted() {
        let pages = std::hint::black_box(vec![1u8; 32 << 20]);
        assert!(super::proportional_memory(std::process::id()).unwrap() >= pages.len() as u64);
    }
}
