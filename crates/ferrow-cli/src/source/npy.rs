//! NumPy's format, versions 1 to 3, as `numpy.lib.format` describes it.
//!
//! Its header is a Python literal, which is respelled as JSON for serde to parse. The `npyz` crate
//! would refuse files that NumPy writes (fields with titles or Latin-1 names, Python 2's integers),
//! and it limits neither a header's length nor its depth.

use std::io::Read;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use ferrow::cache::ElementType;
use regex_lite::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::array::{Header, read_field};
use crate::failure::with_help;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// A hundred times what NumPy itself reads by default.
const MAX_HEADER_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Dictionary {
    descr: Dtype,
    fortran_order: bool,
    shape: Vec<u64>,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "descr is neither a type nor a list of fields")]
enum Dtype {
    Plain(String),
    Record(Vec<Field>),
}

/// A name, a type and perhaps a shape. Padding is written as a field too.
#[derive(Deserialize, Serialize)]
struct Field(Value, Dtype, #[serde(default)] Vec<u64>);

pub(super) fn read_header(input: &mut impl Read) -> Result<Header> {
    let (length_bytes, is_utf8) = match read_field(input, MAGIC.len() + 2)?[MAGIC.len()..] {
        [1, 0] => (2, false),
        [major @ (2 | 3), 0] => (4, major == 3),
        ref other => bail!("it is .npy version {}.{}; 1.0 to 3.0 are known", other[0], other[1]),
    };
    let length = read_field(input, length_bytes)?;
    let length = length.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header claims to be {length} bytes; the limit is 1 MiB"
    );

    let bytes = read_field(input, length)?;
    let decode = if is_utf8 { String::from_utf8_lossy } else { encoding_rs::mem::decode_latin1 };
    let Dictionary { descr, fortran_order, shape } =
        serde_json::from_str(&to_json(&decode(&bytes))).context("its .npy header is malformed")?;
    let fields = matches!(descr, Dtype::Record(_)).then(|| serde_json::to_string(&descr));
    Ok(Header { element: descr.element()?, fields: fields.transpose()?, shape, fortran_order })
}

/// Respells the tokens in which Python differs from JSON. Strings keep their Python escapes.
fn to_json(literal: &str) -> String {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        // A string without its closing quote runs to the end, so that no text is scanned twice.
        let string = r#"u?'((?:\\.?|[^'\\])*)'?|u?"((?:\\.?|[^"\\])*)"?"#;
        Regex::new(&format!(r"{string}|(?:,\s*)?[)\]}}]|\(|True|False|L\b")).expect("it is valid")
    });
    let respell = |token: &Captures| match (token.get(1).or(token.get(2)), &token[0]) {
        (Some(string), _) => Value::from(string.as_str()).to_string(),
        (_, word @ ("True" | "False")) => word.to_lowercase(),
        // Python 2 wrote an L after a long integer.
        (_, "L") => " ".into(),
        (_, "(") => "[".into(),
        (_, closing) => if closing.ends_with('}') { "}" } else { "]" }.into(),
    };
    TOKEN.replace_all(literal, respell).into_owned()
}

impl Dtype {
    /// A structured type becomes an opaque record of its size.
    fn element(&self) -> Result<ElementType> {
        match self {
            Self::Plain(name) if name.trim_start_matches(['|', '<', '>', '=']).starts_with('O') => {
                Err(with_help(
                    "it holds pickled Python objects, which have no bytes to cache",
                    "save an array of numbers or fixed-width strings, or a file for each row",
                ))
            }
            Self::Plain(name) => Ok(name.parse()?),
            Self::Record(fields) => {
                let mut total = 0u64;
                for Field(_, dtype, shape) in fields {
                    let bytes = dtype.element()?.bytes() as u64;
                    total = total
                        .saturating_add(shape.iter().copied().fold(bytes, u64::saturating_mul));
                }
                Ok(ElementType::raw(total.try_into().context("its records are over 4 GiB")?))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Header> {
        let file = [MAGIC, &[2, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        read_header(&mut &file[..])
    }

    #[test]
    fn headers_of_old_and_foreign_writers_parse() {
        let text =
            r#"{"descr":[(u'it\'s (L,)', '<i2')], 'shape' : (3L,4L) ,'fortran_order':True, }  "#;
        let header = parse(text).unwrap();
        assert_eq!((header.shape, header.fortran_order), (vec![3, 4], true));
        assert_eq!(header.fields.unwrap(), r#"[["it\\'s (L,)","<i2",[]]]"#);
    }

    #[test]
    fn records_may_be_nested_deeply() {
        let descr = format!("{}'<i2'{}", "[('a', ".repeat(31), ")]".repeat(31));
        let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ()}}");
        assert_eq!(parse(&text).unwrap().element.bytes(), 2);
    }

    #[test]
    fn broken_and_bottomless_headers_do_not_parse() {
        let with = |rest: &str| format!("{{'descr': '|u1', 'fortran_order': False, 'shape'{rest}");
        let broken = [" (1,)}", ": (1 2)}", ": (-1,)}", ": (1,), 'é", ": ()} x"].map(with);
        let bottomless = format!("{{'descr': {}", "(".repeat(1 << 18));
        assert!(parse(&with(": ()}")).is_ok());
        assert!(broken.iter().chain([&bottomless]).all(|text| parse(text).is_err()));
    }
}
