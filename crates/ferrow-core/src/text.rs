//! Numbers and untrusted text, formatted for messages, logs and tables.

/// Groups digits in threes, as in "14,210".
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// A size in binary units with at most two decimals, as in "100 bytes", "1.5 MiB" and "2 GiB".
pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    let number = format!("{:.2}", bytes as f64 / 1024f64.powi(power as i32));
    let unit = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.'))
}

/// Escapes control characters, so that text from a peer, a file or a user stays on one line and
/// cannot command a terminal. Unlike [`str::escape_debug`] it leaves quotes and backslashes
/// alone, so text that passes through it twice is escaped once.
pub fn printable(text: &str) -> String {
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

    #[test]
    fn control_characters_are_escaped_once_and_nothing_else_is() {
        let once = printable("\"кэш\"\n\x1b[2J");
        assert_eq!(once, r#""кэш"\n\u{1b}[2J"#);
        assert_eq!(printable(&once), once);
    }
}
