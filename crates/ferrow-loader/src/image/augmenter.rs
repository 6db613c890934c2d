//! Takes one image through a recipe.

use std::mem;

use fast_image_resize::Resizer;
use fastrand::Rng;

use super::decode::File;
use super::steps::{Filter, Size};
use super::window::{Area, Window};
use super::{Image, Recipe, Shape, check_size, kernels, resample};
use crate::Problem;

/// One thread's scratch memory. It is small enough to stay in the processor's cache, so the row is
/// read from memory once and the batch is written once.
#[derive(Default)]
pub struct Augmenter {
    window: Window,
    /// The pixels as they are, and room for what they become next.
    buffers: [Vec<u8>; 2],
    resizer: Resizer,
}

impl Augmenter {
    /// The shape that `recipe` gives `image` for one draw, whatever shape it expects.
    pub fn measure(&mut self, recipe: &Recipe, image: Image<'_>) -> Result<Shape, Problem> {
        self.run_steps(recipe, image, 0).map(|canvas| canvas.result(recipe))
    }

    /// Fills `out` with the image that the draws of `seed` give.
    pub(crate) fn write(
        &mut self,
        recipe: &Recipe,
        image: Image<'_>,
        seed: u64,
        out: &mut [u8],
    ) -> Result<(), Problem> {
        let mut canvas = self.run_steps(recipe, image, seed)?;
        if canvas.result(recipe) != recipe.shape {
            return Err(Problem::Unusual("has an image of another shape than the others"));
        }
        canvas.decode()?;
        // Mirroring is quicker in planes.
        if canvas.shape.is_interleaved && !recipe.shape.is_interleaved {
            canvas.transpose();
        }
        if canvas.shape.is_interleaved == recipe.shape.is_interleaved && recipe.table.is_empty() {
            kernels::select(canvas.pixels(), canvas.window, recipe.fill, out);
            return Ok(());
        }
        canvas.select(recipe.fill);
        if recipe.table.is_empty() {
            kernels::transpose(canvas.pixels(), &canvas.window.bounds(), out);
            return Ok(());
        }
        if canvas.shape.is_interleaved != recipe.shape.is_interleaved {
            canvas.transpose();
        }
        kernels::look_up(canvas.pixels(), &recipe.table, out);
        Ok(())
    }

    fn run_steps<'a>(
        &'a mut self,
        recipe: &Recipe,
        image: Image<'a>,
        seed: u64,
    ) -> Result<Canvas<'a>, Problem> {
        let (shape, source) = match image {
            Image::Pixels(shape, bytes) => (shape, Source::Row(bytes)),
            Image::Encoded(bytes) => {
                let file = File::open(bytes)?;
                (file.shape(recipe.shape.channels)?, Source::File(file))
            }
        };
        check_size(shape.size)?;
        self.window.reset(shape.size);
        let Self { window, buffers, resizer } = self;
        let (mut canvas, mut random) =
            (Canvas { shape, source, window, buffers }, Rng::with_seed(seed));
        for step in &recipe.steps {
            let resampling = step.apply(canvas.window, &mut random)?;
            check_size(canvas.window.size())?;
            if let Some((size, filter)) = resampling {
                canvas.resize(resizer, size, filter, recipe.fill)?;
            }
        }
        Ok(canvas)
    }
}

enum Source<'a> {
    File(File<'a>),
    Row(&'a [u8]),
    /// The first of the buffers.
    Buffer,
}

/// An image on its way: pixels of `shape`, seen through `window`.
struct Canvas<'a> {
    shape: Shape,
    source: Source<'a>,
    window: &'a mut Window,
    buffers: &'a mut [Vec<u8>; 2],
}

impl Canvas<'_> {
    fn result(&self, recipe: &Recipe) -> Shape {
        Shape {
            size: self.window.size(),
            is_interleaved: recipe.shape.is_interleaved,
            ..self.shape
        }
    }

    fn pixels(&self) -> (Shape, &[u8]) {
        (self.shape, self.source.bytes(&self.buffers[0], self.shape))
    }

    /// Replaces the pixels with those of `shape`, which `write` makes of them.
    fn redraw(&mut self, shape: Shape, write: impl FnOnce((Shape, &[u8]), &Window, &mut [u8])) {
        let [current, next] = &mut *self.buffers;
        let pixels = (self.shape, self.source.bytes(current, self.shape));
        write(pixels, self.window, room(next, shape.bytes()));
        mem::swap(current, next);
        (self.shape, self.source) = (shape, Source::Buffer);
    }

    fn decode(&mut self) -> Result<(), Problem> {
        if let Source::File(file) = &mut self.source {
            let area =
                file.decode(self.window.bounds(), self.shape.channels, &mut self.buffers[0])?;
            self.window.move_into(&area);
            (self.shape.size, self.source) = (area.size(), Source::Buffer);
        }
        Ok(())
    }

    /// Makes the pixels what the window shows.
    fn select(&mut self, fill: u8) {
        let size = self.window.size();
        self.redraw(Shape { size, ..self.shape }, |pixels, window, out| {
            kernels::select(pixels, window, fill, out);
        });
        self.window.reset(size);
    }

    /// Goes from planes to interleaved channels, or back.
    fn transpose(&mut self) {
        let (area, is_interleaved) = (self.window.bounds(), !self.shape.is_interleaved);
        let shape = Shape { size: area.size(), is_interleaved, ..self.shape };
        self.redraw(shape, |pixels, _, out| kernels::transpose(pixels, &area, out));
        self.window.move_into(&area);
    }

    fn resize(
        &mut self,
        resizer: &mut Resizer,
        size: Size,
        filter: Filter,
        fill: u8,
    ) -> Result<(), Problem> {
        check_size(size)?;
        self.decode()?;
        if self.window.as_area().is_none() {
            self.select(fill);
        }
        // Bicubic values overshoot and are clamped after each pass, so the order of the passes
        // shows. torchvision goes across first, and the resizer would go down first.
        let across = Size { height: self.window.size().height, width: size.width };
        for size in (filter == Filter::Bicubic).then_some(across).into_iter().chain([size]) {
            check_size(size)?;
            let area: Area = self.window.bounds();
            self.redraw(Shape { size, ..self.shape }, |pixels, _, out| {
                resample::resize(resizer, pixels, &area, filter, (size, out));
            });
            self.window.reset(size);
        }
        Ok(())
    }
}

impl Source<'_> {
    fn bytes<'a>(&'a self, buffer: &'a [u8], shape: Shape) -> &'a [u8] {
        match self {
            Self::Row(bytes) => bytes,
            Self::Buffer => &buffer[..shape.bytes()],
            Self::File(_) => unreachable!("a file is decoded before its pixels are used"),
        }
    }
}

/// The first `bytes` of `buffer`, which only ever grows and so is not cleared for each image.
pub(super) fn room(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    if buffer.len() < bytes {
        buffer.resize(bytes, 0);
    }
    &mut buffer[..bytes]
}
