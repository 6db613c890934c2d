//! MNIST's format: two zeros, a type, the number of axes, then their lengths. All is big-endian.

use std::io::Read;

use anyhow::{Context, Result};
use ferrow::cache::ElementType;

use super::array::{Header, read_field};

pub(super) fn recognises(opening: &[u8]) -> bool {
    matches!(opening, [0, 0, code, ..] if element(*code).is_some())
}

pub(super) fn read_header(input: &mut impl Read) -> Result<Header> {
    let magic = read_field(input, 4)?;
    let element = element(magic[2]).context("its element type is not one of IDX's")?;
    let lengths = read_field(input, 4 * usize::from(magic[3]))?;
    let shape = lengths.as_chunks().0.iter().map(|&it| u32::from_be_bytes(it).into()).collect();
    Ok(Header { element, fields: None, shape, fortran_order: false })
}

fn element(code: u8) -> Option<ElementType> {
    Some(match code {
        0x08 => ElementType::U8,
        0x09 => ElementType::I8,
        0x0b => ElementType::I16.big_endian(),
        0x0c => ElementType::I32.big_endian(),
        0x0d => ElementType::F32.big_endian(),
        0x0e => ElementType::F64.big_endian(),
        _ => return None,
    })
}
