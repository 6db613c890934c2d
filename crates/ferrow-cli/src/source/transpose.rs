//! From Fortran order to C order, through temporary files, in fixed memory and linear time.
//!
//! The array moves one tile at a time. A tile is long in the first axes, which are contiguous in
//! the input, and in the last, which are contiguous in the output. So every read and every write
//! moves a long run, whatever the shape, and each byte moves once.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use crate::failure::Help;
use crate::progress;

/// Not a power of two, whose strides would all fall into the same sets of the processor's cache.
const TILE_BYTES: usize = 9_000_000;

/// Whether the two orders differ for `shape`.
pub(super) fn changes_order(shape: &[u64]) -> bool {
    !shape.contains(&0) && shape.iter().filter(|&&length| length > 1).count() > 1
}

/// Reads all of `input`, and returns a nameless file that holds it in C order.
pub(super) fn to_c_order(
    input: &mut impl Read,
    shape: &[u64],
    element_bytes: usize,
    progress: &ProgressBar,
) -> Result<File> {
    // `/tmp` is often held in memory.
    let chosen = std::env::var_os("TMPDIR").filter(|it| !it.is_empty()).map(PathBuf::from);
    let create = || match &chosen {
        Some(directory) => tempfile::tempfile_in(directory),
        None => tempfile::tempfile_in("/var/tmp").or_else(|_| tempfile::tempfile_in("/tmp")),
    };
    let mut reorder = || -> io::Result<File> {
        let (mut from, to) = (create()?, create()?);
        let bytes = shape.iter().fold(element_bytes as u64, |bytes, length| bytes * length);
        progress::count_bytes(progress, "reading", bytes);
        let mut input = BufReader::with_capacity(1 << 20, progress.wrap_read(&mut *input));
        io::copy(&mut input, &mut from)?;
        progress::count_bytes(progress, "reordering", bytes);
        if let Some(elements) = TILE_BYTES.checked_div(element_bytes) {
            let side = elements.isqrt().max(1) as u64;
            Tiling::new(shape, element_bytes, side).copy(&from, &to, progress)?;
        }
        Ok(to)
    };
    reorder()
        .context("cannot reorder a Fortran-order array in a temporary file")
        .help("point TMPDIR at a folder with room for twice the array")
}

#[derive(Clone, Copy, Default)]
struct Axis {
    length: u64,
    /// The length of a whole tile.
    step: u64,
    /// Where the current tile starts, and its length, which is less at the array's edge.
    start: u64,
    extent: u64,
    /// In elements.
    input_stride: u64,
    output_stride: u64,
    tile_stride: u64,
}

struct Tiling {
    axes: Vec<Axis>,
    element_bytes: usize,
    side: u64,
}

impl Tiling {
    /// Tiles hold at most `side` squared elements, in runs of about `side` or more.
    fn new(shape: &[u64], element_bytes: usize, side: u64) -> Self {
        let lengths = shape.iter().filter(|&&length| length > 1);
        let mut axes: Vec<_> = lengths.map(|&length| Axis { length, ..Axis::default() }).collect();
        let mut stride = 1;
        for axis in &mut axes {
            (axis.input_stride, axis.step) = (stride, (side / stride).clamp(1, axis.length));
            stride *= axis.length;
        }
        stride = 1;
        for axis in axes.iter_mut().rev() {
            axis.output_stride = stride;
            axis.step = (side / stride).clamp(axis.step, axis.length);
            stride *= axis.length;
        }
        Self { axes, element_bytes, side }
    }

    fn copy(mut self, from: &File, to: &File, progress: &ProgressBar) -> io::Result<()> {
        let mut tile = Vec::new();
        loop {
            let mut elements = 1;
            for axis in &mut self.axes {
                axis.extent = axis.step.min(axis.length - axis.start);
                axis.tile_stride = elements;
                elements *= axis.extent;
            }
            tile.resize(elements as usize * self.element_bytes, 0);
            self.read_tile(from, &mut tile)?;
            self.write_tile(&tile, to)?;
            progress.inc(tile.len() as u64);

            // Like an odometer: an axis that wraps round carries into the next.
            let all_wrapped = self.axes.iter_mut().rev().all(|axis| {
                axis.start = (axis.start + axis.extent) % axis.length;
                axis.start == 0
            });
            if all_wrapped {
                return Ok(());
            }
        }
    }

