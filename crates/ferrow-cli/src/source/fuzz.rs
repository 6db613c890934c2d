//! Any bytes, as a `.npy` or IDX file, gzipped or not.

use std::io::Write;

use ferrow::cache::Layout;
use flate2::Compression;
use flate2::write::GzEncoder;
use indicatif::ProgressBar;

use super::{idx, npy};

/// What a file was read as.
#[derive(Debug, PartialEq)]
struct Array {
    layout: Layout,
    rows: u64,
    bytes: Vec<u8>,
}

/// Checks that a file's rows are its own bytes, all of them, and says whether it was read.
pub fn check(file: &[u8]) -> bool {
    let Some(array) = read(file) else { return false };
    assert_eq!(
        array.bytes.len() as u128,
        u128::from(array.rows) * array.layout.row_bytes() as u128
    );
    if !file.starts_with(npy::MAGIC) && !idx::recognises(file) {
        return true;
    }
    let header_bytes = match *file {
        [0, 0, _, axes, ..] => 4 + 4 * usize::from(axes),
        [_, _, _, _, _, _, 1, 0, a, b, ..] => 10 + usize::from(u16::from_le_bytes([a, b])),
        _ => 12 + u32::from_le_bytes(file[8..12].try_into().unwrap()) as usize,
    };
    let (header, data) = file.split_at(header_bytes);
    let may_be_fortran =
        header.starts_with(npy::MAGIC) && header.windows(4).any(|it| it == b"True");
    assert!(array.bytes == data || may_be_fortran && array.bytes == transposed(&array, data));

    assert_eq!(read(&gzipped(file)), Some(array), "gzip changed the rows");
    for wrong in [&file[..file.len() - 1], &[file, b"\0"].concat()] {
        assert_eq!(read(wrong), None, "a file of the wrong length was read");
        assert_eq!(read(&gzipped(wrong)), None, "gzip hid a wrong length");
    }
    true
}

/// Each format, version and kind of element, with twelve bytes of data.
pub fn samples() -> Vec<Vec<u8>> {
    let mut headers =
        vec![b"\0\0\x08\x02\0\0\0\x03\0\0\0\x04".to_vec(), b"\0\0\x0c\x01\0\0\0\x03".to_vec()];
    for (version, description, fortran, shape) in [
        (1, "'<u2'", "False", "(3, 2)"),
        (1, "'|u1'", "True", "(2L, 3L, 2L)"),
        (2, "'>U3'", "False", "()"),
        (3, r#"[("a", '<f4'), (u'b\'', [('c', '|b1', (2,))])]"#, "True", "(2,)"),
    ] {
        let text =
            format!("{{'descr': {description}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        let length = &(text.len() as u32).to_le_bytes()[..if version == 1 { 2 } else { 4 }];
        headers.push([npy::MAGIC, &[version, 0], length, text.as_bytes()].concat());
    }
    let mut files: Vec<_> =
        headers.iter().map(|header| [header, &b"abcdefghijkl"[..]].concat()).collect();
    files.push([&files[0][..5], &files[0][5..]].map(gzipped).concat());
    files
}

fn read(contents: &[u8]) -> Option<Array> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    let mut array = None;
    let outcome = super::read(file.path(), &ProgressBar::hidden(), &mut |layout, rows, data| {
        let array = array.insert(Array { layout: layout.clone(), rows, bytes: Vec::new() });
        Ok(data.read_to_end(&mut array.bytes).map(drop)?)
    });
    outcome.ok().map(|()| array.unwrap())
}

fn gzipped(file: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(file).unwrap();
    encoder.finish().unwrap()
}

/// Takes `data` from Fortran's order to C's, an element at a time.
fn transposed(array: &Array, data: &[u8]) -> Vec<u8> {
    let column = &array.layout.columns()[0];
    let (size, shape) = (column.element().bytes(), [&[array.rows], column.shape()].concat());
    let element = |mut in_c: u64| {
        let mut in_fortran = 0;
        for &length in shape.iter().rev() {
            (in_fortran, in_c) = (in_fortran * length + in_c % length, in_c / length);
        }
        &data[in_fortran as usize * size..][..size]
    };
    (0..(data.len() / size) as u64).flat_map(element).copied().collect()
}

#[test]
fn a_damaged_array_is_refused_or_gives_just_its_own_bytes() {
    ferrow_testkit::check_mutants(&samples(), 1000, check);
}
