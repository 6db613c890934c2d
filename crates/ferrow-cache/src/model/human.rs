//! Numbers and text as people read them.

/// As in "14,210".
pub(crate) fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// As in "2 GiB" and "1.5 MiB".
pub(crate) fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    let number = format!("{:.2}", bytes as f64 / 1024f64.powi(power as i32));
    let unit = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.'))
}

/// Escapes whatever would move a terminal's cursor, or command it.
pub(crate) fn printable(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_grouped_and_sizes_rounded() {
        assert_eq!([0, 999, 14_210].map(count), ["0", "999", "14,210"]);
        let sizes = [0, 100, 3 << 19, 2 << 30, u64::MAX].map(size);
        assert_eq!(sizes, ["0 bytes", "100 bytes", "1.5 MiB", "2 GiB", "16 EiB"]);
    }
}
