//! The Python literals that a `.npy` header is written in.

/// Keeps a header from exhausting the stack. Each level of nested record takes two.
const DEEPEST: usize = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Literal<'a> {
    /// As written, with any escapes left in.
    Text(&'a str),
    Number(u64),
    Bool(bool),
    /// A tuple or a list.
    Sequence(Vec<Literal<'a>>),
    /// Keys and values in turn.
    Dictionary(Vec<Literal<'a>>),
}

impl<'a> Literal<'a> {
    pub(super) fn parse(mut text: &'a str) -> Option<Self> {
        value(&mut text, 0).filter(|_| text.trim().is_empty())
    }

    /// A dictionary's value for `key`.
    pub(super) fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dictionary(items) = self else { return None };
        items.chunks(2).rfind(|pair| pair[0] == Literal::Text(key))?.get(1)
    }

    /// The items of a sequence that holds only numbers.
    pub(super) fn numbers(&self) -> Option<Vec<u64>> {
        let Self::Sequence(items) = self else { return None };
        items.iter().map(|item| if let Self::Number(n) = item { Some(*n) } else { None }).collect()
    }
}

fn value<'a>(rest: &mut &'a str, depth: usize) -> Option<Literal<'a>> {
    if depth > DEEPEST {
        None
    } else if skip(rest, "{") {
        items(rest, "}", &[":", ","], depth).map(Literal::Dictionary)
    } else if skip(rest, "(") {
        items(rest, ")", &[","], depth).map(Literal::Sequence)
    } else if skip(rest, "[") {
        items(rest, "]", &[","], depth).map(Literal::Sequence)
    } else if skip(rest, "'") || skip(rest, "u'") {
        text(rest, '\'')
    } else if skip(rest, "\"") {
        text(rest, '"')
    } else {
        let word;
        (word, *rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric())?);
        match word {
            "True" | "False" => Some(Literal::Bool(word == "True")),
            // Python 2 wrote an L after a long integer.
            _ => word.trim_end_matches('L').parse().ok().map(Literal::Number),
        }
    }
}

fn items<'a>(
    rest: &mut &'a str,
    close: &str,
    separators: &[&str],
    depth: usize,
) -> Option<Vec<Literal<'a>>> {
    let mut items = Vec::new();
    while !skip(rest, close) {
        let separator = separators[items.len() % separators.len()];
        items.push(value(rest, depth + 1)?);
        if !skip(rest, separator) && !rest.starts_with(close) {
            return None;
        }
    }
    Some(items)
}

fn text<'a>(rest: &mut &'a str, quote: char) -> Option<Literal<'a>> {
    let mut escaped = false;
    let end = rest.find(|c| {
        let ends = c == quote && !escaped;
        escaped = c == '\\' && !escaped;
        ends
    })?;
    let text = &rest[..end];
    *rest = &rest[end + 1..];
    Some(Literal::Text(text))
}

/// Skips white space, then `token` if it is next.
fn skip(rest: &mut &str, token: &str) -> bool {
    *rest = rest.trim_start();
    rest.strip_prefix(token).map(|after| *rest = after).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_of_old_and_foreign_writers_parse() {
        let header = Literal::parse(r#"{"a":u'it\'s', 'shape' : (3L,4L) , }  "#).unwrap();
        assert_eq!(header.get("a"), Some(&Literal::Text(r"it\'s")));
        assert_eq!(header.get("shape").unwrap().numbers(), Some(vec![3, 4]));
    }

    #[test]
    fn broken_and_bottomless_headers_do_not() {
        for text in ["{'a' 1}", "{'a': (1 2)}", "{'a': (-1,)}", "{'é", "{} x", &"(".repeat(1 << 20)]
        {
            assert_eq!(Literal::parse(text), None);
        }
    }
}
