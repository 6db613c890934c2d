//! Resizing, by `fast_image_resize`.

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::Shape;
use super::steps::{Filter, Size};
use super::window::Area;

/// Resamples `area` of planes of bytes, or of interleaved RGB. Nothing outside it has any weight.
pub(super) fn resize(
    resizer: &mut Resizer,
    (shape, bytes): (Shape, &[u8]),
    area: &Area,
    filter: Filter,
    (size, out): (Size, &mut [u8]),
) {
    let options = ResizeOptions::new().resize_alg(match filter {
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Aliased => ResizeAlg::Interpolation(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
    });
    let resize = if shape.pixel_bytes() == 3 { plane::<U8x3> } else { plane::<U8> };
    let outs = out.chunks_exact_mut(Shape { size, ..shape }.plane_bytes());
    for (from, to) in bytes.chunks_exact(shape.plane_bytes()).zip(outs) {
        resize(resizer, (shape.size, from), area, &options, (size, to))
            .expect("the buffers are of these sizes, and the area lies inside");
    }
}

fn plane<P: PixelTrait>(
    resizer: &mut Resizer,
    (from_size, from): (Size, &[u8]),
    Area { rows, columns }: &Area,
    options: &ResizeOptions,
    (to_size, to): (Size, &mut [u8]),
) -> Result<(), Box<dyn std::error::Error>> {
    let whole =
        TypedImageRef::<P>::from_buffer(from_size.width as u32, from_size.height as u32, from)?;
    let [left, top, width, height] =
        [columns.start, rows.start, columns.len(), rows.len()].map(|it| it as u32);
    let from = TypedCroppedImage::from_ref(&whole, left, top, width, height)?;
    let mut to = TypedImage::<P>::from_buffer(to_size.width as u32, to_size.height as u32, to)?;
    Ok(resizer.resize_typed(&from, &mut to, options)?)
}
