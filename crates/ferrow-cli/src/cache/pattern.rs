//! Names with wildcards, as a shell has them.

use std::ops::RangeInclusive;

/// `*` is any text, `?` any character, `[a-c]` one of those and `[!a-c]` any other. A backslash
/// makes the next character plain, and so is a `[` that is never closed.
pub(super) struct Pattern(Vec<Part>);

enum Part {
    AnyText,
    Character { ranges: Vec<RangeInclusive<char>>, is_negated: bool },
}

impl Part {
    fn plain(character: char) -> Self {
        Self::Character { ranges: vec![character..=character], is_negated: false }
    }
}

impl Pattern {
    pub(super) fn new(text: &str) -> Self {
        let characters = Vec::from_iter(text.chars());
        let (mut parts, mut rest) = (Vec::new(), &characters[..]);
        loop {
            let (part, after) = match rest {
                [] => return Self(parts),
                ['*', after @ ..] => (Part::AnyText, after),
                ['?', after @ ..] => (Part::Character { ranges: vec![], is_negated: true }, after),
                ['[', after @ ..] => set(after).unwrap_or((Part::plain('['), after)),
                ['\\', plain, after @ ..] | [plain, after @ ..] => (Part::plain(*plain), after),
            };
            parts.push(part);
            rest = after;
        }
    }

    /// Whether it matches the whole of `name`.
    pub(super) fn matches(&self, name: &str) -> bool {
        let name = Vec::from_iter(name.chars());
        // For each length, whether the parts so far match that much of the name.
        let mut matched = Vec::from_iter((0..=name.len()).map(|length| length == 0));
        for part in &self.0 {
            match part {
                Part::AnyText => (1..=name.len()).for_each(|at| matched[at] |= matched[at - 1]),
                Part::Character { ranges, is_negated } => {
                    for (at, character) in name.iter().enumerate().rev() {
                        let is_listed = ranges.iter().any(|range| range.contains(character));
                        matched[at + 1] = matched[at] && is_listed != *is_negated;
                    }
                    matched[0] = false;
                }
            }
        }
        matched[name.len()]
    }
}

/// The set that follows a `[`, and what follows its `]`.
fn set(text: &[char]) -> Option<(Part, &[char])> {
    let is_negated = matches!(text, ['!' | '^', ..]);
    let (mut ranges, mut rest) = (Vec::new(), &text[usize::from(is_negated)..]);
    loop {
        let (range, after) = match rest {
            [] => return None,
            [']', after @ ..] if !ranges.is_empty() => {
                return Some((Part::Character { ranges, is_negated }, after));
            }
            [first, '-', last, after @ ..] if *last != ']' => (*first..=*last, after),
            ['\\', only, after @ ..] | [only, after @ ..] => (*only..=*only, after),
        };
        ranges.push(range);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_as_a_shell_would() {
        for (pattern, matching, other) in [
            ("train-*", "train-", "my-train-1"),
            ("*a*b", "a/b-b", "abc"),
            ("v?", "v训", "v10"),
            ("v[0-9x]", "v7", "v-"),
            ("v[!0-9]", "va", "v7"),
            ("[]-]", "]", "a"),
            ("a[*]", "a*", "ab"),
            (r"a\*\", r"a*\", r"ab\"),
            ("a[b", "a[b", "ab"),
            ("", "", "a"),
        ] {
            let parsed = Pattern::new(pattern);
            assert!(parsed.matches(matching) && !parsed.matches(other), "{pattern}");
        }
        assert!(!Pattern::new(&("*a".repeat(100) + "b")).matches(&"a".repeat(255)));
    }
}
