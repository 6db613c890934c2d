//! How a Python row lies in the cache. `docs/formats/python-rows.md` gives the bytes.
//!
//! A row that is one array, tensor or `bytes` is one column, whose name says which. Any other has
//! a column for each of those, named `0`, `1` and so on, and then an *outline*: the rest of the row
//! as tokens, each container before its contents. Numbers have a fixed size there, so rows that are
//! alike have one layout. Other programs' rows have no outline, and are read as a dict of columns.

use std::borrow::Cow;

use bytes::{Buf, BufMut};
use ferrow::cache::{Column, ElementType, Layout, RowRef};
use pyo3::{PyErr, PyResult};

use crate::errors::CacheError;

/// How many containers may lie one inside the other.
pub(crate) const MAX_DEPTH: usize = 64;
/// Further arrays lie in the outline, so that no layout outgrows its limit.
const MAX_COLUMNS: usize = 96;
const OUTLINE: &str = "python-outline-1";
const ANY_OUTLINE: &str = "python-outline-";
/// Starts the name of an empty column, `numpy-fields-COLUMN-N:TEXT`, that describes a record.
const FIELDS: &str = "numpy-fields-";

/// The kind of an instance of a class. Its attributes follow the rest, and may refer back to it.
pub(crate) const OBJECT: &str = "object";
/// The kind of such a reference, whose contents count the objects that lie between.
pub(crate) const ENCLOSING: &str = "enclosing";

/// What the elements of a column were, and become again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flavour {
    Array = 0,
    /// A NumPy scalar.
    Scalar = 1,
    Tensor = 2,
    Bytes = 3,
}

impl Flavour {
    const ALL: [Self; 4] = [Self::Array, Self::Scalar, Self::Tensor, Self::Bytes];

    /// The name of the only column of a row.
    fn column_name(self) -> &'static str {
        match self {
            Self::Array | Self::Scalar => "data",
            Self::Tensor => "tensor",
            Self::Bytes => "bytes",
        }
    }

    /// The flavour of a column that no outline describes. As for NumPy, one element is a scalar.
    pub(crate) fn of(column: &Column) -> Self {
        match (column.name(), column.element(), column.shape().len()) {
            ("tensor", ..) => Self::Tensor,
            ("bytes", ElementType::U8, 1) => Self::Bytes,
            _ => Self::of_elements(column),
        }
    }

    /// Likewise for one of several columns, whose name is the user's and says nothing.
    fn of_elements(column: &Column) -> Self {
        match (column.element(), column.shape().len()) {
            (ElementType::BF16, _) => Self::Tensor,
            (_, 0) => Self::Scalar,
            _ => Self::Array,
        }
    }

    /// The only column of a row of this flavour.
    pub(crate) fn column(self, element: ElementType, shape: &[u64]) -> Column {
        Column::new(self.column_name(), element, shape)
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Elements<'a> {
    pub(crate) flavour: Flavour,
    pub(crate) element: ElementType,
    pub(crate) shape: Cow<'a, [u64]>,
    pub(crate) bytes: &'a [u8],
}

#[derive(Clone, PartialEq)]
pub(crate) enum Token<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    Elements(Elements<'a>),
    /// That many values follow.
    Tuple(usize),
    List(usize),
    /// That many keys follow, each with its value.
    Dict(usize),
    /// The kind, the details and the contents of a value that `_rows/kinds.py` took apart follow.
    Adapted,
}

impl Token<'_> {
    /// How many values follow that are part of this one.
    pub(crate) fn values_inside(&self) -> usize {
        match *self {
            Self::Tuple(length) | Self::List(length) => length,
            Self::Dict(length) => 2 * length,
            Self::Adapted => 3,
            _ => 0,
        }
    }
}

/// Makes the columns and the outline of one row.
#[derive(Default)]
pub(crate) struct Writer {
    columns: Vec<Column>,
    outline: Vec<u8>,
    column_bytes: usize,
}

impl Writer {
    /// Adds `token`. Says whether it has a column, whose bytes the caller then keeps.
    pub(crate) fn push(&mut self, token: &Token<'_>) -> bool {
        match *token {
            Token::None => self.outline.put_u8(b'N'),
            Token::Bool(value) => self.outline.put_u8(if value { b'T' } else { b'F' }),
            Token::Int(value) => self.tagged(b'i', &value.to_le_bytes()),
            Token::Float(value) => self.tagged(b'f', &value.to_le_bytes()),
            Token::Text(text) => self.run(b's', text.as_bytes()),
            Token::Tuple(length) => self.counted(b'(', length),
            Token::List(length) => self.counted(b'[', length),
            Token::Dict(length) => self.counted(b'{', length),
            Token::Adapted => self.outline.put_u8(b'@'),
            Token::Elements(ref elements) => return self.push_elements(elements),
        }
        false
    }

