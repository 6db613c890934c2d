//! Opening a file. Its content tells its format, whatever its name.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Result, bail};

use super::array::Array;
use super::{DATA, gzip, idx, npy};
use crate::failure::with_help;

/// Reaches past a tar file's mark, which is the deepest that is looked for.
const OPENING_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 128 << 10;

pub(super) enum Format {
    Array(Array<'static>),
    Tar(Box<dyn Read>),
    /// It is opened again for each array.
    Npz,
}

pub(super) fn open(path: &Path) -> Result<Format> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut file_bytes = metadata.is_file().then_some(metadata.len());
    let (mut opening, mut input) = peek(file)?;
    if opening.starts_with(gzip::MAGIC) {
        file_bytes = None;
        (opening, input) = peek(gzip::Decoder::new(BufReader::new(input)))?;
    }

    let mut counted = input.by_ref().take(u64::MAX);
    let header = match &opening[..] {
        it if it.starts_with(npy::MAGIC) => npy::read_header(&mut counted)?,
        it if idx::recognises(it) => idx::read_header(&mut counted)?,
        [b'P', b'K', 3 | 5, 4 | 6, ..] if file_bytes.is_some() => return Ok(Format::Npz),
        it if it.get(257..262) == Some(b"ustar") => return Ok(Format::Tar(input)),
        it => return refuse(it),
    };
    let held = file_bytes.map(|bytes| bytes.saturating_sub(u64::MAX - counted.limit()));
    Array::new(DATA, header, input, held).map(Format::Array)
}

/// Returns the opening bytes of `input`, and all of it. It need not be able to seek.
fn peek(mut input: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut opening = Vec::new();
    input.by_ref().take(OPENING_BYTES).read_to_end(&mut opening)?;
    let rest = BufReader::with_capacity(BUFFER_BYTES, input);
    Ok((opening.clone(), Box::new(Cursor::new(opening).chain(rest))))
}

fn refuse<T>(opening: &[u8]) -> Result<T> {
    const SEEK: &str = "give the .npz file itself, since its index is at its end";
    const DECOMPRESS: &str = "decompress it first, or pipe it in and give - as the path";
    const FETCH: &str = "fetch the data itself; the download did not bring it";
    const OTHER: &str = "give a .npy, .npz or IDX file, or a folder or tar file of files";
    let marks: [(&[u8], &str, &str); 9] = [
        (b"PK", "a zip archive that is gzipped, piped or cut short", SEEK),
        (gzip::MAGIC, "gzipped twice", DECOMPRESS),
        (b"BZh", "compressed with bzip2", DECOMPRESS),
        (b"\xfd7zXZ", "compressed with xz", DECOMPRESS),
        (b"\x28\xb5\x2f\xfd", "compressed with zstd", DECOMPRESS),
        (b"version https://git-lfs", "a Git LFS pointer", FETCH),
        (b"<!DOCTYPE", "a web page", FETCH),
        (&[0; 512], "zeros at its start, like a tar file with no files", OTHER),
        (b"\x89HDF", "an HDF5 file", OTHER),
    ];
    let found = marks.iter().find(|(mark, ..)| opening.starts_with(mark));
    let (what, help) = match found {
        Some(&(_, what, help)) => (what, help),
        None if opening.is_empty() => ("empty", OTHER),
        None if npy::MAGIC.starts_with(opening) || matches!(opening, [0] | [0, 0] | [0x1f]) => {
            bail!("it is truncated: it ends inside its header")
        }
        None => ("not a .npy, .npz, IDX or tar file", OTHER),
    };
    Err(with_help(format!("it is {what}"), help))
}
