//! Sizes as people type them, by GNU's rule: `M` and `MiB` are binary, `MB` is decimal.

/// Reads `8MiB`, `8 mb`, `0.5G` or `4096`.
pub(crate) fn parse(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_lowercase();
    let mut letters = unit.chars();
    let power = letters.next().and_then(|prefix| "kmgtpe".find(prefix)).map(|at| at as u32 + 1);
    let multiple = match (power, letters.as_str()) {
        (Some(power), "" | "i" | "ib") => 1024u64.pow(power),
        (Some(power), "b") => 1000u64.pow(power),
        _ if matches!(&*unit, "" | "b" | "byte" | "bytes") => 1,
        _ => return Err("write a size such as 4096, 8MiB, 8MB or 0.5G".into()),
    };
    let (digits, divisor) = decimal(number)?;
    if multiple == 1 && digits % divisor != 0 {
        return Err("that is not a whole number of bytes; add a unit, as in 0.5G".into());
    }
    (digits * u128::from(multiple) / divisor).try_into().map_err(|_| TOO_LARGE.into())
}

/// Reads a size, or a share of `whole` such as `50%`.
pub(crate) fn parse_or_share(text: &str, whole: u64) -> Result<u64, String> {
    let Some(percent) = text.trim().strip_suffix('%') else { return parse(text) };
    match decimal(percent)? {
        (digits, divisor) if digits > 100 * divisor => Err("a share is at most 100%".into()),
        (digits, divisor) => Ok((digits * u128::from(whole) / (100 * divisor)) as u64),
    }
}

const TOO_LARGE: &str = "that is too large, or has too many digits";

/// The number's digits, which fit 64 bits, and the power of ten that they are divided by.
fn decimal(text: &str) -> Result<(u128, u128), String> {
    if text.contains(',') {
        return Err("a comma could mark thousands or a fraction; write 1500M or 1.5G".into());
    }
    let text = text.trim().replace('_', "");
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("it must start with a number that is not negative, as in 8MiB or 0.5G".into());
    }
    let parts = digits.parse::<u64>().ok().zip(10u64.checked_pow(fraction.len() as u32));
    parts.map(|(digits, divisor)| (digits.into(), divisor.into())).ok_or(TOO_LARGE.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_the_gnu_rule_however_they_are_typed() {
        for (typed, bytes) in [
            ("8MiB", 8 << 20),
            ("8m", 8 << 20),
            ("8Mi", 8 << 20),
            (" 8\u{a0}mb\r\n", 8_000_000),
            (".5G", 1 << 29),
            ("1.1kB", 1100),
            ("1_024 bytes", 1024),
            ("12.5 %", 125),
        ] {
            assert_eq!(parse_or_share(typed, 1000), Ok(bytes), "{typed}");
        }
    }

    #[test]
    fn a_doubtful_size_is_refused_with_the_reason() {
        for (typed, reason) in [
            ("1,5G", "comma"),
            ("0.5", "add a unit"),
            ("-1G", "not negative"),
            ("", "number"),
            ("8 гб", "such as"),
            ("16E", "too large"),
            ("101%", "at most 100%"),
        ] {
            assert!(parse_or_share(typed, 1000).unwrap_err().contains(reason), "{typed}");
        }
    }
}
