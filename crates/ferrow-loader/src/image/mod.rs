//! torchvision's usual augmentations.
//!
//! Crops, padding and flips move no pixel. They only change a *window*, which says where each row
//! and column of the result comes from. Pixels are touched when a step resamples and at the end,
//! and then only those that the window shows are read or decoded.

mod augmenter;
mod decode;
mod jpeg;
mod kernels;
mod resample;
mod steps;
mod window;

pub use augmenter::Augmenter;
pub use steps::{Border, Filter, Size, Step, Target};

use crate::Problem;

/// No image may have more pixels, at any step. Pillow draws the line at the same place.
pub const MAX_PIXELS: usize = 178_956_970;

/// An image as a row holds it.
#[derive(Clone, Copy)]
pub enum Image<'a> {
    /// Its pixels, which fill the shape exactly.
    Pixels(Shape, &'a [u8]),
    /// The bytes of its file.
    Encoded(&'a [u8]),
}

/// How pixels lie in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// How many values a pixel has.
    pub channels: usize,
    /// Its height and width.
    pub size: Size,
    /// The bytes of one value.
    pub element_bytes: usize,
    /// Whether the values of a pixel lie together. Otherwise each channel is a plane.
    pub is_interleaved: bool,
}

impl Shape {
    /// The bytes of all its pixels.
    pub fn bytes(self) -> usize {
        self.channels * self.size.height * self.size.width * self.element_bytes
    }

    /// The bytes from one pixel to the next.
    fn pixel_bytes(self) -> usize {
        self.element_bytes * if self.is_interleaved { self.channels } else { 1 }
    }

    fn plane_bytes(self) -> usize {
        self.size.height * self.size.width * self.pixel_bytes()
    }
}

/// What is done to every image of a data set.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// The steps that move pixels, in order.
    pub steps: Vec<Step>,
    /// The byte that constant padding is made of.
    pub fill: u8,
    /// For each channel, the element of the result that each of the 256 bytes becomes. Every step
    /// that converts or normalises is in it. It is empty if there is none.
    pub table: Vec<u8>,
    /// What the steps must give, before the table. Files are decoded to this many channels.
    pub shape: Shape,
}

fn check_size(size: Size) -> Result<(), Problem> {
    let Size { height, width } = size;
    match height.saturating_mul(width) {
        0 => Err(Problem::Unusual("has an empty image")),
        1..=MAX_PIXELS => Ok(()),
        _ => Err(Problem::Broken(format!(
            "an image of {width} x {height} has more than the limit of {MAX_PIXELS} pixels"
        ))),
    }
}
