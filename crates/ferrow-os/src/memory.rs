use std::{fs, io};

/// The bytes of memory that `process` holds, with each shared page split evenly among the
/// processes that map it (its PSS). A sum over processes therefore counts every page once.
///
/// # Errors
/// When the process is gone, is another user's, or `/proc` is not mounted.
pub fn proportional_memory(process: u32) -> io::Result<u64> {
    let path = format!("/proc/{process}/smaps_rollup");
    let kibibytes = fs::read_to_string(&path)?.lines().find_map(|line| {
        line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
    });
    Ok(kibibytes.ok_or_else(|| io::Error::other(format!("{path} has no Pss line")))? * 1024)
}

#[cfg(test)]
mod tests {
    #[test]
    fn written_pages_are_counted() {
        let pages = std::hint::black_box(vec![1u8; 32 << 20]);
        assert!(super::proportional_memory(std::process::id()).unwrap() >= pages.len() as u64);
    }
}
