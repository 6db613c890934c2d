//! A file that holds one array, with a row for each first index. Its content tells its format.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ferrow::cache::{Column, ElementType, Layout};
use indicatif::{HumanCount, ProgressBar};

use super::{DATA, Sink, gzip, idx, npy, transpose};
use crate::failure::with_help;
use crate::progress;

/// Reaches past a tar file's mark, which is the deepest that is looked for.
const OPENING_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 128 << 10;

/// What a file says about the array that follows.
pub(super) struct Header {
    pub(super) element: ElementType,
    pub(super) shape: Vec<u64>,
    pub(super) fortran_order: bool,
}

pub(super) fn read(path: &Path, progress: &ProgressBar, sink: &mut Sink) -> Result<()> {
    let (header, mut body) = open(path).with_context(|| format!("cannot read {path:?}"))?;
    // An array without axes is one value, and so one row.
    let (&rows, row_shape) = header.shape.split_first().unwrap_or((&1, &[]));
    let layout = Layout::new([Column::new(DATA, header.element, row_shape)])
        .with_context(|| format!("cannot use the rows of {path:?}"))?;

    let outcome = if header.fortran_order && transpose::changes_order(&header.shape) {
        let (shape, element_bytes) = (&header.shape, header.element.bytes());
        transpose::to_c_order(&mut body, shape, element_bytes, progress).and_then(|file| {
            progress::count_bytes(progress, "loading", file.metadata()?.len());
            sink(&layout, rows, &mut progress.wrap_read(BufReader::new(file)))
        })
    } else {
        progress::count_bytes(progress, "loading", body.claimed);
        sink(&layout, rows, &mut progress.wrap_read(&mut body))
    };
    // A fault of the file is the cause of whatever the sink made of it.
    let fault = body.fault.take().or_else(|| outcome.is_ok().then(|| body.finish().err())?);
    fault.map_or(outcome, |fault| Err(fault.context(format!("cannot read {path:?}"))))
}

fn open(path: &Path) -> Result<(Header, Body)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut file_bytes = metadata.is_file().then_some(metadata.len());
    let (mut opening, mut input) = peek(file)?;
    if opening.starts_with(gzip::MAGIC) {
        file_bytes = None;
        (opening, input) = peek(gzip::Decoder::new(BufReader::new(input)))?;
    }

    let mut counted = input.by_ref().take(u64::MAX);
    let header = if opening.starts_with(npy::MAGIC) {
        npy::read_header(&mut counted)?
    } else if idx::recognises(&opening) {
        idx::read_header(&mut counted)?
    } else {
        return refuse(&opening);
    };
    let header_bytes = u64::MAX - counted.limit();

    let claimed = (header.shape.iter())
        .try_fold(header.element.bytes() as u64, |bytes, &length| bytes.checked_mul(length))
        .with_context(|| {
            format!("its header claims {:?}, more than any file holds", header.shape)
        })?;
    if let Some(held) = file_bytes.map(|bytes| bytes.saturating_sub(header_bytes))
        && held != claimed
    {
        return Err(if held < claimed { too_short(claimed, held) } else { too_long(claimed) });
    }
    Ok((header, Body { input, claimed, seen: 0, fault: None }))
}

/// Returns the opening bytes of `input`, and all of it. It need not be able to seek.
fn peek(mut input: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut opening = Vec::new();
    input.by_ref().take(OPENING_BYTES).read_to_end(&mut opening)?;
    let rest = BufReader::with_capacity(BUFFER_BYTES, input);
    Ok((opening.clone(), Box::new(Cursor::new(opening).chain(rest))))
}

/// Reads a part of a header.
pub(super) fn read_field(input: &mut impl Read, bytes: usize) -> Result<Vec<u8>> {
    let mut field = Vec::new();
    input.take(bytes as u64).read_to_end(&mut field)?;
    ensure!(field.len() == bytes, "it is truncated: it ends inside its header");
    Ok(field)
}

fn refuse<T>(opening: &[u8]) -> Result<T> {
    const UNPACK: &str = "unpack it, then load the folder or one .npy file from it";
    const DECOMPRESS: &str = "decompress it first, or pipe it in and give - as the path";
    const FETCH: &str = "fetch the data itself; the download did not bring it";
    const OTHER: &str = "give a .npy or IDX file, or a folder to make each file in it a row";
    let marks: [(usize, &[u8], &str, &str); 9] = [
        (0, b"PK", "a zip archive, such as .npz", UNPACK),
        (257, b"ustar", "a tar archive", UNPACK),
        (0, gzip::MAGIC, "gzipped twice", DECOMPRESS),
        (0, b"BZh", "compressed with bzip2", DECOMPRESS),
        (0, b"\xfd7zXZ", "compressed with xz", DECOMPRESS),
        (0, b"\x28\xb5\x2f\xfd", "compressed with zstd", DECOMPRESS),
        (0, b"version https://git-lfs", "a Git LFS pointer", FETCH),
        (0, b"<!DOCTYPE", "a web page", FETCH),
        (0, b"\x89HDF", "an HDF5 file", OTHER),
    ];
    let found = marks.iter().find(|(at, mark, ..)| opening.get(*at..at + mark.len()) == Some(mark));
    let (what, help) = match found {
        Some(&(_, _, what, help)) => (what, help),
        None if opening.is_empty() => ("empty", OTHER),
        None if npy::MAGIC.starts_with(opening) || matches!(opening, [0] | [0, 0] | [0x1f]) => {
            bail!("it is truncated: it ends inside its header")
        }
        None => ("neither a .npy nor an IDX file", OTHER),
    };
    Err(with_help(format!("it is {what}"), help))
}

fn too_short(claimed: u64, held: u64) -> anyhow::Error {
    let (claimed, held) = (HumanCount(claimed), HumanCount(held));
    with_help(
        format!("it is truncated: its header claims {claimed} bytes of data, and it holds {held}"),
        "copy or download it again",
    )
}

fn too_long(claimed: u64) -> anyhow::Error {
    with_help(
        format!("more follows the {} bytes of data that its header claims", HumanCount(claimed)),
        "if it holds several arrays, save each in a file of its own",
    )
}

/// The bytes that a header claims: no more, and no fewer without an error.
struct Body {
    input: Box<dyn Read>,
    claimed: u64,
    seen: u64,
    fault: Option<anyhow::Error>,
}

impl Body {
    /// Reads on to the end, which is where gzip checks its sum.
    fn finish(&mut self) -> Result<()> {
        match io::copy(&mut self.input.by_ref().take(1), &mut io::sink())? {
            0 => Ok(()),
            _ => Err(too_long(self.claimed)),
        }
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.claimed - self.seen).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        self.fault = Some(match self.input.read(&mut buffer[..wanted]) {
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
