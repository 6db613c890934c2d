//! Rows as people name them.

use std::ops::RangeInclusive;
use std::str::FromStr;

use ferrow::cache::CacheInfo;

#[derive(Clone, Copy)]
pub(super) enum Selection {
    One(u64),
    /// The end is excluded.
    Range(u64, u64),
    From(u64),
}

impl Selection {
    /// The ids of each that is not empty. None at all stands for every id up to the highest.
    pub(super) fn resolve(all: &[Self], cache: &CacheInfo) -> Vec<RangeInclusive<u64>> {
        let highest = cache.id_bounds.map(|(_, highest)| highest);
        let ids = |selection: &Self| match *selection {
            Self::One(id) => Some(id..=id),
            Self::Range(start, end) => (start < end).then(|| start..=end - 1),
            Self::From(start) if start.checked_sub(1) == highest => None,
            Self::From(start) => Some(start..=highest.unwrap_or(0).max(start)),
        };
        let all = if all.is_empty() { &[Self::From(0)] } else { all };
        all.iter().filter_map(ids).collect()
    }
}

impl FromStr for Selection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = |text: &str| {
            text.trim()
                .parse::<u64>()
                .map_err(|_| "write an id such as 7, or a range such as 0..10")
        };
        let Some((start, end)) = text.split_once("..") else { return id(text).map(Self::One) };
        let bound = |text: &str| (!text.trim().is_empty()).then(|| id(text)).transpose();
        match (bound(start)?.unwrap_or(0), bound(end)?) {
            (start, Some(end)) if end < start => Err("the range ends before it starts"),
            (start, Some(end)) => Ok(Self::Range(start, end)),
            (start, None) => Ok(Self::From(start)),
        }
    }
}
