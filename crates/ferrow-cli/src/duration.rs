//! Times as people type them. A bare number is in seconds.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);

/// Reads `2`, `0.5s`, `250 ms` or `10min`.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match &*unit.trim().to_lowercase() {
        "us" | "µs" | "μs" => Some(1e-6),
        "ms" => Some(1e-3),
        "" | "s" | "sec" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    };
    match number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit) {
        Some(seconds) if seconds > LONGEST.as_secs_f64() => Err("the most is a week".into()),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write a time such as 2, 0.5s, 250ms or 10min".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_however_they_are_typed() {
        for (typed, micros) in [("2", 2e6), (" .5 S\r\n", 5e5), ("50µs", 50.0), ("1min", 6e7)] {
            assert_eq!(parse(typed), Ok(Duration::from_micros(micros as u64)), "{typed}");
        }
        for typed in ["", "-1", "1,5", "nan", "inf", "1e3", "2 fortnights", "169h"] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }
}
