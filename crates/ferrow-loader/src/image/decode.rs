//! Image files, told apart by their first bytes. Their colours become RGB as in Pillow.

use std::io::Cursor;

use png::{BitDepth, Transformations};

use super::Shape;
use super::augmenter::room;
use super::jpeg::Jpeg;
use super::steps::Size;
use super::window::Area;
use crate::Problem;

/// A file whose header has been read.
pub(super) enum File<'a> {
    Jpeg(Jpeg<'a>),
    Png(Box<png::Reader<Cursor<&'a [u8]>>>),
}

impl<'a> File<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, Problem> {
        if bytes.starts_with(b"\xff\xd8\xff") {
            return Jpeg::open(bytes).map(Self::Jpeg);
        } else if !bytes.starts_with(b"\x89PNG") {
            return Err(Problem::Unusual("has a file that is neither a JPEG nor a PNG"));
        }
        let mut decoder = png::Decoder::new(Cursor::new(bytes));
        decoder.set_transformations(Transformations::EXPAND);
        decoder.set_ignore_text_chunk(true);
        decoder.set_ignore_iccp_chunk(true);
        let reader = decoder.read_info().map_err(broken_png)?;
        match reader.output_color_type() {
            (_, BitDepth::Eight) => Ok(Self::Png(reader.into())),
            _ => Err(Problem::Unusual("has a PNG file of 16 bits")),
        }
    }

    /// The shape of its pixels with `channels`, which is 3 for any file, or 1 for a grey one.
    pub(super) fn shape(&self, channels: usize) -> Result<Shape, Problem> {
        let (size, own) = match self {
            Self::Jpeg(jpeg) => (jpeg.size(), jpeg.channels()),
            Self::Png(png) => {
                let (width, height) = png.info().size();
                let size = Size { height: height as usize, width: width as usize };
                (size, png.output_color_type().0.samples())
            }
        };
        if channels != 3 && (channels, own) != (1, 1) {
            return Err(Problem::Unusual("has an image that would have to be made grey"));
        }
        Ok(Shape { channels, size, element_bytes: 1, is_interleaved: true })
    }

    /// Decodes at least `area` to the start of `buffer`, and says how much that was.
    pub(super) fn decode(
        &mut self,
        area: Area,
        channels: usize,
        buffer: &mut Vec<u8>,
    ) -> Result<Area, Problem> {
        let png = match self {
            Self::Jpeg(jpeg) => return jpeg.decode(area, channels, buffer),
            Self::Png(png) => png,
        };
        let ((width, height), own) = (png.info().size(), png.output_color_type().0.samples());
        let pixels = width as usize * height as usize;
        let out = room(buffer, pixels * own.max(channels));
        png.next_frame(out).map_err(broken_png)?;
        if own > channels {
            (0..pixels).for_each(|at| out.copy_within(at * own..at * own + 3, at * 3));
        } else if own < channels {
            for at in (0..pixels).rev() {
                let grey = out[at * own];
                out[at * 3..][..3].fill(grey);
            }
        }
        Ok(Area { rows: 0..height as usize, columns: 0..width as usize })
    }
}

fn broken_png(error: png::DecodingError) -> Problem {
    Problem::Broken(format!("its PNG file is broken: {error}"))
}