    /// How many bytes the row has so far, without padding.
    pub(crate) fn size(&self) -> usize {
        self.column_bytes + self.outline.len()
    }

    /// The columns, and the bytes of the last if that is an outline.
    pub(crate) fn finish(mut self) -> (Vec<Column>, Option<Vec<u8>>) {
        if let ([only], &[b'c', flavour]) = (&self.columns[..], &self.outline[..]) {
            let flavour = Flavour::ALL[usize::from(flavour)];
            let column = flavour.column(only.element(), only.shape());
            if Flavour::of(&column) == flavour {
                return (vec![column], None);
            }
        }
        self.columns.push(Column::new(OUTLINE, ElementType::U8, [self.outline.len() as u64]));
        (self.columns, Some(self.outline))
    }

    fn push_elements(&mut self, elements: &Elements<'_>) -> bool {
        let Elements { flavour, element, ref shape, bytes } = *elements;
        let has_column = self.columns.len() < MAX_COLUMNS;
        self.tagged(if has_column { b'c' } else { b'e' }, &[flavour as u8]);
        if has_column {
            self.columns.push(Column::new(self.columns.len().to_string(), element, &shape[..]));
            self.column_bytes += bytes.len();
        } else {
            self.push(&Token::Text(&element.to_string()));
            self.push(&Token::Tuple(shape.len()));
            shape.iter().for_each(|&length| _ = self.push(&Token::Int(length as i64)));
            self.outline.put_slice(bytes);
        }
        has_column
    }

    fn tagged(&mut self, tag: u8, bytes: &[u8]) {
        self.outline.put_u8(tag);
        self.outline.put_slice(bytes);
    }

    /// A count that does not fit belongs to a row that is refused for its size.
    fn counted(&mut self, tag: u8, count: usize) {
        self.tagged(tag, &(count as u32).to_le_bytes());
    }

    fn run(&mut self, tag: u8, bytes: &[u8]) {
        self.counted(tag, bytes.len());
        self.outline.put_slice(bytes);
    }
}

/// The only column of `layout`, if its rows have no outline.
pub(crate) fn only_column(layout: &Layout) -> Option<&Column> {
    match layout.columns() {
        [only] if !only.name().starts_with(ANY_OUTLINE) => Some(only),
        _ => None,
    }
}

/// Yields the tokens of one row. It trusts nothing in it.
#[derive(Clone)]
pub(crate) struct Reader<'a> {
    row: RowRef<'a>,
    next_column: usize,
    source: Source<'a>,
}

#[derive(Clone)]
enum Source<'a> {
    Outline(&'a [u8]),
    OnlyColumn,
    /// What is left of any other row.
    Tokens(std::vec::IntoIter<Token<'a>>),
}

impl<'a> Reader<'a> {
    pub(crate) fn new(row: RowRef<'a>) -> PyResult<Self> {
        let source = match row.columns().last() {
            Some((last, outline)) if last.name() == OUTLINE => Source::Outline(outline),
            Some((last, _)) if last.name().starts_with(ANY_OUTLINE) => {
                return Err(CacheError::new_err("a newer version of ferrow stored this row"));
            }
            _ if only_column(row.layout()).is_some() => Source::OnlyColumn,
            _ => Source::Tokens(tokens_of_columns(row).into_iter()),
        };
        Ok(Self { row, next_column: 0, source })
    }

    /// The next token, which lies inside `depth` containers.
    pub(crate) fn next(&mut self, depth: usize) -> PyResult<Token<'a>> {
        let token = match self.source {
            Source::Outline(mut rest) => {
                let token = self.parse(&mut rest);
                self.source = Source::Outline(rest);
                token
            }
            Source::OnlyColumn => self.column(None),
            Source::Tokens(ref mut tokens) => tokens.next(),
        };
        token.filter(|_| depth <= MAX_DEPTH).ok_or_else(malformed)
    }

    fn column(&mut self, flavour: Option<Flavour>) -> Option<Token<'a>> {
        let (layout, position) = (self.row.layout(), self.next_column);
        let column = layout.columns().get(position)?;
        self.next_column += 1;
        Some(elements(column, &self.row.bytes()[layout.ranges()[position].clone()], flavour))
    }

    fn parse(&mut self, input: &mut &'a [u8]) -> Option<Token<'a>> {
        Some(match input.try_get_u8().ok()? {
            b'N' => Token::None,
            b'T' => Token::Bool(true),
            b'F' => Token::Bool(false),
            b'i' => Token::Int(input.try_get_i64_le().ok()?),
            b'f' => Token::Float(input.try_get_f64_le().ok()?),
            b's' => Token::Text(text(input)?),
            b'(' => Token::Tuple(count(input)?),
            b'[' => Token::List(count(input)?),
            b'{' => Token::Dict(count(input)?),
            b'@' => Token::Adapted,
            b'c' => self.column(Some(flavour(input)?))?,
            b'e' => Token::Elements(inline_elements(input)?),
            _ => return None,
        })
    }
}

