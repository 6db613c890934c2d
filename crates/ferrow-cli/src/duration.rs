//! Times as people type and read them. A bare number is in seconds.

use std::time::Duration;

const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;
const WEEK: f64 = 7.0 * DAY;

/// Reads a time to wait: `2`, `0.5s`, `250 ms` or `10min`.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    match seconds(text) {
        Some(seconds) if seconds > WEEK => Err("the most is a week".into()),
        Some(seconds) => Ok(Duration::from_secs_f64(seconds)),
        None => Err("write a time such as 2, 0.5s, 250ms or 10min".into()),
    }
}

/// Reads an age of any length. It needs a unit, since whoever types `7` does not mean seconds.
pub(crate) fn parse_age(text: &str) -> Result<Duration, String> {
    let seconds = seconds(text).filter(|&it| it == 0.0 || text.contains(char::is_alphabetic));
    let seconds = seconds.ok_or("write a time with its unit, such as 30min, 12h, 7d or 2w")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// As in "250 ms", "1.5 h" and "12 d".
pub(crate) fn roughly(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    let units = [(DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1.0, "s"));
    let number = format!("{:.*}", usize::from(seconds < 10.0 * size), seconds / size);
    format!("{} {unit}", number.trim_end_matches(".0"))
}

fn seconds(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match &*unit.trim().to_lowercase() {
        "us" | "µs" | "μs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" | "second" | "seconds" => 1.0,
        "m" | "min" | "minute" | "minutes" => MINUTE,
        "h" | "hour" | "hours" => HOUR,
        "d" | "day" | "days" => DAY,
        "w" | "week" | "weeks" => WEEK,
        _ => return None,
    };
    Some(number.trim().parse::<f64>().ok()? * unit).filter(|&seconds| seconds >= 0.0)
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

    #[test]
    fn an_age_has_a_unit_and_no_limit() {
        let ages = ["0", "30d", "2 weeks"].map(|typed| parse_age(typed).unwrap().as_secs());
        assert_eq!(ages, [0, 30 * 86_400, 14 * 86_400]);
        assert_eq!(parse_age(&("9".repeat(400) + "d")), Ok(Duration::MAX));
        assert!(["7", "-1d", "d", "1 month"].iter().all(|typed| parse_age(typed).is_err()));
    }

    #[test]
    fn times_are_shown_in_their_largest_unit() {
        let shown = [0.0, 0.25, 10.0, 5400.0, 1e6].map(|it| roughly(Duration::from_secs_f64(it)));
        assert_eq!(shown, ["0 s", "250 ms", "10 s", "1.5 h", "12 d"]);
    }
}