    fn read_tile(&self, from: &File, tile: &mut [u8]) -> io::Result<()> {
        let origin: u64 = self.axes.iter().map(|axis| axis.start * axis.input_stride).sum();
        let across = self.axes.iter().filter(|axis| axis.input_stride > self.side);
        let runs = offsets(across, |axis| axis.input_stride);
        for (run, offset) in tile.chunks_mut(tile.len() / runs.len()).zip(runs) {
            from.read_exact_at(run, (origin + offset) * self.element_bytes as u64)?;
        }
        Ok(())
    }

    fn write_tile(&self, tile: &[u8], to: &File) -> io::Result<()> {
        let size = self.element_bytes;
        let origin: u64 = self.axes.iter().map(|axis| axis.start * axis.output_stride).sum();
        let (across, along): (Vec<&Axis>, _) =
            self.axes.iter().partition(|axis| axis.output_stride > self.side);
        let picks = offsets(along.into_iter().rev(), |axis| axis.tile_stride);
        let sources = offsets(across.iter().copied(), |axis| axis.tile_stride);
        let targets = offsets(across.iter().copied(), |axis| axis.output_stride);
        let mut run = vec![0; picks.len() * size];
        for (source, target) in sources.into_iter().zip(targets) {
            let tile = &tile[source as usize * size..];
            // A constant size turns each copy from a call into one instruction.
            match size {
                1 => gather(tile, &picks, 1, &mut run),
                2 => gather(tile, &picks, 2, &mut run),
                4 => gather(tile, &picks, 4, &mut run),
                _ => gather(tile, &picks, size, &mut run),
            }
            to.write_all_at(&run, (origin + target) * size as u64)?;
        }
        Ok(())
    }
}

#[inline(always)]
fn gather(tile: &[u8], picks: &[u64], size: usize, run: &mut [u8]) {
    for (element, &pick) in run.chunks_exact_mut(size).zip(picks) {
        element.copy_from_slice(&tile[pick as usize * size..][..size]);
    }
}

/// The offset of each point that the current tile has in `axes`, with the first changing fastest.
fn offsets<'a>(axes: impl Iterator<Item = &'a Axis>, stride: fn(&Axis) -> u64) -> Vec<u64> {
    axes.fold(vec![0], |inner, axis| {
        let steps = (0..axis.extent).map(|index| index * stride(axis));
        steps.flat_map(|step| inner.iter().map(move |offset| offset + step)).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_shape_and_tile_size_puts_each_element_where_its_indices_say() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let shape: Vec<u64> = (0..random.usize(1..5)).map(|_| random.u64(1..9)).collect();
            let (size, side) = (random.usize(1..6), random.u64(1..40));
            let count = shape.iter().product::<u64>();
            let input: Vec<u8> = (0..count as usize * size).map(|_| random.u8(..)).collect();
            let expected: Vec<u8> = (0..count)
                .flat_map(|mut rest| {
                    let place = shape.iter().rfold(0, |place, length| {
                        let index = rest % length;
                        rest /= length;
                        place * length + index
                    });
                    input[place as usize * size..][..size].to_vec()
                })
                .collect();

            let [from, mut to] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            from.write_all_at(&input, 0).unwrap();
            let tiling = Tiling::new(&shape, size, side);
            assert!(tiling.axes.iter().map(|axis| axis.step).product::<u64>() <= side * side);
            tiling.copy(&from, &to, &ProgressBar::hidden()).unwrap();
            let mut output = Vec::new();
            to.read_to_end(&mut output).unwrap();
            assert!(output == expected, "shape {shape:?}, size {size}, side {side}");
        }
    }
}
