//! NumPy's format, versions 1 to 3, as `numpy.lib.format` describes it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use ferrow::cache::ElementType;

use super::array::{Header, read_field};
use super::literal::Literal;
use crate::failure::with_help;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// A hundred times what NumPy itself reads by default.
const LONGEST_HEADER: usize = 1 << 20;
const MALFORMED: &str = "its .npy header is malformed";

pub(super) fn read_header(input: &mut impl Read) -> Result<Header> {
    let length_bytes = match read_field(input, MAGIC.len() + 2)?[MAGIC.len()..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        ref version => {
            bail!("it is .npy version {}.{}; 1.0 to 3.0 are known", version[0], version[1])
        }
    };
    let length = read_field(input, length_bytes)?;
    let length = length.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    ensure!(length <= LONGEST_HEADER, "its header claims to be {length} bytes; the limit is 1 MiB");

    // The versions' encodings differ only in the names of fields, which are not kept.
    let text = String::from_utf8_lossy(&read_field(input, length)?).into_owned();
    let header = Literal::parse(&text).context(MALFORMED)?;
    let (Some(description), Some(shape), Some(&Literal::Bool(fortran_order))) = (
        header.get("descr"),
        header.get("shape").and_then(Literal::numbers),
        header.get("fortran_order"),
    ) else {
        bail!("{MALFORMED}: it needs a descr, a shape and a fortran_order");
    };
    Ok(Header { element: element(description)?, shape, fortran_order })
}

/// A structured type becomes an opaque record of its size.
fn element(description: &Literal) -> Result<ElementType> {
    match description {
        Literal::Text(name) if name.trim_start_matches(['|', '<', '>', '=']).starts_with('O') => {
            Err(with_help(
                "it holds pickled Python objects, which have no bytes to cache",
                "save an array of numbers or fixed-width strings, or a file for each row",
            ))
        }
        Literal::Text(name) => Ok(name.parse()?),
        Literal::Sequence(fields) => {
            let mut record_bytes = 0u64;
            for field in fields {
                record_bytes = record_bytes.saturating_add(field_bytes(field)?);
            }
            Ok(ElementType::raw(record_bytes.try_into().context("its records are over 4 GiB")?))
        }
        _ => bail!(MALFORMED),
    }
}

/// A field is a name, a type and perhaps a shape. Padding is written as a field too.
fn field_bytes(field: &Literal) -> Result<u64> {
    let Literal::Sequence(parts) = field else { bail!(MALFORMED) };
    let bytes = element(parts.get(1).context(MALFORMED)?)?.bytes() as u64;
    let shape = parts.get(2).map_or(Some(Vec::new()), Literal::numbers).context(MALFORMED)?;
    Ok(shape.into_iter().fold(bytes, u64::saturating_mul))
}
