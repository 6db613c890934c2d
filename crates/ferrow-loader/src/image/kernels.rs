//! The loops over pixels. They are written so that the compiler turns them into vector
//! instructions, and on x86-64 they are compiled a second time for processors that have AVX2.

use super::Shape;
use super::window::{Area, FILL, Window};

type Pixels<'a> = (Shape, &'a [u8]);

/// Defines a function that runs the best build of its body.
macro_rules! vectorised {
    ($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) $body:block) => {
        $(#[$doc])*
        pub(super) fn $name($($argument: $kind),*) {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                #[target_feature(enable = "avx2")]
                fn with_avx2($($argument: $kind),*) $body
                // SAFETY: the processor has just been seen to have AVX2.
                return unsafe { with_avx2($($argument),*) };
            }
            $body
        }
    };
}

vectorised! {
    /// Writes what `window` shows.
    fn select(pixels: Pixels<'_>, window: &Window, fill: u8, out: &mut [u8]) {
        let (shape, bytes) = pixels;
        let (unit, runs) = (shape.pixel_bytes(), runs(&window.columns));
        let mut lines = out.chunks_exact_mut(window.columns.len() * unit);
        for plane in bytes.chunks_exact(shape.plane_bytes()) {
            for (&row, mut line) in window.rows.iter().zip(&mut lines) {
                if row == FILL {
                    line.fill(fill);
                    continue;
                }
                let source = &plane[row as usize * shape.size.width * unit..];
                for &(kind, start, length) in &runs {
                    let out = line.split_off_mut(..length * unit).expect("the runs make a line");
                    match kind {
                        Run::Fill => out.fill(fill),
                        Run::Forwards => out.copy_from_slice(&source[start * unit..][..out.len()]),
                        Run::Backwards => mirror(&source[start * unit..][..out.len()], unit, out),
                    }
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Run {
    Fill,
    Forwards,
    Backwards,
}

/// `columns` as runs, each with its lowest column and its length.
fn runs(mut columns: &[u32]) -> Vec<(Run, usize, usize)> {
    let mut runs = Vec::new();
    while let Some(&first) = columns.first() {
        let length_at = |step: i64| {
            let due = |at: usize| i64::from(first) + step * at as i64;
            columns.iter().enumerate().take_while(|&(at, &it)| i64::from(it) == due(at)).count()
        };
        let run = match (first, length_at(-1)) {
            (FILL, _) => (Run::Fill, 0, length_at(0)),
            (_, 1) => (Run::Forwards, first as usize, length_at(1)),
            (_, length) => (Run::Backwards, first as usize + 1 - length, length),
        };
        columns = &columns[run.2..];
        runs.push(run);
    }
    runs
}

#[inline(always)]
fn mirror(source: &[u8], unit: usize, out: &mut [u8]) {
    #[inline(always)]
    fn by(source: &[u8], unit: usize, out: &mut [u8]) {
        let pairs = out.chunks_exact_mut(unit).zip(source.rchunks_exact(unit));
        pairs.for_each(|(to, from)| to.copy_from_slice(from));
    }
    match unit {
        1 if source.len() >= 32 => mirror_bytes(source, out),
        1 => by(source, 1, out),
        3 => by(source, 3, out),
        4 => by(source, 4, out),
        _ => by(source, unit, out),
    }
}

/// In whole vectors, of which the last overlaps the one before it.
#[inline(always)]
fn mirror_bytes(source: &[u8], out: &mut [u8]) {
    #[inline(always)]
    fn vector(mut bytes: [u8; 32]) -> [u8; 32] {
        bytes.reverse();
        bytes
    }
    for (to, from) in out.as_chunks_mut().0.iter_mut().zip(source.as_rchunks().1.iter().rev()) {
        *to = vector(*from);
    }
    if let (Some(to), Some(from)) = (out.last_chunk_mut(), source.first_chunk()) {
        *to = vector(*from);
    }
}

vectorised! {
    /// Writes `area` as planes if its channels are interleaved, and interleaved otherwise.
    fn transpose(pixels: Pixels<'_>, area: &Area, out: &mut [u8]) {
        let (shape, bytes) = pixels;
        let (width, unit) = (area.columns.len(), shape.pixel_bytes());
        let line = |plane: usize, row: usize| {
            let start = (row * shape.size.width + area.columns.start) * unit;
            &bytes[plane * shape.plane_bytes() + start..][..width * unit]
        };
        let (channels, element) = (shape.channels, shape.element_bytes);
        let plane_pixels = area.rows.len() * width;
        for (done, row) in area.rows.clone().enumerate() {
            match (channels, element, shape.is_interleaved) {
                (1, ..) => out[done * width * unit..][..width * unit].copy_from_slice(line(0, row)),
                (3, 1, true) => {
                    let (red, rest) = out[done * width..].split_at_mut(plane_pixels);
                    let (green, blue) = rest.split_at_mut(plane_pixels);
                    let planes = red.iter_mut().zip(green).zip(blue);
                    for (((red, green), blue), pixel) in planes.zip(line(0, row).as_chunks().0) {
                        [*red, *green, *blue] = *pixel;
                    }
                }
                (3, 1, false) => {
                    let planes = line(0, row).iter().zip(line(1, row)).zip(line(2, row));
                    let pixels = out[done * width * 3..].as_chunks_mut().0;
                    for (pixel, ((&red, &green), &blue)) in pixels.iter_mut().zip(planes) {
                        *pixel = [red, green, blue];
                    }
                }
                _ => {
                    for (column, channel) in (0..width * channels).map(|it| (it / channels, it % channels)) {
                        let pixel = done * width + column;
                        let (from, to) = if shape.is_interleaved {
                            (&line(0, row)[column * unit + channel * element..], channel * plane_pixels + pixel)
                        } else {
                            (&line(channel, row)[column * element..], pixel * channels + channel)
                        };
                        out[to * element..][..element].copy_from_slice(&from[..element]);
                    }
                }
            }
        }
    }
}

/// Writes the element of each byte's channel in `table`, whose elements have 1, 2, 4 or 8 bytes.
pub(super) fn look_up(pixels: Pixels<'_>, table: &[u8], out: &mut [u8]) {
    fn with<const BYTES: usize>((shape, bytes): Pixels<'_>, table: &[u8], out: &mut [u8]) {
        let tables = table.as_chunks::<BYTES>().0.as_chunks::<256>().0;
        let out = out.as_chunks_mut::<BYTES>().0;
        if shape.is_interleaved {
            let pixels = out.chunks_exact_mut(tables.len()).zip(bytes.chunks_exact(tables.len()));
            for (out, pixel) in pixels {
                for ((out, &byte), table) in out.iter_mut().zip(pixel).zip(tables) {
                    *out = table[usize::from(byte)];
                }
            }
        } else {
            let length = shape.plane_bytes();
            let planes = out.chunks_exact_mut(length).zip(bytes.chunks_exact(length));
            for ((out, plane), table) in planes.zip(tables) {
                out.iter_mut().zip(plane).for_each(|(out, &byte)| *out = table[usize::from(byte)]);
            }
        }
    }
    match out.len() / pixels.1.len() {
        1 => with::<1>(pixels, table, out),
        2 => with::<2>(pixels, table, out),
        4 => with::<4>(pixels, table, out),
        _ => with::<8>(pixels, table, out),
    }
}
