//! What a row's bytes mean.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::{ElementType, Error};

const MAX_NAME_BYTES: usize = u8::MAX as usize;
/// NumPy's own limit.
const MAX_DIMENSIONS: usize = 64;

/// A named array in C order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    name: String,
    element: ElementType,
    shape: Vec<u64>,
}

impl Column {
    /// A column of one element when `shape` is empty. [`Layout::new`] checks it.
    pub fn new(name: impl Into<String>, element: ElementType, shape: impl Into<Vec<u64>>) -> Self {
        Self { name: name.into(), element, shape: shape.into() }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The size, saturating.
    fn bytes(&self) -> u64 {
        self.shape.iter().fold(self.element.bytes() as u64, |bytes, &n| bytes.saturating_mul(n))
    }

    fn encode(&self, out: &mut Vec<u8>) -> Result<(), String> {
        if self.name.len() > MAX_NAME_BYTES {
            return Err(format!("its name is longer than {MAX_NAME_BYTES} bytes"));
        }
        if self.shape.len() > MAX_DIMENSIONS {
            return Err(format!("it has more than {MAX_DIMENSIONS} dimensions"));
        }
        out.put_u8(self.name.len() as u8);
        out.put_slice(self.name.as_bytes());
        out.put_slice(&self.element.encode());
        out.put_u8(self.shape.len() as u8);
        for &length in &self.shape {
            out.put_u32_le(length.try_into().map_err(|_| "a dimension is 2^32 or longer")?);
        }
        Ok(())
    }

    fn decode(input: &mut &[u8]) -> Option<Self> {
        let name_bytes = usize::from(input.try_get_u8().ok()?);
        let name = str::from_utf8(input.split_off(..name_bytes)?).ok()?;
        let element = ElementType::decode(input.split_off(..6)?.try_into().ok()?)?;
        let shape: Option<Vec<_>> = (0..input.try_get_u8().ok()?)
            .map(|_| input.try_get_u32_le().ok().map(u64::from))
            .collect();
        Some(Self::new(name, element, shape?))
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{:?}", self.name.escape_debug(), self.element, self.shape)
    }
}

/// The columns of a row. Each row of a cache may have a layout of its own. Cloning is cheap.
///
/// A row's bytes are its columns in order, aligned and padded as in a C struct.
///
/// ```
/// use ferrow_cache::{Column, ElementType, Layout};
///
/// let image = Column::new("image", ElementType::U8, [3, 3]);
/// let layout = Layout::new([image, Column::new("label", ElementType::I32, [])])?;
/// assert_eq!(layout.ranges(), [0..9, 12..16]);
/// # Ok::<(), ferrow_cache::Error>(())
/// ```
#[derive(Clone)]
pub struct Layout(Arc<Parts>);

struct Parts {
    columns: Vec<Column>,
    ranges: Vec<Range<usize>>,
    row_bytes: usize,
    alignment: usize,
    encoded: Vec<u8>,
}

impl Layout {
    /// The largest row: a GiB, and room for what describes it.
    pub const MAX_ROW_BYTES: usize = (1 << 30) + (1 << 20);
    pub(crate) const MAX_ENCODED_BYTES: usize = 32 << 10;
    /// No element is aligned more strictly.
    pub(crate) const MAX_ALIGNMENT: usize = 16;

    /// The layout of rows that hold `columns`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when two columns share a name, or a limit is passed.
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Result<Self, Error> {
        let (mut accepted, mut ranges, mut encoded) = (Vec::new(), Vec::new(), vec![0; 2]);
        let (mut end, mut alignment) = (0usize, 1);
        for column in columns {
            let refuse = |problem| Error::Invalid(format!("cannot store {column}: {problem}"));
            if accepted.iter().any(|other: &Column| other.name == column.name) {
                return Err(refuse("another column has that name".into()));
            }
            let start = end.next_multiple_of(column.element.alignment());
            if column.bytes() > (Self::MAX_ROW_BYTES - start) as u64 {
                return Err(refuse(format!("a row holds at most {} bytes", Self::MAX_ROW_BYTES)));
            }
            column.encode(&mut encoded).map_err(refuse)?;
            if encoded.len() > Self::MAX_ENCODED_BYTES {
                return Err(refuse("the row's names and shapes take more than 32 KiB".into()));
            }
            end = start + column.bytes() as usize;
            alignment = alignment.max(column.element.alignment());
            ranges.push(start..end);
            accepted.push(column);
        }
        encoded[..2].copy_from_slice(&(accepted.len() as u16).to_le_bytes());
        let row_bytes = end.next_multiple_of(alignment);
        Ok(Self(Arc::new(Parts { columns: accepted, ranges, row_bytes, alignment, encoded })))
    }

