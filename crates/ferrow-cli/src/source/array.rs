//! Arrays as rows: one row for each first index, with a column from each array.

use std::io::{self, BufReader, Read};

use anyhow::{Context, Result, ensure};
use ferrow::cache::{Column, ElementType, Layout};
use ferrow::text::count;
use indicatif::ProgressBar;

use super::{Sink, transpose};
use crate::failure::with_help;
use crate::progress;

/// A record's fields are kept only up to this length, since a layout holds 32 KiB.
const MAX_FIELDS_BYTES: usize = 24 << 10;
/// How much of that text fits the name of one column.
const FIELDS_PIECE_BYTES: usize = 230;

/// What a file says about the array that follows.
pub(super) struct Header {
    pub(super) element: ElementType,
    /// The fields of a structured type, as JSON.
    pub(super) fields: Option<String>,
    pub(super) shape: Vec<u64>,
    pub(super) fortran_order: bool,
}

/// Yields the bytes that a header claims: no more, and no fewer without an error.
pub(super) struct Array<'a> {
    pub(super) header: Header,
    /// The column that it becomes.
    pub(super) name: String,
    input: Box<dyn Read + 'a>,
    claimed: u64,
    seen: u64,
    /// Why a read failed.
    error: Option<anyhow::Error>,
}

impl<'a> Array<'a> {
    /// The array that follows `header` in `input`, which has `held` bytes left if that is known.
    pub(super) fn new(
        name: &str,
        header: Header,
        input: impl Read + 'a,
        held: Option<u64>,
    ) -> Result<Self> {
        let too_large =
            || format!("its header claims {:?}, more than any file holds", header.shape);
        let claimed = (header.shape.iter())
            .try_fold(header.element.bytes() as u64, |bytes, &length| bytes.checked_mul(length))
            .with_context(too_large)?;
        if let Some(held) = held.filter(|&held| held != claimed) {
            return Err(if held < claimed { too_short(claimed, held) } else { too_long(claimed) });
        }
        Ok(Self {
            header,
            name: name.into(),
            input: Box::new(input),
            claimed,
            seen: 0,
            error: None,
        })
    }

    fn in_c_order(&mut self, progress: &ProgressBar) -> Result<Box<dyn Read + '_>> {
        let (shape, element_bytes) = (self.header.shape.clone(), self.header.element.bytes());
        if !self.header.fortran_order || !transpose::changes_order(&shape) {
            return Ok(Box::new(self));
        }
        Ok(Box::new(BufReader::new(transpose::to_c_order(self, &shape, element_bytes, progress)?)))
    }

    /// Reads on to the end, which is where gzip and zip check their sums.
    fn finish(&mut self) -> Result<()> {
        match io::copy(&mut self.input.by_ref().take(1), &mut io::sink())? {
            0 => Ok(()),
            _ => Err(too_long(self.claimed)),
        }
    }
}

impl Read for Array<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.claimed - self.seen).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        self.error = Some(match self.input.read(&mut buffer[..wanted]) {
            Ok(0) => too_short(self.claimed, self.seen),
            Ok(count) => {
                self.seen += count as u64;
                return Ok(count);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Err(error),
            Err(error) => error.into(),
        });
        Err(io::ErrorKind::InvalidData.into())
    }
}

/// Passes the rows of `arrays`, which have one length, to `sink`. `file` is their name in errors.
pub(super) fn read(
    file: &str,
    arrays: &mut [Array],
    progress: &ProgressBar,
    sink: &mut Sink,
) -> Result<()> {
    let layout = layout_of(arrays).with_context(|| format!("cannot use the rows of {file}"))?;
    // An array without axes is one value, and so one row.
    let rows = arrays[0].header.shape.first().copied().unwrap_or(1);
    let columns = arrays.iter_mut().map(|array| array.in_c_order(progress));
    let outcome = columns.collect::<Result<Vec<_>>>().and_then(|mut columns| {
        let bytes = rows.saturating_mul(layout.row_bytes() as u64);
        progress::count_bytes(progress, "loading", bytes);
        let input = match columns.len() {
            1 => columns.remove(0),
            _ => Box::new(Interleaved { columns, layout: &layout, column: 0, offset: 0 }),
        };
        sink(&layout, rows, &mut progress.wrap_read(input.take(bytes)))
    });
    // A fault of the file is the cause of whatever the sink made of it.
    let fault = arrays.iter_mut().find_map(|array| {
        array.error.take().or_else(|| outcome.is_ok().then(|| array.finish().err())?)
    });
    fault.map_or(outcome, |fault| Err(fault.context(format!("cannot read {file}"))))
}

/// A column for each array, and then the fields of those that hold records. These are text in the
/// names of empty columns, so that no row grows: see `docs/formats/python-rows.md`.
fn layout_of(arrays: &[Array]) -> Result<Layout> {
    let (mut columns, mut pieces, mut room) = (Vec::new(), Vec::new(), MAX_FIELDS_BYTES);
    for (index, Array { header, name, .. }) in arrays.iter().enumerate() {
        columns.push(Column::new(name, header.element, header.shape.get(1..).unwrap_or_default()));
        let mut text = header.fields.as_deref().filter(|it| it.len() <= room).unwrap_or_default();
        room -= text.len();
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(FIELDS_PIECE_BYTES));
            let name = format!("numpy-fields-{index}-{}:{piece}", pieces.len());
            pieces.push(Column::new(name, ElementType::U8, [0]));
        }
    }
    Ok(Layout::new(columns.into_iter().chain(pieces))?)
}

/// Endless rows of `layout`, each with the next bytes of every column and zeros as padding.
struct Interleaved<'a> {
    columns: Vec<Box<dyn Read + 'a>>,
    layout: &'a Layout,
    /// The column that is being read, and the position in the row.
    column: usize,
    offset: usize,
}

impl Read for Interleaved<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (ranges, mut space) = (&self.layout.ranges()[..self.columns.len()], &mut *buffer);
        while !space.is_empty() {
            let row_end = self.layout.row_bytes();
            let range = ranges.get(self.column).cloned().unwrap_or(row_end..row_end);
            let is_padding = self.offset < range.start;
            let end = if is_padding { range.start } else { range.end };
            let part;
            (part, space) = space.split_at_mut(space.len().min(end - self.offset));
            match self.columns.get_mut(self.column) {
                Some(column) if !is_padding => column.read_exact(part)?,
                _ => part.fill(0),
            }
            self.offset += part.len();
            if self.offset == range.end {
                self.column += 1;
            }
            if self.column > ranges.len() {
                (self.column, self.offset) = (0, 0);
            }
        }
        Ok(buffer.len())
    }
}

/// Reads a part of a header.
pub(super) fn read_field(input: &mut impl Read, bytes: usize) -> Result<Vec<u8>> {
    let mut field = Vec::new();
    input.take(bytes as u64).read_to_end(&mut field)?;
    ensure!(field.len() == bytes, "it is truncated: it ends inside its header");
    Ok(field)
}

fn too_short(claimed: u64, held: u64) -> anyhow::Error {
    let (claimed, held) = (count(claimed), count(held));
    with_help(
        format!("it is truncated: its header claims {claimed} bytes of data, and it holds {held}"),
        "copy or download it again",
    )
}

fn too_long(claimed: u64) -> anyhow::Error {
    with_help(
        format!("more follows the {} bytes of data that its header claims", count(claimed)),
        "if it holds several arrays, save each in a file of its own",
    )
}
