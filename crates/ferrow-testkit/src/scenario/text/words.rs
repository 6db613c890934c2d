//! The one syntax of every line: words in their places, then flags and `key=value` in any order.

use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use strum::VariantArray;

/// The value of one of these keys is the rest of the line.
const LAST_KEYS: [&str; 2] = ["to=", "why="];

/// The words of a line that have yet to be taken.
pub(super) struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    pub(super) fn new(line: &'a str) -> Self {
        let starts_rest = |at: &usize| LAST_KEYS.iter().any(|key| line[*at..].starts_with(key));
        let mut starts = line.match_indices([' ', '\t']).map(|(at, _)| at + 1);
        let (words, rest) = line.split_at(starts.find(starts_rest).unwrap_or(line.len()));
        let rest = Some(rest.trim_end()).filter(|rest| !rest.is_empty());
        Self(words.split_whitespace().chain(rest).collect())
    }

    pub(super) fn word(&mut self, what: &str) -> Result<&'a str, String> {
        if self.0.is_empty() { Err(format!("{what} is missing")) } else { Ok(self.0.remove(0)) }
    }

    pub(super) fn next<T: FromStr<Err: Display>>(&mut self, what: &str) -> Result<T, String> {
        parse(what, self.word(what)?)
    }

    /// The choice that the next word names.
    pub(super) fn one_of<T: Copy>(&mut self, what: &str, all: &[(&str, T)]) -> Result<T, String> {
        let word = self.word(what)?;
        all.iter().find(|(name, _)| *name == word).map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = all.iter().map(|(name, _)| *name).collect();
            format!("{what} is {word:?}, and must be one of {}", names.join(", "))
        })
    }

    /// The variant that the next word names.
    pub(super) fn variant<T: VariantArray + Copy + Into<&'static str>>(
        &mut self,
        what: &str,
    ) -> Result<T, String> {
        self.one_of(what, &Vec::from_iter(T::VARIANTS.iter().map(|&it| (it.into(), it))))
    }

    pub(super) fn flag(&mut self, name: &str) -> bool {
        self.0.iter().position(|word| *word == name).map(|at| self.0.remove(at)).is_some()
    }

    pub(super) fn optional<T: FromStr<Err: Display>>(
        &mut self,
        key: &str,
    ) -> Result<Option<T>, String> {
        let has_key = |word: &&str| word.split_once('=').is_some_and(|(found, _)| found == key);
        let word = self.0.iter().position(has_key).map(|at| self.0.remove(at));
        word.map(|word| parse(key, &word[key.len() + 1..])).transpose()
    }

    pub(super) fn value<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key}= is missing"))
    }

    /// A count that is `default` if it is not given.
    pub(super) fn count(
        &mut self,
        key: &str,
        default: usize,
        most: usize,
    ) -> Result<usize, String> {
        match self.optional(key)?.unwrap_or(default) {
            count if count > most => Err(format!("{key} is {count}, where the limit is {most}")),
            count => Ok(count),
        }
    }

    pub(super) fn time(&mut self, key: &str) -> Result<Option<Duration>, String> {
        Ok(self.optional(key)?.map(|Time(duration)| duration))
    }

    /// Hands `parsed` back if it took every word.
    pub(super) fn finish<T>(self, parsed: T) -> Result<T, String> {
        self.0.first().map_or(Ok(parsed), |word| Err(format!("{word:?} does not belong here")))
    }
}

fn parse<T: FromStr<Err: Display>>(what: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|problem| format!("{what} is {text:?}: {problem}"))
}

/// The word for `choice`.
pub(super) fn name_of<T: PartialEq>(all: &[(&'static str, T)], choice: T) -> &'static str {
    all.iter().find(|(_, listed)| *listed == choice).map_or("other", |(name, _)| name)
}

/// Writes the flags that are set.
pub(super) fn write_flags(f: &mut fmt::Formatter<'_>, flags: &[(&str, bool)]) -> fmt::Result {
    flags.iter().filter(|(_, set)| *set).try_for_each(|(name, _)| write!(f, " {name}"))
}

/// A duration, as in `20ms`.
pub(super) struct Time(pub(super) Duration);

const MICROSECONDS: [(&str, u32); 5] =
    [("h", 3_600_000_000), ("m", 60_000_000), ("s", 1_000_000), ("ms", 1000), ("us", 1)];

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        match (count.parse::<u32>(), MICROSECONDS.iter().find(|(name, _)| *name == unit)) {
            (Ok(0), None) if unit.is_empty() => Ok(Self(Duration::ZERO)),
            (Ok(count), Some((_, unit))) => Ok(Self(Duration::from_micros((*unit).into()) * count)),
            _ => Err("a time is a whole number and one of us, ms, s, m and h, as in 20ms"),
        }
    }
}

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.as_micros();
        let divides = |(_, unit): &&(&str, u32)| micros.is_multiple_of((*unit).into());
        match MICROSECONDS.iter().find(divides).filter(|_| micros > 0) {
            Some((name, unit)) => write!(f, "{}{name}", micros / u128::from(*unit)),
            None => f.write_str("0"),
        }
    }
}

/// A range that is not empty, as in `300..3000`.
pub(super) struct Between(pub(super) Range<u64>);

impl FromStr for Between {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = || {
            let (start, end) = text.split_once("..")?;
            Some(start.parse().ok()?..end.parse().ok()?).filter(|range| !range.is_empty())
        };
        range().map(Self).ok_or("a range goes upwards, as in 300..3000")
    }
}