fn elements<'a>(column: &'a Column, bytes: &'a [u8], flavour: Option<Flavour>) -> Token<'a> {
    let flavour = flavour.unwrap_or_else(|| Flavour::of(column));
    Token::Elements(Elements {
        flavour,
        element: column.element(),
        shape: column.shape().into(),
        bytes,
    })
}

/// Another program's row: a dict by name, or its one column. Of the rows that `ferrow cache load`
/// makes, a file's path becomes text, and a record gets its fields.
fn tokens_of_columns(row: RowRef<'_>) -> Vec<Token<'_>> {
    let piece = |name| {
        let (place, text) = str::strip_prefix(name, FIELDS)?.split_once(':')?;
        Some((place.split_once('-')?.0.parse::<usize>().ok()?, text))
    };
    let (pieces, columns): (Vec<_>, Vec<_>) =
        row.columns().partition(|(column, _)| piece(column.name()).is_some());
    let is_bytes = |it: &Column, name| {
        (it.name(), it.element(), it.shape().len()) == (name, ElementType::U8, 1)
    };
    let is_file =
        matches!(columns[..], [(a, _), (b, _)] if is_bytes(a, "data") && is_bytes(b, "path"));
    let is_dict = columns.len() != 1;
    let mut tokens = Vec::from_iter(is_dict.then_some(Token::Dict(columns.len())));
    for (index, (column, bytes)) in columns.into_iter().enumerate() {
        tokens.extend(is_dict.then_some(Token::Text(column.name())));
        let own = pieces.iter().filter_map(|(it, _)| piece(it.name())).filter(|it| it.0 == index);
        let fields = Vec::from_iter(own.map(|(_, text)| Token::Text(text)));
        let flavour = if is_file && index == 1 {
            tokens.extend([Token::Adapted, Token::Text("file name"), Token::None]);
            Some(Flavour::Bytes)
        } else if !fields.is_empty() {
            tokens.extend([Token::Adapted, Token::Text("npy records"), Token::Tuple(fields.len())]);
            tokens.extend(fields);
            Some(Flavour::Array)
        } else {
            is_dict.then(|| Flavour::of_elements(column))
        };
        tokens.push(elements(column, bytes, flavour));
    }
    tokens
}

pub(crate) fn malformed() -> PyErr {
    CacheError::new_err("the outline of a stored row is malformed")
}

fn inline_elements<'a>(input: &mut &'a [u8]) -> Option<Elements<'a>> {
    let flavour = flavour(input)?;
    let element: ElementType = text(after(b's', input)?)?.parse().ok()?;
    let shape: Vec<u64> = (0..count(after(b'(', input)?)?)
        .map(|_| after(b'i', input)?.try_get_u64_le().ok())
        .collect::<Option<_>>()?;
    let size = shape.iter().fold(element.bytes(), |size, &n| size.saturating_mul(n as usize));
    Some(Elements { flavour, element, shape: shape.into(), bytes: input.split_off(..size)? })
}

fn after<'a, 'b>(tag: u8, input: &'b mut &'a [u8]) -> Option<&'b mut &'a [u8]> {
    (input.try_get_u8() == Ok(tag)).then_some(input)
}

fn flavour(input: &mut &[u8]) -> Option<Flavour> {
    Flavour::ALL.get(usize::from(input.try_get_u8().ok()?)).copied()
}

/// Whatever is counted takes a byte at least.
fn count(input: &mut &[u8]) -> Option<usize> {
    Some(input.try_get_u32_le().ok()? as usize).filter(|&count| count <= input.len())
}

fn text<'a>(input: &mut &'a [u8]) -> Option<&'a str> {
    let length = count(input)?;
    str::from_utf8(input.split_off(..length)?).ok()
}