    /// The columns, in order.
    pub fn columns(&self) -> &[Column] {
        &self.0.columns
    }

    /// Where each column lies in a row's bytes.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.0.ranges
    }

    /// The size of a row, with its padding.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.0.row_bytes
    }

    /// The strictest alignment of any column. The row's size is a multiple of it.
    #[inline]
    pub(crate) fn alignment(&self) -> usize {
        self.0.alignment
    }

    /// The form that is sent and stored. Equal layouts have equal encodings.
    #[inline]
    pub(crate) fn encoded(&self) -> &[u8] {
        &self.0.encoded
    }

    /// Checks that `bytes` are just what `rows` rows take.
    pub(crate) fn check_rows(&self, rows: u64, bytes: &[u8]) -> Result<(), Error> {
        if rows.checked_mul(self.row_bytes() as u64) == Some(bytes.len() as u64) {
            return Ok(());
        }
        Err(Error::Invalid(format!("{} bytes, as {rows} rows, do not fit {self}", bytes.len())))
    }

    pub(crate) fn decode(mut input: &[u8]) -> Result<Self, Error> {
        let count = input.try_get_u16_le().ok();
        let columns = count.and_then(|n| (0..n).map(|_| Column::decode(&mut input)).collect());
        let columns: Option<Vec<_>> = columns.filter(|_| input.is_empty());
        Self::new(columns.ok_or_else(|| Error::Protocol("a row's layout is malformed".into()))?)
    }
}

impl PartialEq for Layout {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.encoded() == other.encoded()
    }
}

impl Eq for Layout {}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> = self.columns().iter().map(Column::to_string).collect();
        f.write_str(&columns.join(", "))
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layout({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Layout {
        let label = Column::new("y", ElementType::I64.big_endian(), []);
        Layout::new([Column::new("x", ElementType::U8, [2, 3]), label]).unwrap()
    }

    #[test]
    fn the_encoding_does_not_change() {
        let golden = b"\x02\0\x01xu\0\x01\0\0\0\x02\x02\0\0\0\x03\0\0\0\x01yi\x80\x08\0\0\0\0";
        assert_eq!(sample().encoded(), golden);
        assert_eq!(Layout::decode(golden).unwrap().columns(), sample().columns());
    }

    #[test]
    fn impossible_rows_are_refused_with_the_column_and_the_cause() {
        let bytes = |name: &str, shape: &[u64]| Column::new(name, ElementType::U8, shape);
        for (columns, cause) in [
            (vec![bytes("x", &[1 << 31, 1 << 31, 4])], "at most"),
            (vec![bytes("w", &[1 << 30]), bytes("x", &[1 << 30])], "at most"),
            (vec![bytes("x", &[0, 1 << 40])], "dimension is"),
            (vec![bytes("x", &[1; 65])], "64 dimensions"),
            (vec![bytes("x", &[]), bytes("x", &[])], "that name"),
            (vec![bytes(&"x".repeat(256), &[])], "255 bytes"),
            ((0..9999).map(|n| bytes(&format!("{n}x"), &[])).collect(), "32 KiB"),
        ] {
            let message = Layout::new(columns).unwrap_err().to_string();
            assert!(message.contains("x: uint8") && message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_damaged_encoding_is_refused_or_gives_columns_inside_the_row() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let mut damaged = sample().encoded().to_vec();
            let at = random.usize(..damaged.len());
            damaged[at] = random.u8(..);
            assert!(Layout::decode(&damaged[..at]).is_err());
            if let Ok(layout) = Layout::decode(&damaged) {
                assert!(layout.ranges().iter().all(|range| range.end <= layout.row_bytes()));
            }
        }
    }
}
